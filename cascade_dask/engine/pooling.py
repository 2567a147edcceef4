"""A gate's scores, summed up for each block of the next stage."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import numpy as np

from cascade_dask.geometry import Box, Grid, Ints, Level, Shape, map_bounds, reduce_spans
from cascade_dask.image import Array


class Spans(NamedTuple):
    """For each axis: the indices of some blocks, and the range of gate voxels that would flag each."""

    blocks: list[Ints]
    lo: list[Ints]
    hi: list[Ints]

    @classmethod
    def near(cls, box: Box, gate: Level, margin: Shape, after: Level, blocks: Grid) -> Spans:
        """The blocks that voxels in `box` of the gate's level would flag, with all the voxels that would."""
        reach = np.ceil(np.multiply(blocks.cell, after.factors) / gate.factors).astype(int) + np.multiply(margin, 2) + 2
        wide = box.grow(reach.tolist()).intersect(Box.of(gate.shape))
        voxels: Array = np.minimum(np.arange(max(wide.shape))[:, None], np.subtract(wide.shape, 1)) + wide.lo
        grown: Array = np.array(margin)
        lo, hi = map_bounds(voxels - grown, voxels + 1 + grown, gate, after)
        spans = cls([], [], [])
        for axis, (length, start) in enumerate(zip(wide.shape, wide.lo, strict=True)):
            first, last = lo[:length, axis] // blocks.cell[axis], (hi[:length, axis] - 1) // blocks.cell[axis]
            indices = np.arange(first[box.lo[axis] - start], last[box.hi[axis] - 1 - start] + 1)
            spans.blocks.append(indices)
            spans.lo.append(np.searchsorted(last, indices) + start)
            spans.hi.append(np.searchsorted(first, indices, "right") + start)
        return spans

    def only(self, blocks: Box) -> Spans:
        keep = [(indices >= a) & (indices < b) for indices, a, b in zip(self.blocks, *blocks, strict=True)]
        return Spans(*([values[mask] for values, mask in zip(column, keep, strict=True)] for column in self))

    def clipped(self, box: Box) -> Spans:
        lo = [np.maximum(values, a) for values, a in zip(self.lo, box.lo, strict=True)]
        return Spans(self.blocks, lo, [np.minimum(values, b) for values, b in zip(self.hi, box.hi, strict=True)])

    def ids(self, blocks: Grid) -> Ints:
        return np.asarray(np.ravel_multi_index(np.ix_(*self.blocks), blocks.shape), np.int64).ravel()

    def voxels(self) -> Ints:
        """How many gate voxels each block has."""
        return np.ravel(reduce(np.multiply.outer, map(np.subtract, self.hi, self.lo)))

    def fold(self, scores: Array, box: Box, fold: np.ufunc) -> Array:
        """Each block's minimum or maximum, over its voxels among `scores`, which hold `box`."""
        inside = self.clipped(box)
        for axis, start in enumerate(box.lo):
            scores = reduce_spans(scores, inside.lo[axis] - start, inside.hi[axis] - start, axis, fold)
        return scores.ravel()
