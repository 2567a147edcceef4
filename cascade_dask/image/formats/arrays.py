"""Arrays in memory, dask arrays, and files of uncompressed voxels."""

import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array, array_digest
from cascade_dask.image.formats.dask_chunks import computed_chunks
from cascade_dask.image.formats.layout import Layout, StoredLevel, axis_letters
from cascade_dask.image.formats.stored import Chunked, Stored, unpacked
from cascade_dask.storage.location import Location

IN_MEMORY = "<array>"

_RANGE_BYTES = 2**16
_KEPT_CHUNK_BYTES = 2**23


@dataclass(eq=False)
class Sliced(Stored):
    """Anything that slices like a NumPy array."""

    array: Any

    def read(self, box: Box) -> Array:
        return _part(self.array, box)

    def digest(self) -> str:
        return array_digest(self.array)

    def on_disk(self, path: str) -> Stored:
        if not isinstance(self.array, np.ndarray) or self.array.nbytes < 2**22:
            return self
        with wrap_errors(f"the array cannot be shared with the workers through {path}; set TMPDIR to a roomier disk"):
            self.array.tofile(path)
        return Mapped(self.shape, self.dtype, self.chunks, self.fill, path, 0)


@dataclass(eq=False)
class Lazy(Chunked):
    """A dask array of small chunks, which are kept for the neighbours' halos."""

    array: Any

    def fetch(self, indices: list[Shape]) -> list[Array | None]:
        boxes = list(map(self.chunk_box, indices))
        whole = Box.between(np.min([box.lo for box in boxes], axis=0), np.max([box.hi for box in boxes], axis=0))
        voxels = _part(self.array, whole)
        return [voxels[box.within(whole)].copy() for box in boxes]

    def read_many(self, boxes: Sequence[Box]) -> list[Array]:
        return [_part(self.array, box) for box in boxes]

    def digest(self) -> str:
        return array_digest(self.array)


def _part(array: Any, box: Box) -> Array:
    part = array[box.slices]
    # This already runs in a task, which must not wait for other tasks.
    return np.asarray(part.compute(scheduler="synchronous") if hasattr(part, "dask") else part)


@dataclass(eq=False)
class Mapped(Stored):
    """Uncompressed voxels in a local file."""

    path: str
    offset: int

    def read(self, box: Box) -> Array:
        # Mapped anew each time, so that pages already read do not count as the worker's memory.
        mapped = np.memmap(self.path, self.dtype, "r", self.offset, self.shape)
        return np.array(mapped[box.slices])


@dataclass(eq=False)
class Ranged(Chunked):
    """Uncompressed voxels in C order on a server. A chunk is a run of rows."""

    offset: int

    def fetch(self, indices: list[Shape]) -> list[Array | None]:
        boxes, size = list(map(self.chunk_box, indices)), self.dtype.itemsize
        spans = [(self.offset + int(np.ravel_multi_index(b.lo, self.shape)) * size, b.size * size) for b in boxes]
        parts = zip(self.location.parts(spans), boxes, strict=True)
        return [unpacked(data, self.dtype, box.shape, self.location) for data, box in parts]


@dataclass(eq=False)
class _Reversed(Stored):
    array: Stored

    def read(self, box: Box) -> Array:
        return self.array.read(Box(box.lo[::-1], box.hi[::-1])).T


