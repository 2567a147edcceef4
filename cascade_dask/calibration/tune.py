"""Calibration on its own, which gives a cascade for this image and others like it."""

from __future__ import annotations

import dataclasses
import math
import uuid
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from cascade_dask.calibration.gates import with_gates
from cascade_dask.calibration.study import Study
from cascade_dask.cascade import CalibrationSummary, Cascade, Stage
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.plan import Plan, resolve
from cascade_dask.engine.probe.result import ProbeResult
from cascade_dask.errors import CascadeWarning
from cascade_dask.executor.base import Executor
from cascade_dask.geometry import Shape
from cascade_dask.image import Array
from cascade_dask.progress import Progress
from cascade_dask.results.claim import Claim
from cascade_dask.storage.folder import Folder

# What a call costs besides its voxels, counted in voxels.
_CALL_VOXELS = 2**15
_WORTH_REBLOCKING = 0.8


def tune(executor: Executor, run_plan: Plan, scratch: Folder, recall: float, progress: Progress) -> Cascade:
    """Calibrate a plan's cascade, and once more at another block size if that promises to cost much less."""
    cascade, image = run_plan.cascade, run_plan.image
    found: list[tuple[float, Cascade, dict[str, Any]]] = []
    while True:
        with _scratch_claim(scratch) as held:
            study = Study(executor, run_plan, held, recall, progress, held.begin)
            decision, plan, last = study.decide(), study.plan, cascade.stages[-1]
            is_left = _needs_no_block(last, run_plan.probes[-1])
            is_free = last.block is None and not (decision["dense"] or is_left or any(plan.window.tile))
            better = _best_block(plan, study.object_size()) if is_free else None
        block = plan.tiling.blocks.cell
        spatial = len(image.spatial_axes)
        if last.block is None and not is_left:
            cascade = _with_last(cascade, block=block[-spatial:], halo=_tuned_halo(last, plan.window.halo[-spatial:]))
        found.append((decision["fine_share"] * _call_cost(plan, block) / math.prod(block), cascade, decision))
        if better is None:
            break
        cascade = _with_last(cascade, block=better[-spatial:])
        run_plan = resolve(cascade, image, run_plan.region, executor)
    cost, cascade, decision = min(found, key=lambda item: item[0])
    if cost < found[0][0]:
        # Against the dense run with the block that it would have had.
        decision["speed_up"] *= found[0][0] / found[0][2]["fine_share"] * decision["fine_share"] / cost
    decision["blocks_sampled"] = sum(item[2]["blocks_sampled"] for item in found)
    tell(decision)
    return calibrated(cascade, decision)


def calibrated(cascade: Cascade, decision: dict[str, Any]) -> Cascade:
    figures = {key: value for key, value in decision.items() if key != "gates"}
    return dataclasses.replace(with_gates(cascade, decision["gates"]), calibration=cast(CalibrationSummary, figures))


def tell(figures: Mapping[str, Any]) -> None:
    if figures["dense"]:
        warnings.warn(figures["notes"][0], CascadeWarning, stacklevel=3)


@contextmanager
def _scratch_claim(scratch: Folder) -> Iterator[Claim]:
    token = uuid.uuid4().hex[:12]
    name = f"calibration-{token}"
    try:
        held = Claim(scratch.inside(name), {}, token, token)
        yield held
    finally:
        scratch.remove(name)


def _with_last(cascade: Cascade, **changes: Any) -> Cascade:
    last = dataclasses.replace(cascade.stages[-1], **changes)
    return dataclasses.replace(cascade, stages=[*cascade.stages[:-1], last])


def _needs_no_block(stage: Stage, finding: ProbeResult) -> bool:
    """Whether a block would make the stage's halo a stated grid, which no later image could put right."""
    return finding.is_global or (stage.model.reach_varies and bool(np.any(stage.halo)))


def _tuned_halo(stage: Stage, used: Shape) -> Shape | None:
    """The halo to state beside a block. A function's reach can depend on the objects, so each image measures it."""
    return None if stage.halo is None or stage.model.reach_varies else used


def _call_cost(plan: StagePlan, block: Shape) -> float:
    read = np.minimum(np.add(block, np.multiply(plan.window.halo, 2)), plan.stage.level.shape)
    return float(read.prod()) + _CALL_VOXELS


def _best_block(plan: StagePlan, size: Array) -> Shape | None:
    """Small blocks hug objects of `size`; large ones waste less on halos. None if the present one is about best."""
    block, align = np.array(plan.tiling.blocks.cell), np.array(plan.window.align)
    own = np.arange(len(block)) >= len(block) - plan.window.ndim

    def cost(shape: Shape) -> float:
        touched = np.minimum(1 + size / shape, np.ceil(np.divide(plan.stage.level.shape, shape)))
        return float(touched.prod()) * _call_cost(plan, shape)

    scaled = (np.minimum(np.ceil(block * factor / align) * align, plan.stage.level.shape) for factor in (0.25, 0.5, 2))
    best = min((tuple(np.where(own, shape, block).astype(int).tolist()) for shape in scaled), key=cost)
    return best if cost(best) < _WORTH_REBLOCKING * cost(plan.tiling.blocks.cell) else None
