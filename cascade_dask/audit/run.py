"""Runs the last stage on a sample of the blocks that it skipped, to bound what the gates made it miss."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING, Any

import numpy as np

from cascade_dask.audit import estimate
from cascade_dask.audit.coverage import Coverage
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.merge.tree import MergeTree
from cascade_dask.engine.stage_scan import StageScan, digest_block
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.progress import Progress
from cascade_dask.results import names
from cascade_dask.results.claim import Claim
from cascade_dask.results.masks import Reason, write_mask
from cascade_dask.results.table import write_part
from cascade_dask.results.table_reading import part_names, read_batches, take_rows

if TYPE_CHECKING:
    from cascade_dask.executor.dask_executor import Pool


class Audit:
    """The last stage's run on a sample of the blocks that it skipped, `share` as many as it ran.

    Following leaves no object half in the examined blocks, so every object found here was missed. Boxes are not
    followed, and the tree leaves out those that meet an examined block.
    """

    def __init__(
        self, pool: Pool, plan: StagePlan, held: Claim, coverage: Coverage, share: float, progress: Progress
    ) -> None:
        self.pool, self.plan, self.claim, self.coverage, self.progress = pool, plan, held, coverage, progress
        self._started, self._seed = time.monotonic(), pool.session.cascade.seed
        self._count = estimate.budget(share, coverage.work)
        self._covered = coverage.covered()
        self.sample = estimate.draw(plan, self._covered, coverage.near, self._count, self._seed, coverage.within)
        self.journal = held.journal.part(f"audit-{self._count}")

    def run(self, max_blocks: int | None) -> None:
        """Run the sample, and at most `max_blocks` more to close its objects. This writes to the journal only."""
        self.progress.start("audit")
        sample = BlockSet.of(self.plan.tiling, self.sample.blocks)
        limit = None if max_blocks is None else max_blocks + len(sample)
        self.scanned = StageScan(self.pool, self.plan, self.journal, sample, apart_from=self._covered, max_blocks=limit)
        self.scanned.resume()
        self.scanned.run(self.progress)
        tree = MergeTree(self.pool, self.scanned, self.claim)
        members = tree.members(tree.write_table(self._all_objects))
        # The blocks that an object was followed into hold parts of others, which were not followed.
        self.missed = np.unique(members[np.isin(members[:, 0], self.sample.blocks), 1])
        self.members = members[np.isin(members[:, 1], self.missed)]
        self.accepted = self._check_accepted(self._count) if self.coverage.filled else {}

    @property
    def _all_objects(self) -> str:
        return self.journal.path("objects.parquet")

    def write(self) -> dict[str, Any]:
        """Write the missed objects and the last stage's mask. Gives the summary's `audit`."""
        plan, sample, members, coverage = self.plan, self.sample, self.members, self.coverage
        missed = len(self.missed)
        self._write_missed()
        audited = self.scanned.examined - self._covered
        write_mask(self.claim.folder, self.pool.session.image, plan, coverage.blocks | {Reason.AUDITED: audited})
        held = estimate.shares(sample.blocks, members[estimate.asked(plan, coverage.within, members[:, 0])])
        bounds = estimate.recall(coverage.objects, missed, sample.weights, held, coverage.crowding)
        self.progress.finish(f"{len(sample.blocks):,} skipped blocks, {missed:,} missed objects")
        return {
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
            **self.accepted,
            "seconds": round(time.monotonic() - self._started, 3),
        }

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
        if self.pool.session.cascade.restricting:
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
        witnesses = self.pool.map(digest_block, [(self.plan, block) for block in blocks.tolist()], self.scanned.gpu)
        lo, hi = self.plan.tiling.blocks.bounds(blocks)
        agreement = sum(witness.voxels for witness in witnesses) / int((hi - lo).prod(axis=1).sum())
        return {"accepted_blocks": len(blocks), "accepted_agreement": agreement}


def would_grow(done: dict[str, Any] | None, share: float, blocks_run: int) -> bool:
    """Whether an audit of `share` samples more than the one that is `done`."""
    if done is None:
        return share > 0
    return share > 0 and min(estimate.budget(share, blocks_run), done["blocks_skipped"]) > done["blocks"]


def _rounded_up(value: float) -> float:
    """To two digits."""
    step = 10.0 ** (math.floor(math.log10(value)) - 1)
    return math.ceil(value / step) * step
