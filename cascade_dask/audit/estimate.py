"""Which skipped blocks the audit runs, and what they say about recall."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from cascade_dask.engine.layout import StagePlan
from cascade_dask.geometry import Ints
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.image import Array

FEWEST_BLOCKS = 3
WIDE = 0.05
"""An interval wider than this is called wide."""
_TAIL = 0.025
_NEAR_SHARE = 0.25
_NEAR_ODDS = 8


class Sample(NamedTuple):
    """Blocks, and how many of the `skipped` each stands for: one over its chance of being drawn."""

    blocks: Ints
    weights: Array
    skipped: int


class Recall(NamedTuple):
    """The estimated number of `missed` objects, and recall with its 95% interval."""

    missed: float
    estimate: float
    low: float
    high: float


def budget(share: float, blocks_run: int) -> int:
    """How many blocks an audit samples. A gate that flagged nothing must not stop it from being enlarged."""
    return max(math.ceil(share * max(blocks_run, 1)), FEWEST_BLOCKS)


def draw(
    plan: StagePlan, examined: BlockSet, near: Ints, count: int, seed: int, within: BlockSet | None = None
) -> Sample:
    """`count` skipped blocks of the region, or of those `within` masks. Up to a quarter are near misses."""
    grid, random = plan.tiling.blocks, np.random.default_rng(seed)
    if within is None:
        inside = (
            len(examined) if plan.area is None else int(plan.region_blocks.holds(grid.indices(examined.ids())).sum())
        )
        skipped = plan.region_blocks.size - inside
    else:
        skipped = len(within - examined)
    count = min(count, skipped)
    near = near[asked(plan, within, near) & ~examined.holds(near)]
    # The very nearest all run. The next are sampled apart, if an even draw would take fewer of them.
    each = int(count * _NEAR_SHARE / 2)
    nearest, following = near[:each], near[each : each * (1 + _NEAR_ODDS)]
    following = following[: len(following) * (count * _NEAR_ODDS < skipped)]
    drawn = random.choice(following, min(each, len(following)), replace=False)
    others = skipped - len(nearest) - len(following)
    apart, wanted = near[: skipped - others], min(count - len(nearest) - len(drawn), others)
    if within is None and others >= plan.region_blocks.size / 4 and wanted <= others / 4:
        even = _by_trial(plan, examined, apart, wanted, random)
    else:
        among = BlockSet.covering(plan.tiling, plan.extent) if within is None else within
        even = (among - examined - BlockSet.of(plan.tiling, apart)).sample(wanted, random)
    strata = [(nearest, len(nearest)), (drawn, len(following)), (even, others)]
    weights = [np.full(len(blocks), size / max(len(blocks), 1)) for blocks, size in strata]
    return Sample(np.concatenate([blocks for blocks, _ in strata]), np.concatenate(weights), skipped)


def asked(plan: StagePlan, within: BlockSet | None, blocks: Ints) -> Array:
    """Which blocks the audit speaks for."""
    return plan.region_blocks.holds(plan.tiling.blocks.indices(blocks)) if within is None else within.holds(blocks)


def _by_trial(plan: StagePlan, examined: BlockSet, apart: Ints, count: int, random: np.random.Generator) -> Ints:
    """An even draw that costs nothing for the blocks that it leaves, of which a huge image has too many to list."""
    home, grid = plan.region_blocks, plan.tiling.blocks
    blocks = np.empty(0, np.int64)
    while len(blocks) < count:
        tried = grid.ids(random.integers(home.lo, home.hi, (2 * count + 8, len(home.lo))))
        blocks = np.concatenate([blocks, tried[~examined.holds(tried) & ~np.isin(tried, apart)]])
        blocks = blocks[np.sort(np.unique(blocks, return_index=True)[1])]
    return blocks[:count]


def shares(blocks: Ints, members: Ints) -> Array:
    """How many objects each of `blocks` holds, given rows of block and object. An object's blocks share it."""
    _, which, spans = np.unique(members[:, 1], return_inverse=True, return_counts=True)
    order = np.argsort(blocks)
    place = np.searchsorted(blocks, members[:, 0], sorter=order)
    drawn = np.isin(members[:, 0], blocks)
    return np.bincount(order[place[drawn]], 1 / spans[which[drawn]], len(blocks))


def recall(found: int, seen: int, weights: Array, held: Array, crowding: float) -> Recall:
    """From the objects that the run `found`, those `seen` by the audit, and those `held` by each sampled block.

    The blocks that were not drawn hold a weighted sum of counts, which gets the gamma interval of Fay and Feuer
    (1997). Its upper end allows for one more hit than was seen, of the heaviest weight, and of as many objects as
    share a block among those found (`crowding`) or among the misses.
    """
    from scipy.special import gammaincinv

    def quantile(level: float, mean: float, variance: float) -> float:
        return float(gammaincinv(mean**2 / variance, level) * variance / mean) if mean > 0 else 0.0

    heaviest, known = float(weights.max(initial=1)), round(float(held.sum()), 6)
    lump = max(1.0, crowding, float(held @ held) / known if known else 0.0)
    mean, variance = float((weights - 1) @ held), float((weights * (weights - 1)) @ held**2)
    most = quantile(1 - _TAIL, mean + (heaviest - 1) * lump, variance + heaviest * (heaviest - 1) * lump**2)
    missed = [max(known + unseen, seen) for unseen in (mean, most, quantile(_TAIL, mean, variance))]
    estimate, low, high = (found / (found + count) if count else 1.0 for count in missed)
    return Recall(missed[0], estimate, low, high)


def blocks_to_narrow(found: int, missed: float, sample: Sample, crowding: float) -> int:
    """About how large an even sample makes the interval no longer wide, if misses are as common as estimated."""
    count = max(len(sample.blocks), 1)
    while (count := math.ceil(count * 1.25)) < sample.skipped:
        weight = sample.skipped / count
        hits = min(round(missed / weight / crowding), 10**5)
        bounds = recall(found, 0, np.full(hits + 1, weight), np.append(np.full(hits, crowding), 0), crowding)
        if bounds.high - bounds.low <= WIDE:
            return count
    return sample.skipped
