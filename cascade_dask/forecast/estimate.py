"""Estimates the cost of a plan from a few blocks of each stage."""

from __future__ import annotations

import itertools
import math

import numpy as np

from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.plan import Plan
from cascade_dask.engine.reading import Reader
from cascade_dask.executor import devices
from cascade_dask.forecast.decoding import Decoding
from cascade_dask.forecast.memory import MemoryGrowth
from cascade_dask.forecast.result import SECONDS_PER_HOUR, Forecast, StageForecast
from cascade_dask.forecast.timing import GPU_FLOPS, MOST_BLOCKS_TRIED, Timing, time_blocks
from cascade_dask.geometry import Ints

_IDLE_WORKER_BYTES = 300 * 10**6
"""A round figure for a worker's process, its cache of chunks, and the blocks that it reads ahead."""


def forecast(plan: Plan, memory: MemoryGrowth) -> Forecast:
    """Try each stage of `plan` on a few blocks in this process. `memory` began before the detectors were loaded."""
    random = np.random.default_rng(plan.cascade.seed)
    decoding = Decoding(plan.image)
    notes = plan.warnings() + _layout_notes(plan)
    stages = []
    expected_blocks = float(plan.stages[0].region_blocks.size)
    to_try = _random_blocks(plan.stages[0], random)
    for gate, next_stage in itertools.pairwise(plan.stages):
        timing = time_blocks(gate, next_stage, to_try, decoding)
        stages.append(_stage_forecast(gate, timing, to_try, expected_blocks, decoding))
        if timing.flagged:
            flagged_in_all = expected_blocks * len(timing.flagged) / timing.blocks_tried
            expected_blocks = min(flagged_in_all, next_stage.region_blocks.size)
            to_try = random.permutation(timing.flagged.ids())
        else:
            if expected_blocks:
                notes.append(f"stage {gate.stage.index} flagged nothing in the {timing.blocks_tried} block(s) tried.")
            expected_blocks = 0.0
            to_try = _random_blocks(next_stage, random)[:1]
    timing = time_blocks(plan.last, None, to_try, decoding)
    with_audit = expected_blocks * (1 + plan.cascade.audit_share)
    stages.append(_stage_forecast(plan.last, timing, to_try, with_audit, decoding))
    if any(stage.gpu_hours is not None for stage in stages) and not devices.visible_gpus():
        notes.append(f"This machine has no GPU to time, so GPU hours assume {GPU_FLOPS / 1e12:g} TFLOP/s.")
    return Forecast(plan.image.axes, stages, _IDLE_WORKER_BYTES + memory.grown(), notes)


def _layout_notes(plan: Plan) -> list[str]:
    """Notes on the stages that run as one block or share calls, and on a level that has to be computed."""
    stages = [stage_plan.stage for stage_plan in plan.stages]
    notes = [
        f"stage {index}: no halo is enough for the detector, so it runs on the whole level as one block."
        for index, probed in enumerate(plan.probes)
        if probed.runs_whole
    ]
    if plan.last.tiling.shares_calls:
        largest = plan.last.tiling.largest_call
        notes.append(f"stage {plan.last.stage.index}: neighbouring blocks share calls of up to {list(largest)} voxels.")
    for stage in stages:
        if stage.level_index >= len(plan.image):
            part = "the whole" if stage.index == 0 and plan.region is None else "the same part"
            notes.append(
                f"stage {stage.index}: level {stage.level_index} is not stored. It is computed as it is read, which "
                f"costs a read of {part} of level {len(plan.image) - 1}."
            )
    notes += [
        f"stage {stage.index}: no level has the voxel size that it asks for, so that is computed from level "
        f"{stage.level_index} as it is read."
        for stage in stages
        if stage.step is not None
    ]
    return notes


def _random_blocks(stage_plan: StagePlan, random: np.random.Generator) -> Ints:
    """A few blocks from anywhere in the region."""
    region = stage_plan.region_blocks
    places = random.choice(region.size, min(region.size, MOST_BLOCKS_TRIED), replace=False)
    return stage_plan.tiling.blocks.ids(np.stack(np.unravel_index(places, region.shape), axis=1) + region.lo)


def _stage_forecast(
    stage_plan: StagePlan, timing: Timing, typical: Ints, blocks: float, decoding: Decoding
) -> StageForecast:
    """The forecast for a stage that runs so many `blocks`, which are like the `typical` ones."""
    stage = stage_plan.stage
    bytes_read = 0
    seconds = blocks * timing.seconds
    if stage.detector.reads_voxels:
        bytes_read = (
            round(blocks * _stored_voxels(stage_plan, typical)) * len(stage.channels) * stage_plan.image.dtype.itemsize
        )
        seconds += decoding.charge(stage_plan, blocks)
    return StageForecast(
        detector=stage.detector.kind,
        level=stage.level_index,
        shape=stage.level.shape,
        voxel_size=stage.level.voxel_size,
        block=stage_plan.tiling.blocks.cell,
        halo=stage_plan.window.halo,
        align=stage_plan.window.align,
        min_size=stage.min_size,
        blocks_total=stage_plan.tiling.blocks.count,
        blocks_at_most=stage_plan.region_blocks.size,
        blocks_tried=timing.blocks_tried,
        blocks=min(round(blocks), stage_plan.region_blocks.size),
        bytes_read=bytes_read,
        seconds_per_block=timing.seconds,
        hours=seconds / SECONDS_PER_HOUR,
        gpu_hours=None if timing.gpu_seconds is None else blocks * timing.gpu_seconds / SECONDS_PER_HOUR,
    )


def _stored_voxels(stage_plan: StagePlan, blocks: Ints) -> float:
    """How many stored voxels are read for one of `blocks` with its halo, on average. A computed level takes more."""
    if stage_plan.tiling.shares_calls:
        voxels = Reader(stage_plan).voxels_read(blocks) / len(blocks)
    else:
        grid = stage_plan.tiling.blocks
        lo, hi = stage_plan.window.scored(*grid.bounds(blocks), grid.extent)
        voxels = float((hi - lo).prod(axis=1).mean())
    stored = stage_plan.image.levels[min(stage_plan.stage.level_index, len(stage_plan.image) - 1)]
    return voxels * math.prod(stage_plan.stage.level.factors) / math.prod(stored.factors)
