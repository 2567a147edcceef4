"""Runs the audit of a last stage, and writes what it found."""

from __future__ import annotations

import logging
import math
import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cascade_dask.audit import estimate
from cascade_dask.audit.sample import Sample, draw, in_scope, sample_size
from cascade_dask.engine.block_checks import digest_block
from cascade_dask.engine.coverage import Coverage
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.plan import Plan
from cascade_dask.engine.sample import ObjectBlocks, run_sample
from cascade_dask.engine.stage_scan import StageScan
from cascade_dask.engine.store import RunStore
from cascade_dask.executor.base import Executor
from cascade_dask.geometry import Ints
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.results.masks import Reason
from cascade_dask.results.summary import AuditSummary, Summary
from cascade_dask.results.table import write_part
from cascade_dask.results.table_reading import part_names, read_batches, take_rows
from cascade_dask.storage import names

logger = logging.getLogger(__name__)


class _AcceptedCheck(NamedTuple):
    """How many accepted blocks the last stage ran on, and the share of their voxels that it calls foreground."""

    blocks: int
    agreement: float


@dataclass(frozen=True)
class _Audit:
    """What the last stage found in a sample of the blocks that it had skipped.

    Following leaves no object half in the examined blocks, so every object found here was missed. Boxes are not
    followed, and the merge leaves out those that meet an examined block.

    Attributes:
        work: The last stage's, as `Coverage.work` counts it.
        examined: The sample, and the blocks that its objects were followed into.
        table: Where in the journal the `missed` objects are, among others that were met on the way.
        started: The monotonic clock when the audit began.
    """

    stage_plan: StagePlan
    coverage: Coverage
    work: float
    sample: Sample
    examined: BlockSet
    missed: ObjectBlocks
    table: str
    accepted: _AcceptedCheck | None
    started: float

    @property
    def missed_ids(self) -> Ints:
        return np.unique(self.missed.id)


def run_audit(executor: Executor, store: RunStore, plan: Plan, coverage: Coverage) -> AuditSummary | None:
    """Audit the blocks that the last stage skipped, if the cascade asks for that, and write that stage's mask."""
    plan = plan.with_probes(store.probes)
    if not plan.cascade.audit_share:
        executor.release_gpus()
        store.write_mask(plan.last, coverage.blocks)
        return None
    audit = _run_blocks(executor, store, plan, coverage, coverage.work(plan.last), plan.cascade.audit_share)
    executor.release_gpus()
    return _write(store, audit)


def enlarge_audit(executor: Executor, store: RunStore, plan: Plan, summary: Summary) -> None:
    """Replace a finished run's audit, if the cascade asks for a larger one."""
    share = plan.cascade.audit_share
    if names.SUMMARY not in store.folder.names():
        share = max(share, summary["recipe"]["audit"])  # An earlier attempt has begun to replace the audit's files.
    # Counting blocks can only overstate the work, so this spares reading the coverage.
    if not _would_grow(summary["audit"], share, summary["stages"][-1]["blocks_run"]):
        return
    coverage = Coverage.read(store.folder, plan.last.tiling)
    work = coverage.work(plan.last)
    if not _would_grow(summary["audit"], share, work):
        return
    store.claim.begin()
    audit = _run_blocks(executor, store, plan, coverage, work, share)
    store.image_check.finish()
    summary["recipe"]["audit"] = share
    store.set_aside(summary)
    summary["audit"] = _write(store, audit)
    summary["seconds"] = round(summary["seconds"] + store.seconds, 3)
    store.claim.finish(dict(summary))


def _would_grow(done: AuditSummary | None, share: float, work: float) -> bool:
    """Whether an audit of `share` samples more than the one that is `done`."""
    if share <= 0:
        return False
    return done is None or min(sample_size(share, work), done["blocks_skipped"]) > done["blocks"]


def _run_blocks(
    executor: Executor, store: RunStore, plan: Plan, coverage: Coverage, work: float, share: float
) -> _Audit:
    """Draw and run blocks that cost `share` of the last stage's `work`. This writes only to the journal."""
    started = time.monotonic()
    last = plan.last.around(coverage.within)
    covered = coverage.covered()
    count = sample_size(share, work)
    sample = draw(last, covered, coverage.near, count, plan.cascade.seed, coverage.within)
    logger.info("the audit runs %d of %d skipped blocks", len(sample.blocks), sample.skipped)

    store.progress.start("audit")
    journal = store.journal.part(f"audit-{count}")
    # The user's limit is on the blocks that close the sample's objects.
    limit = None if store.max_blocks is None else store.max_blocks + len(sample.blocks)
    drawn = BlockSet.of(last.tiling, sample.blocks)
    scan = StageScan(executor, last, journal, drawn, apart_from=covered, max_blocks=limit)
    table = journal.path("objects.parquet")
    missed = run_sample(scan, sample.blocks, store.claim, table, store.progress)
    accepted = (
        _check_accepted(executor, last, coverage.accepted, count, plan.cascade.seed) if coverage.accepted else None
    )
    return _Audit(last, coverage, work, sample, scan.examined, missed, table, accepted, started)


