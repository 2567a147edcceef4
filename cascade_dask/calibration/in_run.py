"""Calibration as the first step of a run, which then keeps the sampled blocks."""

import dataclasses
from typing import TypedDict

from cascade_dask.calibration.calibrate import calibrate, check_plan
from cascade_dask.calibration.decision import Decision, calibrated, warn_if_dense
from cascade_dask.calibration.speed_up import Purpose
from cascade_dask.cascade import Cascade
from cascade_dask.engine.plan import make_plan
from cascade_dask.engine.probe.result import ProbeResult
from cascade_dask.engine.store import RunStore
from cascade_dask.executor.base import Executor
from cascade_dask.geometry import Box
from cascade_dask.image import Image
from cascade_dask.storage import names


class _Saved(TypedDict):
    """A run's calibration.json. `fine` is the last stage's probe result, from which the sampled blocks follow."""

    decision: Decision
    fine: dict[str, object]


def calibrate_once(
    executor: Executor,
    store: RunStore,
    cascade: Cascade,
    image: Image,
    region: Box | None,
    recall: float,
    is_reused: bool,
) -> tuple[Cascade, ProbeResult]:
    """The tuned cascade, and its last stage's probe result. The choice is made once, and kept for later attempts."""
    saved: _Saved | None = None if store.claim.is_new else store.folder.read_json(names.CALIBRATION)
    if saved is None:
        plan = make_plan(cascade, image, region, executor, for_calibration=True)
        check_plan(plan)
        store.image_check.begin(plan)
        purpose = Purpose(store.started, is_reused, keeps_sample=True)
        decision, _ = calibrate(executor, plan, store.claim, recall, store.progress, purpose)
        saved = _Saved(decision=decision, fine=dataclasses.asdict(plan.probes[-1]))
        store.folder.write_json(names.CALIBRATION, saved)
        store.samples_are_verified = True
    warn_if_dense(saved["decision"])
    return calibrated(cascade, saved["decision"]), ProbeResult.restored(saved["fine"])
