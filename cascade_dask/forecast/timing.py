"""Runs a few blocks of a stage in this process, to time them and to see what they flag."""

from __future__ import annotations

import functools
import math
import sys
import time
from typing import Any, NamedTuple

import numpy as np

from cascade_dask.engine.calls import Cover
from cascade_dask.engine.detect import Detection, detection_for
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.scorers import loaded_scorer
from cascade_dask.errors import InputError
from cascade_dask.executor import devices
from cascade_dask.forecast.decoding import Decoding
from cascade_dask.geometry import Ints, Shape
from cascade_dask.geometry.blocks import BlockSet

GPU_FLOPS = 2e13
"""What a GPU is taken to sustain, where this machine has none to time. A round guess for a recent card."""

# These limits keep a forecast to a few seconds.
MOST_BLOCKS_TRIED = 32
_SINGLE_BLOCKS_SECONDS = 0.25
_NEIGHBOURS_SECONDS = 1.0


class Timing(NamedTuple):
    """What some blocks of a stage showed.

    Attributes:
        seconds: The time of one block in this process.
        gpu_seconds: The time of one block on a GPU, if the detector uses one.
        flagged: For a gate, the next stage's blocks that they flag.
    """

    blocks_tried: int
    seconds: float
    gpu_seconds: float | None
    flagged: BlockSet | None


def time_blocks(stage_plan: StagePlan, next_stage: StagePlan | None, blocks: Ints, decoding: Decoding) -> Timing:
    """Run as many of `blocks` as a moment allows, and at least two if there are."""
    if stage_plan.tiling.shares_calls:
        return _time_shared_calls(stage_plan, blocks, decoding)
    flagged = None if next_stage is None else BlockSet(next_stage.tiling)
    times = []
    with loaded_scorer(stage_plan.stage) as scorer:
        detection = detection_for(stage_plan, scorer, InputError)
        started = time.perf_counter()
        for block in blocks[:MOST_BLOCKS_TRIED]:
            block_seconds, found = decoding.timed(functools.partial(detection.fragments, [block[None]]))
            times.append(block_seconds)
            if next_stage is not None and flagged is not None:
                flagged.add(stage_plan.footprint(*detection.bounds(found), next_stage))
            if len(times) > 1 and time.perf_counter() - started > _SINGLE_BLOCKS_SECONDS:
                break
        # The first call warms caches and the device.
        seconds = float(np.mean(times[1:] if len(times) > 1 else times))
        if stage_plan.stage.index == 0:
            seconds = _seconds_among_neighbours(detection, int(blocks[0]), seconds, decoding)
        return Timing(len(times), seconds, _gpu_seconds(detection, int(blocks[0]), seconds), flagged)


def _time_shared_calls(stage_plan: StagePlan, blocks: Ints, decoding: Decoding) -> Timing:
    """For a last stage with small blocks: run those of a few call areas, as they would run."""
    with loaded_scorer(stage_plan.stage) as scorer:
        detection = detection_for(stage_plan, scorer, InputError)
        cover = Cover(stage_plan)
        seconds = 0.0
        tried = []
        for area in cover.areas(blocks):
            tried.append(area)
            detection.fragments([area])  # A network prepares its kernels for each new shape.
            seconds += decoding.timed(functools.partial(detection.fragments, [area]))[0]
            if seconds > _SINGLE_BLOCKS_SECONDS:
                break
        # The areas that were tried may be fuller or emptier than the rest.
        block_ns = cover.cost_ns(blocks) / len(blocks)
        each = seconds * block_ns / cover.cost_ns(np.concatenate(tried))
        lone_share = block_ns / cover.lone_block_ns
        gpu_seconds = _gpu_seconds(detection, int(blocks[0]), each / lone_share)
        return Timing(sum(map(len, tried)), each, gpu_seconds and gpu_seconds * lone_share, None)


def _seconds_among_neighbours(detection: Detection, block: int, seconds_alone: float, decoding: Decoding) -> float:
    """The time of a block that runs together with others of its group.

    The first stage runs all of its blocks, so they share the chunks that a lone one must decode by itself.
    """
    stage_plan = detection.stage_plan
    groups, _ = stage_plan.tiling.split(np.array([block]))
    neighbours = (
        stage_plan.tiling.groups.box(int(groups[0])).intersect(stage_plan.extent).cells(stage_plan.tiling.blocks.cell)
    )
    while neighbours.size > 1 and neighbours.size * seconds_alone > _NEIGHBOURS_SECONDS:
        axis = int(np.argmax(neighbours.shape))
        neighbours = neighbours.along(axis, neighbours.lo[axis], neighbours.hi[axis] - neighbours.shape[axis] // 2)
    if neighbours.size == 1:
        return seconds_alone
    ids = stage_plan.tiling.blocks.ids(np.array(list(neighbours.points())))
    seconds, _ = decoding.timed(lambda: detection.fragments([ids]))
    return seconds / neighbours.size


def _gpu_seconds(detection: Detection, block: int, seconds_here: float) -> float | None:
    """A block's time on a GPU: as measured if this machine has one, or else from the network's arithmetic."""
    if not detection.stage_plan.stage.detector.uses_gpu:
        return None
    if devices.visible_gpus():
        return seconds_here
    if "torch" not in sys.modules:
        return None  # The detector has run, so it uses another library, whose operations cannot be counted.
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    def convolution_operations(_: Shape, weight: Shape, *__: Any, out_shape: Shape) -> int:
        return 2 * math.prod(out_shape) * math.prod(weight[1:])

    # On a CPU, convolutions are called under a name that the counter does not know.
    unknown = {torch.ops.aten.mkldnn_convolution: convolution_operations}
    with FlopCounterMode(display=False, custom_mapping=unknown) as counter:
        detection.fragments([np.array([block])])
    operations = counter.get_total_flops()
    return operations / GPU_FLOPS if operations else None
