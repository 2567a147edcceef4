"""Shares out the writing of the labels' coarser levels. One task writes each shard."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from cascade_dask.results.claim import Claim
from cascade_dask.results.label_levels import Rung, families, write_family
from cascade_dask.runtime.session import Session

if TYPE_CHECKING:
    from cascade_dask.runtime.pool import Pool

TASK_SHARDS = 4
_MOST_TASKS = 64


def write_levels(pool: Pool, claim: Claim, rungs: list[Rung], shards: list[int]) -> None:
    """`shards` are those of the first rung that may hold an object."""
    while len(rungs) > 1 and len(shards) > TASK_SHARDS:
        found = families(rungs[0], rungs[1], shards)
        count = min(len(found), len(shards) // TASK_SHARDS, _MOST_TASKS * max(pool.slots(), 1))
        calls = [(claim, rungs[0], rungs[1], found[first::count]) for first in range(count)]
        shards, rungs = sorted(itertools.chain(*pool.map(coarsen, calls, doing="writing coarser labels"))), rungs[1:]
    if len(rungs) > 1 and shards:
        pool.call(coarsen_rest, claim, rungs, shards)


def coarsen(session: Session, claim: Claim, fine: Rung, coarse: Rung, found: list[tuple[int, list[int]]]) -> list[int]:
    """Write these families' shards, and give those that hold an object."""
    claim.confirm()
    return [shard for shard, children in found if write_family(fine, coarse, shard, children)]


def coarsen_rest(session: Session, claim: Claim, rungs: list[Rung], shards: list[int]) -> None:
    """Once few shards are left, a task for each level would cost more than the work."""
    for fine, coarse in itertools.pairwise(rungs):
        shards = coarsen(session, claim, fine, coarse, families(fine, coarse, shards))
