"""Imaris files, and plain HDF5 datasets."""

import json
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import h5py
import numpy as np

from cascade_dask.errors import InputError
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array
from cascade_dask.readers.arrays import uncompressed
from cascade_dask.readers.layout import Layout, Series, StoredLevel, axis_letters, pick_series
from cascade_dask.readers.storage import Location
from cascade_dask.readers.stored import Chunked, Stored


@dataclass(eq=False)
class Datasets(Chunked):
    """Chunked datasets as one array. `path` has a `{}` for each of the `lead` axes that choose among them."""

    path: str
    lead: int

    @cached_property
    def _file(self) -> tuple[threading.Lock, Any, Any, dict[Shape, Any]]:
        import hdf5plugin  # noqa: F401  Registers LZ4 and the other filters.

        source = self.location.url if self.location.is_local else self.location.open()
        return threading.Lock(), source, h5py.File(source, "r", locking=False, rdcc_nbytes=0), {}

    def _place(self, index: Shape) -> tuple[Any, Box]:
        lock, _, file, datasets = self._file
        with lock:
            if (which := index[: self.lead]) not in datasets:
                datasets[which] = file[self.path.format(*which) if which else self.path]
        lo, hi = self.chunk_box(index)
        return datasets[which], Box(lo[self.lead :], hi[self.lead :])

    def chunk(self, index: Shape) -> Array:
        (lock, source, _, _), (dataset, box) = self._file, self._place(index)
        held = None
        if hasattr(source, "held") and dataset.chunks == self.chunks[self.lead :]:
            # h5py does one thing at a time, so the bytes are fetched beforehand, beside those of other chunks.
            with lock:
                info = dataset.id.get_chunk_info_by_coord(box.lo)
            if info.size:
                held = info.byte_offset, self.location.parts([(info.byte_offset, info.size)])[0]
        with lock:
            if held:
                source.held = held
            return np.reshape(dataset[box.slices], (1,) * self.lead + box.shape)

    def fetch(self, indices: list[Shape]) -> list[Array | None]:
        return list(map(self.chunk, indices)) if self.location.is_local else super().fetch(indices)

    def exists(self, boxes: Sequence[Box]) -> list[bool]:
        def found(index: Shape) -> bool:
            dataset, box = self._place(index)
            with self._file[0]:
                return dataset.chunks is None or bool(dataset.id.get_chunk_info_by_coord(box.lo).size)

        return self.chunk_by_chunk(boxes, lambda indices: list(map(found, indices)))


def open_hdf5(location: Location, series: Series) -> Layout:
    with (
        location.open() as source,
        h5py.File(location.url if location.is_local else source, "r", locking=False) as file,
    ):
        if "DataSet/ResolutionLevel 0" in file:
            images = [name for name in file if name.startswith("DataSet") and "ResolutionLevel 0" in file[name]]
            return _imaris(location, file, images[pick_series(location, images, series)])
        path = series.strip("/") if isinstance(series, str) and not series.isdecimal() else None
        if not path or not isinstance(file.get(path), h5py.Dataset):
            found: list[str] = []
            file.visititems(lambda name, item: found.append(name) if _is_image(item) else None)
            if not found:
                raise InputError(f"{location} holds no dataset of numbers with two axes or more")
            path = found[pick_series(location, found, series)]
        return _plain(location, file[path], path)


def _is_image(item: Any) -> bool:
    return isinstance(item, h5py.Dataset) and item.ndim > 1 and item.dtype.kind in "biuf"


def _plain(location: Location, dataset: Any, path: str) -> Layout:
    # HDF5 reads the parts of a virtual dataset as its fill value where their files are missing.
    for part in dataset.virtual_sources() if dataset.is_virtual else ():
        file = os.path.join(os.path.dirname(location.url), part.file_name)
        if part.file_name != "." and not (location.is_local and os.path.isfile(file)):
            raise InputError(f"{path} of {location} is a virtual dataset, and its part {part.file_name} is not at hand")
    array: Stored
    offset = dataset.id.get_offset() if dataset.id.get_storage_size() else None
    linked = dataset.file != dataset.parent.file or (location.is_local and dataset.file.filename != location.url)
    if offset is not None and not linked:
        array = uncompressed(location, dataset.shape, dataset.dtype, offset)
    else:
        chunks = dataset.chunks or tuple(max(min(n, 64), 1) for n in dataset.shape)
        array = Datasets(dataset.shape, dataset.dtype, chunks, dataset.fillvalue, location, path, 0)
    # ilastik and vigra write `axistags`; Fiji's HDF5 plugin writes `element_size_um` for z, y, x.
    tags = dataset.attrs.get("axistags")
    names = [axis["key"] for axis in json.loads(tags)["axes"]] if tags else [axis.label for axis in dataset.dims]
    letters = axis_letters(names)
    sizes = dict(zip("xyz", np.ravel(dataset.attrs.get("element_size_um", [])).tolist()[::-1], strict=False))
    known = letters or "zyx"[-dataset.ndim :]
    if not sizes or min(sizes.values()) <= 0 or len(known) != dataset.ndim:
        return Layout(f"{location}/{path}", [StoredLevel(array)], letters, paths=(str(location),))
    level = StoredLevel(array, tuple(sizes.get(name, 1.0) for name in known))
    units = tuple("um" if name in sizes else None for name in known)
    return Layout(f"{location}/{path}", [level], letters, units, paths=(str(location),))


def _text(item: Any, name: str) -> str:
    """Imaris writes an attribute as an array of single characters, sometimes with a NUL at the end."""
    value = item.attrs.get(name, "") if item is not None else ""
    return (value if isinstance(value, str) else np.asarray(value).tobytes().decode(errors="replace")).strip("\0 ")


def _imaris(location: Location, file: Any, name: str) -> Layout:
    root, info = file[name], name.replace("DataSet", "DataSetInfo")
    about, counts = (
        file.get(f"{info}/Image"),
        (len(root["ResolutionLevel 0"]), len(root["ResolutionLevel 0/TimePoint 0"])),
    )
    arrays = []
    for level in range(len(root)):
        path = f"{name}/ResolutionLevel {level}/TimePoint {{}}/Channel {{}}"
        channel = file[path.format(0, 0)]
        data = channel["Data"]
        # The data is padded to whole chunks.
        shape = tuple(int(_text(channel, f"ImageSize{axis}") or n) for axis, n in zip("ZYX", data.shape, strict=True))
        if any(a > b for a, b in zip(shape, data.shape, strict=True)):
            raise InputError(f"level {level} of {location} states the size {shape}, but holds only {data.shape}")
        chunks = (1, 1, *(data.chunks or (1, *data.shape[1:])))
        arrays.append(Datasets((*counts, *shape), data.dtype, chunks, 0, location, f"{path}/Data", 2))
    lo, hi = (np.array([float(_text(about, f"Ext{end}{axis}") or 0) for axis in (2, 1, 0)]) for end in ("Min", "Max"))
    size = (hi - lo) / arrays[0].shape[2:]
    known = size > 0
    size = np.where(known, size, 1)
    base = StoredLevel(arrays[0], (1.0, 1.0, *size.tolist()), (0.0, 0.0, *(lo + size / 2).tolist()))
    units = (None, None, *(_text(about, "Unit") or "um" if stated else None for stated in known))
    names = tuple(_text(file.get(f"{info}/Channel {c}"), "Name") or str(c) for c in range(counts[1]))
    return Layout(str(location), [base, *map(StoredLevel, arrays[1:])], "tczyx", units, names)
