"""Chooses the format, and puts each export in place whole or not at all."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from cascade_dask import validation
from cascade_dask.errors import CascadeWarning, InputError, wrap_errors
from cascade_dask.results import names
from cascade_dask.results.cohort import Cohort, as_output
from cascade_dask.results.inventory import check_table
from cascade_dask.results.result import Result
from cascade_dask.storage.atomic import atomic_output
from cascade_dask.storage.contents import NOTHING, Contents
from cascade_dask.storage.guard import Kind, check_output, marked

URL = "http://127.0.0.1:9000"


class _Format(NamedTuple):
    """`suffixes` are those by which its tool knows it, if it `needs_suffix`. It takes `most` objects at most."""

    writer: str
    suffixes: tuple[str, ...]
    needs_suffix: bool = False
    most: int | None = None


_FORMATS = {
    "csv": _Format("tables.write_csv", (".csv",)),
    "napari": _Format("tables.write_points", (".csv",), True),
    "qupath": _Format("qupath.write_outlines", (".geojson", ".json"), True, 10**7),
    "neuroglancer": _Format("neuroglancer.write_viewer", ("",), most=5 * 10**7),
    "coco": _Format("coco.write_boxes", (".json",)),
}
_Job = tuple[Path, Callable[[Path], None]]

# How each format's file begins: a table, a cohort's table, points, outlines and boxes.
_BEGINNINGS = (
    rb"id,voxels,score,",
    rb'\xef\xbb\xbf"image","id","voxels","score",',
    rb"index,(axis-\d,)+id,voxels,score,",
    rb'\{"type":"FeatureCollection","features":\[\r?\n(\]|.*"objectType":"detection"|.{4096})',
    rb'\{"info":\{"description":"Objects found by cascade-dask"\}',
)
_FILE = Kind("an export", marked(rb"\A(" + b"|".join(_BEGINNINGS) + b")"))
_VIEWER_FILES = Contents(
    r"state\.json", r"(image|labels)/?", r"(points|boxes)/(info|by_id/([0-9a-f]+\.shard)?|spatial\d+/[\d_]*)?"
)


def _is_viewer(folder: Path) -> bool:
    """The folder is replaced whole, so an earlier export must be all that it holds."""
    for entry in _VIEWER_FILES.walk(folder):
        must_be_link = entry.name.rstrip("/") in ("image", "labels")
        if not entry.is_own or entry.is_link != must_be_link:
            raise InputError(f"{folder} holds {entry.name}, which is no part of an export. Give a new folder.")
    return (folder / "points/info").is_file()


_VIEWER = Kind("an export for Neuroglancer", _is_viewer, _VIEWER_FILES)
# It only gains files, each of which is checked by itself.
_FOLDER_OF_EXPORTS = Kind("a cohort's export", lambda _: True, NOTHING)


def export_objects(
    result: Result | Cohort | str | os.PathLike[str],
    to: str,
    path: str | os.PathLike[str],
    *,
    physical: bool = False,
    url: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a finished run's objects for "csv", "napari", "qupath", "neuroglancer" or "coco". The image is not read.

    `path` is a local file, or for Neuroglancer a folder, which will be served at `url`. `physical` puts napari's
    points in the image's own units, as an OME-Zarr reader shows it, and not in voxels.

    A cohort gives one "csv" file with the column `image`. For the other formats `path` is a folder, which gets an
    export for each image, named after it.
    """
    found, to = as_output(result), validation.choice("the format", to, _FORMATS)
    options: dict[str, Any] = {"url": URL} if to == "neuroglancer" else {}
    for key, value, owner in (
        ("physical", validation.flag("physical", physical), "napari"),
        ("url", url, "neuroglancer"),
    ):
        if value and to != owner:
            raise InputError(f"{key} (--{key}) belongs to the format {owner}, and this is {to}. Leave it out.")
        options |= {key: value} if value else {}
    if isinstance(found, Result):
        jobs = [_job(found, to, path, options, overwrite)]
    else:
        jobs = _cohort_jobs(found, to, path, options, overwrite)
    for target, write in jobs:
        with wrap_errors(f"{target} cannot be written"), atomic_output(target) as temporary:
            write(temporary)
    return jobs[0][0].parent if isinstance(found, Cohort) and to != "csv" else jobs[0][0]


def _job(result: Result, to: str, path: str | os.PathLike[str], options: dict[str, Any], overwrite: bool) -> _Job:
    kind = _FORMATS[to]
    if kind.most and (count := result.summary["objects"]) > kind.most:
        raise InputError(
            f"the run has {count:,} objects, past the limit of {kind.most:,} for {to}. Run it on a region."
        )
    target = check_output(path, _VIEWER if to == "neuroglancer" else _FILE, result.inputs, overwrite)
    if kind.needs_suffix and target.suffix.lower() not in kind.suffixes:
        endings = " or ".join(kind.suffixes)
        raise InputError(f"the output is {target.name}, but {to} opens only a file whose name ends in {endings}")
    _require_text(target)
    module, function = kind.writer.split(".")
    return target, partial(getattr(import_module(f"{__package__}.{module}"), function), result, **options)


def _cohort_jobs(
    cohort: Cohort, to: str, path: str | os.PathLike[str], options: dict[str, Any], overwrite: bool
) -> list[_Job]:
    if not cohort.finished:
        raise InputError(f"no image of the cohort in {cohort.folder} has finished, so there is nothing to export")
    if cohort.failed:
        text = f"These images failed, and are left out of the export: {', '.join(cohort.failed)}."
        warnings.warn(text, CascadeWarning, stacklevel=3)
    if to == "csv":
        from cascade_dask.export.tables import write_cohort_csv

        target = check_output(path, _FILE, cohort.inputs, overwrite)
        _require_text(target)
        check_table(cohort.folder, names.OBJECTS, cohort.count)
        return [(target, partial(write_cohort_csv, cohort))]
    target = check_output(path, _FOLDER_OF_EXPORTS, cohort.inputs, overwrite=True)
    if target.suffix.lower() in {*_FORMATS[to].suffixes} - {""}:
        raise InputError(f"the output is {target.name}, but a cohort needs a folder, for one {to} export an image")
    jobs = []
    for name, result in cohort.results():
        own = {"url": f"{options['url'].rstrip('/')}/{quote(name)}"} if "url" in options else options
        jobs.append(_job(result, to, target / f"{name}{_FORMATS[to].suffixes[0]}", own, overwrite))
    return jobs


def _require_text(target: Path) -> None:
    if target.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet", ".gz", ".zip"):
        raise InputError(
            f"the output is {target.name}, but exports are plain text. Excel opens a name that ends in .csv."
        )
