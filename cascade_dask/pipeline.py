"""A run on one image, from claiming its folder to its report. `run_plan` is the method itself."""

from __future__ import annotations

import dataclasses
import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from typing import Any

from cascade_dask import validation
from cascade_dask.audit.run import enlarge_audit, run_audit
from cascade_dask.cascade import Cascade
from cascade_dask.engine.block_checks import verify
from cascade_dask.engine.driver import first_blocks, run_gate, run_last
from cascade_dask.engine.image_check import ImageCheck
from cascade_dask.engine.plan import Plan, make_plan
from cascade_dask.engine.probe.result import ProbeResult
from cascade_dask.engine.settle import BlocksChanged
from cascade_dask.engine.shipping import on_workers
from cascade_dask.engine.stages import resolve_stages
from cascade_dask.engine.store import RunStore
from cascade_dask.engine.worker_access import require_worker_access
from cascade_dask.errors import InputError, RunError, wrap_errors
from cascade_dask.executor.base import Executor
from cascade_dask.geometry import Box
from cascade_dask.image import Image
from cascade_dask.image.region import parse_region
from cascade_dask.progress import Progress
from cascade_dask.report.write import report_after_run
from cascade_dask.results.claim import Claim, claim
from cascade_dask.results.identity import RecipeIdentity, input_paths, recipe_identity, run_identity
from cascade_dask.results.result import Result
from cascade_dask.results.status_writer import StatusWriter
from cascade_dask.results.summary import Summary
from cascade_dask.storage import names
from cascade_dask.storage.folder import Folder

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Request:
    """What to do with an image. The fields are options of `run`, and whether the image is one of a cohort."""

    cascade: Cascade
    recall: float | None = None
    region: Any = None
    until: int | None = None
    max_blocks: int | None = None
    overwrite: bool = False
    is_cohort: bool = False

    def __post_init__(self) -> None:
        if self.max_blocks is not None:
            validation.whole("max_blocks", self.max_blocks)
        gates = len(self.cascade.stages) - 1
        if self.recall is not None:
            validation.recall(self.recall)
            gates = max(gates, 1)  # Calibration may learn one.
        if self.until is not None and validation.whole("until", self.until) >= gates:
            choices = f"from 0 to {gates - 1}" if gates else "and this cascade has none"
            raise InputError(f"until is {self.until}, but must be the index of a gate, {choices}")

    @cached_property
    def recipe_identity(self) -> RecipeIdentity:
        """Kept, since it reads the detectors' files and a cohort asks for it with each image."""
        return recipe_identity(self.cascade)


def run_plan(executor: Executor, store: RunStore, plan: Plan, until: int | None) -> None:
    """Run the gates, the last stage and the audit; or with `until`, only the gates up to that one."""
    blocks = first_blocks(plan)
    store.begin(plan)
    gates = plan.gates if until is None else plan.gates[: until + 1]
    for gate in gates:
        blocks = run_gate(executor, store, plan, gate, blocks)
    if until is not None:
        store.stop_before(plan.stages[len(gates)], blocks.flagged)
        return
    coverage = run_last(executor, store, plan, blocks)
    store.finish(plan, audit=run_audit(executor, store, plan, coverage))


def run_image(
    request: Request,
    image: Image,
    folder: Folder,
    progress: Progress,
    open_executor: Callable[[], AbstractContextManager[Executor]],
    last_stage_probe: ProbeResult | None = None,
) -> Result:
    """Run `request` on `image` into `folder`, or resume the run that is there.

    `open_executor` is called only once the folder is claimed, so that a refusal starts no cluster. Given a
    `last_stage_probe`, that stage's detector is not tested again.
    """
    started = time.monotonic()
    stages = resolve_stages(request.cascade, image)
    region = parse_region(request.region, image)
    identity = run_identity(request.recipe_identity, image, region, request.recall)
    with (
        claim(folder, dict(identity), input_paths(request.cascade, image), request.overwrite) as held,
        open_executor() as opened,
        wrap_errors(f"the run in {folder} failed", RunError),
        StatusWriter(progress, held) as status,
        on_workers(opened, request.cascade, image),
    ):
        logger.info("%s the run on %s in %s", "starting" if held.is_new else "resuming", image.location, folder)
        executor = opened.reporting_to(status.note)
        require_worker_access(executor, folder, stages[0], region)
        store = RunStore(held, ImageCheck(executor, image, held, status), status, started, request.max_blocks)
        store.image_check.require_same(stages)
        cascade = request.cascade
        if request.recall is not None:
            # Imported only here, since a run without calibration need not wait for it.
            from cascade_dask.calibration.in_run import calibrate_once

            cascade, last_stage_probe = calibrate_once(
                executor, store, cascade, image, region, request.recall, request.is_cohort
            )
        # Calibration may have made new gates, which the workers do not have yet.
        with on_workers(executor, cascade):
            if summary := store.earlier_summary():
                _revisit(executor, store, cascade, image, region, summary)
            else:
                plan = _plan(executor, store, cascade, image, region, last_stage_probe)
                _run_until_settled(executor, store, plan, request.until)
        result = Result(folder, image)
        if held.has_begun and result.finished:
            _write_report(result, held)
    return result


def _plan(
    executor: Executor,
    store: RunStore,
    cascade: Cascade,
    image: Image,
    region: Box | None,
    last_stage_probe: ProbeResult | None,
) -> Plan:
    """The plan of an earlier attempt, or else a new one."""
    known = dict(enumerate(store.saved_probes()))
    if not known and last_stage_probe is not None:
        known[len(cascade.stages) - 1] = last_stage_probe
    return make_plan(cascade, image, region, executor, known)


def _run_until_settled(executor: Executor, store: RunStore, plan: Plan, until: int | None) -> None:
    """Run `plan`, and start again whenever a stage's real objects show that it needs other blocks."""
    while True:
        try:
            run_plan(executor, store, plan, until)
            return
        except BlocksChanged:
            logger.info("a stage needs other blocks than were planned, so the run starts again")
            store.forget_stages()
            plan = plan.with_probes(store.probes)


def _revisit(
    executor: Executor, store: RunStore, cascade: Cascade, image: Image, region: Box | None, summary: Summary
) -> None:
    """Confirm that a finished run is this one, and enlarge its audit if that is asked for."""
    if names.SUMMARY in store.folder.names():
        Result(store.folder).require_whole()
    probes, digests = store.finished_checks()
    plan = Plan.from_probes(cascade, image, region, probes)
    for stage_plan, blocks in zip(plan.stages, digests, strict=True):
        verify(executor, stage_plan, blocks, str(store.folder))
    store.warn(plan.warnings())
    store.progress.start("run")
    store.progress.finish("finished earlier, so its objects are not searched for again")
    enlarge_audit(executor, store, plan, summary)
    store.claim.clear_journal()


def _write_report(result: Result, held: Claim) -> None:
    """Write report.html. The summary is there already, so that not even a kill while drawing costs the result."""
    report_after_run(result)
    # Tools that copy a folder by its files' times count on the summary being the last.
    with suppress(Exception):
        held.confirm()
        held.folder.write_json(names.SUMMARY, result.summary)
