"""The formats that come with the package. A format's reader, and its library, load only when it is met."""

import dataclasses
import os
import re
from xml.etree import ElementTree

from cascade_dask.errors import InputError
from cascade_dask.image.formats import planes, unreadable
from cascade_dask.image.formats.logins import open_with_login
from cascade_dask.image.formats.npy import open_npy
from cascade_dask.image.formats.protocol import N5_DOCUMENT, PRECOMPUTED_DOCUMENT, ZARR_DOCUMENTS, Format, OpenRequest
from cascade_dask.image.formats.stored_image import Series, StoredImage
from cascade_dask.image.formats.tiff.micro_manager import NDTIFF_INDEX
from cascade_dask.storage.location import Location

_INSIDE_HDF5 = re.compile(r"(.+\.(?:h5|hdf5|hdf|ims))/(.+)", re.IGNORECASE)


def split_hdf5_path(path: str, series: Series) -> tuple[str, Series]:
    """The file and the series that `file.h5/path/to/dataset` means. Any other path is left as it is."""
    inside = _INSIDE_HDF5.fullmatch(path)
    if inside and os.path.isfile(os.path.expanduser(inside[1])):
        return inside[1], f"/{inside[2]}"
    return path, series


def _is_zarr(request: OpenRequest) -> bool:
    return any(name in request.documents for name in ZARR_DOCUMENTS)


def _open_zarr(request: OpenRequest) -> StoredImage:
    from cascade_dask.image.formats.ome_zarr import open_zarr

    documents = {name: request.documents[name] for name in ZARR_DOCUMENTS if name in request.documents}
    return open_zarr(request.location, documents, request.series)


def _is_precomputed(request: OpenRequest) -> bool:
    return PRECOMPUTED_DOCUMENT in request.documents


def _open_precomputed(request: OpenRequest) -> StoredImage:
    from cascade_dask.image.formats.precomputed import open_precomputed

    return open_precomputed(request.location, request.documents[PRECOMPUTED_DOCUMENT])


def _is_n5(request: OpenRequest) -> bool:
    """Whether the folder is an N5 array or group. A group need not have a file of its own."""
    if N5_DOCUMENT in request.documents or (request.location / "s0").documents(N5_DOCUMENT):
        return True
    return any(part.endswith(".n5") for part in str(request.location).split("/"))


def _open_n5(request: OpenRequest) -> StoredImage:
    from cascade_dask.image.formats.n5 import open_n5

    return open_n5(request.location, request.documents.get(N5_DOCUMENT, {}), request.series)


def _open_boss(request: OpenRequest) -> StoredImage:
    from cascade_dask.image.formats.boss import open_boss

    channel = open_boss(request.location.url, request.location.options)
    if isinstance(channel, StoredImage):
        return channel

    def open_volume(location: Location) -> StoredImage:
        from cascade_dask.image.formats.precomputed import open_precomputed

        info = location.documents(PRECOMPUTED_DOCUMENT).get(PRECOMPUTED_DOCUMENT)
        if info is None:
            raise InputError(f"{channel.name} is said to be stored at {location}, which holds no precomputed volume")
        return open_precomputed(location, info, channel.first)

    return dataclasses.replace(open_with_login(channel.volume, open_volume), location=channel.name)


def _open_tiff(request: OpenRequest) -> StoredImage:
    from cascade_dask.image.formats.tiff.reader import open_tiff

    return open_tiff(request.location, request.series, request.marked)


def _is_ndtiff(request: OpenRequest) -> bool:
    return NDTIFF_INDEX in request.names


def _open_ndtiff(request: OpenRequest) -> StoredImage | None:
    """An NDTiff data set, from its index or its folder. tifffile finds all of it from the first TIFF."""
    if os.path.basename(str(request.location)) == NDTIFF_INDEX:
        request = dataclasses.replace(request, location=request.location.beside("."))
    tiffs = [name for name in request.names if name.lower().endswith(planes.TIFFS)]
    if not tiffs:
        return None
    return _open_tiff(dataclasses.replace(request, location=request.location / tiffs[0]))


def _open_hdf5(request: OpenRequest) -> StoredImage:
    from cascade_dask.image.formats.hdf5.reader import open_hdf5

    return open_hdf5(request.location, request.series)


def _open_xml(request: OpenRequest) -> StoredImage | None:
    """The image that BigDataViewer's XML file, or the companion file of an OME-TIFF, describes."""
    location = request.location
    if (xml := location.content()) is None:
        raise InputError(f"{location} does not exist")
    root = ElementTree.fromstring(xml)
    if root.tag == "SpimData":
        from cascade_dask.image.formats.hdf5.big_data_viewer import open_xml

        return open_xml(location, root, request.series)
    if root.tag.rpartition("}")[2] == "OME":
        from cascade_dask.image.formats.tiff.ome import OmeMetadata
        from cascade_dask.image.formats.tiff.reader import open_ome

        return open_ome(OmeMetadata.parse(location, xml, is_companion=True), request.series, request.marked)
    return None


def _open_picture(request: OpenRequest) -> StoredImage:
    from cascade_dask.image.formats.pictures import open_picture

    image, _ = open_picture(request.location, request.marked)
    return image


def _open_planes(request: OpenRequest) -> StoredImage | None:
    names = planes.plane_names(request.names)
    unreadable.refuse_previews(request.location, request.names, len(names))
    return planes.open_planes(request.location, names, request.series, request.marked) if names else None


BUILT_IN = (
    Format("OME-Zarr or Zarr", _open_zarr, is_own_folder=_is_zarr, has_series=True),
    Format("a precomputed volume", _open_precomputed, is_own_folder=_is_precomputed),
    Format("N5", _open_n5, is_own_folder=_is_n5, has_series=True),
    Format("BossDB", _open_boss, schemes=("bossdb", "boss")),
    Format(
        "TIFF, SVS, NDPI, LSM",
        _open_tiff,
        suffixes=(*planes.TIFFS, ".btf", ".tf2", ".tf8", ".svs", ".qptiff", ".ptif", ".ndpi", ".lsm", ".stk"),
        signatures=(b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
        has_series=True,
    ),
    Format("NDTiff", _open_ndtiff, suffixes=(f"/{NDTIFF_INDEX}",), is_own_folder=_is_ndtiff, has_series=True),
    Format(
        "Imaris, BigDataViewer, HDF5",
        _open_hdf5,
        suffixes=(".ims", ".h5", ".hdf5", ".hdf"),
        signatures=(b"\x89HDF",),
        has_series=True,
    ),
    Format("BigDataViewer's or OME's XML", _open_xml, suffixes=(".xml", ".ome"), has_series=True),
    Format(".npy", open_npy, suffixes=(".npy",), signatures=(b"\x93NUMPY",)),
    Format(
        "PNG, JPEG", _open_picture, suffixes=planes.PICTURES, signatures=(b"\x89PNG", b"\xff\xd8\xff", b"\0\0\0\x0cjP")
    ),
)

PLANES = Format("a folder of planes", _open_planes, is_own_folder=lambda request: bool(request.names), has_series=True)
"""Tried after all others, since the folders of many formats hold pictures too."""
