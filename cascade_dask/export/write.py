"""`export_objects`: chooses the format, and puts each export in place whole or not at all."""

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
from cascade_dask.export.earlier import FOLDER_OF_EXPORTS, VIEWER_EXPORT, file_export
from cascade_dask.formatting import some_names
from cascade_dask.results.cohort import Cohort, as_output
from cascade_dask.results.inventory import check_table
from cascade_dask.results.result import Result
from cascade_dask.results.table_reading import part_names, read_schema
from cascade_dask.storage import names
from cascade_dask.storage.atomic import atomic_output
from cascade_dask.storage.guard import check_output

DEFAULT_URL = "http://127.0.0.1:9000"
_BINARY_SUFFIXES = (".xlsx", ".xls", ".ods", ".parquet", ".gz", ".zip")


class _Format(NamedTuple):
    """A format of export. Its writer is named, and not imported, so that one format loads no other's libraries.

    A cohort's exports get the first of `suffixes`. If it `needs_suffix`, its tool opens a file with no other.
    """

    module: str
    function: str
    suffixes: tuple[str, ...]
    needs_suffix: bool = False
    max_objects: int | None = None


_FORMATS = {
    "csv": _Format("tables", "write_csv", (".csv",)),
    "napari": _Format("tables", "write_points", (".csv",), needs_suffix=True),
    "qupath": _Format("qupath", "write_outlines", (".geojson", ".json"), needs_suffix=True, max_objects=10**7),
    "neuroglancer": _Format("neuroglancer", "write_viewer", ("",), max_objects=5 * 10**7),
    "coco": _Format("coco", "write_boxes", (".json",)),
}


class _Export(NamedTuple):
    """An export that has passed its checks. `write` takes the temporary path that will become `target`."""

    target: Path
    write: Callable[[Path], None]


def export_objects(
    result: Result | Cohort | str | os.PathLike[str],
    to: str,
    path: str | os.PathLike[str],
    *,
    physical: bool = False,
    url: str | None = None,
    skip_failed: bool = False,
    overwrite: bool = False,
) -> Path:
    """Write a finished run's objects in another tool's format. The image is not read.

    Parameters
    ----------
    result : Result, Cohort, str or path
        A finished run or a cohort, or its output folder.
    to : {"csv", "napari", "qupath", "neuroglancer", "coco"}
        The format.
    path : str or path
        A local file, or for Neuroglancer a folder. A cohort gives one "csv" file with the column `image`. For its
        other formats `path` is a folder, which gets an export for each image, named after it.
    physical : bool
        For napari: give the points in the image's own units, as an OME-Zarr reader shows it, and not in voxels.
    url : str, optional
        For Neuroglancer: where the folder will be served. By default http://127.0.0.1:9000.
    skip_failed : bool
        Export a cohort without the images that failed. Otherwise such a cohort is refused.
    overwrite : bool
        Replace an earlier export at `path`. No other file is ever replaced.

    Returns
    -------
    pathlib.Path
        The file or folder that was written.
    """
    output = as_output(result)
    to = validation.choice("the format", to, _FORMATS)
    options = _writer_options(to, validation.flag("physical", physical), url)
    validation.flag("skip_failed", skip_failed)
    if isinstance(output, Result):
        return _write(_prepare(output, to, path, options, overwrite))
    _check_failures(output, skip_failed)
    if to == "csv":
        return _write(_prepare_cohort_table(output, path, overwrite))
    folder = check_output(path, FOLDER_OF_EXPORTS, output.inputs, overwrite=True)
    # All are checked before any is written.
    for export in _prepare_each_image(output, to, folder, options, overwrite):
        _write(export)
    return folder


def _writer_options(to: str, physical: bool, url: str | None) -> dict[str, Any]:
    """The keywords that the format's writer takes."""
    for key, value, owner in (("physical", physical, "napari"), ("url", url, "neuroglancer")):
        if value and to != owner:
            raise InputError(f"{key} (--{key}) belongs to the format {owner}, and this is {to}. Leave it out.")
    if to == "napari":
        return {"physical": physical}
    if to == "neuroglancer":
        return {"url": url or DEFAULT_URL}
    return {}


def _check_failures(cohort: Cohort, skip_failed: bool) -> None:
    """Refuse a cohort with failed images, unless asked. In an export they would pass for images without objects."""
    if not cohort.finished:
        raise InputError(f"no image of the cohort in {cohort.folder} has finished, so there is nothing to export")
    if not cohort.failed:
        return
    failed = some_names(cohort.failed)
    if not skip_failed:
        raise InputError(
            f"{len(cohort.failed):,} of the {len(cohort.rows):,} images in {cohort.folder} failed, and an export would "
            f"not show that they are absent: {failed}. Mend the errors in {names.IMAGES_TABLE} and run the cohort "
            "again, or export the others with skip_failed (--skip-failed)."
        )
    warnings.warn(f"These images failed, and are left out of the export: {failed}.", CascadeWarning, stacklevel=3)


def _write(export: _Export) -> Path:
    with wrap_errors(f"{export.target} cannot be written"), atomic_output(export.target) as temporary:
        export.write(temporary)
    return export.target


def _prepare(
    result: Result, to: str, path: str | os.PathLike[str], options: dict[str, Any], overwrite: bool
) -> _Export:
    chosen = _FORMATS[to]
    if chosen.max_objects and result.count > chosen.max_objects:
        raise InputError(
            f"the run has {result.count:,} objects, past the limit of {chosen.max_objects:,} for {to}. "
            "Run it on a region."
        )
    columns = _checked_columns(result)
    kind = VIEWER_EXPORT if to == "neuroglancer" else file_export(columns)
    target = check_output(path, kind, result.inputs, overwrite)
    if chosen.needs_suffix and target.suffix.lower() not in chosen.suffixes:
        endings = " or ".join(chosen.suffixes)
        raise InputError(f"the output is {target.name}, but {to} opens only a file whose name ends in {endings}")
    _require_text(target)
    writer = getattr(import_module(f"{__package__}.{chosen.module}"), chosen.function)
    return _Export(target, partial(writer, result, **options))


def _prepare_cohort_table(cohort: Cohort, path: str | os.PathLike[str], overwrite: bool) -> _Export:
    from cascade_dask.export.tables import write_cohort_csv

    target = check_output(path, file_export(_checked_columns(cohort)), cohort.inputs, overwrite)
    _require_text(target)
    return _Export(target, partial(write_cohort_csv, cohort))


def _prepare_each_image(
    cohort: Cohort, to: str, folder: Path, options: dict[str, Any], overwrite: bool
) -> list[_Export]:
    suffixes = _FORMATS[to].suffixes
    if folder.suffix and folder.suffix.lower() in suffixes:
        raise InputError(f"the output is {folder.name}, but a cohort needs a folder, for one {to} export an image")
    exports = []
    for name, result in cohort.results():
        own_options = dict(options)
        if "url" in options:
            own_options["url"] = f"{options['url'].rstrip('/')}/{quote(name)}"
        exports.append(_prepare(result, to, folder / f"{name}{suffixes[0]}", own_options, overwrite))
    return exports


def _checked_columns(output: Result | Cohort) -> list[str]:
    """The columns of the table of objects, once it is known to have all its rows."""
    check_table(output.folder, names.OBJECTS, output.count)
    return list(read_schema(output.folder, part_names(output.folder, names.OBJECTS)[0]).names)


def _require_text(target: Path) -> None:
    if target.suffix.lower() in _BINARY_SUFFIXES:
        raise InputError(
            f"the output is {target.name}, but exports are plain text. Excel opens a name that ends in .csv."
        )
