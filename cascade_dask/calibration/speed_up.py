"""The speed-up that a calibration expects, with all of its costs. It is only reported, so it may use the clock."""

import time
from typing import NamedTuple

from cascade_dask.calibration.budget import Budget
from cascade_dask.calibration.decision import Decision, with_gates
from cascade_dask.calibration.survey import Survey
from cascade_dask.engine.stage_scan import StageScan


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
    sampled = cover.lone_blocks_worth(scan.examined) * cover.lone_block_ns
    dense = last.region_blocks.size * cover.dense_block_ns
    dense_seconds = scan.detector_seconds * dense / sampled
    share_left = decision["fine_share"]
    if purpose.keeps_sample and not last.tiling.shares_calls and decision["dense"]:
        share_left = max(share_left - sampled / dense, 0)
    gates = with_gates(survey.plan.cascade, decision["gates"]).stages[:-1]
    gate_seconds = sum(map(survey.gate_seconds, gates))
    slots = max(survey.executor.slots(scan.gpu), 1)
    starting = began - purpose.started
    ours = time.monotonic() - purpose.started + (share_left * dense_seconds + gate_seconds) / slots
    if not purpose.keeps_sample:
        ours += starting
    return (starting + dense_seconds / slots) / ours
