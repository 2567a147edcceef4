"""Runs the last stage on a sample of the blocks that it skipped, to bound what the gates made it miss."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING, Any

import numpy as np

from cascade_dask.planning import audit
from cascade_dask.planning.blocks import BlockSet
from cascade_dask.planning.layout import StagePlan
from cascade_dask.results import names
from cascade_dask.results.claim import Claim
from cascade_dask.results.coverage import Coverage
from cascade_dask.results.masks import Reason, write_mask
from cascade_dask.runtime.merge import Tree
from cascade_dask.runtime.progress import Progress
from cascade_dask.runtime.stage import Scanned, testify

if TYPE_CHECKING:
    from cascade_dask.runtime.pool import Pool


class Audit:
    """Making one runs its `share` of the last stage's work, and writes to the journal only.

    Following leaves no object half in the examined blocks, so every object found here was missed. Boxes are not
    followed, and the tree leaves out those that meet an examined block.
    """

    def __init__(
        self, pool: Pool, plan: StagePlan, held: Claim, coverage: Coverage, share: float, progress: Progress
    ) -> None:
        self.pool, self.plan, self.coverage, self.progress = pool, plan, coverage, progress
        self._started, self._seed = time.monotonic(), pool.session.cascade.seed
        count, covered = audit.budget(share, coverage.work), coverage.covered()
        self.sample = audit.draw(plan, covered, coverage.near, count, self._seed, coverage.within)
        progress.start("audit")
        journal = held.journal.part(f"audit-{count}")
        self.scanned = Scanned(pool, plan, journal, BlockSet(plan.tiling), apart_from=covered)
        self.is_whole = self.scanned.explore(BlockSet.of(plan.tiling, self.sample.blocks), "sample", progress)
        self.missed = Tree(pool, self.scanned, held)
        self.accepted = self._check_accepted(count) if coverage.filled else {}

    def write(self) -> dict[str, Any]:
        """Write the missed objects and the last stage's mask. Gives the summary's `audit`."""
        plan, sample, missed, coverage = self.plan, self.sample, self.missed, self.coverage
        members = missed.members(missed.write_table(names.AUDIT))
        blocks = coverage.blocks | {Reason.AUDITED: self.scanned.examined}
        write_mask(missed.claim.folder, self.pool.session.image, plan, blocks)
        held = audit.shares(sample.blocks, members[audit.asked(plan, coverage.within, members[:, 0])])
        bounds = audit.recall(coverage.objects, missed.objects, sample.weights, held, coverage.crowding)
        self.progress.finish(f"{len(sample.blocks):,} skipped blocks, {missed.objects:,} missed objects")
        return {
            "blocks": len(sample.blocks),
            "blocks_followed": len(self.scanned.examined) - len(sample.blocks),
            "blocks_skipped": sample.skipped,
            "objects": coverage.objects,
            "missed_objects": missed.objects,
            "missed_estimate": round(bounds.missed, 1),
            "recall": bounds.estimate,
            "recall_low": bounds.low,
            "recall_high": bounds.high,
            "notes": self._notes(bounds),
            **self.accepted,
            "seconds": round(time.monotonic() - self._started, 3),
        }

    def _notes(self, bounds: audit.Recall) -> list[str]:
        sample, coverage, notes = self.sample, self.coverage, []
        if self.pool.session.cascade.restricting:
            notes.append("The run and its audit count only the objects that touch the mask.")
        if bounds.high - bounds.low > audit.WIDE:
            needed = audit.blocks_to_narrow(coverage.objects, bounds.missed, sample, coverage.crowding)
            share = _rounded_up(needed / max(coverage.work, 1))
            notes.append(
                f"The interval is wide, as it rests on {len(sample.blocks):,} of {sample.skipped:,} skipped blocks. "
                f"About {needed:,} (audit = {share:g}) would narrow it to {audit.WIDE:g}. To run only those, repeat "
                f"the command with --audit {share:g}."
            )
        if not self.is_whole:
            notes.append("Some missed objects were too large to follow to their ends, so their rows are cut.")
        return notes

    def _check_accepted(self, count: int) -> dict[str, Any]:
        """How much of a sample of the filled blocks the last stage itself calls foreground."""
        filled = self.coverage.filled.ids()
        blocks = np.random.default_rng(self._seed).choice(filled, min(count, len(filled)), replace=False)
        witnesses = self.pool.map(testify, [(self.plan, block) for block in blocks.tolist()], self.scanned.gpu)
        lo, hi = self.plan.tiling.blocks.bounds(blocks)
        agreement = sum(witness.voxels for witness in witnesses) / int((hi - lo).prod(axis=1).sum())
        return {"accepted_blocks": len(blocks), "accepted_agreement": agreement}


def would_grow(done: dict[str, Any] | None, share: float, blocks_run: int) -> bool:
    """Whether an audit of `share` samples more than the one that is `done`."""
    if done is None:
        return share > 0
    return share > 0 and min(audit.budget(share, blocks_run), done["blocks_skipped"]) > done["blocks"]


def _rounded_up(value: float) -> float:
    """To two digits."""
    step = 10.0 ** (math.floor(math.log10(value)) - 1)
    return math.ceil(value / step) * step
