"""The driver's loop over one stage's blocks."""

from __future__ import annotations

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from cascade_dask.engine.detect import detection_for
from cascade_dask.engine.frontier import BlockBatch, Frontier
from cascade_dask.engine.hints import Hints
from cascade_dask.engine.journal import BlockDigest, Journal, ScanResult
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.scan_task import scan
from cascade_dask.engine.scorers import loaded_scorer
from cascade_dask.errors import InputError, RunError
from cascade_dask.executor.base import Executor, Task
from cascade_dask.geometry import Box
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.progress import Progress

_WITNESSES = 3
_HINTS_HELD = 64
_EXPLORED_PER_BLOCK = 6
_EXPLORED_EXTRA = 64
_RECORDS_PER_TASK = 64
_SHORTEST_JOB_S = 0.3
_SHORTEST_REMOTE_JOB_S = 2.0
_LONGEST_JOB_S = 60.0
_DRIVER_S_PER_JOB = 0.01
_SHARE_AT_RISK = 0.02


@dataclass(slots=True)
class Found:
    """A group's foreground."""

    runs: int = 0
    blocks: int = 0
    records: list[str] = field(default_factory=list)


class StageScan:
    """What is known of a stage's blocks, from its journal and from this attempt.

    Flagged blocks that are also in `filled` become foreground. Given `apart_from`, the blocks that a run has examined,
    it is that run's audit, and `flagged` its sample. Unless it `follows`, it runs only what `explore` asks for.
    More than `max_blocks` blocks stop the run.
    """

    def __init__(
        self,
        executor: Executor,
        plan: StagePlan,
        journal: Journal,
        flagged: BlockSet,
        *,
        filled: BlockSet | None = None,
        apart_from: BlockSet | None = None,
        max_blocks: int | None = None,
        follows: bool = True,
    ) -> None:
        self.executor, self.plan, self.journal, self.max_blocks = executor, plan, journal, max_blocks
        self.filled, self.apart_from = filled or BlockSet(plan.tiling), apart_from or BlockSet(plan.tiling)
        self.gpu = plan.stage.detector.uses_gpu
        self.frontier = Frontier(plan, flagged, plan.follows and follows, apart_from)
        self.found: dict[int, Found] = defaultdict(Found)
        self.sampled = BlockSet(plan.tiling)
        """The blocks that calibration left in this journal."""
        self.witnesses: list[BlockDigest] = []
        self.detector_seconds = 0.0
        self.earlier_seconds = 0.0
        self._hints: list[Hints] = []
        self._label = "main"
        self._started = time.monotonic()
        self._block_s: float | None = None
        self._limit = 1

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
        return max(self.witnesses, key=lambda witness: (witness.voxels, -witness.block), default=None)

    def resume(self, label: str | None = None) -> bool:
        """Take in the journal's records, or those with one label. The result says whether there were any."""
        records = self.journal.records(label)
        batches = (records[i : i + _RECORDS_PER_TASK] for i in range(0, len(records), _RECORDS_PER_TASK))
        for reports in self.executor.map(read_reports, ((self.plan, self.journal, batch) for batch in batches)):
            for report in reports:
                # A task that ran twice left two records, and a block must count once.
                if not report.outcome.ran & self.examined:
                    self._add(report, None)
                    if report.outcome.record.startswith("main"):
                        self.earlier_seconds = max(self.earlier_seconds, report.clock)
                    else:
                        self.sampled.add(report.outcome.ran)
        return bool(records)

    def explore(self, blocks: BlockSet, label: str, progress: Progress) -> None:
        """Run `blocks` and follow their objects, ring by ring, for as long as that takes few blocks."""
        allowed = len(self.examined) + _EXPLORED_PER_BLOCK * len(blocks) + _EXPLORED_EXTRA
        for ring in itertools.count():
            blocks = blocks - self.examined
            if not blocks or len(self.examined) + len(blocks) > allowed:
                break
            self._label = f"{label}-{ring}"
            self.frontier.add(blocks)
            if self.resume(self._label) and not ring:
                verify(self.executor, self.plan, self.witnesses, str(self.journal.folder))
            self.run(progress)
            blocks, self.frontier.beyond = self.frontier.beyond, BlockSet(self.plan.tiling)

    def run(self, progress: Progress) -> None:
        frontier = self.frontier
        progress.update(frontier.finished, frontier.total)
        for task, report in self.executor.stream(self._next_task, self.gpu):
            batch = task.args[2]
            self._add(report, batch)
            each = report.seconds / max(len(report.outcome.ran), len(batch))
            self._block_s = each if self._block_s is None else (self._block_s + each) / 2
            self._limit = max(self._limit, 8 * len(batch))
            progress.update(frontier.finished, frontier.total)

    def _next_task(self) -> Task | None:
        """Jobs are long enough to hide Dask's cost and to keep records few, and short enough to lose little."""
        if self.max_blocks is not None and (needed := self.frontier.total - len(self.filled)) > self.max_blocks:
            raise RunError(
                f"stage {self.plan.stage.index} needs at least {needed:,} blocks, and max_blocks (--max-blocks) is "
                f"{self.max_blocks:,}. Check the thresholds, or raise the limit and run again to resume."
            )
        slots = max(self.executor.slots(self.gpu), 1)
        # A job waits for its first read, which from a server takes tens of milliseconds.
        least_s = _SHORTEST_REMOTE_JOB_S if "://" in self.plan.image.location else _SHORTEST_JOB_S
        wanted_s = min(max(least_s, _DRIVER_S_PER_JOB * slots, _SHARE_AT_RISK * self.seconds), _LONGEST_JOB_S)
        limit = 1
        if self._block_s is not None:
            # Jobs shrink toward the end, so that all slots finish together.
            tail_s = max(self.frontier.waiting * self._block_s / (2 * slots), wanted_s / 8)
            limit = min(max(int(min(wanted_s, tail_s) / max(self._block_s, 1e-7)), 1), self._limit)
        # A power of two cuts a group into boxes, which read together.
        batch = self.frontier.take(1 << limit.bit_length() - 1)
        if batch is None:
            return None
        filled = self.filled.only(part.group for part in batch.parts)
        args = (self.plan, self.journal, batch, filled, self._label, wanted_s, self.seconds)
        return Task(scan, args, lambda: self._about(batch))

    def _add(self, report: ScanResult, batch: BlockBatch | None) -> None:
        self.frontier.finish(report.outcome, batch)
        self.detector_seconds += report.seconds
        for group, runs, blocks in report.sizes.tolist():
            found = self.found[group]
            found.runs += runs
            found.blocks += blocks
            found.records.append(report.outcome.record)
        self._hints.append(report.hints)
        if len(self._hints) > _HINTS_HELD:
            self._hints = [self.hints]
        if report.witness is not None:
            # The fullest blocks, and the latest.
            ranked = sorted(self.witnesses, key=lambda witness: (-witness.voxels, witness.block))
            self.witnesses = [*ranked[: _WITNESSES - 1], report.witness]

    def _about(self, batch: BlockBatch) -> str:
        tiling = self.plan.tiling
        ids = [tiling.ids(part.group, part.bits) for part in batch.parts]
        ids.append(np.array([visit.block for visit in batch.visits], np.int64))
        lo, hi = tiling.blocks.bounds(np.concatenate(ids))
        box = Box.between(lo.min(axis=0), hi.max(axis=0)).describe(self.plan.image.axes)
        return f"in stage {self.plan.stage.index}, at the block(s) in {box} of level {self.plan.stage.level_index}"


