"""Opens an HDF5 file: as Imaris or BigDataViewer if it is one of theirs, and otherwise one of its datasets."""

import json
import os
from typing import Any

import h5py
import numpy as np

from cascade_dask.errors import InputError
from cascade_dask.image.formats.hdf5 import big_data_viewer, imaris
from cascade_dask.image.formats.hdf5.arrays import Datasets, chunks_of
from cascade_dask.image.formats.hdf5.files import Hdf5Files
from cascade_dask.image.formats.stored_image import (
    Series,
    StoredImage,
    StoredLevel,
    axis_letters,
    pick_series,
    well_formed,
)
from cascade_dask.image.formats.uncompressed import uncompressed
from cascade_dask.storage.location import Location


def open_hdf5(location: Location, series: Series) -> StoredImage:
    """The image that `series` picks. It may be the path of any dataset in the file."""
    with Hdf5Files() as files, well_formed(location):
        file = files.root(location).node
        if isinstance(series, str) and not series.isdecimal():
            path = series.strip("/")
            if (found := files.find(location, path)) and isinstance(found.node, h5py.Dataset):
                return _open_plain(location, files, path)
        if imaris.is_imaris(location, files):
            return imaris.open_imaris(location, files, series)
        if big_data_viewer.is_big_data_viewer(file):
            return big_data_viewer.open_views(location, files, series)
        if not (paths := _image_paths(file)):
            raise InputError(f"{location} holds no dataset of numbers with two axes or more")
        return _open_plain(location, files, paths[pick_series(location, paths, series)])


def open_dataset(dataset: Any) -> StoredImage | None:
    """An h5py dataset, read from its file so that workers can too. None if no path leads to it."""
    if not dataset:
        raise InputError("the h5py dataset's file is closed. Open the image while it is open, or give its path.")
    file = dataset.file
    if not dataset.name or file.driver != "sec2" or not os.path.isfile(file.filename):
        return None
    # The name may be relative to a working folder that has since been left.
    if not os.path.samestat(os.fstat(file.id.get_vfd_handle()), os.stat(file.filename)):
        return None
    return open_hdf5(Location.of(file.filename, {}), dataset.name)


def _image_paths(file: Any) -> list[str]:
    """The paths of the datasets that can be images."""
    paths = []

    def visit(path: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset) and node.ndim > 1 and node.dtype.kind in "biuf":
            paths.append(path)

    file.visititems(visit)
    return paths


def _open_plain(location: Location, files: Hdf5Files, path: str) -> StoredImage:
    found = files.dataset(location, path)
    dataset = found.node
    dtype = big_data_viewer.meant_dtype(files.root(location).node, path, dataset.dtype)
    # Only a dataset without chunks has an offset.
    offset = dataset.id.get_offset() if dataset.id.get_storage_size() else None
    if offset is not None:
        array = uncompressed(found.location, dataset.shape, dtype, offset)
    else:
        chunks = chunks_of(dataset.shape, dataset.chunks)
        array = Datasets(dataset.shape, dtype, chunks, dataset.fillvalue, location, {(): path})
    # ilastik and vigra write `axistags`; Fiji's HDF5 plugin writes `element_size_um` for z, y, x.
    tags = dataset.attrs.get("axistags")
    names = [axis["key"] for axis in json.loads(tags)["axes"]] if tags else [axis.label for axis in dataset.dims]
    sizes = dict(zip("xyz", reversed(np.ravel(dataset.attrs.get("element_size_um", [])).tolist()), strict=False))
    levels = [StoredLevel(array)]
    return StoredImage(f"{location}/{path}", levels, axis_letters(names), paths=files.paths, sizes_um=sizes)
