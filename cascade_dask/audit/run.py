"""Runs the last stage on a sample of the blocks that it skipped, to bound what the gates made it miss."""

from __future__ import annotations

import math
import time
from typing import Any

import numpy as np

from cascade_dask.audit import estimate
from cascade_dask.engine.coverage import Coverage
from cascade_dask.engine.merge.tree import MergeTree
from cascade_dask.engine.plan import Plan
from cascade_dask.engine.stage_scan import StageScan, digest_block
from cascade_dask.engine.store import RunStore
from cascade_dask.executor.base import Executor
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.results import names
from cascade_dask.results.masks import Reason
from cascade_dask.results.summary import AuditSummary, Summary
from cascade_dask.results.table import write_part
from cascade_dask.results.table_reading import part_names, read_batches, take_rows


def run_audit(executor: Executor, store: RunStore, plan: Plan, coverage: Coverage) -> AuditSummary | None:
    """Audit the blocks that the last stage skipped, if the cascade asks for that, and write that stage's mask."""
    plan = plan.with_probes(store.probes)
    if not plan.cascade.audit_share:
        executor.release_gpus()
        store.write_mask(plan.last, coverage.blocks)
        return None
    audit = Audit(executor, store, plan, coverage, plan.cascade.audit_share)
    audit.run(store.max_blocks)
    executor.release_gpus()
    return audit.write()


def enlarge_audit(executor: Executor, store: RunStore, plan: Plan, summary: Summary) -> None:
    """Replace a finished run's audit, if the cascade asks for a larger one."""
    share = plan.cascade.audit_share
    if names.SUMMARY not in store.folder.names():
        share = max(share, summary["recipe"]["audit"])  # An earlier attempt has begun to replace the audit's files.
    if not would_grow(summary["audit"], share, summary["stages"][-1]["blocks_run"]):
        return
    coverage = Coverage.read(store.folder, plan.last.tiling)
    store.claim.begin()
    audit = Audit(executor, store, plan, coverage, share)
    audit.run(store.max_blocks)
    store.image_check.finish()
    summary["recipe"]["audit"] = share
    store.set_aside(summary)
    summary["audit"] = audit.write()
    summary["seconds"] = round(summary["seconds"] + store.seconds, 3)
    store.claim.finish(dict(summary))