def read_reports(plan: StagePlan, journal: Journal, records: list[str]) -> list[ScanResult]:
    return [report for record in records if (report := journal.read_report(record, plan.tiling))]


def digest_block(plan: StagePlan, block: int) -> BlockDigest:
    with loaded_scorer(plan.stage) as scorer:
        detection = detection_for(plan, scorer)
        detection.runs([np.array([block])])
    assert detection.witness is not None
    return detection.witness


def verify(executor: Executor, plan: StagePlan, witnesses: Iterable[BlockDigest], folder: str) -> None:
    """Run finished blocks again. A detector can depend on what its fingerprint does not show, such as a server."""
    witnesses = list(witnesses)
    gpu = plan.stage.detector.uses_gpu
    # Reduced precision on another device moves voxels that lie near the threshold.
    slack = 0.02 if gpu else 1e-5
    for old, new in zip(
        witnesses, executor.map(digest_block, [(plan, old.block) for old in witnesses], gpu), strict=True
    ):
        flips = 3 if gpu else 0
        same_count = math.isclose(old.voxels, new.voxels, rel_tol=slack, abs_tol=flips)
        means = [witness.score_sum / witness.voxels for witness in (old, new) if witness.voxels]
        same_score = len(means) < 2 or math.isclose(*means, rel_tol=slack)
        if not same_count or not same_score:
            box = plan.tiling.blocks.box(old.block).describe(plan.image.axes)
            raise InputError(
                f"{folder} holds another run: the detector's output has changed in stage {plan.stage.index}, "
                f"block {box}. Give a new folder, or overwrite (--overwrite) to replace it."
            )
