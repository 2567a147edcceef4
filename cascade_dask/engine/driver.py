"""Runs a cascade on one image from start to end, or from where it stopped."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from cascade_dask.audit.coverage import Coverage
from cascade_dask.audit.run import Audit, would_grow
from cascade_dask.engine.hints import shuffled
from cascade_dask.engine.image_check import ImageCheck
from cascade_dask.engine.journal import BlockDigest, GateOutput, Journal
from cascade_dask.engine.layout import StagePlan, first_mask
from cascade_dask.engine.merge.tree import MergeTree
from cascade_dask.engine.plan import Preflight
from cascade_dask.engine.probe.result import ProbeResult
from cascade_dask.engine.settle import BlocksChanged, scan_until_settled
from cascade_dask.engine.stage_scan import StageScan, verify
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.progress import Progress
from cascade_dask.results import names, summary
from cascade_dask.results.claim import Claim
from cascade_dask.results.masks import Reason, write_mask
from cascade_dask.results.result import Result

if TYPE_CHECKING:
    from cascade_dask.executor.dask_executor import Pool

_DROPPED_GROUPS = 512


def last_journal(held: Claim) -> Journal:
    """Where the last stage's records go, whatever gates calibration comes to put before it."""
    return held.journal.part("last")


@dataclass
class Run:
    """One attempt at the run of the pool's session.

    After calibration, `fine` is what it found of the last stage. If this
    attempt ran the calibration, `is_checked` says that the blocks which that left in the journal are current.
    """

    pool: Pool
    claim: Claim
    region: Box | None
    progress: Progress
    started: float
    image_check: ImageCheck
    max_blocks: int | None = None
    fine: ProbeResult | None = None
    is_checked: bool = False
    _ends: list[dict[str, Any]] = field(default_factory=list)
    _earlier_seconds: float = 0.0

    def go(self, until: int | None) -> None:
        folder = self.claim.folder
        if not self.claim.is_new and (done := folder.read_json(names.SUMMARY) or folder.read_json(self._set_aside)):
            self._revisit(done)
            return
        handover = self._prepare()
        while True:
            try:
                self._run_stages(handover, until)
                return
            except BlocksChanged:
                self._forget_stages()
                handover = self._first_handover()

    def _first_handover(self) -> GateOutput:
        first = self.preflight.plans[0]
        return GateOutput(first_mask(first), BlockSet(first.tiling), np.empty(0, np.int64))

    def _forget_stages(self) -> None:
        """The records go before the new findings are saved, so that no attempt reads them against other blocks."""
        for index in range(len(self.preflight.stages) - 1):
            self.claim.folder.remove(self.claim.journal.path(f"stage-{index}"))
        self.claim.folder.remove(last_journal(self.claim).name)
        self._ends.clear()
        self._save_findings()

    def _run_stages(self, handover: GateOutput, until: int | None) -> None:
        folder = self.claim.folder
        gates = len(self.preflight.stages) - 1
        for index in range(gates if until is None else min(until + 1, gates)):
            handover = self._gate(index, handover)
        if until is not None:
            self._stop(len(self._ends), handover.flagged)
            return
        audit = self._last(handover)
        self.image_check.finish()
        self.claim.confirm()
        witnesses = [end.pop("witnesses") for end in self._ends]
        saved = {"findings": self.preflight.saved(), "blocks": witnesses}
        folder.write_json(names.WITNESSES, saved)
        session, seconds = self.pool.session, self._earlier_seconds + time.monotonic() - self.started
        more = {"audit": audit, "calibration": session.cascade.calibration, "warnings": self.preflight.warnings}
        plans = self.preflight.plans
        content = summary.summary(session.cascade, session.image, plans, self._ends, self.region, seconds, more)
        self.claim.finish(content)

    def _stop(self, index: int, flagged: BlockSet) -> None:
        """Stop before a stage, with its mask written. It is the first if calibration has chosen no gate."""
        self._write_mask(self.preflight.plans[index], {Reason.FLAGGED: flagged})
        counts = {"blocks_flagged": len(flagged), "blocks_total": flagged.tiling.blocks.count}
        self.claim.folder.write_json(names.STOP, {"stage": index, "mask": names.mask(index), **counts})
        self.progress.start(f"before stage {index}, as until (--until) asked")

    @property
    def _set_aside(self) -> str:
        """Where the summary waits while a larger audit replaces the files of the one before."""
        return self.claim.journal.path(names.SUMMARY)

    def _revisit(self, done: dict[str, Any]) -> None:
        """Confirm that a finished run is this one, and enlarge its audit if that is asked for."""
        folder, share = self.claim.folder, self.pool.session.cascade.audit_share
        if names.SUMMARY in folder.names():
            Result(folder).require_whole()
        if (saved := folder.read_json(names.WITNESSES)) is None:
            raise InputError(
                f"{folder} has lost its {names.WITNESSES}, so the detectors cannot be shown to be the same. The "
                "result still opens. Give a new folder, or overwrite (--overwrite) to replace it."
            )
        self.preflight = preflight = Preflight.restored(self.pool, self.region, saved["findings"])
        for plan, blocks in zip(preflight.plans, saved["blocks"], strict=True):
            verify(self.pool, plan, (BlockDigest(*block) for block in blocks), str(folder))
        preflight.warn()
        self.progress.start("run")
        self.progress.finish("finished earlier, so its objects are not searched for again")
        if names.SUMMARY not in folder.names():
            share = max(share, done["recipe"]["audit"])
        if would_grow(done["audit"], share, done["stages"][-1]["blocks_run"]):
            plan = preflight.plans[-1]
            coverage = Coverage.read(folder, plan.tiling)
            self.claim.begin()
            audit = Audit(self.pool, plan.around(coverage.within), self.claim, coverage, share, self.progress)
            audit.run(self.max_blocks)
            self.image_check.finish()
            done["recipe"]["audit"] = share
            self.claim.confirm()
            folder.write_json(self._set_aside, done)
            for name in (names.SUMMARY, names.REPORT):
                folder.remove(name)
            done["audit"] = audit.write()
            done["seconds"] = round(done["seconds"] + time.monotonic() - self.started, 3)
            self.claim.finish(done)
        else:
            self.claim.clear_journal()

    def _prepare(self) -> GateOutput:
        """Try every stage before anything is written, so that bad input costs nothing."""
        if saved := self.claim.folder.read_json(self.claim.journal.path("findings.json")):
            self.preflight = Preflight.restored(self.pool, self.region, saved)
        else:
            last = len(self.pool.session.cascade.stages) - 1
            self.preflight = Preflight(self.pool, self.region, {last: self.fine} if self.fine else None)
        handover = self._first_handover()
        self.preflight.warn()
        self.image_check.begin()
        self._save_findings()
        return handover

    def _gate(self, index: int, given: GateOutput) -> GateOutput:
        plan, after = self.preflight.plans[index : index + 2]
        journal = self.claim.journal.part(f"stage-{index}")
        self.progress.start(f"stage {index} (level {plan.stage.level_index})")
        if ended := journal.read_end(after.tiling, self.preflight.plans[-1].tiling):
            end, handover = ended
            verify(self.pool, plan, (BlockDigest(*block) for block in end["witnesses"]), str(self.claim.folder))
            self._write_mask(plan, {Reason.FLAGGED: given.flagged})
            self._ends.append(end)
            self._earlier_seconds += end["seconds"]
            self.progress.finish("finished earlier")
            return handover
        scanned, tree = self._objects(index, journal, given)
        if not tree.objects and index in self.pool.session.cascade.restricting:
            # Within a region, or under another gate, a mask may rightly mark nothing.
            if index == 0 and self.region is None:
                raise InputError("stage 0: the mask marks nothing. Check it and its label.")
            self.preflight.tell(f"stage {index}: the mask marks nothing here, so no object counts.")
        flagged, dropped = tree.flag(after)
        # Objects dropped for their size are the nearest misses of all.
        groups = np.fromiter(dropped.bits, np.int64)
        small = dropped.only(groups[np.argsort(shuffled(groups))[:_DROPPED_GROUPS]].tolist()).ids()
        near = np.concatenate([small[np.argsort(shuffled(small))], np.setdiff1d(scanned.hints.near, small, True)])
        filled = BlockSet.of(after.tiling, scanned.hints.accepted())
        last, within = self.preflight.plans[-1], given.within
        is_last_gate = after.stage.index == last.stage.index
        # A mask that comes after another kind of gate was not read everywhere, so its blocks are not known.
        if set(range(index + 1)) <= set(self.pool.session.cascade.restricting):
            under = flagged if is_last_gate else tree.flag(last)[0]
            within = under if within is None else under & within
        if within is not None and is_last_gate:
            flagged &= within
        handover = GateOutput(flagged, filled & flagged, near, within)
        self._write_mask(plan, {Reason.FLAGGED: given.flagged})
        journal.write_end(self._end(scanned, tree, {}), handover)
        return handover

    def _last(self, given: GateOutput) -> dict[str, Any] | None:
        """Run the last stage and write its results. Gives the audit's figures."""
        index, journal = len(self._ends), last_journal(self.claim)
        self.progress.start(f"stage {index} (level {self.preflight.stages[index].level_index})")
        scanned, tree = self._objects(index, journal, given)
        tree.write()
        filled, beyond = scanned.filled, scanned.examined - given.flagged
        blocks = {
            Reason.FLAGGED: given.flagged - filled,
            Reason.FOLLOWED: beyond - scanned.sampled,
            Reason.SAMPLED: beyond & scanned.sampled,
            Reason.ACCEPTED: filled,
        }
        self._end(scanned, tree, blocks)
        coverage = Coverage(blocks, given.near, tree.objects, tree.crowding, given.within)
        share = self.pool.session.cascade.audit_share
        if index:
            coverage.write(self.claim.folder)
        audit = Audit(self.pool, scanned.plan, self.claim, coverage, share, self.progress) if share else None
        if audit is not None:
            audit.run(self.max_blocks)
        self.pool.release_gpus()
        if audit is None:
            self._write_mask(scanned.plan, blocks)
            return None
        return audit.write()

    def _objects(self, index: int, journal: Journal, given: GateOutput) -> tuple[StageScan, MergeTree]:
        scanned = self._scan(index, journal, given)
        self._earlier_seconds += scanned.earlier_seconds
        self.claim.confirm()
        return scanned, MergeTree(self.pool, scanned, self.claim)

    def _scan(self, index: int, journal: Journal, given: GateOutput) -> StageScan:
        def scan(plan: StagePlan) -> StageScan:
            plan = plan if plan.is_gate else plan.around(given.within)
            limit = None if plan.is_gate and index == 0 else self.max_blocks
            scanned = StageScan(self.pool, plan, journal, given.flagged, filled=given.filled, max_blocks=limit)
            if scanned.resume() and (plan.is_gate or not self.is_checked):
                verify(self.pool, plan, scanned.witnesses, str(self.claim.folder))
            scanned.filled -= scanned.sampled
            scanned.run(self.progress)
            return scanned

        return scan_until_settled(self.preflight, index, scan, self._save_findings)

    def _end(self, scanned: StageScan, tree: MergeTree, blocks: dict[Reason, BlockSet]) -> dict[str, Any]:
        """Note a finished stage's figures."""
        reasons = (Reason.FOLLOWED, Reason.SAMPLED, Reason.ACCEPTED)
        run = len(scanned.examined) - len(scanned.filled)
        finding = self.preflight.findings[scanned.plan.stage.index]
        end = {
            "blocks_run": run,
            **{f"blocks_{reason.name.lower()}": len(blocks.get(reason, ())) for reason in reasons},
            "objects": tree.objects,
            "seam_error": finding.seam_error,
            "stated_grid": finding.stated_grid,
            "seconds": round(scanned.seconds, 3),
            "worker_seconds": round(scanned.detector_seconds, 3),
            "witnesses": scanned.witnesses,
        }
        self._ends.append(end)
        total = scanned.plan.tiling.blocks.count
        self.progress.finish(f"{run:,} of {total:,} blocks, {tree.objects:,} objects, {scanned.seconds:.1f} s")
        return end

    def _write_mask(self, plan: StagePlan, blocks: dict[Reason, BlockSet]) -> None:
        write_mask(self.claim.folder, self.pool.session.image, plan, blocks)

    def _save_findings(self) -> None:
        self.claim.folder.write_json(self.claim.journal.path("findings.json"), self.preflight.saved())
