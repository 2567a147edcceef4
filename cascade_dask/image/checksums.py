"""Checksums of the voxels that were read, which tell later whether an image is still the same."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from cascade_dask.geometry import Box
from cascade_dask.image.source import Array, Source


class Read(NamedTuple):
    """One read of a level, and the checksum of what it gave."""

    box: Box
    channels: tuple[int, ...]
    checksum: int


def checksum(voxels: Array) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(voxels).reshape(-1).view(np.uint8).data)


class LoggedSource(Source):
    """A source that notes each of its `reads`."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.reads: list[Read] = []

    def read(self, box: Box, channels: Sequence[int]) -> Array:
        voxels = self.source.read(box, channels)
        self.reads.append(Read(box, tuple(channels), checksum(voxels)))
        return voxels
