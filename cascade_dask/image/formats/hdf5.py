"""Imaris files, and plain HDF5 datasets."""

import json
import os
from typing import Any

import h5py
import numpy as np

from cascade_dask.errors import InputError
from cascade_dask.geometry import Shape
from cascade_dask.image.formats import big_data_viewer
from cascade_dask.image.formats.arrays import uncompressed
from cascade_dask.image.formats.hdf5_arrays import Datasets, chunks_of
from cascade_dask.image.formats.hdf5_files import Files
from cascade_dask.image.formats.layout import Layout, Series, StoredLevel, axis_letters, pick_series, well_formed
from cascade_dask.image.formats.stored import Stored
from cascade_dask.storage.location import Location


def open_hdf5(location: Location, series: Series) -> Layout:
    with Files() as files, well_formed(location):
        file = files.root(location).item
        path = series.strip("/") if isinstance(series, str) and not series.isdecimal() else None
        if path and (found := files.find(location, path)) and isinstance(found.item, h5py.Dataset):
            return _plain(location, files, path)
        if files.find(location, "DataSet/ResolutionLevel 0"):
            names = [name for name in file if name.startswith("DataSet")]
            images = [name for name in names if files.find(location, f"{name}/ResolutionLevel 0")]
            return _imaris(location, files, images[pick_series(location, images, series)])
        if big_data_viewer.is_big_data_viewer(file):
            return big_data_viewer.open_views(location, files, series)
        paths: list[str] = []
        file.visititems(lambda name, item: paths.append(name) if _is_image(item) else None)
        if not paths:
            raise InputError(f"{location} holds no dataset of numbers with two axes or more")
        return _plain(location, files, paths[pick_series(location, paths, series)])


def open_dataset(dataset: Any) -> Layout | None:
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


def _is_image(item: Any) -> bool:
    return isinstance(item, h5py.Dataset) and item.ndim > 1 and item.dtype.kind in "biuf"


def _plain(location: Location, files: Files, path: str) -> Layout:
    dataset, home, _ = files.dataset(location, path)
    dtype = big_data_viewer.meant_dtype(files.root(location).item, path, dataset.dtype)
    array: Stored
    offset = dataset.id.get_offset() if dataset.id.get_storage_size() else None
    if offset is not None:
        array = uncompressed(home, dataset.shape, dtype, offset)
    else:
        chunks = chunks_of(dataset.shape, dataset.chunks)
        array = Datasets(dataset.shape, dtype, chunks, dataset.fillvalue, location, {(): path})
    # ilastik and vigra write `axistags`; Fiji's HDF5 plugin writes `element_size_um` for z, y, x.
    tags = dataset.attrs.get("axistags")
    names = [axis["key"] for axis in json.loads(tags)["axes"]] if tags else [axis.label for axis in dataset.dims]
    sizes = dict(zip("xyz", np.ravel(dataset.attrs.get("element_size_um", [])).tolist()[::-1], strict=False))
    levels = [StoredLevel(array)]
    return Layout(f"{location}/{path}", levels, axis_letters(names), paths=tuple(files.paths), sizes_um=sizes)


def _text(item: Any, name: str) -> str:
    """Imaris writes an attribute as an array of single characters, sometimes with a NUL at the end."""
    value = item.attrs.get(name, "") if item is not None else ""
    return (value if isinstance(value, str) else np.asarray(value).tobytes().decode(errors="replace")).strip("\0 ")


def _imaris(location: Location, files: Files, name: str) -> Layout:
    def item(path: str) -> Any:
        found = files.find(location, path)
        return None if found is None else found.item

    info = name.replace("DataSet", "DataSetInfo")
    about = item(f"{info}/Image")
    counts = len(item(f"{name}/ResolutionLevel 0")), len(item(f"{name}/ResolutionLevel 0/TimePoint 0"))
    arrays = []
    for level in range(len(item(name))):
        groups = {(t, c): f"{name}/ResolutionLevel {level}/TimePoint {t}/Channel {c}" for t, c in np.ndindex(counts)}
        paths: dict[Shape, str] = {index: f"{group}/Data" for index, group in groups.items()}
        channel, data = item(groups[0, 0]), files.dataset(location, paths[0, 0]).item
        if location.is_local:  # Each may link to a file of its own. On a server that takes too many requests to see.
            for path in paths.values():
                files.dataset(location, path)
        # The data is padded to whole chunks.
        shape = tuple(int(_text(channel, f"ImageSize{axis}") or n) for axis, n in zip("ZYX", data.shape, strict=True))
        if any(a > b for a, b in zip(shape, data.shape, strict=True)):
            raise InputError(f"level {level} of {location} states the size {shape}, but holds only {data.shape}")
        chunks = (1, 1, *(data.chunks or (1, *data.shape[1:])))
        arrays.append(Datasets((*counts, *shape), data.dtype, chunks, 0, location, paths))
    lo, hi = (np.array([float(_text(about, f"Ext{end}{axis}") or 0) for axis in (2, 1, 0)]) for end in ("Min", "Max"))
    size = (hi - lo) / arrays[0].shape[2:]
    known = size > 0
    size = np.where(known, size, 1)
    base = StoredLevel(arrays[0], (1.0, 1.0, *size.tolist()), (0.0, 0.0, *(lo + size / 2).tolist()))
    units = (None, None, *(_text(about, "Unit") or "um" if stated else None for stated in known))
    names = tuple(_text(item(f"{info}/Channel {c}"), "Name") or str(c) for c in range(counts[1]))
    return Layout(str(location), [base, *map(StoredLevel, arrays[1:])], "tczyx", units, names, tuple(files.paths))
