"""One recipe on many images, through one cluster."""

from __future__ import annotations

import dataclasses
import os
import time
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from cascade_dask.cohort.image_runs import ImageRuns
from cascade_dask.cohort.listing import is_listing, named_images
from cascade_dask.cohort.members import Member, MemberChecks
from cascade_dask.cohort.own_mask import require_one_mask
from cascade_dask.cohort.progress import CohortProgress
from cascade_dask.cohort.schedule import Schedule
from cascade_dask.engine.shipping import on_workers, workload_of
from cascade_dask.errors import CascadeWarning, InputError, RunError, redact, wrap_errors
from cascade_dask.executor.base import Executor
from cascade_dask.executor.launch import open_executor
from cascade_dask.executor.options import ExecutorOptions
from cascade_dask.image import Image
from cascade_dask.image.formats.arrays import IN_MEMORY
from cascade_dask.pipeline import Request
from cascade_dask.progress import Progress, open_progress
from cascade_dask.recipe import cascade_files
from cascade_dask.report.write import report_after_run
from cascade_dask.results.claim import claim
from cascade_dask.results.cohort import Cohort
from cascade_dask.results.identity import cohort_identity
from cascade_dask.results.status_writer import StatusWriter
from cascade_dask.storage import names
from cascade_dask.storage.folder import Folder
from cascade_dask.storage.guard import places_of

_NAMES_SHOWN = 10


def run_images(
    request: Request,
    images: Any,
    folder: Folder,
    opener: Callable[..., Image],
    opening: Mapping[str, Any],
    options: ExecutorOptions,
    overwrite: bool,
    progress: bool,
) -> Cohort:
    """Run `request` on each of `images`, and write the cohort's tables. The parameters are those of `run_cohort`."""
    started = time.monotonic()
    named = named_images(images)
    cascade = request.cascade
    if any(entry.mask for entry in named.values()):
        require_one_mask(cascade)
    members = [
        Member(index, name, partial(opener, entry.source, **{**opening, **entry.options}), entry.mask)
        for index, (name, entry) in enumerate(named.items())
    ]
    identity = dict(cohort_identity(cascade, request.region, request.recall))
    listed = [item for entry in named.values() for item in (entry.source, entry.mask)]
    paths = [*places_of([*listed, images if is_listing(images) else None]), *cascade_files(cascade)]
    with ExitStack() as stack:
        held = stack.enter_context(claim(folder, identity, paths, overwrite))
        shown = stack.enter_context(open_progress(progress))
        stack.enter_context(wrap_errors(f"the cohort in {folder} failed", RunError))
        overall = stack.enter_context(StatusWriter(Progress(), held))
        overall.start("cohort", "images")
        overall.update(0, len(members))

        def executor_for(image: Image) -> Executor:
            # The later images may be far larger than this one, so the work is never taken for light.
            first = workload_of(cascade, image)
            workload = dataclasses.replace(first, voxels=first.voxels * len(members), keeps_gpus=True, is_light=False)
            executor = stack.enter_context(open_executor(options, workload))
            # A model is loaded once for the whole cohort. A mask may be as large as its image, and goes with it.
            models = [stage.detector for stage in cascade.stages if not stage.detector.is_mask]
            stack.enter_context(on_workers(executor, *models))
            return executor

        runs = ImageRuns(request, held, executor_for)
        outcomes = Schedule(members, runs, MemberChecks(cascade), CohortProgress(len(members), shown, overall)).run()
        rows = [outcomes[name].row | {"location": _location(entry.source)} for name, entry in named.items()]
        if all(outcome.is_bad_input for outcome in outcomes.values()):
            raise InputError(f"no image could be run. {rows[0]['image']}: {rows[0]['error']}")
        cohort = Cohort(folder, rows)
        held.begin()
        cohort.write()
        _warn_of_left_out(folder, named)
        _warn_of_all_skipped([name for name in named if outcomes[name].was_all_skipped])
        report_after_run(cohort)
        if cohort.failed:
            overall.fail(f"these images failed: {', '.join(cohort.failed)}")
        else:
            totals = {"objects": cohort.count, "seconds": round(time.monotonic() - started, 3)}
            folder.write_json(names.SUMMARY, {"format_version": names.FORMAT_VERSION, **totals, "images": rows})
    return cohort


def _location(source: Any) -> str:
    """Where an image lies, for the cohort's table."""
    if isinstance(source, str | os.PathLike):
        return redact(os.fspath(source))
    return getattr(source, "location", IN_MEMORY)


def _warn_of_left_out(folder: Folder, named: Collection[str]) -> None:
    others = (name for name in folder.names(names.IMAGES) if name not in named)
    if earlier := [name for name in others if names.RUN in folder.names(f"{names.IMAGES}/{name}")]:
        _warn(
            f"{len(earlier):,} image(s) that ran earlier are not named now, and are left out of the tables: "
            f"{', '.join(earlier[:_NAMES_SHOWN])}. Name them too; they will not run again."
        )


def _warn_of_all_skipped(skipped: list[str]) -> None:
    if skipped:
        _warn(
            f"in {len(skipped):,} image(s) the gates flagged no block, so their count is 0: "
            f"{', '.join(skipped[:_NAMES_SHOWN])}. The gates were calibrated on another image, and miss the objects of "
            "a dimmer one. Unless these are empty, run each alone with its own calibration."
        )


def _warn(text: str) -> None:
    warnings.warn(text, CascadeWarning, stacklevel=5)  # The line that called `run_cohort`.
