"""Calibration on its own, which gives a cascade for this image and others like it."""

from __future__ import annotations

import dataclasses
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from cascade_dask.calibration.block_size import better_block, cost_per_voxel
from cascade_dask.calibration.calibrate import calibrate, check_plan
from cascade_dask.calibration.decision import Decision, calibrated, warn_if_dense
from cascade_dask.calibration.speed_up import Purpose
from cascade_dask.cascade import Cascade, Stage
from cascade_dask.engine.plan import Plan, make_plan
from cascade_dask.executor.base import Executor
from cascade_dask.geometry import Shape
from cascade_dask.progress import Progress
from cascade_dask.results.claim import Claim
from cascade_dask.storage.folder import Folder


class _Calibration(NamedTuple):
    """The decision for a plan, and a block for its last stage that promises to cost much less."""

    plan: Plan
    decision: Decision
    better_block: Shape | None

    @property
    def cost(self) -> float:
        """What the last stage is expected to cost for each voxel of the image."""
        return self.decision["fine_share"] * cost_per_voxel(self.plan.last)


def tune(executor: Executor, plan: Plan, scratch: Folder, recall: float, progress: Progress, started: float) -> Cascade:
    """The plan's cascade with calibrated gates, and with a block for a last stage that has none.

    It is calibrated a second time if another block promises to cost much less, and the cheaper of the two is kept.
    """
    purpose = Purpose(started, is_reused=True, keeps_sample=False)
    first = _calibrate_in_scratch(executor, plan, scratch, recall, progress, purpose)
    cascade = _with_stated_block(plan) if _may_state_block(plan) else plan.cascade
    decision = first.decision
    if first.better_block is not None:
        reblocked = _with_last(cascade, dataclasses.replace(cascade.stages[-1], block=first.better_block))
        second_plan = make_plan(reblocked, plan.image, plan.region, executor, for_calibration=True)
        second = _calibrate_in_scratch(executor, second_plan, scratch, recall, progress, purpose)
        blocks_sampled = first.decision["blocks_sampled"] + second.decision["blocks_sampled"]
        if second.cost < first.cost:
            cascade = reblocked
            decision = second.decision
        decision["blocks_sampled"] = blocks_sampled
    warn_if_dense(decision)
    return calibrated(cascade, decision)


def _calibrate_in_scratch(
    executor: Executor, plan: Plan, scratch: Folder, recall: float, progress: Progress, purpose: Purpose
) -> _Calibration:
    check_plan(plan)
    with _scratch_claim(scratch) as claim:
        claim.begin()
        decision, object_size = calibrate(executor, plan, claim, recall, progress, purpose)
    if object_size is None or not _may_state_block(plan) or any(plan.last.window.tile):
        return _Calibration(plan, decision, None)
    block = better_block(plan.last, object_size)
    return _Calibration(plan, decision, None if block is None else _spatial(plan, block))


@contextmanager
def _scratch_claim(scratch: Folder) -> Iterator[Claim]:
    """A claim on a new folder in `scratch`, which is removed afterwards."""
    token = uuid.uuid4().hex[:12]
    name = f"calibration-{token}"
    try:
        yield Claim(scratch.inside(name), {}, token, token)
    finally:
        scratch.remove(name)


def _may_state_block(plan: Plan) -> bool:
    """Whether the last stage has no block, and can be given one.

    Beside a halo, a block makes a stated grid, whose seams no later image would put right.
    """
    last = plan.cascade.stages[-1]
    halo_may_not_hold = plan.probes[-1].is_global or (last.detector.reach_varies and bool(np.any(last.halo)))
    return last.block is None and not halo_may_not_hold and not plan.last.tiling.shares_calls


def _with_stated_block(plan: Plan) -> Cascade:
    """The plan's cascade, with the block that its last stage was given by default."""
    last = plan.cascade.stages[-1]
    # A function's reach can depend on the objects, so each image measures its own halo.
    halo = None if last.halo is None or last.detector.reach_varies else _spatial(plan, plan.last.window.halo)
    block = _spatial(plan, plan.last.tiling.blocks.cell)
    return _with_last(plan.cascade, dataclasses.replace(last, block=block, halo=halo))


def _spatial(plan: Plan, shape: Shape) -> Shape:
    """The entries for the spatial axes, which are those that a recipe gives."""
    return shape[-len(plan.image.spatial_axes) :]


def _with_last(cascade: Cascade, last: Stage) -> Cascade:
    return dataclasses.replace(cascade, stages=[*cascade.stages[:-1], last])