def _check_accepted(
    executor: Executor, stage_plan: StagePlan, accepted: BlockSet, count: int, seed: int
) -> _AcceptedCheck:
    """Run the last stage on up to `count` of the blocks that were accepted without it."""
    blocks = np.random.default_rng(seed).choice(accepted.ids(), min(count, len(accepted)), replace=False)
    digests = executor.map(
        digest_block, [(stage_plan, block) for block in blocks.tolist()], stage_plan.stage.detector.uses_gpu
    )
    lo, hi = stage_plan.tiling.blocks.bounds(blocks)
    voxels = int((hi - lo).prod(axis=1).sum())
    return _AcceptedCheck(len(blocks), sum(digest.voxels for digest in digests) / voxels)


def _write(store: RunStore, audit: _Audit) -> AuditSummary:
    """Write the missed objects and the last stage's mask, and give the summary's `audit`."""
    _write_missed(store, audit)
    audited = audit.examined - audit.coverage.covered()
    store.write_mask(audit.stage_plan, audit.coverage.blocks | {Reason.AUDITED: audited})
    summary = _summarize(audit)
    store.progress.finish(f"{summary['blocks']:,} skipped blocks, {summary['missed_objects']:,} missed objects")
    return summary


def _write_missed(store: RunStore, audit: _Audit) -> None:
    """Copy the missed objects' rows from the journal, numbered from 1."""
    ids = audit.missed_ids
    store.claim.confirm()
    store.folder.remove(names.AUDIT)
    for number, rows in enumerate(read_batches(store.folder, part_names(store.folder, audit.table))):
        rows = take_rows(rows, np.isin(rows["id"], ids))
        rows["id"] = np.searchsorted(ids, rows["id"]) + 1
        write_part(store.folder, names.AUDIT, number, rows)


def _summarize(audit: _Audit) -> AuditSummary:
    sample = audit.sample
    coverage = audit.coverage
    missed_count = len(audit.missed_ids)
    # An object is shared only among its blocks in scope, since no others could have been drawn.
    missed_in_scope = audit.missed.where(in_scope(audit.stage_plan, coverage.within, audit.missed.block))
    held = estimate.objects_per_block(sample.blocks, missed_in_scope)
    recall = estimate.recall(coverage.objects, missed_count, sample.weights, held, coverage.crowding)
    summary: AuditSummary = {
        "blocks": len(sample.blocks),
        "blocks_followed": len(audit.examined) - len(sample.blocks),
        "blocks_skipped": sample.skipped,
        "objects": coverage.objects,
        "missed_objects": missed_count,
        "missed_estimate": round(recall.missed, 1),
        "recall": recall.estimate,
        "recall_low": recall.low,
        "recall_high": recall.high,
        "notes": _notes(audit, recall),
        "seconds": round(time.monotonic() - audit.started, 3),
    }
    if audit.accepted is not None:
        summary["accepted_blocks"] = audit.accepted.blocks
        summary["accepted_agreement"] = audit.accepted.agreement
    return summary


def _notes(audit: _Audit, recall: estimate.Recall) -> list[str]:
    sample = audit.sample
    coverage = audit.coverage
    notes = []
    if audit.stage_plan.masks:
        notes.append("The run and its audit count only the objects that touch the mask.")
    if recall.is_wide:
        needed = estimate.blocks_to_narrow(coverage.objects, recall.missed, sample, coverage.crowding)
        share = _round_up_to_two_digits(needed / max(audit.work, 1))
        notes.append(
            f"The interval is wide, as it rests on {len(sample.blocks):,} of {sample.skipped:,} skipped blocks. "
            f"About {needed:,} (audit = {share:g}) would narrow it to {estimate.WIDE:g}. To run only those, repeat "
            f"the command with --audit {share:g}."
        )
    return notes


def _round_up_to_two_digits(value: float) -> float:
    step = 10.0 ** (math.floor(math.log10(value)) - 1)
    return math.ceil(value / step) * step