def uncompressed(location: Location, shape: Shape, dtype: np.dtype[Any], offset: int) -> Stored:
    """Voxels that lie one after the other, in C order, from `offset` of a file."""
    if location.is_local:
        return Mapped(shape, dtype, (1,) * len(shape), 0, location.url, offset)
    rows = (_RANGE_BYTES // (math.prod(shape[axis + 1 :]) * dtype.itemsize) for axis in range(len(shape)))
    return Ranged(
        shape, dtype, tuple(max(min(n, most), 1) for n, most in zip(shape, rows, strict=True)), 0, location, offset
    )


def in_memory(array: Any, location: str = IN_MEMORY) -> Layout:
    if _is_a(array, "h5py", "Dataset"):
        from cascade_dask.image.formats.hdf5 import open_dataset

        with wrap_errors(f"{array} cannot be read"):
            return open_dataset(array) or in_memory(array[()])
    axes = None
    paths = _files_behind(array)
    if not all(hasattr(array, name) for name in ("shape", "dtype", "__getitem__")):
        raise InputError(f"the image is a {type(array).__name__}, but must be a path, a URL or an array")
    if np.ma.is_masked(array):
        raise InputError("the image is a masked array. Pass its .filled(0), or use a mask gate.")
    if hasattr(array, "dims") and hasattr(array, "coords"):  # xarray
        array, axes = array.data, axis_letters(array.dims)
    elif _is_a(array, "zarr", "Array"):
        axes = axis_letters(getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS"))
    if hasattr(array, "dask"):
        if np.isnan(array.shape).any():
            raise InputError("the dask array has unknown chunk sizes; call .compute_chunk_sizes() on it")
        if "distributed" in sys.modules and sys.modules["distributed"].futures_of(array):
            raise InputError("the dask array is persisted on a cluster; pass the array from before .persist()")
    elif not isinstance(array.dtype, np.dtype):  # A torch tensor, for one.
        array = np.asarray(array)
    shape = tuple(map(int, array.shape))
    chunks = computed_chunks(array) if hasattr(array, "dask") else getattr(array, "chunks", None) or (1,) * len(shape)
    fields = shape, array.dtype, tuple(max(int(n), 1) for n in chunks), 0
    is_lazy = hasattr(array, "dask") and math.prod(chunks) * array.dtype.itemsize <= _KEPT_CHUNK_BYTES
    stored = Lazy(*fields, Location(location, {}), array) if is_lazy else Sliced(*fields, array)
    return Layout(location, [StoredLevel(stored)], axes, paths=tuple(paths))


def _is_a(item: Any, module: str, name: str) -> bool:
    """Whether `item` is of a library's class, without loading that library."""
    return module in sys.modules and isinstance(item, getattr(sys.modules[module], name))


def _files_behind(array: Any) -> list[str]:
    """The files and folders that an array reads from, as far as it shows them."""
    if isinstance(array, np.memmap) and array.filename:
        return [os.fspath(array.filename)]
    if isinstance(array, np.ndarray):
        return [] if array.base is None else _files_behind(array.base)
    if _is_a(array, "zarr", "Array"):
        if _is_a(array.store, "zarr.storage", "LocalStore"):
            return [os.path.abspath(array.store.root / array.path)]
        return [os.path.abspath(array.store.path)] if _is_a(array.store, "zarr.storage", "ZipStore") else []
    if _is_a(array, "cascade_dask.image.lazy", "_Window"):
        return list(array.paths)
    if _is_a(array, "xarray", "DataArray"):
        return _files_behind(array.data)
    if _is_a(array, "dask.array", "Array"):
        # `from_array` and `from_zarr` keep what they wrap in a layer of its own.
        layers = [layer for name, layer in array.dask.layers.items() if name.startswith("original-")]
        return [path for layer in layers for source in layer.values() for path in _files_behind(source)]
    return []


def open_npy(location: Location) -> Layout:
    """Only the header is parsed, so an array of pickled objects is refused unread."""
    with location.open() as file:
        major, _ = np.lib.format.read_magic(file)
        header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = header(file)
        offset, length = file.tell(), file.seek(0, 2)
    if dtype.kind not in "biuf" or not math.prod(shape):
        raise InputError(f"{location} has shape {shape} and type {dtype}, but must hold real numbers")
    if length < (needed := offset + math.prod(shape) * dtype.itemsize):
        raise InputError(f"{location} is truncated: it has {length:,} bytes, but needs {needed:,}")
    stored = uncompressed(location, shape[::-1] if fortran else shape, dtype, offset)
    return Layout(
        str(location), [StoredLevel(_Reversed(shape, dtype, stored.chunks[::-1], 0, stored) if fortran else stored)]
    )
