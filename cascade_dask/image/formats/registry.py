"""Tells which format a path or URL holds. A format's module, and its library, load only when it is met."""

import dataclasses
import os
import re
from collections.abc import Callable
from typing import Any
from xml.etree import ElementTree

from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.image.formats import arrays, foreign, planes
from cascade_dask.image.formats.layout import Layout, Series, pick_series
from cascade_dask.image.formats.micro_manager import NDTIFF_INDEX
from cascade_dask.storage.location import Location

_ZARR, _N5, _PRECOMPUTED = ("zarr.json", ".zattrs", ".zarray", ".zgroup"), "attributes.json", "info"
_KINDS = {
    "tiff": (
        (*planes.TIFFS, ".btf", ".tf2", ".tf8", ".svs", ".qptiff", ".ptif", ".ndpi", ".lsm", ".stk"),
        (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    ),
    "picture": (planes.PICTURES, (b"\x89PNG", b"\xff\xd8\xff", b"\0\0\0\x0cjP")),
    "hdf5": ((".ims", ".h5", ".hdf5", ".hdf"), (b"\x89HDF",)),
    "npy": ((".npy",), (b"\x93NUMPY",)),
    "xml": ((".xml", ".ome"), ()),
}
_KNOWN = (
    "OME-Zarr or Zarr, N5, a precomputed volume, TIFF, SVS, NDPI, LSM, Imaris, BigDataViewer, HDF5, .npy, PNG, JPEG, "
    "or a folder of planes"
)
_INSIDE_HDF5 = re.compile(r"(.+\.(?:h5|hdf5|hdf|ims))/(.+)", re.IGNORECASE)


def open_layout(path: Any, series: Series, options: dict[str, Any], marked: bool) -> Layout:
    """The layout of a path, a URL or an array. If `marked`, a palette's indices are read and not its colours."""
    if not isinstance(path, str | os.PathLike):
        return arrays.in_memory(path)
    if (inside := _INSIDE_HDF5.fullmatch(os.fspath(path))) and os.path.isfile(os.path.expanduser(inside[1])):
        path, series = inside[1], f"/{inside[2]}"
    if not os.fspath(path).startswith(("bossdb://", "boss://")):
        return _logged_in(Location.of(path, options), lambda location: _any_format(location, series, marked))
    from cascade_dask.image.formats.boss import open_boss

    with wrap_errors(f"{path} cannot be opened"):
        found = open_boss(os.fspath(path), options)
    if isinstance(found, Layout):
        return found
    first = found.first

    def volume(location: Location) -> Layout:
        from cascade_dask.image.formats.precomputed import open_precomputed

        if not (files := location.documents(_PRECOMPUTED)):
            raise InputError(f"{path} is said to be stored at {location}, which holds no precomputed volume")
        return open_precomputed(location, files[_PRECOMPUTED], first)

    return dataclasses.replace(_logged_in(found.volume, volume), location=found.name)


def _logged_in(location: Location, action: Callable[[Location], Layout]) -> Layout:
    """The layout keeps the credentials that worked, so workers do not search again."""
    with wrap_errors(f"{location} cannot be opened"):
        for attempt in location.logins():
            try:
                return action(attempt)
            except PermissionError as error:
                if location.is_local:
                    raise
                refusal = error
    raise InputError(
        f"{location} cannot be opened: {refusal}. "
        "Check the address, or give credentials in storage_options (--storage)."
    )


def _any_format(location: Location, series: Series, marked: bool) -> Layout:
    foreign.refuse_by_name(location)
    if os.path.basename(str(location)) == NDTIFF_INDEX:
        location = location.beside(".")
    if location.is_local and os.path.isdir(location.url):
        return _folder(location, series, marked) or _unknown(location)
    kind = next((kind for kind, (suffixes, _) in _KINDS.items() if location.suffix in suffixes), None)
    if kind is None and not location.is_local and (layout := _folder(location, series, marked)):
        return layout
    if kind is None:
        try:
            start = location.up_to(0, foreign.MARKED_BYTES)[0]
        except (FileNotFoundError, InputError):
            raise InputError(f"{location} does not exist, or is not one of: {_KNOWN}") from None
        foreign.refuse_by_content(location, start)
        kind = next((kind for kind, (_, marks) in _KINDS.items() if start.startswith(marks)), None)
    if kind == "tiff":
        from cascade_dask.image.formats.tiff import open_tiff

        return open_tiff(location, series, marked)
    if kind == "hdf5":
        from cascade_dask.image.formats.hdf5 import open_hdf5

        return open_hdf5(location, series)
    if kind == "xml":
        return _described(location, series, marked)
    pick_series(location, [""], series)
    if kind == "picture":
        from cascade_dask.image.formats.pictures import open_picture

        return open_picture(location, marked)[0]
    return arrays.open_npy(location) if kind == "npy" else _unknown(location)


def _described(location: Location, series: Series, marked: bool) -> Layout:
    """The image that an XML file describes."""
    if (xml := location.content()) is None:
        raise InputError(f"{location} does not exist")
    root = ElementTree.fromstring(xml)
    if root.tag == "SpimData":
        from cascade_dask.image.formats.big_data_viewer import open_xml

        return open_xml(location, root, series)
    if root.tag.rpartition("}")[2] == "OME":
        from cascade_dask.image.formats.ome_tiff import OmeMetadata
        from cascade_dask.image.formats.tiff import open_ome

        return open_ome(OmeMetadata(location, xml, is_companion=True), series, marked)
    return _unknown(location)


def _folder(location: Location, series: Series, marked: bool) -> Layout | None:
    refusal = None
    try:
        files = location.documents(*_ZARR, _N5, _PRECOMPUTED)
    except PermissionError as error:  # An N5 group may have no file of its own.
        files, refusal = {}, error
    if zarr := {name: files[name] for name in _ZARR if name in files}:
        from cascade_dask.image.formats.ome_zarr import open_zarr

        return open_zarr(location, zarr, series)
    if _PRECOMPUTED in files:
        from cascade_dask.image.formats.precomputed import open_precomputed

        pick_series(location, [""], series)
        return open_precomputed(location, files[_PRECOMPUTED])
    if files or (location / "s0").documents(_N5) or any(part.endswith(".n5") for part in str(location).split("/")):
        from cascade_dask.image.formats.n5 import open_n5

        return open_n5(location, files.get(_N5, {}), series)
    names = location.names()
    found = planes.plane_names(names)
    if found and NDTIFF_INDEX in names:
        return _any_format(location / found[0], series, marked)
    # A picture or two beside a microscope's own file is its preview. Hamamatsu's VMS lies in several JPEGs.
    if len(found) < 3 or any(name.lower().endswith(".vms") for name in names):
        foreign.refuse_folder(location, names)
    if found:
        return planes.open_planes(location, found, series, marked)
    if names:
        raise InputError(
            f"{location} is not an image, but holds {', '.join(names[:20])}{', …' * (len(names) > 20)}. "
            f"Give the path of one of: {_KNOWN}"
        )
    if refusal:
        raise refusal
    return None


def _unknown(location: Location) -> Layout:
    raise InputError(f"{location} is not an image that can be read. It must be one of: {_KNOWN}")
