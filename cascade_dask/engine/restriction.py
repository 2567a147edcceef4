"""Which parts of the last stage's foreground lie in the region and under all of the cascade's masks."""

from __future__ import annotations

import functools
import itertools

import numpy as np

from cascade_dask.detectors.base import Patch
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.scorers import loaded_scorer
from cascade_dask.engine.stages import ResolvedStage
from cascade_dask.geometry import Box, Ints, by_value, reduce_spans
from cascade_dask.image import Array
from cascade_dask.retry import retried


def wanted(plan: StagePlan, lo: Ints, hi: Ints) -> Array:
    """Whether each box of the last stage's voxels has a voxel in what the user asks about."""
    lo, hi = np.maximum(lo, plan.extent.lo), np.minimum(hi, plan.extent.hi)
    found, grid = np.asarray((lo < hi).all(axis=1)), plan.tiling.blocks
    if plan.masks:
        rows = np.flatnonzero(found)
        for _, members in by_value(grid.ids(lo[rows] // grid.cell)):
            near = rows[members]
            box = Box.between(lo[near].min(axis=0), hi[near].max(axis=0))
            inside = functools.reduce(np.logical_and, (_masked(mask, box) for mask in plan.masks))
            found[near] = _any_within(inside, lo[near] - box.lo, hi[near] - box.lo)
    return found


def _masked(mask: ResolvedStage, box: Box) -> Array:
    wide = box.grow(mask.margin).intersect(Box.of(mask.level.shape))
    patch = Patch(np.broadcast_to(0, (1, *wide.shape)), wide, mask.level.shape)
    with loaded_scorer(mask) as scorer:
        inside = retried(lambda: next(scorer.scores([patch], None)), lambda: f"stage {mask.index}: reading failed")
    assert inside is not None
    for axis in np.flatnonzero(mask.margin).tolist():
        places, reach = np.arange(box.lo[axis], box.hi[axis]) - wide.lo[axis], mask.margin[axis]
        first, stop = np.maximum(places - reach, 0), np.minimum(places + reach + 1, wide.shape[axis])
        inside = reduce_spans(inside, first, stop, axis, np.maximum)
    return inside


def _any_within(inside: Array, lo: Ints, hi: Ints) -> Array:
    if inside.all() or not inside.any():
        return np.full(len(lo), inside.flat[0])
    sums = np.pad(inside.astype(np.int32), [(1, 0)] * inside.ndim)
    for axis in range(sums.ndim):
        np.cumsum(sums, axis, out=sums)
    corners = itertools.product((False, True), repeat=sums.ndim)
    return np.asarray(sum((-1) ** sum(is_low) * sums[*np.where(is_low, lo, hi).T] for is_low in corners) > 0)
