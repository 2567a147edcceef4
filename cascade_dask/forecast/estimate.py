"""What a run would do and cost, before it does it."""

from __future__ import annotations

import dataclasses
import functools
import math
import sys
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from cascade_dask.engine.detect import Detection, detection_for
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.plan import Plan
from cascade_dask.engine.scorers import loaded_scorer
from cascade_dask.errors import InputError
from cascade_dask.executor import devices
from cascade_dask.forecast.decoding import Decoding
from cascade_dask.formatting import duration, html_table
from cascade_dask.geometry import Ints, Shape
from cascade_dask.geometry.blocks import BlockSet

GPU_FLOPS = 2e13
"""What a GPU is taken to sustain, where this machine has none to time."""
_TRIED_BLOCKS = 32
_TRYING_S, _NEIGHBOURS_S = 0.25, 1.0
# An idle worker, its cache of chunks, and the slab that it reads ahead.
_WORKER_BYTES = 300 * 10**6


@dataclass(frozen=True)
class StageForecast:
    """Sizes are in voxels of the stage's level. Estimates come from `blocks_tried` blocks, run on this machine.

    `blocks` is exact for the first stage; later ones leave out following, and `blocks_at_most` are those in the
    region. `bytes_read` is decoded, with halos. `hours` is the time on one worker like this process. `gpu_hours` is
    measured if this machine has a GPU, and otherwise comes from the network's arithmetic.
    """

    detector: str
    level: int
    shape: Shape
    voxel_size: tuple[float, ...] | None
    block: Shape
    halo: Shape
    align: Shape
    min_size: int
    blocks_total: int
    blocks_at_most: int
    blocks_tried: int
    blocks: int
    bytes_read: int
    seconds_per_block: float
    hours: float
    gpu_hours: float | None


@dataclass(frozen=True)
class Forecast:
    """`worker_bytes` estimates one worker's memory."""

    axes: tuple[str, ...]
    stages: list[StageForecast]
    worker_bytes: int
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def table(self) -> tuple[list[str], list[list[Any]]]:
        """A header, and a row a stage."""
        from rich.filesize import decimal

        rows = []
        for index, stage in enumerate(self.stages):
            blocks = f"about {stage.blocks:,} of {stage.blocks_at_most:,}" if index else stage.blocks
            times = [duration(stage.hours * 3600), stage.gpu_hours and duration(stage.gpu_hours * 3600)]
            sizes = [stage.level, stage.shape, stage.block, stage.halo]
            rows.append([index, stage.detector, *sizes, blocks, decimal(stage.bytes_read), *times])
        return [
            "stage",
            "detector",
            "level",
            "shape",
            "block",
            "halo",
            "blocks",
            "read",
            "time on a worker",
            "GPU time",
        ], rows

    def _repr_html_(self) -> str:
        return html_table("Plan", *self.table(), self.notes)


def forecast(plan: Plan, memory: MemoryGrowth) -> Forecast:
    """Try each stage of `plan` on a few blocks in this process. `memory` began before the detectors were loaded."""
    image, cascade, box, findings, plans = plan.image, plan.cascade, plan.region, plan.probes, plan.stages
    decoding = Decoding(image)
    stages = [item.stage for item in plans]
    notes = plan.warnings()
    notes += [
        f"stage {index}: no halo is enough for the detector, so it runs on the whole level as one block."
        for index, finding in enumerate(findings)
        if finding.runs_whole
    ]
    notes += [
        f"stage {stage.index}: level {stage.level_index} is not stored. It is computed as it is read, which costs a "
        f"read of {'the whole' if stage.index == 0 and box is None else 'the same part'} of level {len(image) - 1}."
        for stage in stages
        if stage.level_index >= len(image)
    ]
    notes += [
        f"stage {stage.index}: no level has the voxel size that it asks for, so that is computed from level "
        f"{stage.level_index} as it is read."
        for stage in stages
        if stage.step is not None
    ]
    forecasts, random = [], np.random.default_rng(cascade.seed)
    blocks, candidates = float(plans[0].region_blocks.size), _anywhere(plans[0], random)
    for item, after in zip(plans, [*plans[1:], None], strict=True):
        audited = blocks * (1 + cascade.audit_share * (not after))
        estimate, flagged = _try(item, after, candidates, audited, decoding)
        forecasts.append(estimate)
        if after is not None and flagged is not None:
            if blocks and not flagged:
                notes.append(f"stage {item.stage.index} flagged nothing in the {estimate.blocks_tried} block(s) tried.")
            blocks = min(blocks * len(flagged) / estimate.blocks_tried, after.region_blocks.size)
            candidates = random.permutation(flagged.ids()) if flagged else _anywhere(after, random)[:1]
    if any(item.gpu_hours is not None for item in forecasts) and not devices.visible_gpus():
        notes.append(f"This machine has no GPU to time, so GPU hours assume {GPU_FLOPS / 1e12:g} TFLOP/s.")
    return Forecast(image.axes, forecasts, _WORKER_BYTES + memory.grown(), notes)


