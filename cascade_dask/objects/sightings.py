"""Boxes as blocks saw them, and which of those are second sightings of one object. Importing this loads Numba.

Every block reports each box that meets it, so no jitter between blocks can lose one. Of two sightings of an object,
the one whose block holds its centre stands.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from cascade_dask.geometry import Grid, Ints, Shape
from cascade_dask.geometry.overlap import Floats, overlapping
from cascade_dask.image import Array
from cascade_dask.objects.pieces import Pieces
from cascade_dask.objects.raster import Raster
from cascade_dask.objects.runs import Runs


def columns(ndim: int) -> int:
    """How many sums a run needs for a sighting, besides its values."""
    return 2 * ndim + 3


def rounded(boxes: Floats, extent: Shape) -> tuple[Ints, Ints]:
    """The voxels of boxes that lie inside `extent`: at least one each."""
    lo, hi = np.split(np.floor(boxes + 0.5).astype(np.int64), 2, axis=1)
    lo = np.minimum(lo, np.subtract(extent, 1))
    return lo, np.maximum(hi, lo + 1)


class Sightings(NamedTuple):
    """A row a box, in voxels of its level. `values` are its score, then each channel's mean.

    `block` and `serial` name a sighting. It is `cut` if the block's window did not hold all of it.
    """

    values: Floats
    boxes: Floats
    block: Ints
    serial: Ints
    cut: Array

    @classmethod
    def of(cls, runs: Runs, ndim: int) -> Sightings:
        values, boxes, rest = np.split(runs.sums, [-columns(ndim), -3], axis=1)
        block, serial, cut = rest.T.astype(np.int64)
        return cls(values, boxes, block, serial, cut > 0)

    def take(self, which: Any) -> Sightings:
        return Sightings(*(column[which] for column in self))

    def runs(self, raster: Raster, groups: Grid) -> Runs:
        """A run of one voxel for each group that a box meets, at the box's first voxel there.

        Sightings that overlap then share a group, and each group knows all that it must paint.
        """
        lo, hi = rounded(self.boxes, raster.shape)
        row, cell = groups.met(lo, hi)
        start = raster.keys(np.maximum(lo[row], cell * groups.cell))
        return Runs(start, start + 1, np.asarray(np.column_stack(self), np.float64)[row])

    def pieces(self, start: Ints, raster: Raster) -> Pieces:
        """Of the runs at `start`. Only the run at a box's first voxel counts toward its sums."""
        lo, hi = rounded(self.boxes, raster.shape)
        key = raster.keys(lo)
        voxels = (hi - lo).prod(axis=1) * (key == start)
        moments = (lo + hi - 1) * (voxels[:, None] / 2)
        return Pieces(key, voxels, self.values * voxels[:, None], moments, lo, hi, np.zeros(len(key), bool))

    def outdone(self, blocks: Grid, same: float) -> tuple[Ints, Ints]:
        """The rows that are second sightings, and for each a voxel that it shares with the first.

        Two rows show one object if they come from two blocks, overlap by more than `same`, and each is the other's
        best match in its block. Close neighbours therefore stay apart however much they overlap.
        """
        lo, hi = rounded(self.boxes, blocks.extent)
        core_lo, core_hi = blocks.bounds(self.block)
        crosses = np.asarray(((lo < core_lo) | (hi > core_hi)).any(axis=1))
        first, second, overlap = overlapping(self.boxes[crosses], self.boxes, same)
        first = np.flatnonzero(crosses)[first]
        # A pair of rows that both cross has been found from both sides.
        once = (self.block[first] != self.block[second]) & ((first < second) | ~crosses[second])
        once &= ~self.cut[first] & ~self.cut[second]
        first, second, overlap = first[once], second[once], overlap[once]
        unlike = np.abs(self.values[first, 0] - self.values[second, 0])
        own, other = np.r_[first, second], np.r_[second, first]
        order = np.lexsort((self.serial[other], np.tile(unlike, 2), -np.tile(overlap, 2), self.block[other], own))
        best = np.zeros(len(order), bool)
        best[order] = (np.diff(own[order], prepend=-1) != 0) | (np.diff(self.block[other][order], prepend=-1) != 0)
        first, second = (rows[best.reshape(2, -1).all(axis=0)] for rows in (first, second))
        centre = (lo + hi) // 2
        astray = np.maximum(np.maximum(core_lo - centre, centre + 1 - core_hi), 0).sum(axis=1)
        loses = np.zeros(len(first), bool)
        for rank in (self.block, -self.values[:, 0], astray):
            loses = np.where(rank[first] == rank[second], loses, rank[first] > rank[second])
        shared = (np.maximum(lo[first], lo[second]) + np.minimum(hi[first], hi[second]) - 1) // 2
        return np.where(loses, first, second), shared


def mean_within(voxels: Array, lo: Ints, hi: Ints) -> Floats:
    """For each box, the mean of each channel of `voxels`, which has shape (channels, *axes) with up to three."""
    if voxels.dtype == np.float16 or not voxels.dtype.isnative:
        voxels = voxels.astype(np.float64)
    voxels = np.ascontiguousarray(voxels).reshape(len(voxels), *(1, 1, *voxels.shape[1:])[-3:])
    voxels.flags.writeable = False  # Numba compiles anew for each kind of array.
    return np.asarray(_means(voxels, *_in_space(lo, hi)))


def painted(shape: Shape, lo: Ints, hi: Ints, values: Array) -> Array:
    """Zeros, with `values` on boxes that lie inside `shape`. Later boxes cover earlier ones."""
    canvas = np.zeros((1, 1, 1, *shape)[-4:], values.dtype)
    _paint(canvas, *_in_space(lo, hi, 4), values)
    return canvas.reshape(shape)


def _in_space(lo: Ints, hi: Ints, ndim: int = 3) -> tuple[Ints, Ints]:
    first, stop = np.zeros((len(lo), ndim), np.int64), np.ones((len(lo), ndim), np.int64)
    first[:, -lo.shape[1] :], stop[:, -lo.shape[1] :] = lo, hi
    return first, stop


@njit(cache=True, nogil=True)
def _means(voxels: Array, lo: Ints, hi: Ints) -> Floats:
    means = np.empty((len(lo), len(voxels)))
    for row in range(len(lo)):
        size = (hi[row, 0] - lo[row, 0]) * (hi[row, 1] - lo[row, 1]) * (hi[row, 2] - lo[row, 2])
        for channel in range(len(voxels)):
            total = 0.0
            for z in range(lo[row, 0], hi[row, 0]):
                for y in range(lo[row, 1], hi[row, 1]):
                    for x in range(lo[row, 2], hi[row, 2]):
                        total += voxels[channel, z, y, x]
            means[row, channel] = total / size
    return means


@njit(cache=True, nogil=True)
def _paint(canvas: Array, lo: Ints, hi: Ints, values: Array) -> None:
    for row in range(len(lo)):
        for t in range(lo[row, 0], hi[row, 0]):
            for z in range(lo[row, 1], hi[row, 1]):
                for y in range(lo[row, 2], hi[row, 2]):
                    canvas[t, z, y, lo[row, 3] : hi[row, 3]] = values[row]
