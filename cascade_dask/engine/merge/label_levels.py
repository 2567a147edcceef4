"""Shares out the writing of the labels' coarser levels. One task writes each shard."""

from __future__ import annotations

import itertools

from cascade_dask.executor.base import Executor
from cascade_dask.results.claim import Claim
from cascade_dask.results.label_levels import LabelLevel, parent_shards, write_parent_shard

TASK_SHARDS = 4
_MOST_TASKS_PER_SLOT = 64


def write_levels(executor: Executor, claim: Claim, levels: list[LabelLevel], shards: list[int]) -> None:
    """Write every level but the first. `shards` are those of the first that may hold an object."""
    while len(levels) > 1 and len(shards) > TASK_SHARDS:
        found = parent_shards(levels[0], levels[1], shards)
        count = min(len(found), len(shards) // TASK_SHARDS, _MOST_TASKS_PER_SLOT * max(executor.slots(), 1))
        calls = [(claim, levels[0], levels[1], found[first::count]) for first in range(count)]
        shards = sorted(itertools.chain(*executor.map(coarsen, calls, doing="writing coarser labels")))
        levels = levels[1:]
    if len(levels) > 1 and shards:
        executor.call(coarsen_rest, claim, levels, shards)


def coarsen(claim: Claim, fine: LabelLevel, coarse: LabelLevel, found: list[tuple[int, list[int]]]) -> list[int]:
    """Write coarse shards, each from the fine ones under it, and give those that hold an object."""
    claim.confirm()
    return [shard for shard, children in found if write_parent_shard(fine, coarse, shard, children)]


def coarsen_rest(claim: Claim, levels: list[LabelLevel], shards: list[int]) -> None:
    """Write all the remaining levels. Once few shards are left, a task for each would cost more than the work."""
    for fine, coarse in itertools.pairwise(levels):
        shards = coarsen(claim, fine, coarse, parent_shards(fine, coarse, shards))
