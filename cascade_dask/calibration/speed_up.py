"""The speed-up that a calibration expects, with all of its costs. It is only reported, so it may use the clock."""

import time
from typing import NamedTuple

import numpy as np

from cascade_dask.calibration.budget import Budget
from cascade_dask.calibration.decision import Decision, with_gates
from cascade_dask.calibration.survey import Survey
from cascade_dask.engine.calls import Cover
from cascade_dask.engine.detect import detection_for
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.scorers import loaded_scorer
from cascade_dask.engine.stage_scan import StageScan
from cascade_dask.geometry import Box, Ints

_TIMED_OVERHEAD = 1.2


class Purpose(NamedTuple):
    """What a calibration is for.

    Attributes:
        started: The monotonic clock when its command began.
        is_reused: Whether its gates will serve other images too.
        keeps_sample: Whether a run goes on from it, and so need not start again or repeat the sampled blocks.
    """

    started: float
    is_reused: bool
    keeps_sample: bool


def speed_up(
    survey: Survey, scan: StageScan, budget: Budget, decision: Decision, purpose: Purpose, began: float
) -> float:
    """The dense run's time on this image, over that of the calibration and the run. It `began` once all had started."""
    if not scan.examined:
        return 1.0
    cover = budget.cover
    last = scan.stage_plan
    sampled_share = cover.lone_blocks_worth(scan.examined) * cover.lone_block_ns
    sampled_share /= last.region_blocks.size * cover.dense_block_ns
    # What the whole region would take at the pace of the sample.
    at_sample_pace = scan.detector_seconds / sampled_share
    dense_seconds = at_sample_pace
    if last.tiling.shares_calls:
        # Small calls of many shapes take longer than is counted for them, which would flatter the speed-up.
        near = scan.examined.sample(1, np.random.default_rng(0))
        dense_seconds = min(dense_seconds, survey.executor.call(time_large_calls, last, near, gpu=scan.gpu))
    if not decision["dense"]:
        last_seconds = decision["fine_share"] * at_sample_pace
    elif purpose.keeps_sample and not last.tiling.shares_calls:
        last_seconds = max(decision["fine_share"] - sampled_share, 0) * dense_seconds
    else:
        last_seconds = decision["fine_share"] * dense_seconds
    gates = with_gates(survey.plan.cascade, decision["gates"]).stages[:-1]
    gate_seconds = sum(map(survey.gate_seconds, gates))
    slots = max(survey.executor.slots(scan.gpu), 1)
    starting = began - purpose.started
    ours = time.monotonic() - purpose.started + (last_seconds + gate_seconds) / slots
    if not purpose.keeps_sample:
        ours += starting
    return (starting + dense_seconds / slots) / ours


def time_large_calls(last: StagePlan, block: Ints) -> float:
    """The seconds that a dense run takes on one worker, judged by one call around `block` that is mostly core."""
    cover = Cover(last)
    shape = cover.efficient_shape(_TIMED_OVERHEAD)
    (index,) = last.tiling.blocks.indices(block)
    around = Box.between(index, index + 1).cells(shape).scale(shape).intersect(Box.of(last.tiling.blocks.shape))
    blocks = last.tiling.blocks.ids(np.array(list(around.points())))
    with loaded_scorer(last.stage) as scorer:
        detection = detection_for(last, scorer)
        detection.fragments([blocks])  # This decodes the chunks, and prepares a network's kernels.
        started = time.perf_counter()
        detection.fragments([blocks])
        return (time.perf_counter() - started) * last.region_blocks.size * cover.dense_block_ns / cover.cost_ns(blocks)
