"""The task that runs a batch of blocks, follows their objects, and writes one record."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator

import numpy as np

from cascade_dask.engine.detect import Detection, detection_for
from cascade_dask.engine.fragment_pages import PageWriter
from cascade_dask.engine.frontier import BlockBatch, Outcome, Visit
from cascade_dask.engine.hints import Hints
from cascade_dask.engine.journal import Journal, ScanResult, record_name
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.read_log import ReadLog
from cascade_dask.engine.scorers import loaded_scorer
from cascade_dask.geometry import Ints
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.objects import Fragments, components

_VISITED_VOXELS = 2**21
"""Visited blocks are labelled so many voxels at a time, which fits a worker whatever their foreground."""


def scan_batch(
    stage_plan: StagePlan,
    journal: Journal,
    batch: BlockBatch,
    accepted: BlockSet,
    prefix: str,
    budget_s: float,
    clock: float,
) -> ScanResult:
    """Run a batch, and follow its objects within its groups for about `budget_s`. The driver gets what is left.

    Those of the blocks that are `accepted` become foreground. `prefix` begins the record's name, and `clock` is how
    long the stage has run.
    """
    reached = _Reached(stage_plan, batch.by_seeds)
    pages = PageWriter(journal.folder, journal.path("pages"), stage_plan)
    with loaded_scorer(stage_plan.stage) as scorer:
        started = time.perf_counter()
        detection = detection_for(stage_plan, scorer)
        ran = _run_and_follow(detection, batch, accepted, pages, reached, deadline=started + budget_s)
        ran.add(_visit(detection, journal, batch.visits, pages, reached))
    left = reached.blocks - ran - batch.taken_blocks(stage_plan.tiling)
    outcome = Outcome(record_name(prefix), ran, left, np.concatenate(reached.seeds))
    seconds = time.perf_counter() - started
    hints = Hints.join(detection.hints)
    result = ScanResult(outcome, pages.sizes(), hints, detection.digest, seconds, clock + seconds, scorer.precision)
    if ran:
        journal.write_record(result, pages, ReadLog.of(stage_plan.stage, detection.reader.source.reads))
    return result


def _run_and_follow(
    detection: Detection, batch: BlockBatch, accepted: BlockSet, pages: PageWriter, reached: _Reached, deadline: float
) -> BlockSet:
    """Run the batch's blocks, then those that their objects reach in the groups where this task may follow them."""
    tiling = detection.stage_plan.tiling
    taken = batch.taken_blocks(tiling)
    blocks = BlockSet(tiling, {part.group: part.bits for part in batch.parts})
    ran = BlockSet(tiling)
    while blocks:
        for fragments in pages.record(_detected(detection, blocks, accepted)):
            if detection.stage_plan.follows:
                reached.add(fragments.start, fragments["stop"])
        ran.add(blocks)
        if time.perf_counter() > deadline:
            break
        blocks = reached.blocks.only(taken.bits) - taken - ran
    return ran


def _visit(
    detection: Detection, journal: Journal, visits: list[Visit], pages: PageWriter, reached: _Reached
) -> BlockSet:
    """Follow only what touches each visit's seeds. Gives the blocks that had not run before."""
    stage_plan = detection.stage_plan
    ran = BlockSet(stage_plan.tiling)
    at_once = max(_VISITED_VOXELS // math.prod(stage_plan.tiling.blocks.cell), 1)
    for first in range(0, len(visits), at_once):
        some = visits[first : first + at_once]
        new_blocks = np.array([visit.block for visit in some if visit.record is None], np.int64)
        new_runs = list(pages.record(detection.parts([new_blocks] if len(new_blocks) else [])))
        ran.add(BlockSet.of(stage_plan.tiling, new_blocks))
        reached.add(*_connected_to_seeds(stage_plan, journal, some, new_runs))
    return ran


def _detected(detection: Detection, blocks: BlockSet, accepted: BlockSet) -> Iterator[Fragments]:
    for some, find in ((blocks - accepted, detection.parts), (blocks & accepted, detection.accepted)):
        if some:
            yield from find(blocks.tiling.ids(group, bits) for group, bits in some.bits.items())


class _Reached:
    """Where a task's objects go on.

    Attributes:
        blocks: The blocks of the region that they touch, all of whose objects are followed in turn.
        seeds: Rows of a block, and the start and stop of a run that touches it. These are for the blocks outside the
            region, or with `by_seeds`, for all blocks.
    """

    def __init__(self, stage_plan: StagePlan, by_seeds: bool) -> None:
        self._stage_plan = stage_plan
        self._by_seeds = by_seeds
        self.blocks = BlockSet(stage_plan.tiling)
        self.seeds = [np.empty((0, 3), np.int64)]

    def add(self, start: Ints, stop: Ints) -> None:
        """Note the blocks that these runs touch."""
        if not len(start):
            return
        grid = self._stage_plan.tiling.blocks
        run, block = self._stage_plan.stage.raster.reached(start, stop, grid)
        if self._by_seeds:
            is_seeded = np.ones(len(block), bool)
        else:
            is_seeded = ~self._stage_plan.region_blocks.holds(grid.indices(block))
        self.blocks.add(BlockSet.of(self._stage_plan.tiling, np.unique(block[~is_seeded])))
        self.seeds.append(np.stack([block, start[run], stop[run]], axis=1)[is_seeded])


def _connected_to_seeds(
    stage_plan: StagePlan, journal: Journal, visits: list[Visit], new_runs: list[Fragments]
) -> tuple[Ints, Ints]:
    """The start and stop of the runs of visited blocks that are connected to their seeds.

    Following all of them instead would spread from a small region across any crowded image. Seeds have no label, so
    labels are not compared here: that can follow more than is needed, but never less.
    """
    blocks = [visit.block for visit in visits]
    records = {visit.record for visit in visits if visit.record}
    pages = journal.read_fragments(
        stage_plan.stage.object_kind.fragment_type, records, *stage_plan.tiling.blocks.bounds(np.array(blocks))
    )
    runs = [*new_runs, *(page.take(np.isin(stage_plan.blocks_of(page.start), blocks)) for page in pages)]
    seed_start, seed_stop = np.concatenate([visit.seeds for visit in visits]).T
    start, first = np.unique(np.concatenate([*(part.start for part in runs), seed_start]), return_index=True)
    stop = np.concatenate([*(part["stop"] for part in runs), seed_stop])[first]
    component = components(len(start), *stage_plan.stage.raster.touching(start, stop))
    is_in_visited_block = first < sum(map(len, runs))
    is_connected = np.isin(component, component[np.isin(start, seed_start)]) & is_in_visited_block
    return start[is_connected], stop[is_connected]