class Audit:
    """The last stage's run on a sample of the blocks that it skipped, `share` as many as it ran.

    Following leaves no object half in the examined blocks, so every object found here was missed. Boxes are not
    followed, and the tree leaves out those that meet an examined block.
    """

    def __init__(self, executor: Executor, store: RunStore, run_plan: Plan, coverage: Coverage, share: float) -> None:
        plan = run_plan.last.around(coverage.within)
        self.executor, self.plan, self.store, self.coverage = executor, plan, store, coverage
        self.claim, self.progress = store.claim, store.progress
        self._started, self._seed = time.monotonic(), run_plan.cascade.seed
        self._count = estimate.budget(share, coverage.work)
        self._covered = coverage.covered()
        self.sample = estimate.draw(plan, self._covered, coverage.near, self._count, self._seed, coverage.within)
        self.journal = store.journal.part(f"audit-{self._count}")

    def run(self, max_blocks: int | None) -> None:
        """Run the sample, and at most `max_blocks` more to close its objects. This writes to the journal only."""
        self.progress.start("audit")
        sample = BlockSet.of(self.plan.tiling, self.sample.blocks)
        limit = None if max_blocks is None else max_blocks + len(sample)
        self.scanned = StageScan(
            self.executor, self.plan, self.journal, sample, apart_from=self._covered, max_blocks=limit
        )
        self.scanned.resume()
        self.scanned.run(self.progress)
        tree = MergeTree(self.executor, self.scanned, self.claim)
        members = tree.members(tree.write_table(self._all_objects))
        # The blocks that an object was followed into hold parts of others, which were not followed.
        self.missed = np.unique(members[np.isin(members[:, 0], self.sample.blocks), 1])
        self.members = members[np.isin(members[:, 1], self.missed)]
        self.accepted = self._check_accepted(self._count) if self.coverage.filled else {}

    @property
    def _all_objects(self) -> str:
        return self.journal.path("objects.parquet")

    def write(self) -> AuditSummary:
        """Write the missed objects and the last stage's mask. Gives the summary's `audit`."""
        plan, sample, members, coverage = self.plan, self.sample, self.members, self.coverage
        missed = len(self.missed)
        self._write_missed()
        audited = self.scanned.examined - self._covered
        self.store.write_mask(plan, coverage.blocks | {Reason.AUDITED: audited})
        held = estimate.shares(sample.blocks, members[estimate.asked(plan, coverage.within, members[:, 0])])
        bounds = estimate.recall(coverage.objects, missed, sample.weights, held, coverage.crowding)
        self.progress.finish(f"{len(sample.blocks):,} skipped blocks, {missed:,} missed objects")
        summary: AuditSummary = {
            "blocks": len(sample.blocks),
            "blocks_followed": len(self.scanned.examined) - len(sample.blocks),
            "blocks_skipped": sample.skipped,
            "objects": coverage.objects,
            "missed_objects": missed,
            "missed_estimate": round(bounds.missed, 1),
            "recall": bounds.estimate,
            "recall_low": bounds.low,
            "recall_high": bounds.high,
            "notes": self._notes(bounds),
            "seconds": round(time.monotonic() - self._started, 3),
        }
        if self.accepted:
            summary["accepted_blocks"] = self.accepted["accepted_blocks"]
            summary["accepted_agreement"] = self.accepted["accepted_agreement"]
        return summary

    def _write_missed(self) -> None:
        folder = self.claim.folder
        self.claim.confirm()
        folder.remove(names.AUDIT)
        for number, rows in enumerate(read_batches(folder, part_names(folder, self._all_objects))):
            rows = take_rows(rows, np.isin(rows["id"], self.missed))
            rows["id"] = np.searchsorted(self.missed, rows["id"]) + 1
            write_part(folder, names.AUDIT, number, rows)

    def _notes(self, bounds: estimate.Recall) -> list[str]:
        sample, coverage, notes = self.sample, self.coverage, []
        if self.plan.masks:
            notes.append("The run and its audit count only the objects that touch the mask.")
        if bounds.high - bounds.low > estimate.WIDE:
            needed = estimate.blocks_to_narrow(coverage.objects, bounds.missed, sample, coverage.crowding)
            share = _rounded_up(needed / max(coverage.work, 1))
            notes.append(
                f"The interval is wide, as it rests on {len(sample.blocks):,} of {sample.skipped:,} skipped blocks. "
                f"About {needed:,} (audit = {share:g}) would narrow it to {estimate.WIDE:g}. To run only those, repeat "
                f"the command with --audit {share:g}."
            )
        return notes

    def _check_accepted(self, count: int) -> dict[str, Any]:
        """How much of a sample of the filled blocks the last stage itself calls foreground."""
        filled = self.coverage.filled.ids()
        blocks = np.random.default_rng(self._seed).choice(filled, min(count, len(filled)), replace=False)
        witnesses = self.executor.map(digest_block, [(self.plan, block) for block in blocks.tolist()], self.scanned.gpu)
        lo, hi = self.plan.tiling.blocks.bounds(blocks)
        agreement = sum(witness.voxels for witness in witnesses) / int((hi - lo).prod(axis=1).sum())
        return {"accepted_blocks": len(blocks), "accepted_agreement": agreement}


def would_grow(done: AuditSummary | None, share: float, blocks_run: int) -> bool:
    """Whether an audit of `share` samples more than the one that is `done`."""
    if done is None:
        return share > 0
    return share > 0 and min(estimate.budget(share, blocks_run), done["blocks_skipped"]) > done["blocks"]


def _rounded_up(value: float) -> float:
    """To two digits."""
    step = 10.0 ** (math.floor(math.log10(value)) - 1)
    return math.ceil(value / step) * step
