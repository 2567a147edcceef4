"""Runs one stage of a plan, or resumes it: its blocks, then its objects, then what it leaves for the next step."""

from __future__ import annotations

import logging

import numpy as np

from cascade_dask.engine.block_checks import verify
from cascade_dask.engine.coverage import Coverage
from cascade_dask.engine.hints import shuffled
from cascade_dask.engine.journal import FinishedStage, Journal, StageInput
from cascade_dask.engine.layout import StagePlan, first_mask
from cascade_dask.engine.merge.tree import MergedStage, merge_objects
from cascade_dask.engine.plan import Plan
from cascade_dask.engine.settle import scan_until_settled
from cascade_dask.engine.stage_scan import StageScan
from cascade_dask.engine.store import RunStore
from cascade_dask.errors import InputError
from cascade_dask.executor.base import Executor
from cascade_dask.geometry import Ints
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.results.masks import Reason
from cascade_dask.results.summary import StageCounts

logger = logging.getLogger(__name__)

_DROPPED_GROUPS = 512
"""The most groups from which the blocks of objects that were dropped for their size are listed as near misses."""


def first_blocks(plan: Plan) -> StageInput:
    """What the first stage is given: all of its blocks in the region."""
    first = plan.stages[0]
    return StageInput(first_mask(first), BlockSet(first.tiling), np.empty(0, np.int64))


def run_gate(executor: Executor, store: RunStore, plan: Plan, gate: StagePlan, given: StageInput) -> StageInput:
    """Run a gate on the blocks that it is `given`, and flag the next stage's blocks."""
    index = gate.stage.index
    next_stage = plan.stages[index + 1]
    journal = store.gate_journal(index)
    _announce(store, gate, given)
    if ended := journal.read_gate_end(next_stage.tiling, plan.last.tiling):
        finished, output = ended
        verify(executor, gate, finished.digests, str(store.folder))
        store.write_mask(gate, {Reason.FLAGGED: given.flagged})
        store.stages.append(finished)
        store.earlier_seconds += finished.counts["seconds"]
        store.progress.finish("finished earlier")
        return output

    scan, merged = _find_objects(executor, store, plan, index, journal, given)
    if not merged.objects and gate.stage.detector.restricts:
        _note_empty_mask(store, plan, index)
    flagged, dropped = merged.flag(next_stage)
    within = _under_masks(plan, index, merged, flagged, given.within)
    if within is not None and not next_stage.is_gate:
        flagged &= within
    accepted = BlockSet.of(next_stage.tiling, scan.hints.accepted())
    output = StageInput(flagged, accepted & flagged, _near_misses(dropped, scan.hints.near), within)
    store.write_mask(gate, {Reason.FLAGGED: given.flagged})
    journal.write_gate_end(_finish_stage(store, scan, merged, {}), output)
    return output


def run_last(executor: Executor, store: RunStore, plan: Plan, given: StageInput) -> Coverage:
    """Run the last stage on the blocks that it is `given`, and write its table and labels.

    Its mask is written by `run_audit`, since that also marks the audited blocks.
    """
    _announce(store, plan.last, given)
    scan, merged = _find_objects(executor, store, plan, len(plan.gates), store.journal.last_stage(), given)
    table = merged.write()
    unflagged = scan.examined - given.flagged
    blocks = {
        Reason.FLAGGED: given.flagged - scan.accepted,
        Reason.FOLLOWED: unflagged - scan.sampled,
        Reason.SAMPLED: unflagged & scan.sampled,
        Reason.ACCEPTED: scan.accepted,
    }
    _finish_stage(store, scan, merged, blocks)
    coverage = Coverage(blocks, given.near, merged.objects, table.crowding, given.within)
    if plan.gates:
        coverage.write(store.folder)
    return coverage


