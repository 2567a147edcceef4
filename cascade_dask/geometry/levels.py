"""The levels of a pyramid, and how positions map between them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cascade_dask.geometry.box import Box, Ints, Shape

_ROUNDING = 1e-6


@dataclass(frozen=True)
class Level:
    """One resolution of an image. Every tuple has one entry per axis of the image.

    Voxel `i` covers the level-0 voxels from `offset + i * factors` to `offset + (i + 1) * factors`.
    `voxel_size` is in micrometres (1 along `t`), or None where it is unknown. `chunks` is the unit of storage.
    """

    shape: Shape
    factors: tuple[float, ...]
    offset: tuple[float, ...]
    voxel_size: tuple[float, ...] | None
    chunks: Shape

    def shrunk(self, step: Sequence[float]) -> Level:
        """The level each of whose voxels covers `step` of these."""

        def cells(lengths: Shape) -> Shape:
            return tuple(math.ceil(n / size - _ROUNDING) or 1 for n, size in zip(lengths, step, strict=True))

        def times(values: tuple[float, ...]) -> tuple[float, ...]:
            return tuple(float(value * size) for value, size in zip(values, step, strict=True))

        voxel_size = self.voxel_size and times(self.voxel_size)
        return Level(cells(self.shape), times(self.factors), self.offset, voxel_size, cells(self.chunks))


def factor_between(fine: int, coarse: int) -> float:
    """The factor between two extents: a whole number wherever rounding explains the shapes."""
    ratio = fine / coarse
    for guess in (2 ** round(math.log2(ratio)), round(ratio)):
        if guess >= 1 and abs(fine / guess - coarse) < 1:
            return float(guess)
    return ratio


def map_bounds(lo: Ints, hi: Ints, source: Level, target: Level) -> tuple[Ints, Ints]:
    """The least boxes of `target` that cover boxes of `source`, given as rows of corners.

    A box at the edge of `source` reaches the edge of `target`: rounding can leave fine voxels with no parent.
    """
    scale = np.divide(source.factors, target.factors)
    shift = np.subtract(source.offset, target.offset) / target.factors
    extent = np.array(target.shape)
    low = np.clip(np.floor(lo * scale + shift + _ROUNDING).astype(np.int64), 0, extent - 1)
    high = np.clip(np.ceil(hi * scale + shift - _ROUNDING).astype(np.int64), low + 1, extent)
    return np.where(lo <= 0, 0, low), np.where(hi >= source.shape, extent, high)


def map_box(box: Box, source: Level, target: Level) -> Box:
    return Box.between(*map_bounds(np.array(box.lo), np.array(box.hi), source, target))


def holders(voxels: Ints, source: Level, target: Level, axis: int | slice = slice(None)) -> Ints:
    """The voxel of `target` that holds the centre of each voxel of `source`, or else the nearest.

    `voxels` are rows of indices, or places along one `axis`.
    """
    shift = np.subtract(source.offset, target.offset)[axis]
    place = ((voxels + 0.5) * np.array(source.factors)[axis] + shift) / np.array(target.factors)[axis]
    return np.asarray(np.minimum(np.maximum(place, 0), np.array(target.shape)[axis] - 1), np.int64)
