"""Checksums of the voxels that were read, which tell later whether an image is still the same."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from cascade_dask.geometry import Box, Shape
from cascade_dask.image.image import Image
from cascade_dask.image.source import Array, Source

# A few seconds of reading. A mask of a whole brain at 10 µm is about this large.
_MOST_DIGESTED_VOXELS = 2**30
_SLAB_VOXELS = 2**26


class Read(NamedTuple):
    """One read of a level, and the checksum of what it gave."""

    box: Box
    channels: tuple[int, ...]
    checksum: int


def checksum(voxels: Array) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(voxels).reshape(-1).view(np.uint8).data)


def is_digested(shape: Shape) -> bool:
    """Whether voxels that are not in memory are few enough for a digest. Otherwise it has only their shape."""
    return math.prod(shape) <= _MOST_DIGESTED_VOXELS


def values_digest(array: Any) -> str:
    """A digest of an array, which may be lazy."""
    shape = tuple(map(int, np.shape(array)))
    if not isinstance(array, np.ndarray) and not is_digested(shape):
        return str(shape)
    return _digest(shape, lambda box: np.asarray(array[box.slices]))


def level_digest(image: Image) -> str:
    """A digest of an image's finest level."""
    shape = image.levels[0].shape
    return _digest(shape, functools.partial(image.read, 0)) if is_digested(shape) else str(shape)


def _digest(shape: Shape, read: Callable[[Box], Array]) -> str:
    """A digest of the voxels that `read` gives, in slabs along the first axis."""
    plane = tuple(max(length, 1) for length in shape[1:])
    slab = (max(_SLAB_VOXELS // math.prod(plane), 1), *plane)
    checksums = [checksum(read(box)) for box in Box.of(shape).tiles(slab)] if shape else []
    return f"{shape} {checksum(np.array(checksums, np.uint64)):x}"


class LoggedSource(Source):
    """A source that records each of its `reads`."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.reads: list[Read] = []

    def read(self, box: Box, channels: Sequence[int]) -> Array:
        voxels = self.source.read(box, channels)
        self.reads.append(Read(box, tuple(channels), checksum(voxels)))
        return voxels
