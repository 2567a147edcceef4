"""Which parts of the last stage's foreground lie in the region and under the cascade's masks."""

from __future__ import annotations

import dataclasses
import itertools

import numpy as np

from cascade_dask.detectors.base import Patch
from cascade_dask.geometry import Box, Ints, by_value
from cascade_dask.image import Array
from cascade_dask.planning.binding import Bound, bind
from cascade_dask.planning.layout import StagePlan
from cascade_dask.runtime.session import Session, retried


def wanted(session: Session, plan: StagePlan, lo: Ints, hi: Ints) -> Array:
    """Whether each box of the last stage's voxels meets what the user asks about."""
    lo, hi = np.maximum(lo, plan.extent.lo), np.minimum(hi, plan.extent.hi)
    found = np.asarray((lo < hi).all(axis=1))
    for index in session.cascade.restricting:
        gate, fine = bind(session.cascade, session.image)[index], plan.bound.level
        # The default margin is there for a gate's coarseness, and this lookup is exact.
        is_grown = session.cascade.stages[index].margin is not None
        margin = np.ceil(np.multiply(gate.margin, gate.level.factors) / fine.factors).astype(np.int64) * is_grown
        rows = np.flatnonzero(found)
        first, stop = np.maximum(lo[rows] - margin, 0), np.minimum(hi[rows] + margin, fine.shape)
        mask, grid = dataclasses.replace(gate, level=fine), plan.tiling.blocks
        for _, near in by_value(grid.ids(lo[rows] // grid.cell)):
            found[rows[near]] = _meets(session, mask, first[near], stop[near])
    return found


def _meets(session: Session, mask: Bound, lo: Ints, hi: Ints) -> Array:
    box = Box.between(lo.min(axis=0), hi.max(axis=0))
    patch = Patch(np.broadcast_to(0, (1, *box.shape)), box)
    with session.scorer(mask) as scorer:
        inside = retried(
            lambda: next(scorer.scores([patch], None)), lambda: f"stage {mask.index}: reading the mask failed"
        )
    assert inside is not None
    if inside.all() or not inside.any():
        return np.full(len(lo), inside.flat[0])
    sums = np.pad(inside.astype(np.int32), [(1, 0)] * inside.ndim)
    for axis in range(sums.ndim):
        np.cumsum(sums, axis, out=sums)
    corners = itertools.product((False, True), repeat=sums.ndim)
    count = sum((-1) ** sum(is_low) * sums[*(np.where(is_low, lo, hi) - box.lo).T] for is_low in corners)
    return np.asarray(count > 0)
