"""Covers small blocks with calls of the detector, so that neighbours share a halo. No call leaves its call area."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cascade_dask.engine.layout import StagePlan
from cascade_dask.geometry import Box, Ints, Shape, by_value
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.image import Array

_SIDES = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 2**31])
"""The lengths of a call, in blocks. Few shapes batch well, and a network prepares its kernels for each."""
# The cost of many blocks is judged from an even sample of call areas, which holds about so many of them.
_BLOCKS_COSTED = 2500
_FEWEST_AREAS_COSTED = 20
_MOST_AREAS_COSTED = 64
_GROUPS_COSTED = 256


class Call(NamedTuple):
    """The `box` of block indices that is scored at once, and the `ids` of the blocks in it that are wanted."""

    box: Box
    ids: Ints


class Cover:
    """Chooses the calls of a stage. They depend only on which blocks of a call area are run together."""

    def __init__(self, stage_plan: StagePlan) -> None:
        self.tiling = stage_plan.tiling
        self._grid = stage_plan.tiling.blocks
        self._cost = stage_plan.cost
        self._plane_axes = len(self._grid.cell) - stage_plan.window.ndim
        self._block = np.array(self._grid.cell)
        self._known_ns: dict[Shape, float] = {}

    @functools.cached_property
    def lone_block_ns(self) -> float:
        """The cost of one block that shares no call."""
        return float(self._call_ns(np.ones(len(self._block), np.int64)))

    @functools.cached_property
    def dense_block_ns(self) -> float:
        """The cost of one block where all its neighbours run too."""
        area = np.minimum(self.tiling.per_area, self._grid.shape)
        return float(self._call_ns(area) / area.prod())

    def efficient_shape(self, overhead: float) -> Shape:
        """A small box of blocks whose call costs at most `overhead` times what they do in a dense run."""
        shape = np.ones(len(self._block), np.int64)
        largest = np.minimum(self.tiling.per_area, self._grid.shape)
        while self._call_ns(shape) > overhead * self.dense_block_ns * shape.prod():
            can_grow = [axis for axis in range(self._plane_axes, len(shape)) if shape[axis] < largest[axis]]
            axis = min(reversed(can_grow), key=lambda a: shape[a] * self._block[a])
            shape[axis] = min(2 * shape[axis], largest[axis])
        return tuple(shape.tolist())

    def areas(self, ids: Ints) -> Iterator[Ints]:
        """The blocks `ids`, by call area."""
        return (ids[members] for _, members in by_value(self._area_of(ids)))

    def calls(self, ids: Ints) -> list[Call]:
        """The calls for blocks of one call area."""
        indices = self._grid.indices(ids)
        area_hi = np.minimum((indices[0] // self.tiling.per_area + 1) * self.tiling.per_area, self._grid.shape)
        area_shape = area_hi - indices[0] // self.tiling.per_area * self.tiling.per_area
        calls = []
        for _, plane in by_value(ids // int(np.prod(self._grid.shape[self._plane_axes :]))):
            for points in self._cheapest(indices[plane])[1]:
                lo = points.min(axis=0)
                shape = np.minimum(_rounded(points.max(axis=0) + 1 - lo), area_shape)
                lo = np.minimum(lo, area_hi - shape)
                calls.append(Call(Box.between(lo, lo + shape), self._grid.ids(points)))
        return calls

    def cost_ns(self, ids: Ints) -> float:
        """What it should cost to run these blocks together."""
        if not self.tiling.shares_calls or not len(ids):
            return len(ids) * self.lone_block_ns
        area = self._area_of(ids)
        areas, sizes = np.unique(area, return_counts=True)
        order = _drawn(len(areas), _MOST_AREAS_COSTED)
        count = max(int(np.searchsorted(sizes[order].cumsum(), _BLOCKS_COSTED)), _FEWEST_AREAS_COSTED)
        chosen = ids[np.isin(area, areas[order[:count]])]
        calls = [call for part in self.areas(chosen) for call in self.calls(part)]
        return float(self._call_ns(np.array([call.box.shape for call in calls])).sum()) * len(ids) / len(chosen)

    def lone_blocks_worth(self, blocks: BlockSet) -> float:
        """How many lone blocks would cost as much as `blocks` do together."""
        if not self.tiling.shares_calls or not blocks:
            return len(blocks)
        some = blocks.only(np.array(sorted(blocks.bits))[_drawn(len(blocks.bits), _GROUPS_COSTED)].tolist())
        return self.cost_ns(some.ids()) / self.lone_block_ns * len(blocks) / len(some)

    def _area_of(self, ids: Ints) -> Ints:
        return self.tiling.areas.ids(self._grid.indices(ids) // self.tiling.per_area)

    def _call_ns(self, shapes: Ints) -> Array:
        """The cost of calls whose shapes, in blocks, are the rows of `shapes`."""
        voxels = np.minimum(shapes * self._block, self._grid.extent)
        planes = voxels[..., : self._plane_axes].prod(axis=-1)
        return np.asarray(planes * self._cost.of(voxels[..., self._plane_axes :]))

    def _cheapest(self, points: Ints) -> tuple[float, list[Ints]]:
        """The cost of covering some block indices, and the indices of each call.

        They are cut in two where the boxes around both parts cost least, and so on. A cut is kept only if it pays.
        """
        shape = tuple((points.max(axis=0) + 1 - points.min(axis=0)).tolist())
        if shape not in self._known_ns:
            self._known_ns[shape] = float(self._call_ns(_rounded(np.array(shape))))
        whole = self._known_ns[shape]
        unwanted_share = 1 - len(points) / math.prod(shape)
        if whole * unwanted_share <= self.lone_block_ns:
            return whole, [points]
        (low_cost, low), (high_cost, high) = map(self._cheapest, self._halves(points))
        return (low_cost + high_cost, low + high) if low_cost + high_cost < whole else (whole, [points])

    def _halves(self, points: Ints) -> tuple[Ints, Ints]:
        """The two sides of the cut, across any axis, at which the boxes around both cost least."""
        orders = np.argsort(points.T, axis=1, kind="stable")
        ordered = points[orders]
        before = _growing_shapes(ordered)[:, :-1]
        after = _growing_shapes(ordered[:, ::-1])[:, -2::-1]
        axes, cuts = np.nonzero(np.diff(np.take_along_axis(points.T, orders, axis=1)))
        costs = self._call_ns(_rounded(np.stack([before[axes, cuts], after[axes, cuts]]))).sum(axis=0)
        best = costs.argmin()
        return ordered[axes[best], : cuts[best] + 1], ordered[axes[best], cuts[best] + 1 :]


def _rounded(shapes: Ints) -> Ints:
    longer = _SIDES[np.searchsorted(_SIDES, shapes)]
    return np.where(longer == _SIDES[-1], shapes, longer)


def _growing_shapes(points: Ints) -> Ints:
    """For each list of points: the shape of the box around its first, its first two, and so on."""
    return np.asarray(np.maximum.accumulate(points, axis=1) + 1 - np.minimum.accumulate(points, axis=1))


def _drawn(total: int, count: int) -> Ints:
    """Up to `count` indices under `total`, in a fixed draw that follows no pattern of the image."""
    return np.random.default_rng(0).choice(total, min(count, total), replace=False)
