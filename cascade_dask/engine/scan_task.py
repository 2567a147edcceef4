"""The task that runs a job's blocks, follows their objects, and writes one record."""

from __future__ import annotations

import math
import time

import numpy as np

from cascade_dask.engine.detect import detection_for
from cascade_dask.engine.frontier import BlockBatch, Outcome, Visit
from cascade_dask.engine.hints import Hints
from cascade_dask.engine.journal import Journal, ScanResult, record_name
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.read_log import ReadLog
from cascade_dask.engine.run_pages import PageWriter
from cascade_dask.engine.scorers import loaded_scorer
from cascade_dask.geometry import Ints
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.objects import Runs, components

_VISITED_VOXELS = 2**21
"""Visited blocks are labelled so many voxels at a time, which fits a worker whatever their foreground."""


def scan(
    plan: StagePlan,
    journal: Journal,
    batch: BlockBatch,
    filled: BlockSet,
    label: str,
    budget_s: float,
    clock: float,
) -> ScanResult:
    """Objects are followed within the job's groups for about `budget_s`; the driver gets what is left.

    Those of the job's blocks that are in `filled` become foreground. `label` begins the record's name.
    """
    tiling = plan.tiling
    with loaded_scorer(plan.stage) as scorer:
        started = time.perf_counter()
        detection = detection_for(plan, scorer)
        leads = _Leads(plan, batch.by_seeds)
        claimed = BlockSet(tiling, {part.group: part.claimed for part in batch.parts if part.claimed is not None})
        blocks = BlockSet(tiling, {part.group: part.bits for part in batch.parts})
        ran = BlockSet(tiling)
        pages = PageWriter(journal.folder, journal.path("pages"), plan, detection.columns)
        while blocks:
            for part, find in ((blocks - filled, detection.parts), (blocks & filled, detection.filled)):
                for runs in pages.record(find(tiling.ids(*item) for item in part.bits.items())):
                    leads.follow(runs.start, runs.stop)
            ran.add(blocks)
            blocks = leads.reached.only(claimed.bits) - claimed - ran
            if time.perf_counter() - started > budget_s:
                break
        together = max(_VISITED_VOXELS // math.prod(tiling.blocks.cell), 1)
        for first in range(0, len(batch.visits), together):
            visits = batch.visits[first : first + together]
            fresh = np.array([visit.block for visit in visits if visit.record is None], np.int64)
            found = Runs.join(list(pages.record(detection.parts([fresh] if len(fresh) else []))), detection.columns)
            ran.add(BlockSet.of(tiling, fresh))
            leads.follow(*_seeded(plan, journal, visits, found))
    outcome = Outcome(record_name(label), ran, leads.reached - ran - claimed, np.concatenate(leads.seeds))
    seconds = time.perf_counter() - started
    report = ScanResult(
        outcome, pages.sizes(), Hints.join(detection.hints), detection.witness, seconds, clock + seconds
    )
    if ran:
        journal.write_record(report, pages, ReadLog.of(plan.stage, detection.reader.source.reads))
    return report


class _Leads:
    """Where objects go on: blocks of the region to run, and seeds in blocks outside it, or `by_seeds` in any."""

    def __init__(self, plan: StagePlan, by_seeds: bool) -> None:
        self.plan = plan
        self.by_seeds = by_seeds
        self.reached = BlockSet(plan.tiling)
        self.seeds = [np.empty((0, 3), np.int64)]

    def follow(self, start: Ints, stop: Ints) -> None:
        if self.plan.follows and len(start):
            grid = self.plan.tiling.blocks
            run, block = self.plan.stage.raster.reached(start, stop, grid)
            home = np.zeros(len(block), bool) if self.by_seeds else self.plan.region_blocks.holds(grid.indices(block))
            self.reached.add(BlockSet.of(self.plan.tiling, np.unique(block[home])))
            self.seeds.append(np.stack([block, start[run], stop[run]], axis=1)[~home])


def _seeded(plan: StagePlan, journal: Journal, visits: list[Visit], fresh: Runs) -> tuple[Ints, Ints]:
    """The runs of visited blocks that are connected to their seeds.

    Following all of them instead would spread from a small region across any crowded image.
    """
    blocks = [visit.block for visit in visits]
    records = {visit.record for visit in visits if visit.record}
    earlier = journal.read_runs(records, *plan.tiling.blocks.bounds(np.array(blocks)))
    own = Runs.join(
        [fresh, *(runs.take(np.isin(plan.blocks_of(runs.start), blocks)) for runs in earlier)], fresh.sums.shape[1]
    )
    seeds = np.concatenate([visit.seeds for visit in visits])
    start, first = np.unique(np.concatenate([own.start, seeds[:, 0]]), return_index=True)
    stop = np.concatenate([own.stop, seeds[:, 1]])[first]
    labels = components(len(start), *plan.stage.raster.touching(start, stop))
    wanted = np.isin(labels, labels[np.isin(start, seeds[:, 0])]) & (first < len(own.start))
    return start[wanted], stop[wanted]
