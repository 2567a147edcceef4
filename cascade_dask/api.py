"""`run`, `plan`, `calibrate` and `run_cohort`: they check the options, open the image and choose the executor."""

from __future__ import annotations

import dataclasses
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Unpack

from cascade_dask import validation
from cascade_dask.cascade import Cascade
from cascade_dask.engine.plan import make_plan
from cascade_dask.engine.shipping import on_workers, workload_of
from cascade_dask.engine.stages import resolve_stages
from cascade_dask.engine.worker_access import require_worker_access
from cascade_dask.errors import RunError, wrap_errors
from cascade_dask.executor.launch import open_executor
from cascade_dask.executor.options import ExecutorOptions
from cascade_dask.executor.serial import SerialExecutor
from cascade_dask.image import Image
from cascade_dask.image.opening import ImageOptions, open_image
from cascade_dask.image.region import parse_region
from cascade_dask.image.scratch.levels import decoded_once
from cascade_dask.progress import open_progress
from cascade_dask.recipe import as_cascade
from cascade_dask.results.identity import input_paths
from cascade_dask.storage.folder import Folder
from cascade_dask.storage.guard import check_scratch

# Each function imports its own feature, so that no command waits for the others to load.
if TYPE_CHECKING:
    from cascade_dask.forecast.result import Forecast
    from cascade_dask.results.cohort import Cohort
    from cascade_dask.results.result import Result


def run(
    cascade: Cascade | str | os.PathLike[str],
    image: Any,
    out: str | os.PathLike[str],
    *,
    recall: float | None = None,
    audit: float | None = None,
    client: Any = None,
    cluster: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    device: str = "auto",
    region: Any = None,
    until: int | None = None,
    max_blocks: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    **opening: Unpack[ImageOptions],
) -> Result:
    """Find the objects in an image, and write them to a folder. The same call resumes a run that has stopped.

    Parameters
    ----------
    cascade
        A `Cascade`, or the path of a recipe.
    image
        Anything that `open_image` takes.
    out
        The output folder: a path or a URL.
    recall
        The share of a dense run's objects to find. The gates are first tuned for it, or one is learned.
    audit
        Replaces the cascade's `audit`. On a finished run, a larger value runs only the audit.
    client
        A Dask client, or a scheduler's address.
    cluster
        A file that describes a cluster to start.
    workers
        How many local processes to start, if there is neither a client nor a cluster. With 0, all the work is done
        in this process, where a debugger sees it. That is the default for a built-in filter on a small local image.
    device
        "auto", "cpu" or "cuda".
    region
        A box in voxels of level 0, as "z=0:64,y=0:2048" or {"z": (0, 64)}. The objects that touch it are reported
        whole.
    until
        Stop after the gate with this index, with the next stage's mask written.
    max_blocks
        Fail, resumably, if a stage needs more blocks than this.
    overwrite
        Replace a run that is in `out`.
    progress
        Show progress on standard error.
    storage_options
        Credentials and endpoints for `out`.
    **opening
        `axes`, `channel`, `time`, `series` and `voxel_size`, as in `open_image`.
    """
    from cascade_dask.pipeline import Request, run_image

    opened = open_image(image, **opening)
    request = Request(as_cascade(cascade).audited(audit), recall, region, until, max_blocks, overwrite)
    options = ExecutorOptions.checked(client, cluster, workers, device)
    workload = workload_of(request.cascade, opened)
    with open_progress(progress) as shown:
        folder = Folder.of(out, storage_options)
        return run_image(request, opened, folder, shown, lambda: open_executor(options, workload))


def plan(
    cascade: Cascade | str | os.PathLike[str], image: Any, *, region: Any = None, **opening: Unpack[ImageOptions]
) -> Forecast:
    """Show the blocks and halos that `run` would use, and estimate its cost from a few blocks. Nothing is written.

    Parameters
    ----------
    cascade, image, region, **opening
        As in `run`.
    """
    from cascade_dask.forecast.estimate import forecast
    from cascade_dask.forecast.memory import MemoryGrowth

    with decoded_once(open_image(image, **opening)) as opened:
        checked = as_cascade(cascade)
        memory = MemoryGrowth()
        return forecast(make_plan(checked, opened, parse_region(region, opened), SerialExecutor()), memory)


def calibrate(
    cascade: Cascade | str | os.PathLike[str],
    image: Any,
    recall: float = 0.99,
    *,
    seed: int | None = None,
    client: Any = None,
    cluster: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    device: str = "auto",
    region: Any = None,
    scratch: str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = True,
    **opening: Unpack[ImageOptions],
) -> Cascade:
    """The cascade that should take least time while finding `recall` of the dense run's objects. It needs no labels.

    The gates are tuned; if there is none, one is learned. A last stage with no `block` gets one, unless its blocks
    share calls. The figures are in the result's `calibration`.

    Parameters
    ----------
    recall
        The share of a dense run's objects to find.
    seed
        Replaces the cascade's `seed`, which fixes the sample.
    scratch
        A folder or URL for temporary files. Workers on other machines need one that they all reach.
    storage_options
        Credentials and endpoints for `scratch`.
    cascade, image, client, cluster, workers, device, region, progress, **opening
        As in `run`.
    """
    from cascade_dask.calibration.tune import tune

    started = time.monotonic()
    opened = open_image(image, **opening)
    given = as_cascade(cascade)
    if seed is not None:
        given = dataclasses.replace(given, seed=seed)
    options = ExecutorOptions.checked(client, cluster, workers, device)
    recall = validation.recall(recall)
    first_stage = resolve_stages(given, opened)[0]
    box = parse_region(region, opened)
    if scratch is not None:
        check_scratch(scratch, input_paths(given, opened))
    with ExitStack() as stack:
        shown = stack.enter_context(open_progress(progress))
        executor = stack.enter_context(open_executor(options, workload_of(given, opened)))
        folder = Folder.of(scratch or stack.enter_context(tempfile.TemporaryDirectory()), storage_options)
        with wrap_errors("the calibration failed", RunError), on_workers(executor, given, opened):
            require_worker_access(executor, folder, first_stage, box)
            return tune(
                executor, make_plan(given, opened, box, executor, for_calibration=True), folder, recall, shown, started
            )


def run_cohort(
    cascade: Cascade | str | os.PathLike[str],
    images: Any,
    out: str | os.PathLike[str],
    *,
    opener: Callable[..., Image] = open_image,
    recall: float | None = None,
    audit: float | None = None,
    client: Any = None,
    cluster: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    device: str = "auto",
    region: Any = None,
    max_blocks: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    **opening: Unpack[ImageOptions],
) -> Cohort:
    """Run one cascade on many images, through one cluster. The same call resumes, and may add images.

    An image that fails is noted in the result's `failed`, and the rest go on.

    Parameters
    ----------
    images
        A list, a pattern such as "slides/*.svs", a mapping from names, or a table with the column `image`.
    opener
        Opens each image.
    recall
        As in `run`. The first image with enough objects calibrates all that follow.
    cascade, out, audit, client, cluster, workers, device, region, max_blocks, overwrite, progress, storage_options
        As in `run`.
    **opening
        As in `run`, for every image.
    """
    from cascade_dask.cohort.run import run_images
    from cascade_dask.pipeline import Request

    request = Request(as_cascade(cascade).audited(audit), recall, region, None, max_blocks, is_cohort=True)
    options = ExecutorOptions.checked(client, cluster, workers, device)
    folder = Folder.of(out, storage_options)
    return run_images(request, images, folder, opener, opening, options, overwrite, progress)
