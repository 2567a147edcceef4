"""Formats that cannot be read. They are recognised so that none of their previews is taken for the image.

A format that is registered or installed for the same files is tried first.
"""

import os
from collections.abc import Sequence
from typing import NoReturn

from cascade_dask.errors import InputError
from cascade_dask.image.formats.protocol import Format, OpenRequest, Signature
from cascade_dask.storage.location import Location

MOST_PREVIEWS = 2
"""Up to this many pictures beside a microscope's own file are its previews. More are taken for exported planes."""

_MRXS = "a 3DHISTECH slide (MRXS)"
_VSI = "an Olympus slide (VSI)"
# A VSI file keeps its planes in _NAME_/stackN/, so a plane is the third step down from the data set's folder.
_DATA_SET_DEPTH = 3


def _refuse(subject: str, name: str) -> NoReturn:
    converter = "OpenSlide or libvips" if name == _MRXS else "bioformats2raw"
    raise InputError(
        f"{subject} {name}, a format that cannot be read. "
        f"Convert it to OME-Zarr or a pyramidal TIFF, for example with {converter}."
    )


def _unreadable(name: str, suffixes: Sequence[str], signatures: Sequence[Signature] = ()) -> Format:
    def refuse(request: OpenRequest) -> NoReturn:
        _refuse(f"{request.location} is", name)

    return Format(name, refuse, suffixes=suffixes, signatures=signatures)


FORMATS = (
    _unreadable(_MRXS, [".mrxs", "slidedat.ini"]),
    _unreadable(_VSI, [".vsi", ".ets"], [b"SIS\0"]),
    _unreadable("a Zeiss CZI file", [".czi"], [b"ZISRAWFILE"]),
    _unreadable("a Nikon ND2 file", [".nd2"], [b"\xda\xce\xbe\x0a"]),
    _unreadable("a Leica LIF file", [".lif", ".lof", ".xlef"]),
    _unreadable("a DICOM file", [".dcm", ".dicom"], [(128, b"DICM")]),
    _unreadable("an MRC file", [".mrc", ".mrcs", ".map", ".rec", ".mrc.gz", ".map.gz"], [(208, b"MAP ")]),
    _unreadable("a NIfTI file", [".nii", ".nii.gz"], [(344, b"n+1\0"), (344, b"ni1\0")]),
    _unreadable("a Hamamatsu slide in several files", [".vms", ".vmu", ".ndpis"]),
    _unreadable("an Olympus FluoView file", [".oib", ".oif", ".oir"]),
)


def refuse_by_name(file: Location) -> None:
    """Refuse a file that has the suffix of one of these formats."""
    for format in FORMATS:
        if format.matches_name(str(file)):
            _refuse(f"{file} is", format.name)


def refuse_parts(location: Location) -> None:
    """Refuse a file or folder on a disk that lies inside a VSI or an MRXS data set."""
    if not location.is_local:
        return
    folder = location.url
    for _ in range(_DATA_SET_DEPTH):
        parent, name = os.path.split(folder)
        if name.startswith("_") and os.path.isfile(os.path.join(parent, f"{name[1:-1]}.vsi")):
            _refuse(f"{location} is part of", _VSI)
        if os.path.isfile(os.path.join(folder, "Slidedat.ini")):
            _refuse(f"{location} is part of", _MRXS)
        folder = parent


def refuse_previews(folder: Location, names: list[str], pictures: int) -> None:
    """Refuse a folder whose `pictures`, if it has any, belong to a file of one of these formats among its `names`."""
    is_vms = any(name.lower().endswith(".vms") for name in names)  # Its tiles are many JPEGs.
    if pictures > MOST_PREVIEWS and not is_vms:
        return
    for name in names:
        for format in FORMATS:
            if format.matches_name(name):
                _refuse(f"{folder} holds {name}, which is", format.name)
