"""One recipe on many images, through one cluster."""

from __future__ import annotations

import dataclasses
import os
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from cascade_dask.cohort.listing import is_listing, named_images
from cascade_dask.cohort.own_mask import require_one_mask
from cascade_dask.cohort.runner import Member, Runner
from cascade_dask.engine.shipping import on_workers, workload_of
from cascade_dask.errors import (
    CascadeWarning,
    InputError,
    RunError,
    redact,
    wrap_errors,
)
from cascade_dask.executor.base import Executor
from cascade_dask.executor.launch import open_executor
from cascade_dask.executor.options import ExecutorOptions
from cascade_dask.image import Image
from cascade_dask.pipeline import Request
from cascade_dask.progress import Progress, open_progress
from cascade_dask.recipe import cascade_files
from cascade_dask.report.write import report_after_run
from cascade_dask.results import names
from cascade_dask.results.claim import claim
from cascade_dask.results.cohort import Cohort
from cascade_dask.results.identity import cohort_identity
from cascade_dask.results.status_writer import StatusWriter
from cascade_dask.storage.folder import Folder
from cascade_dask.storage.guard import places_of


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
    started, named, cascade = time.monotonic(), named_images(images), request.cascade
    if any(entry.mask for entry in named.values()):
        require_one_mask(cascade)
    identity = dict(cohort_identity(cascade, request.region, request.recall))
    listed = [item for entry in named.values() for item in (entry.source, entry.mask)]
    paths = [*places_of([*listed, images if is_listing(images) else None]), *cascade_files(cascade)]
    with ExitStack() as stack:
        held = stack.enter_context(claim(folder, identity, paths, overwrite))
        shown = stack.enter_context(open_progress(progress))
        stack.enter_context(wrap_errors(f"the cohort in {folder} failed", RunError))
        overall = stack.enter_context(StatusWriter(Progress(), held))

        def executor_for(image: Image) -> Executor:
            workload = dataclasses.replace(workload_of(cascade, image, len(named)), keeps_gpus=True)
            executor = stack.enter_context(open_executor(options, workload))
            # A model is loaded once for the whole cohort. A mask may be as large as its image, and goes with it.
            models = [stage.model for stage in cascade.stages if not stage.model.is_mask]
            stack.enter_context(on_workers(executor, *models))
            return executor

        runner = Runner(request, held, executor_for)
        members = {
            name: Member(partial(opener, entry.source, **{**opening, **entry.options}), entry.mask)
            for name, entry in named.items()
        }
        done = runner.run_all(members, shown, overall)
        rows = [done[name] | {"location": _where(entry.source)} for name, entry in named.items()]
        if len(runner.bad_input) == len(rows):
            raise InputError(f"no image could be run. {rows[0]['image']}: {rows[0]['error']}")
        cohort = Cohort(folder, rows)
        held.begin()
        cohort.write()
        if earlier := runner.left_out(named):
            text = f"{len(earlier):,} image(s) that ran earlier are not named now, and are left out of the tables"
            warnings.warn(
                f"{text}: {', '.join(earlier[:10])}. Name them too; they will not run again.", CascadeWarning, 2
            )
        report_after_run(cohort)
        if cohort.failed:
            overall.fail(f"these images failed: {', '.join(cohort.failed)}")
        else:
            totals = {"objects": cohort.count, "seconds": round(time.monotonic() - started, 3)}
            folder.write_json(names.SUMMARY, {"format_version": names.FORMAT_VERSION, **totals, "images": rows})
    return cohort


def _where(source: Any) -> str:
    return (
        redact(os.fspath(source)) if isinstance(source, str | os.PathLike) else getattr(source, "location", "<array>")
    )
