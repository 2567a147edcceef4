"""Draws the skipped blocks that the audit runs: a stratified sample, in which each block's chance is known."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from cascade_dask.engine.layout import StagePlan
from cascade_dask.geometry import Ints
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.image import Array

# The interval is valid whatever these three are. They are tuned guesses, which trade its width against the chance of
# seeing a miss: blocks that are spent on near misses are not spent on the even draw, which sets the bound.
_FEWEST_BLOCKS = 3
_NEAREST_SHARE = 1 / 8
"""The share of the sample for the very nearest misses, which all run. As much again goes to the runners-up."""
_RUNNERS_UP_PER_DRAW = 8
"""One in this many of the runners-up is drawn."""

_REJECTION_SHARE = 1 / 4
"""Blocks are drawn by rejection if at least this share of the region is free, and at most this share of that is
wanted. At least 3 tries in 16 then succeed."""


class Sample(NamedTuple):
    """Blocks drawn from a number that were `skipped`. A block's weight is one over its chance of being drawn."""

    blocks: Ints
    weights: Array
    skipped: int


class _Stratum(NamedTuple):
    """The blocks drawn evenly from a set of `size` blocks."""

    drawn: Ints
    size: int

    @property
    def weights(self) -> Array:
        return np.full(len(self.drawn), self.size / max(len(self.drawn), 1))


def sample_size(share: float, work: float) -> int:
    """How many blocks an audit asks for. It grows with `share` even if the gates flagged nothing."""
    return max(math.ceil(share * max(work, 1)), _FEWEST_BLOCKS)


def in_scope(stage_plan: StagePlan, within: BlockSet | None, blocks: Ints) -> Array:
    """Which of `blocks` the audit's figures cover: those `within` the masks if there are any, or else in the region."""
    if within is None:
        return stage_plan.region_blocks.holds(stage_plan.tiling.blocks.indices(blocks))
    return within.holds(blocks)


def draw(
    stage_plan: StagePlan, examined: BlockSet, near: Ints, count: int, seed: int, within: BlockSet | None = None
) -> Sample:
    """A sample of `count` of the blocks in scope that were not `examined`, or all if there are fewer.

    `near` are the gate's near misses, nearest first. The strata are the nearest, the runners-up, and all the rest.
    """
    random = np.random.default_rng(seed)
    skipped = _count_skipped(stage_plan, examined, within)
    count = min(count, skipped)
    near = near[in_scope(stage_plan, within, near) & ~examined.holds(near)]

    stratum_count = int(count * _NEAREST_SHARE)
    nearest = near[:stratum_count]
    runners_up = near[stratum_count : stratum_count * (1 + _RUNNERS_UP_PER_DRAW)]
    even_draw_covers_them = count * _RUNNERS_UP_PER_DRAW >= skipped
    if even_draw_covers_them:
        runners_up = runners_up[:0]
    drawn_runners_up = random.choice(runners_up, min(stratum_count, len(runners_up)), replace=False)

    apart = np.concatenate([nearest, runners_up])
    rest = skipped - len(apart)
    wanted = min(count - len(nearest) - len(drawn_runners_up), rest)
    if (
        within is None
        and rest >= _REJECTION_SHARE * stage_plan.region_blocks.size
        and wanted <= _REJECTION_SHARE * rest
    ):
        even = _draw_by_rejection(stage_plan, examined, apart, wanted, random)
    else:
        scope = BlockSet.covering(stage_plan.tiling, stage_plan.extent) if within is None else within
        even = (scope - examined - BlockSet.of(stage_plan.tiling, apart)).sample(wanted, random)

    strata = [_Stratum(nearest, len(nearest)), _Stratum(drawn_runners_up, len(runners_up)), _Stratum(even, rest)]
    blocks = np.concatenate([stratum.drawn for stratum in strata])
    return Sample(blocks, np.concatenate([stratum.weights for stratum in strata]), skipped)


def _count_skipped(stage_plan: StagePlan, examined: BlockSet, within: BlockSet | None) -> int:
    if within is not None:
        return len(within - examined)
    if stage_plan.area is None:
        return stage_plan.region_blocks.size - len(examined)
    # Following can lead out of a region.
    return stage_plan.region_blocks.size - int(in_scope(stage_plan, None, examined.ids()).sum())


def _draw_by_rejection(
    stage_plan: StagePlan, examined: BlockSet, apart: Ints, count: int, random: np.random.Generator
) -> Ints:
    """An even draw from the region's other blocks, which does not list them: a huge image has too many."""
    region = stage_plan.region_blocks
    # The size of a batch of tries affects only the time, and which blocks a seed gives.
    tries = 2 * count + 8
    blocks = np.empty(0, np.int64)
    while len(blocks) < count:
        tried = stage_plan.tiling.blocks.ids(random.integers(region.lo, region.hi, (tries, len(region.lo))))
        blocks = np.concatenate([blocks, tried[~examined.holds(tried) & ~np.isin(tried, apart)]])
        _, first_places = np.unique(blocks, return_index=True)
        blocks = blocks[np.sort(first_places)]
    return blocks[:count]
