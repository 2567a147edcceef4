"""The plan of a run: each stage's level, halo and blocks. What `plan` shows is what `run` runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cascade_dask.cascade import Cascade
from cascade_dask.engine.block_shape import flags_small_blocks, suits_small_blocks, whole_block
from cascade_dask.engine.layout import StagePlan, lay_out
from cascade_dask.engine.probe.result import ProbeResult
from cascade_dask.engine.probe.trial import probe, try_block
from cascade_dask.engine.stages import resolve_stages
from cascade_dask.errors import in_stage
from cascade_dask.executor.base import Executor
from cascade_dask.geometry import Box
from cascade_dask.image import Image


@dataclass(frozen=True)
class Plan:
    """A cascade, laid out on an image.

    Attributes:
        region: The box of level 0 that is asked about, or None for the whole image.
        probes: What the tests of each stage's detector have shown. The stages follow from these.
    """

    cascade: Cascade
    image: Image
    region: Box | None
    probes: tuple[ProbeResult, ...]
    stages: tuple[StagePlan, ...]

    @classmethod
    def from_probes(cls, cascade: Cascade, image: Image, region: Box | None, probes: Sequence[ProbeResult]) -> Plan:
        """Raises InputError if a stage must run as one block, and is too large for that."""
        stages = []
        for stage, probed in zip(resolve_stages(cascade, image), probes, strict=True):
            if probed.runs_whole:
                with in_stage(stage.index):
                    stage = dataclasses.replace(stage, block=whole_block(stage, probed.input_spec, probed.largest_call))
            stages.append(stage)
        laid_out = lay_out(cascade, image, stages, probes, region)
        return cls(cascade, image, region, tuple(probes), tuple(laid_out))

    @property
    def gates(self) -> tuple[StagePlan, ...]:
        return self.stages[:-1]

    @property
    def last(self) -> StagePlan:
        return self.stages[-1]

    def with_probes(self, probes: Sequence[ProbeResult]) -> Plan:
        """The plan that follows from other test results."""
        if tuple(probes) == self.probes:
            return self
        return Plan.from_probes(self.cascade, self.image, self.region, probes)

    def warnings(self) -> list[str]:
        """What the user should know of the stages' tests."""
        return [text for index, probed in enumerate(self.probes) for text in probed.warnings(index)]


def make_plan(
    cascade: Cascade,
    image: Image,
    region: Box | None,
    executor: Executor,
    known: Mapping[int, ProbeResult] | None = None,
    *,
    for_calibration: bool = False,
) -> Plan:
    """Test each stage's detector, and lay the stages out. A detector that can never work fails here.

    Stages whose index is in `known` are not tested again. A plan `for_calibration` is laid out as if it had gates.
    """
    known = known or {}
    stages = resolve_stages(cascade, image)
    # A GPU that has to be queued for is not asked for just to try its detector.
    may_use_gpu = not (executor.gpus_on_request and executor.device == "auto")
    probes = []
    for stage in stages:
        if stage.index in known:
            probes.append(known[stage.index])
        else:
            gpu = stage.detector.uses_gpu and may_use_gpu
            is_gated = stage is stages[-1] and (for_calibration or flags_small_blocks(stages[:-1]))
            probed = executor.call(probe, stage, stages[0], region, len(stages) == 1, is_gated, gpu=gpu)
            probes.append(dataclasses.replace(probed, has_small_blocks=is_gated and suits_small_blocks(cascade, stage)))
    plan = Plan.from_probes(cascade, image, region, probes)
    for stage_plan, probed in zip(plan.stages, probes, strict=True):
        if (probed.untried or probed.suspect_threshold) and stage_plan.stage.index not in known:
            executor.call(try_block, stage_plan, gpu=stage_plan.stage.detector.uses_gpu and may_use_gpu)
    return plan
