"""The output folder as one attempt at a run uses it: what it has done so far, and how it ends."""

from __future__ import annotations

import dataclasses
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

from cascade_dask.engine.image_check import ImageCheck
from cascade_dask.engine.journal import BlockDigest, FinishedStage, Journal
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.plan import Plan
from cascade_dask.engine.probe.result import ProbeResult
from cascade_dask.engine.summarize import summarize
from cascade_dask.errors import CascadeWarning, InputError
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.progress import Progress
from cascade_dask.results.claim import Claim
from cascade_dask.results.masks import Reason, write_mask
from cascade_dask.results.summary import AuditSummary, Summary
from cascade_dask.storage import names

_PROBES = "probes.json"


class RunStore:
    """One attempt's use of the folder that it has claimed.

    Attributes:
        max_blocks: The attempt fails, resumably, if a stage needs more blocks than this.
        probes: The stages' test results as they stand. A stage's real objects can change its own.
        stages: The stages that have finished, in this attempt or an earlier one.
        earlier_seconds: The time of the earlier attempts' work that this one has used.
        samples_are_verified: Whether the blocks that calibration left in the journal are known to be current.
    """

    def __init__(
        self, claim: Claim, image_check: ImageCheck, progress: Progress, started: float, max_blocks: int | None
    ) -> None:
        self.claim = claim
        self.folder = claim.folder
        self.journal = Journal.of(claim)
        self.image_check = image_check
        self.progress = progress
        self.max_blocks = max_blocks
        self.probes: list[ProbeResult] = []
        self.stages: list[FinishedStage] = []
        self.warnings: list[str] = []
        self.earlier_seconds = 0.0
        self.samples_are_verified = False
        self.started = started

    @property
    def seconds(self) -> float:
        return self.earlier_seconds + time.monotonic() - self.started

    def warn(self, texts: Iterable[str]) -> None:
        """Tell the user, and the summary, what has not been told yet."""
        for text in texts:
            if text not in self.warnings:
                self.warnings.append(text)
                warnings.warn(text, CascadeWarning, stacklevel=3)

    def begin(self, plan: Plan) -> None:
        """Start to write. Until now the folder was only locked, and an earlier run in it was left as it was."""
        self.probes = list(plan.probes)
        self.warn(plan.warnings())
        self.image_check.begin(plan)
        self.folder.remove(names.STOP)
        self.save_probes()

    def save_probes(self) -> None:
        self.folder.write_json(self.journal.path(_PROBES), _as_json(self.probes))

    def saved_probes(self) -> list[ProbeResult]:
        """Those of an earlier attempt, whose records fit only the blocks that follow from them."""
        return [ProbeResult.restored(saved) for saved in self.folder.read_json(self.journal.path(_PROBES)) or ()]

    def gate_journal(self, index: int) -> Journal:
        return self.journal.part(f"stage-{index}")

    def forget_stages(self) -> None:
        """Discard all stages' work, since their blocks have changed."""
        # The records go before the new probes are saved, so that no attempt reads them against other blocks.
        for index in range(len(self.probes) - 1):
            self.folder.remove(self.gate_journal(index).name)
        self.folder.remove(self.journal.last_stage().name)
        self.stages.clear()
        self.save_probes()

    def write_mask(self, stage_plan: StagePlan, blocks: Mapping[Reason, BlockSet]) -> None:
        write_mask(self.folder, stage_plan.image, stage_plan.stage.index, stage_plan.stage.level, blocks)

    def stop_before(self, stage_plan: StagePlan, flagged: BlockSet) -> None:
        """End before a stage, with its mask written."""
        index = stage_plan.stage.index
        self.write_mask(stage_plan, {Reason.FLAGGED: flagged})
        counts = {"blocks_flagged": len(flagged), "blocks_total": stage_plan.tiling.blocks.count}
        self.folder.write_json(names.STOP, {"stage": index, "mask": names.mask(index), **counts})
        self.progress.start(f"before stage {index}, as until (--until) asked")

    def finish(self, plan: Plan, audit: AuditSummary | None) -> None:
        """Write the summary, which marks the run as finished."""
        self.image_check.finish()
        self.claim.confirm()
        digests = [stage.digests for stage in self.stages]
        self.folder.write_json(names.WITNESSES, {"probes": _as_json(self.probes), "blocks": digests})
        counts = [stage.counts for stage in self.stages]
        summary = summarize(plan.with_probes(self.probes), counts, audit, self.warnings, self.seconds)
        self.claim.finish(dict(summary))

    def earlier_summary(self) -> Summary | None:
        """The summary of an attempt that finished, even if it is set aside."""
        if self.claim.is_new:
            return None
        saved = self.folder.read_json(names.SUMMARY) or self.folder.read_json(self.journal.path(names.SUMMARY))
        return cast(Summary | None, saved)

    def set_aside(self, summary: Summary) -> None:
        """Move the summary into the journal, so that the run does not look finished while its files are replaced."""
        self.claim.confirm()
        self.folder.write_json(self.journal.path(names.SUMMARY), summary)
        for name in (names.SUMMARY, names.REPORT):
            self.folder.remove(name)

    def finished_checks(self) -> tuple[list[ProbeResult], list[list[BlockDigest]]]:
        """A finished run's probes, and the digests of some blocks of each stage."""
        saved = self.folder.read_json(names.WITNESSES)
        if saved is None:
            raise InputError(
                f"{self.folder} has lost its {names.WITNESSES}, so the detectors cannot be shown to be the same. The "
                "result still opens. Give a new folder, or overwrite (--overwrite) to replace it."
            )
        probes = [ProbeResult.restored(probe) for probe in saved["probes"]]
        return probes, [[BlockDigest(*block) for block in blocks] for blocks in saved["blocks"]]


def _as_json(probes: Sequence[ProbeResult]) -> list[dict[str, object]]:
    return [dataclasses.asdict(probe) for probe in probes]
