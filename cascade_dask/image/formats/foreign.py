"""Formats that cannot be read, known so that none of their previews is taken for the image."""

import os
from typing import NamedTuple, NoReturn

from cascade_dask.errors import InputError
from cascade_dask.storage.location import Location


class _Format(NamedTuple):
    name: str
    endings: tuple[str, ...]
    marks: tuple[tuple[int, bytes], ...] = ()
    """Offsets, and the bytes that a file has there."""
    converter: str = "bioformats2raw"


_MRXS = _Format("a 3DHISTECH slide (MRXS)", (".mrxs", "slidedat.ini"), converter="OpenSlide or libvips")
_VSI = _Format("an Olympus slide (VSI)", (".vsi", ".ets"), ((0, b"SIS\0"),))
_FORMATS = (
    _MRXS,
    _VSI,
    _Format("a Zeiss CZI file", (".czi",), ((0, b"ZISRAWFILE"),)),
    _Format("a Nikon ND2 file", (".nd2",), ((0, b"\xda\xce\xbe\x0a"),)),
    _Format("a Leica LIF file", (".lif", ".lof", ".xlef")),
    _Format("a DICOM file", (".dcm", ".dicom"), ((128, b"DICM"),)),
    _Format("an MRC file", (".mrc", ".mrcs", ".map", ".rec", ".mrc.gz", ".map.gz"), ((208, b"MAP "),)),
    _Format("a NIfTI file", (".nii", ".nii.gz"), ((344, b"n+1\0"), (344, b"ni1\0"))),
    _Format("a Hamamatsu slide in several files", (".vms", ".vmu", ".ndpis")),
    _Format("an Olympus FluoView file", (".oib", ".oif", ".oir")),
)

MARKED_BYTES = 348
"""How much of a file's start holds the marks of all formats."""


def refuse_by_name(location: Location) -> None:
    """Refuse a file of such a format, and a file or folder inside one of their data sets."""
    if not (location.is_local and os.path.isdir(location.url)) and (found := _by_name(str(location))):
        _refuse(f"{location} is", found)
    if not location.is_local:
        return
    # A VSI file keeps its planes in _NAME_/stackN/, and an MRXS file its tiles in NAME/.
    folder = location.url
    for _ in range(3):
        parent, name = os.path.split(folder)
        if name.startswith("_") and os.path.isfile(os.path.join(parent, f"{name[1:-1]}.vsi")):
            _refuse(f"{location} is part of", _VSI)
        if os.path.isfile(os.path.join(folder, "Slidedat.ini")):
            _refuse(f"{location} is part of", _MRXS)
        folder = parent


def refuse_by_content(location: Location, start: bytes) -> None:
    for found in _FORMATS:
        if any(start.startswith(mark, offset) for offset, mark in found.marks):
            _refuse(f"{location} is", found)


def refuse_folder(folder: Location, names: list[str]) -> None:
    """Refuse a folder if any of `names` is of such a format."""
    for name in names:
        if found := _by_name(name):
            _refuse(f"{folder} holds {name}, which is", found)


def _by_name(name: str) -> _Format | None:
    return next((found for found in _FORMATS if name.lower().endswith(found.endings)), None)


def _refuse(subject: str, found: _Format) -> NoReturn:
    raise InputError(
        f"{subject} {found.name}, a format that cannot be read. "
        f"Convert it to OME-Zarr or a pyramidal TIFF, for example with {found.converter}."
    )
