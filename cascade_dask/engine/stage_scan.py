"""The driver's loop over one stage's blocks."""

from __future__ import annotations

import functools
import itertools
import time
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from cascade_dask.engine.frontier import BlockBatch, Frontier
from cascade_dask.engine.hints import Hints
from cascade_dask.engine.journal import BlockDigest, Journal, ScanResult
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.scan_task import scan_batch
from cascade_dask.engine.task_size import TaskSizer
from cascade_dask.errors import RunError
from cascade_dask.executor.base import Executor, Task
from cascade_dask.geometry import Box
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.progress import Progress

_DIGESTS_KEPT = 3
_HINTS_HELD = 64
"""Hints are joined whenever so many tasks' have gathered, which bounds the driver's memory."""
_RECORDS_PER_TASK = 64
_MAIN = "main"
"""How the names of a stage's own records begin. Those of calibration's samples begin otherwise."""


@dataclass(slots=True)
class GroupForeground:
    """How much foreground a group of blocks has, and the records that hold it."""

    fragments: int = 0
    blocks: int = 0
    records: list[str] = field(default_factory=list)


class StageScan:
    """The scan of a stage's `flagged` blocks, and of those that their objects reach.

    `resume` takes in what the journal holds, and `run` does the rest. More than `max_blocks` blocks stop the run.
    Unless it `follows`, the blocks that objects reach are only noted.

    Attributes:
        accepted: The flagged blocks that become foreground without a call of the detector.
        apart_from: For an audit, whose sample is `flagged`: the blocks that the run has examined.
        found: The foreground so far, by group.
        sampled: The blocks that calibration left in this journal.
        digests: Those of the blocks with most foreground, and of the latest.
        precisions: The floating-point types that its network computed in, which can differ by machine.
        detector_seconds: The time of all tasks.
        earlier_seconds: How long earlier attempts ran this stage.
    """

    def __init__(
        self,
        executor: Executor,
        stage_plan: StagePlan,
        journal: Journal,
        flagged: BlockSet,
        *,
        accepted: BlockSet | None = None,
        apart_from: BlockSet | None = None,
        max_blocks: int | None = None,
        follows: bool = True,
    ) -> None:
        self.executor = executor
        self.stage_plan = stage_plan
        self.journal = journal
        self.max_blocks = max_blocks
        self.accepted = BlockSet(stage_plan.tiling) if accepted is None else accepted
        self.apart_from = BlockSet(stage_plan.tiling) if apart_from is None else apart_from
        self.frontier = Frontier(stage_plan, flagged, stage_plan.follows and follows, apart_from)
        self.found: dict[int, GroupForeground] = defaultdict(GroupForeground)
        self.sampled = BlockSet(stage_plan.tiling)
        self.digests: list[BlockDigest] = []
        self.precisions: set[str] = set()
        self.detector_seconds = 0.0
        self.earlier_seconds = 0.0
        self._hints: list[Hints] = []
        self._sizer = TaskSizer(is_remote="://" in stage_plan.image.location)
        self._started = time.monotonic()

    @property
    def gpu(self) -> bool:
        return self.stage_plan.stage.detector.uses_gpu

    @property
    def examined(self) -> BlockSet:
        return self.frontier.done

    @property
    def hints(self) -> Hints:
        self._hints = [Hints.join(self._hints)]
        return self._hints[0]

    @property
    def seconds(self) -> float:
        return self.earlier_seconds + time.monotonic() - self._started

    @property
    def most_foreground(self) -> BlockDigest | None:
        return min(self.digests, key=_by_foreground, default=None)

    def resume(self, prefix: str | None = None) -> bool:
        """Take in the journal's records, or those with one prefix. The result says whether there were any."""
        records = self.journal.records(prefix)
        calls = [
            (self.stage_plan, self.journal, records[first : first + _RECORDS_PER_TASK])
            for first in range(0, len(records), _RECORDS_PER_TASK)
        ]
        for result in itertools.chain.from_iterable(self.executor.map(read_results, calls)):
            # A task that ran twice left two records, and a block must count once.
            if result.outcome.ran & self.examined:
                continue
            self._add(result, None)
            if result.outcome.record.startswith(_MAIN):
                self.earlier_seconds = max(self.earlier_seconds, result.clock)
            else:
                self.sampled.add(result.outcome.ran)
        return bool(records)

    def run(self, progress: Progress, prefix: str = _MAIN) -> None:
        """Run blocks until none is left. The names of their records begin with `prefix`."""
        running: dict[int, BlockBatch] = {}

        def next_task() -> Task | None:
            self._check_limit()
            slots = max(self.executor.slots(self.gpu), 1)
            seconds = self._sizer.seconds(slots, self.seconds)
            batch = self.frontier.take(self._sizer.blocks(seconds, slots, self.frontier.waiting))
            if batch is None:
                return None
            accepted = self.accepted.only(part.group for part in batch.parts)
            args = (self.stage_plan, self.journal, batch, accepted, prefix, seconds, self.seconds)
            task = Task(scan_batch, args, functools.partial(_describe, self.stage_plan, batch))
            running[id(task)] = batch
            return task

        progress.update(self.frontier.finished, self.frontier.total)
        for task, result in self.executor.stream(next_task, self.gpu):
            batch = running.pop(id(task))
            self._add(result, batch)
            self._sizer.record(len(batch), len(result.outcome.ran), result.seconds)
            progress.update(self.frontier.finished, self.frontier.total)

    def _check_limit(self) -> None:
        if self.max_blocks is not None and (needed := self.frontier.total - len(self.accepted)) > self.max_blocks:
            raise RunError(
                f"stage {self.stage_plan.stage.index} needs at least {needed:,} blocks, and max_blocks "
                f"(--max-blocks) is {self.max_blocks:,}. Check the thresholds, or raise the limit and run again to "
                "resume."
            )

    def _add(self, result: ScanResult, batch: BlockBatch | None) -> None:
        self.frontier.finish(result.outcome, batch)
        self.detector_seconds += result.seconds
        if result.precision is not None:
            self.precisions.add(result.precision)
        for group, fragments, blocks in result.sizes.tolist():
            found = self.found[group]
            found.fragments += fragments
            found.blocks += blocks
            found.records.append(result.outcome.record)
        self._hints.append(result.hints)
        if len(self._hints) > _HINTS_HELD:
            self._hints = [Hints.join(self._hints)]
        if result.digest is not None:
            self.digests = [*sorted(self.digests, key=_by_foreground)[: _DIGESTS_KEPT - 1], result.digest]


def read_results(stage_plan: StagePlan, journal: Journal, records: list[str]) -> list[ScanResult]:
    """The results of the tasks that wrote `records`, but for those that are damaged."""
    return [result for record in records if (result := journal.read_result(record, stage_plan.tiling))]


def _by_foreground(digest: BlockDigest) -> tuple[int, int]:
    return -digest.voxels, digest.block


def _describe(stage_plan: StagePlan, batch: BlockBatch) -> str:
    """Where a batch lies, for an error message."""
    ids = [stage_plan.tiling.ids(part.group, part.bits) for part in batch.parts]
    ids.append(np.array([visit.block for visit in batch.visits], np.int64))
    lo, hi = stage_plan.tiling.blocks.bounds(np.concatenate(ids))
    box = Box.between(lo.min(axis=0), hi.max(axis=0)).describe(stage_plan.image.axes)
    return f"in stage {stage_plan.stage.index}, at the block(s) in {box} of level {stage_plan.stage.level_index}"
