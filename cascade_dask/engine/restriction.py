"""Where objects count: in the region's box, and under all of the masks that restrict the cascade."""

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


def wanted(stage_plan: StagePlan, lo: Ints, hi: Ints) -> Array:
    """Whether each box of the last stage's voxels has a voxel in what the user asks about."""
    lo, hi = np.maximum(lo, stage_plan.extent.lo), np.minimum(hi, stage_plan.extent.hi)
    found = np.asarray((lo < hi).all(axis=1))
    if stage_plan.masks:
        grid = stage_plan.tiling.blocks
        rows = np.flatnonzero(found)
        for _, members in by_value(grid.ids(lo[rows] // grid.cell)):
            near = rows[members]
            box = Box.between(lo[near].min(axis=0), hi[near].max(axis=0))
            inside = functools.reduce(np.logical_and, (_masked(mask, box) for mask in stage_plan.masks))
            found[near] = _any_within(inside, lo[near] - box.lo, hi[near] - box.lo)
    return found


def _masked(mask: ResolvedStage, box: Box) -> Array:
    """Which voxels of `box` lie under the mask, grown by its margin."""
    wide = box.grow(mask.margin).intersect(Box.of(mask.level.shape))
    patch = Patch(np.broadcast_to(0, (1, *wide.shape)), wide, mask.level.shape)
    with loaded_scorer(mask) as scorer:
        inside = retried(lambda: next(scorer.scores([patch], None)), lambda: f"stage {mask.index}: reading failed")
    assert inside is not None
    for axis in np.flatnonzero(mask.margin).tolist():
        places = np.arange(box.lo[axis], box.hi[axis]) - wide.lo[axis]
        first = np.maximum(places - mask.margin[axis], 0)
        stop = np.minimum(places + mask.margin[axis] + 1, wide.shape[axis])
        inside = reduce_spans(inside, first, stop, axis, np.maximum)
    return inside


def _any_within(inside: Array, lo: Ints, hi: Ints) -> Array:
    """Whether each box holds a true voxel of `inside`, from a summed-area table."""
    if inside.all() or not inside.any():
        return np.full(len(lo), inside.flat[0])
    sums = np.pad(inside.astype(np.int32), [(1, 0)] * inside.ndim)
    for axis in range(sums.ndim):
        np.cumsum(sums, axis, out=sums)
    counts = np.zeros(len(lo), np.int64)
    for is_low in itertools.product((False, True), repeat=sums.ndim):
        sign = -1 if is_low.count(True) % 2 else 1
        counts += sign * sums[*np.where(is_low, lo, hi).T]
    return counts > 0
