"""Settles each stage's halo, alignment and blocks, and tries its detector, before any long work."""

from __future__ import annotations

import dataclasses
import warnings
from typing import TYPE_CHECKING, Any

from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.probe.result import ProbeResult, plans_of
from cascade_dask.engine.probe.trial import probe, try_block
from cascade_dask.engine.stages import resolve_stages
from cascade_dask.errors import CascadeWarning
from cascade_dask.geometry import Box

if TYPE_CHECKING:
    from cascade_dask.executor.dask_executor import Pool


class Preflight:
    """The plans of the pool's cascade. Stages without a finding in `known`, by index, are probed."""

    def __init__(self, pool: Pool, region: Box | None, known: dict[int, ProbeResult] | None = None) -> None:
        self.cascade, self.image, self.region = pool.session.cascade, pool.session.image, region
        self.stages = resolve_stages(self.cascade, self.image)
        self.warnings: list[str] = []
        known = known or {}
        # A GPU that has to be queued for is not asked for just to try its detector.
        on_cpu = pool.gpus_on_request and pool.session.device == "auto"
        gpu = [stage.model.uses_gpu and not on_cpu for stage in self.cascade.stages]
        self.findings = [
            known.get(stage.index) or pool.call(probe, stage, self.stages[0], region, gpu=gpu[stage.index])
            for stage in self.stages
        ]
        for plan, finding in zip(self.plans, self.findings, strict=True):
            if (finding.untried or finding.suspect_threshold) and plan.stage.index not in known:
                pool.call(try_block, plan, gpu=gpu[plan.stage.index])

    @classmethod
    def restored(cls, pool: Pool, region: Box | None, saved: list[dict[str, Any]]) -> Preflight:
        return cls(pool, region, dict(enumerate(map(ProbeResult.restored, saved))))

    @property
    def plans(self) -> list[StagePlan]:
        return plans_of(self.cascade, self.image, self.stages, self.findings, self.region)

    def saved(self) -> list[dict[str, Any]]:
        return [dataclasses.asdict(finding) for finding in self.findings]

    def warn(self) -> None:
        """Tell the user what has not been told yet."""
        for index, finding in enumerate(self.findings):
            for text in finding.warnings(index):
                self.tell(text)

    def tell(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)
            warnings.warn(text, CascadeWarning, stacklevel=3)
