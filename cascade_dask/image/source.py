"""Where one level's voxels come from."""

from __future__ import annotations

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cascade_dask.geometry import Box, Level, Shape, reduce_spans

Array = NDArray[Any]

CHUNKS_LISTED = 2**9
"""The most chunks of a box that a disk is asked about. tensorstore spends time and memory on every row of them."""

# The most voxels of the finer level that a computed level reads at once.
_REDUCE_VOXELS = 2**24


class Source(ABC):
    """One level's voxels. It is small when pickled, opens its files on first use, and is safe across threads."""

    fill: float = 0
    """The value of absent chunks."""

    @abstractmethod
    def read(self, box: Box, channels: Sequence[int]) -> Array:
        """The voxels of `box`, with shape (channels, *axes), in native byte order. Not to be written to."""

    def stored(self, boxes: Sequence[Box], channel: int) -> list[bool]:
        """Whether any chunk of each box exists, in one channel. Of a large box, it may be true though none does."""
        return [True] * len(boxes)

    def digest(self) -> str:
        """Text that tells these voxels from others where the image's location does not."""
        return ""


@dataclass(frozen=True)
class Reduced(Source):
    """A level computed from a finer one as it is read. Each voxel covers `step` finer ones, perhaps in part."""

    finer: Source
    finer_level: Level
    step: tuple[float, ...]
    method: str

    def read(self, box: Box, channels: Sequence[int]) -> Array:
        out: Array | None = None
        for part in box.tiles(self._part_shape(box)):
            under = Box.between(np.floor(np.multiply(part.lo, self.step)), np.ceil(np.multiply(part.hi, self.step)))
            under = under.intersect(Box.of(self.finer_level.shape))
            fine = self.finer.read(under, channels)
            if out is None:
                out = np.empty((len(channels), *box.shape), fine.dtype)
            out[:, *part.within(box)] = self._shrunk(fine, under, part)
        assert out is not None
        return out

    def _part_shape(self, box: Box) -> Shape:
        """The shape of the parts in which `box` is computed. It is halved where it spans the most finer chunks."""
        shape = list(box.shape)
        while math.prod(shape) * math.prod(self.step) > _REDUCE_VOXELS and max(shape) > 1:
            axis = np.argmax(np.subtract(shape, 1) * self.step / self.finer_level.chunks)
            shape[axis] = math.ceil(shape[axis] / 2)
        return tuple(shape)

    def _shrunk(self, fine: Array, under: Box, part: Box) -> Array:
        """The voxels of `part`, from the `fine` voxels of the box `under` it."""
        if all(float(size).is_integer() for size in self.step):
            return reduce(fine, (1, *map(int, self.step)), self.method)
        values = fine
        for axis, size in enumerate(self.step):
            if size != 1:
                edges = np.minimum(np.arange(part.lo[axis], part.hi[axis] + 1) * size, self.finer_level.shape[axis])
                values = _between_edges(values, axis + 1, edges, under.lo[axis], self.method)
        is_rounded = self.method == "mean" and fine.dtype.kind != "f"
        return (np.rint(values) if is_rounded else values).astype(fine.dtype)


def _between_edges(values: Array, axis: int, edges: Array, start: int, method: str) -> Array:
    """The mean by area, or the maximum, from each of `edges` to the next, along an axis that begins at `start`.

    The weights come from positions in the whole level, so no voxel depends on the box that it was read in.
    """
    first = np.floor(edges[:-1]).astype(np.int64)
    stop = np.ceil(edges[1:]).astype(np.int64)
    if method == "max":
        return reduce_spans(values, first - start, stop - start, axis, np.maximum)
    shape = [-1 if other == axis else 1 for other in range(values.ndim)]
    mean: Any = 0
    for tap in range(int((stop - first).max())):
        covered = np.minimum(first + tap + 1, edges[1:]) - np.maximum(first + tap, edges[:-1])
        weights = np.maximum(covered, 0) / np.diff(edges)
        mean = mean + values.take(np.minimum(first + tap, stop - 1) - start, axis) * weights.reshape(shape)
    return np.asarray(mean)


def reduce(voxels: Array, step: Shape, method: str) -> Array:
    """The "mean", "min" or "max" of each cell of shape `step`, in the same dtype. Edge cells may be smaller."""
    import tensorstore

    return np.asarray(tensorstore.downsample(tensorstore.array(voxels, copy=False), step, method))  # type: ignore[call-overload]


def array_digest(array: Any) -> str:
    """A checksum of an array in memory. A lazy one is known by its shape alone: Dask's tokens are not stable."""
    if not isinstance(array, np.ndarray):
        return str(getattr(array, "shape", ""))
    checksum = 0
    for part in np.nditer(array, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=2**20):
        checksum = zlib.crc32(np.ascontiguousarray(part).data, checksum)
    return f"{array.shape} {array.dtype} {checksum}"
