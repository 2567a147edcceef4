"""Which blocks of a stage are next: those flagged, and those that objects reach."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from cascade_dask.engine.groups import groups_per_task, running_order
from cascade_dask.engine.layout import StagePlan
from cascade_dask.geometry import Ints, by_value
from cascade_dask.geometry.blocks import BlockSet, Tiling
from cascade_dask.image import Array


class Part(NamedTuple):
    """Blocks of one group, with a bit for each.

    Given `taken`, the bits of the group's blocks that are done or handed out, this task alone may follow objects
    into the group's other blocks.
    """

    group: int
    bits: int
    taken: int | None


class Visit(NamedTuple):
    """A block outside the region or the audit's sample, in which only what touches `seeds` is followed.

    A seed is a run of foreground in a neighbouring block, as a row of start and stop. `record` holds the block's own
    runs, if it has run before.
    """

    block: int
    seeds: Ints
    record: str | None


@dataclass(frozen=True)
class BlockBatch:
    """The blocks of one task. With `by_seeds`, it reports the seeds of every block that an object reaches."""

    parts: list[Part]
    visits: list[Visit]
    by_seeds: bool = False

    def __len__(self) -> int:
        return sum(part.bits.bit_count() for part in self.parts) + len(self.visits)

    def taken_blocks(self, tiling: Tiling) -> BlockSet:
        """In each group where this task may follow objects, the blocks that are done or handed out."""
        return BlockSet(tiling, {part.group: part.taken for part in self.parts if part.taken is not None})


@dataclass(frozen=True)
class Outcome:
    """What a task did: the blocks that it `ran`, and those that their objects `reached`.

    `seeds` has a row of block, start and stop for each run that reaches a block which needs a visit.
    """

    record: str
    ran: BlockSet
    reached: BlockSet
    seeds: Ints


class Frontier:
    """Hands out each block once. The blocks run in the end do not depend on the order or the size of tasks.

    Unless it `follows`, the blocks that objects reach only gather in `beyond`. Given `examined`, the blocks of the
    run that it audits, `flagged` is a sample: only the objects in it are followed, to their ends.

    Attributes:
        done: The blocks that have run.
        finished, running, waiting: How many blocks have run, are handed out, and are still to be handed out.
    """

    def __init__(
        self, stage_plan: StagePlan, flagged: BlockSet, follows: bool, examined: BlockSet | None = None
    ) -> None:
        self.stage_plan = stage_plan
        self.follows = follows
        self.beyond = BlockSet(stage_plan.tiling)
        self.done = BlockSet(stage_plan.tiling)
        self.finished = 0
        self.waiting = len(flagged)
        self.running = 0
        self._flagged = flagged
        self._examined = examined
        # By group: the blocks that can be handed out, those that are, and those that must wait for the task that
        # is following objects in their group, since it may run them itself.
        order = running_order(stage_plan.stage, stage_plan.tiling, np.fromiter(flagged.bits, np.int64)).tolist()
        self._ready = OrderedDict((group, flagged.bits[group]) for group in order)
        self._handed_out: dict[int, int] = {}
        self._held_back: dict[int, int] = {}
        # By visited block: the starts of all the seeds that it has had, the seeds that wait, and its record.
        self._seen_seeds: dict[int, Ints] = {}
        self._waiting_seeds: dict[int, list[Ints]] = {}
        self._records: dict[int, str] = {}
        self._visiting: set[int] = set()

    @property
    def total(self) -> int:
        """The blocks known so far to need running."""
        return self.finished + self.running + self.waiting

    def take(self, limit: int) -> BlockBatch | None:
        """Up to `limit` blocks that are ready, or None. Those of one call area stay together, even if more."""
        parts: list[Part] = []
        most_groups = groups_per_task(self.stage_plan.stage, self.stage_plan.tiling)
        while self._ready and limit > 0 and len(parts) < most_groups:
            group, bits = next(iter(self._ready.items()))
            if parts and bits.bit_count() > limit:
                break
            parts.append(self._take_part(group, self.stage_plan.tiling.first_areas(bits, limit)))
            limit -= parts[-1].bits.bit_count()
        visits = self._take_visits(limit)
        if not parts and not visits:
            return None
        return BlockBatch(parts, visits, by_seeds=self._examined is not None)

    def finish(self, outcome: Outcome, batch: BlockBatch | None = None) -> None:
        """Take in what the task of `batch` did; or with no batch, what a task of an earlier attempt did."""
        self.finished += len(outcome.ran)
        self.done.add(outcome.ran)
        # The groups that ran are looked at even if they gain nothing, so that their done blocks stop waiting.
        wanted = dict.fromkeys(outcome.ran.bits, 0)
        if self.follows:
            wanted |= outcome.reached.bits
        else:
            self.beyond.add(outcome.reached)
        if batch is not None:
            for part in batch.parts:
                wanted[part.group] = wanted.get(part.group, 0) | self._take_back(part)
            self._visiting.difference_update(visit.block for visit in batch.visits)
        for group, bits in wanted.items():
            self._queue(group, bits)
        if self.follows and (self.stage_plan.area is not None or self._examined is not None):
            self._add_seeds(outcome)

    def add(self, blocks: BlockSet) -> None:
        """Have `blocks` run too."""
        for group, bits in blocks.bits.items():
            self._queue(group, bits)

    def _take_part(self, group: int, bits: int) -> Part:
        self._handed_out[group] = self._handed_out.get(group, 0) | bits
        self.waiting -= bits.bit_count()
        self.running += bits.bit_count()
        if rest := self._ready[group] & ~bits:
            self._ready[group] = rest
            return Part(group, bits, None)
        del self._ready[group]
        if not self.follows:
            return Part(group, bits, None)
        self._held_back[group] = 0
        return Part(group, bits, taken=self._handed_out[group] | self.done.bits.get(group, 0))

    def _take_back(self, part: Part) -> int:
        """End the handing out of `part`. Gives its blocks, and those that were held back for it."""
        self.running -= part.bits.bit_count()
        if others := self._handed_out.pop(part.group) & ~part.bits:
            self._handed_out[part.group] = others
        held_back = 0 if part.taken is None else self._held_back.pop(part.group)
        self.waiting -= held_back.bit_count()
        return part.bits | held_back

    def _take_visits(self, limit: int) -> list[Visit]:
        free = (block for block in self._waiting_seeds if block not in self._visiting)
        blocks = list(islice(free, max(limit, 0)))
        self._visiting.update(blocks)
        return [
            Visit(block, np.concatenate(self._waiting_seeds.pop(block)), self._records.get(block)) for block in blocks
        ]

    def _add_seeds(self, outcome: Outcome) -> None:
        ran = outcome.ran.ids()
        self._records.update(dict.fromkeys(ran[self._needs_visits(ran)].tolist(), outcome.record))
        blocks, starts, stops = outcome.seeds.T
        wanted = np.flatnonzero(self._needs_visits(blocks))
        for block, members in by_value(blocks[wanted]):
            seen = self._seen_seeds.get(block, np.empty(0, np.int64))
            rows = wanted[members]
            fresh = rows[~np.isin(starts[rows], seen)]
            if len(fresh):
                self._seen_seeds[block] = np.union1d(seen, starts[fresh])
                self._waiting_seeds.setdefault(block, []).append(np.stack([starts[fresh], stops[fresh]], axis=1))

    def _needs_visits(self, blocks: Ints) -> Array:
        """Which blocks do not have all their objects followed anyway."""
        in_region = self.stage_plan.region_blocks.holds(self.stage_plan.tiling.blocks.indices(blocks))
        if self._examined is None:
            return ~in_region
        # Outside the region, the run followed only its own objects, so a missed one can pass through its blocks.
        return ~self._flagged.holds(blocks) & ~(in_region & self._examined.holds(blocks))

    def _queue(self, group: int, bits: int) -> None:
        """Add blocks to those that wait in `group`, and drop any that are done or handed out."""
        is_held_back = group in self._held_back
        queue = self._held_back if is_held_back else self._ready
        before = queue.get(group, 0)
        after = (before | bits) & ~self.done.bits.get(group, 0) & ~self._handed_out.get(group, 0)
        self.waiting += after.bit_count() - before.bit_count()
        if after or is_held_back:
            queue[group] = after
        else:
            queue.pop(group, None)