def _anywhere(plan: StagePlan, random: np.random.Generator) -> Ints:
    picks = random.choice(plan.region_blocks.size, min(plan.region_blocks.size, _TRIED_BLOCKS), replace=False)
    return plan.tiling.blocks.ids(
        np.stack(np.unravel_index(picks, plan.region_blocks.shape), axis=1) + plan.region_blocks.lo
    )


def _try(
    plan: StagePlan, after: StagePlan | None, candidates: Ints, blocks: float, decoding: Decoding
) -> tuple[StageForecast, BlockSet | None]:
    """Run as many of `candidates` as a moment allows. A gate's give the next stage's blocks that they flag."""
    image, bound, grid = plan.image, plan.stage, plan.tiling.blocks
    detector, flagged = bound.detector, None if after is None else BlockSet(after.tiling)
    with loaded_scorer(bound) as scorer:
        detection, times = detection_for(plan, scorer, InputError), list[float]()
        started = time.perf_counter()
        for block in candidates[:_TRIED_BLOCKS]:
            took, runs = decoding.timed(functools.partial(detection.runs, [block[None]]))
            times.append(took)
            if after is not None and flagged is not None:
                flagged.add(plan.footprint(*detection.bounds(runs), after))
            if time.perf_counter() - started > _TRYING_S and len(times) > 1:
                break
        seconds = float(np.mean(times[1:] or times))  # The first call warms caches and the device.
        if not bound.index:
            seconds = _among_neighbours(detection, int(candidates[0]), seconds, decoding)
        gpu_seconds = seconds if detector.uses_gpu and devices.visible_gpus() else None
        if detector.uses_gpu and gpu_seconds is None and "torch" in sys.modules:
            from torch.utils.flop_counter import FlopCounterMode

            with FlopCounterMode(display=False) as counter:
                detection.runs([candidates[:1]])
            gpu_seconds = counter.get_total_flops() / GPU_FLOPS or None
    first, stop = plan.window.scored(*grid.bounds(candidates), grid.extent)
    stored = image.levels[min(bound.level_index, len(image) - 1)]
    voxels = (stop - first).prod(axis=1).mean() * math.prod(bound.level.factors) / math.prod(stored.factors)
    forecast = StageForecast(
        detector=detector.kind,
        level=bound.level_index,
        shape=bound.level.shape,
        voxel_size=bound.level.voxel_size,
        block=grid.cell,
        halo=plan.window.halo,
        align=plan.window.align,
        min_size=bound.min_size,
        blocks_total=grid.count,
        blocks_at_most=plan.region_blocks.size,
        blocks_tried=len(times),
        blocks=min(round(blocks), plan.region_blocks.size),
        bytes_read=round(blocks * voxels) * len(bound.channels) * image.dtype.itemsize * detector.reads_voxels,
        seconds_per_block=seconds,
        hours=(blocks * seconds + decoding.charge(plan, blocks if detector.reads_voxels else 0)) / 3600,
        gpu_hours=gpu_seconds and blocks * gpu_seconds / 3600,
    )
    return forecast, flagged


def _among_neighbours(detection: Detection, block: int, alone: float, decoding: Decoding) -> float:
    """The first stage runs all of its blocks, so they share the chunks that a lone one must decode by itself."""
    plan = detection.plan
    group = plan.tiling.groups.box(int(plan.tiling.split(np.array([block]))[0][0]))
    near = group.intersect(plan.extent).cells(plan.tiling.blocks.cell)
    while near.size * alone > _NEIGHBOURS_S and near.size > 1:
        axis = int(np.argmax(near.shape))
        near = near.along(axis, near.lo[axis], near.hi[axis] - near.shape[axis] // 2)
    if near.size == 1:
        return alone
    ids = plan.tiling.blocks.ids(np.array(list(near.points())))
    return decoding.timed(lambda: detection.runs([ids]))[0] / near.size


class MemoryGrowth:
    """How far this process grows."""

    def __init__(self) -> None:
        self._before = self._now()

    def grown(self) -> int:
        (size, peak), (size_before, peak_before) = self._now(), self._before
        return max((peak if peak > peak_before else size) - size_before, 0)

    @staticmethod
    def _now() -> tuple[int, int]:
        import psutil

        info = psutil.Process().memory_info()
        if sys.platform == "win32":
            return info.rss, info.peak_wset
        import resource

        return info.rss, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
