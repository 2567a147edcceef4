"""Which blocks of a stage are next: those flagged, and those that objects reach."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from cascade_dask.engine.groups import groups_per_job, running_order
from cascade_dask.engine.layout import StagePlan
from cascade_dask.geometry import Ints, by_value
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.image import Array


class Part(NamedTuple):
    """Blocks of one group. Given `claimed`, the job alone may follow objects into that group's other blocks."""

    group: int
    bits: int
    claimed: int | None


class Visit(NamedTuple):
    """A block outside the region or the sample, where only what touches `seeds` (rows of start and stop) is followed.

    `record` holds its runs, if it has run before.
    """

    block: int
    seeds: Ints
    record: str | None


@dataclass(frozen=True)
class BlockBatch:
    """Blocks for one task. With `by_seeds`, it reports the seeds of every block that an object reaches."""

    parts: list[Part]
    visits: list[Visit]
    by_seeds: bool = False

    def __len__(self) -> int:
        return sum(part.bits.bit_count() for part in self.parts) + len(self.visits)


@dataclass(frozen=True)
class Outcome:
    """What a job did. `seeds` has a row of block, start and stop for each run that reaches out of the region."""

    record: str
    ran: BlockSet
    reached: BlockSet
    seeds: Ints


class Frontier:
    """Hands out each block once. The blocks run in the end do not depend on the order or the size of jobs.

    Unless it `follows`, the blocks that objects reach only gather in `beyond`. Given `examined`, the blocks of the
    run that it audits, `flagged` is a sample: only the objects in it are followed, to their ends.
    """

    def __init__(self, plan: StagePlan, flagged: BlockSet, follows: bool, examined: BlockSet | None = None) -> None:
        self.plan, self.follows = plan, follows
        self._flagged = flagged
        self._examined = examined
        self.beyond = BlockSet(plan.tiling)
        self.done = BlockSet(plan.tiling)
        self.finished = 0
        self.waiting = len(flagged)
        self.running = 0
        order = running_order(plan.stage, plan.tiling, np.fromiter(flagged.bits, np.int64)).tolist()
        self._ready = OrderedDict((group, flagged.bits[group]) for group in order)
        self._held: dict[int, int] = {}  # For each group that a job is following in, what waits for that job.
        self._busy: dict[int, int] = {}
        self._seen: dict[int, Ints] = {}  # For each visited block, the starts of all the seeds that it has had.
        self._records: dict[int, str] = {}
        self._seeds: dict[int, list[Ints]] = {}  # Those that wait for its next visit.
        self._visiting: set[int] = set()

    @property
    def total(self) -> int:
        """The blocks known so far to need running."""
        return self.finished + self.running + self.waiting

    def take(self, limit: int) -> BlockBatch | None:
        """Up to `limit` blocks that are ready, or None."""
        parts: list[Part] = []
        most_groups = groups_per_job(self.plan.stage, self.plan.tiling)
        while self._ready and limit > 0 and len(parts) < most_groups:
            group, bits = next(iter(self._ready.items()))
            if parts and bits.bit_count() > limit:
                break
            taken = _lowest(bits, limit)
            self._busy[group] = self._busy.get(group, 0) | taken
            claimed = None
            if taken != bits:
                self._ready[group] = bits ^ taken
            else:
                del self._ready[group]
                if self.follows:
                    self._held[group] = 0
                    claimed = self._busy[group] | self.done.bits.get(group, 0)
            parts.append(Part(group, taken, claimed))
            limit -= taken.bit_count()
            self.waiting -= taken.bit_count()
            self.running += taken.bit_count()
        blocks = list(islice((block for block in self._seeds if block not in self._visiting), max(limit, 0)))
        self._visiting.update(blocks)
        visits = [Visit(block, np.concatenate(self._seeds.pop(block)), self._records.get(block)) for block in blocks]
        return BlockBatch(parts, visits, self._examined is not None) if parts or visits else None

    def finish(self, outcome: Outcome, batch: BlockBatch | None = None) -> None:
        """Take in what `batch` did, or with no job, what an earlier attempt did."""
        self.finished += len(outcome.ran)
        self.done.add(outcome.ran)
        wanted = dict.fromkeys(outcome.ran.bits, 0)
        if self.follows:
            wanted |= outcome.reached.bits
        else:
            self.beyond.add(outcome.reached)
        for part in batch.parts if batch else ():
            self.running -= part.bits.bit_count()
            if busy := self._busy.pop(part.group) & ~part.bits:
                self._busy[part.group] = busy
            held = 0 if part.claimed is None else self._held.pop(part.group)
            self.waiting -= held.bit_count()
            wanted[part.group] = wanted.get(part.group, 0) | part.bits | held
        for group, bits in wanted.items():
            self._want(group, bits)
        if self.follows and (self.plan.area is not None or self._examined is not None):
            self._add_seeds(outcome, batch)

    def add(self, blocks: BlockSet) -> None:
        for group, bits in blocks.bits.items():
            self._want(group, bits)

    def _add_seeds(self, outcome: Outcome, batch: BlockBatch | None) -> None:
        self._visiting.difference_update(visit.block for visit in (batch.visits if batch else ()))
        ids = outcome.ran.ids()
        self._records.update(dict.fromkeys(ids[self._needs_visits(ids)].tolist(), outcome.record))
        seeds = outcome.seeds[self._needs_visits(outcome.seeds[:, 0])]
        for block, rows in by_value(seeds[:, 0]):
            seen = self._seen.get(block, np.empty(0, np.int64))
            fresh = rows[~np.isin(seeds[rows, 1], seen)]
            if len(fresh):
                self._seen[block] = np.union1d(seen, seeds[fresh, 1])
                self._seeds.setdefault(block, []).append(seeds[fresh, 1:])

    def _needs_visits(self, blocks: Ints) -> Array:
        """Which blocks do not have all their objects followed anyway."""
        in_region = self.plan.region_blocks.holds(self.plan.tiling.blocks.indices(blocks))
        if self._examined is None:
            return ~in_region
        # Outside the region, the run followed only its own objects, so a missed one can pass through its blocks.
        return ~self._flagged.holds(blocks) & ~(in_region & self._examined.holds(blocks))

    def _want(self, group: int, bits: int) -> None:
        queue = self._held if group in self._held else self._ready
        before = queue.get(group, 0)
        after = (before | bits) & ~self.done.bits.get(group, 0) & ~self._busy.get(group, 0)
        self.waiting += after.bit_count() - before.bit_count()
        if after or queue is self._held:
            queue[group] = after
        else:
            queue.pop(group, None)


def _lowest(bits: int, count: int) -> int:
    """The lowest `count` set bits."""
    if bits.bit_count() <= count:
        return bits
    rest = bits
    for _ in range(count):
        rest &= rest - 1
    return bits ^ rest