def _announce(store: RunStore, stage_plan: StagePlan, given: StageInput) -> None:
    stage = stage_plan.stage
    store.progress.start(f"stage {stage.index} (level {stage.level_index})")
    logger.info(
        "stage %d: %s at level %d, on %d blocks of %s with a halo of %s",
        stage.index,
        stage.detector.kind,
        stage.level_index,
        len(given.flagged),
        stage_plan.tiling.blocks.cell,
        stage_plan.window.halo,
    )


def _find_objects(
    executor: Executor, store: RunStore, plan: Plan, index: int, journal: Journal, given: StageInput
) -> tuple[StageScan, MergedStage]:
    def scan_blocks(stage_plan: StagePlan) -> StageScan:
        is_first_gate = stage_plan.is_gate and index == 0
        if not stage_plan.is_gate:
            stage_plan = stage_plan.around(given.within)
        limit = None if is_first_gate else store.max_blocks
        scan = StageScan(executor, stage_plan, journal, given.flagged, accepted=given.accepted, max_blocks=limit)
        if scan.resume() and (stage_plan.is_gate or not store.samples_are_verified):
            verify(executor, stage_plan, scan.digests, str(store.folder))
        scan.accepted -= scan.sampled
        scan.run(store.progress)
        return scan

    scan = scan_until_settled(store, plan, index, scan_blocks)
    store.earlier_seconds += scan.earlier_seconds
    store.claim.confirm()
    return scan, merge_objects(executor, scan, store.claim)


def _note_empty_mask(store: RunStore, plan: Plan, index: int) -> None:
    # Within a region, or under another gate, a mask may rightly mark nothing.
    if index == 0 and plan.region is None:
        raise InputError("stage 0: the mask marks nothing. Check it and its label.")
    store.warn([f"stage {index}: the mask marks nothing here, so no object counts."])


def _under_masks(
    plan: Plan, index: int, merged: MergedStage, flagged: BlockSet, before: BlockSet | None
) -> BlockSet | None:
    """The last stage's blocks under the masks that the cascade begins with, up to gate `index`."""
    # A mask that comes after another kind of gate was not read everywhere, so its blocks are not known.
    if not all(gate.stage.detector.restricts for gate in plan.gates[: index + 1]):
        return before
    if index == len(plan.gates) - 1:
        under = flagged
    else:
        under, _ = merged.flag(plan.last)
    return under if before is None else under & before


def _near_misses(dropped: BlockSet, near_threshold: Ints) -> Ints:
    """The skipped blocks that came closest to being flagged. Those of objects dropped for their size come first."""
    groups = np.fromiter(dropped.bits, np.int64)
    chosen = groups[np.argsort(shuffled(groups))[:_DROPPED_GROUPS]]
    too_small = dropped.only(chosen.tolist()).ids()
    others = np.setdiff1d(near_threshold, too_small, assume_unique=True)
    return np.concatenate([too_small[np.argsort(shuffled(too_small))], others])


def _finish_stage(
    store: RunStore, scan: StageScan, merged: MergedStage, blocks: dict[Reason, BlockSet]
) -> FinishedStage:
    probed = store.probes[scan.stage_plan.stage.index]
    blocks_run = len(scan.examined) - len(scan.accepted)
    counts: StageCounts = {
        "blocks_run": blocks_run,
        "blocks_followed": len(blocks.get(Reason.FOLLOWED, ())),
        "blocks_sampled": len(blocks.get(Reason.SAMPLED, ())),
        "blocks_accepted": len(blocks.get(Reason.ACCEPTED, ())),
        "objects": merged.objects,
        "seam_error": probed.seam_error,
        "stated_grid": probed.stated_grid,
        "precision": " and ".join(sorted(scan.precisions)) or None,
        "seconds": round(scan.seconds, 3),
        "worker_seconds": round(scan.detector_seconds, 3),
    }
    store.stages.append(FinishedStage(counts, scan.digests))
    total = scan.stage_plan.tiling.blocks.count
    store.progress.finish(f"{blocks_run:,} of {total:,} blocks, {merged.objects:,} objects, {scan.seconds:.1f} s")
    return store.stages[-1]
