"""Arrays that are given in Python: those of NumPy, Dask, xarray, Zarr and h5py, and whatever slices like them."""

import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.geometry import Box, Shape
from cascade_dask.image.formats.dask_chunks import computed_chunks
from cascade_dask.image.formats.sliced import SlicedArray, read_box
from cascade_dask.image.formats.stored import ChunkedArray, StoredArray
from cascade_dask.image.formats.stored_image import StoredImage, StoredLevel, axis_letters
from cascade_dask.image.source import Array, array_digest
from cascade_dask.storage.location import Location

IN_MEMORY = "<array>"
"""The location of an image that was given as an array."""

# The cache of a local array holds eight chunks of this size.
_LARGEST_CACHED_CHUNK_BYTES = 2**23


@dataclass(eq=False)
class DaskArray(ChunkedArray):
    """A dask array of small chunks, which are cached for the halos of neighbouring blocks."""

    array: Any

    def fetch(self, indices: list[Shape]) -> list[Array | None]:
        boxes = list(map(self.chunk_box, indices))
        whole = Box.between(np.min([box.lo for box in boxes], axis=0), np.max([box.hi for box in boxes], axis=0))
        voxels = read_box(self.array, whole)
        return [voxels[box.within(whole)].copy() for box in boxes]

    def read_many(self, boxes: Sequence[Box]) -> list[Array]:
        return [read_box(self.array, box) for box in boxes]

    def digest(self) -> str:
        return array_digest(self.array)


def in_memory(array: Any, location: str = IN_MEMORY) -> StoredImage:
    """The image of one level that `array` holds."""
    if _is_instance(array, "h5py", "Dataset"):
        from cascade_dask.image.formats.hdf5.reader import open_dataset

        with wrap_errors(f"{array} cannot be read"):
            if (in_file := open_dataset(array)) is not None:
                return in_file
            array = array[()]
    if not all(hasattr(array, name) for name in ("shape", "dtype", "__getitem__")):
        raise InputError(f"the image is a {type(array).__name__}, but must be a path, a URL or an array")
    if np.ma.is_masked(array):
        raise InputError("the image is a masked array. Pass its .filled(0), or use a mask gate.")
    paths = tuple(_files_behind(array))
    axes = None
    if hasattr(array, "dims") and hasattr(array, "coords"):  # xarray
        axes = axis_letters(array.dims)
        array = array.data
    elif _is_instance(array, "zarr", "Array"):
        axes = axis_letters(getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS"))
    stored = _from_dask(array, location) if hasattr(array, "dask") else _from_sliceable(array)
    return StoredImage(location, [StoredLevel(stored)], axes, paths=paths)


def _from_dask(array: Any, location: str) -> StoredArray:
    if np.isnan(array.shape).any():
        raise InputError("the dask array has unknown chunk sizes; call .compute_chunk_sizes() on it")
    if "distributed" in sys.modules and sys.modules["distributed"].futures_of(array):
        raise InputError("the dask array is persisted on a cluster; pass the array from before .persist()")
    shape = tuple(map(int, array.shape))
    chunks = computed_chunks(array)
    if math.prod(chunks) * array.dtype.itemsize > _LARGEST_CACHED_CHUNK_BYTES:
        return SlicedArray(shape, array.dtype, chunks, 0, array)
    return DaskArray(shape, array.dtype, chunks, 0, Location(location, {}), array)


def _from_sliceable(array: Any) -> StoredArray:
    if not isinstance(array.dtype, np.dtype):  # A torch tensor, for one.
        array = np.asarray(array)
    shape = tuple(map(int, array.shape))
    chunks = getattr(array, "chunks", None) or (1,) * len(shape)
    return SlicedArray(shape, array.dtype, tuple(max(int(side), 1) for side in chunks), 0, array)


def _is_instance(item: Any, module: str, name: str) -> bool:
    """Whether `item` is of a library's class, without loading that library."""
    return module in sys.modules and isinstance(item, getattr(sys.modules[module], name))


def _files_behind(array: Any) -> list[str]:
    """The files and folders that an array reads from, as far as it shows them."""
    if isinstance(array, np.memmap) and array.filename:
        return [os.fspath(array.filename)]
    if isinstance(array, np.ndarray):
        return [] if array.base is None else _files_behind(array.base)
    if _is_instance(array, "zarr", "Array"):
        if _is_instance(array.store, "zarr.storage", "LocalStore"):
            return [os.path.abspath(array.store.root / array.path)]
        return [os.path.abspath(array.store.path)] if _is_instance(array.store, "zarr.storage", "ZipStore") else []
    if _is_instance(array, "cascade_dask.image.lazy", "LevelView"):
        return list(array.paths)
    if _is_instance(array, "xarray", "DataArray"):
        return _files_behind(array.data)
    if _is_instance(array, "dask.array", "Array"):
        # `from_array` and `from_zarr` keep what they wrap in a layer of its own.
        layers = [layer for name, layer in array.dask.layers.items() if name.startswith("original-")]
        return [path for layer in layers for source in layer.values() for path in _files_behind(source)]
    return []
