"""Voxels that lie one after the other in a file, on a disk or on a server."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cascade_dask.geometry import Box, Shape
from cascade_dask.image.formats.stored import ChunkedArray, StoredArray, unpacked
from cascade_dask.image.source import Array
from cascade_dask.storage.location import Location

_REMOTE_CHUNK_BYTES = 2**16


@dataclass(eq=False)
class MemoryMapped(StoredArray):
    """Uncompressed voxels in a local file."""

    path: str
    offset: int

    def read(self, box: Box) -> Array:
        # Mapped anew each time, so that pages already read do not count as the worker's memory.
        mapped = np.memmap(self.path, self.dtype, "r", self.offset, self.shape)
        return np.array(mapped[box.slices])


@dataclass(eq=False)
class _ByteRanges(ChunkedArray):
    """Uncompressed voxels on a server. A chunk is some consecutive rows, and so is one range of bytes."""

    offset: int

    def fetch(self, indices: list[Shape]) -> list[Array | None]:
        boxes = list(map(self.chunk_box, indices))
        size = self.dtype.itemsize
        spans = [(self.offset + int(np.ravel_multi_index(box.lo, self.shape)) * size, box.size * size) for box in boxes]
        parts = zip(self.location.parts(spans), boxes, strict=True)
        return [unpacked(data, self.dtype, box.shape, self.location) for data, box in parts]


def uncompressed(location: Location, shape: Shape, dtype: np.dtype[Any], offset: int) -> StoredArray:
    """The array whose voxels lie in C order from `offset` of a file."""
    if location.is_local:
        return MemoryMapped(shape, dtype, (1,) * len(shape), 0, location.url, offset)
    chunks = []
    for axis, length in enumerate(shape):
        step_bytes = math.prod(shape[axis + 1 :]) * dtype.itemsize
        chunks.append(max(min(length, _REMOTE_CHUNK_BYTES // step_bytes), 1))
    return _ByteRanges(shape, dtype, tuple(chunks), 0, location, offset)
