"""Calibration as the first step of a run, whose sampled blocks the run then keeps."""

import dataclasses

from cascade_dask.calibration.study import Study
from cascade_dask.calibration.tune import calibrated, tell
from cascade_dask.cascade import Cascade
from cascade_dask.engine.plan import resolve
from cascade_dask.engine.probe.result import ProbeResult
from cascade_dask.engine.store import RunStore
from cascade_dask.executor.base import Executor
from cascade_dask.geometry import Box
from cascade_dask.image import Image
from cascade_dask.storage import names


def calibrate_once(
    executor: Executor, store: RunStore, cascade: Cascade, image: Image, region: Box | None, recall: float
) -> tuple[Cascade, ProbeResult]:
    """The tuned cascade, and its last stage's probe. The choice is made once, and kept for later attempts."""
    saved = None if store.claim.is_new else store.folder.read_json(names.CALIBRATION)
    if saved is None:
        plan = resolve(cascade, image, region, executor)
        study = Study(executor, plan, store.claim, recall, store.progress, store.image_check.begin)
        saved = {"decision": study.decide(), "fine": dataclasses.asdict(plan.probes[-1])}
        store.folder.write_json(names.CALIBRATION, saved)
        store.samples_are_verified = True
    tell(saved["decision"])
    return calibrated(cascade, saved["decision"]), ProbeResult.restored(saved["fine"])
