"""Writes an image as a pyramid, on Dask."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Mapping
from typing import Any, Unpack

from cascade_dask import forks, validation
from cascade_dask.engine.shipping import ImagePacking
from cascade_dask.executor.base import Executor, Task
from cascade_dask.executor.launch import open_executor
from cascade_dask.executor.options import ExecutorOptions, Workload
from cascade_dask.image import Image
from cascade_dask.image.opening import ImageOptions, open_image
from cascade_dask.image.stamp import ImageStamp
from cascade_dask.progress import Progress, open_progress
from cascade_dask.pyramid.arrays import PyramidArrays
from cascade_dask.pyramid.folder import PyramidFolder, Work
from cascade_dask.pyramid.plan import Pass, plan_pyramid
from cascade_dask.pyramid.tiles import pyramid_tile
from cascade_dask.storage.folder import Folder

_log = logging.getLogger(__name__)


def write_pyramid(
    image: Any,
    out: str | os.PathLike[str],
    *,
    method: str = "mean",
    levels: int | None = None,
    client: Any = None,
    workers: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    **opening: Unpack[ImageOptions],
) -> Image:
    """Write an image, with coarser levels, as sharded OME-Zarr 0.5. The same call resumes it.

    Parameters
    ----------
    image
        An `Image`, or anything that `open_image` takes. Only its level 0 is read.
    out
        The folder to write: a local path or a URL.
    method
        How each level halves the finer axes of the one before: "mean", or "max", which keeps small bright objects
        visible.
    levels
        How many levels to write. By default they are added until no side is longer than 256.
    client, workers
        Where to run, as in `run`.
    overwrite
        Whether to replace another pyramid that this function wrote to `out`.
    progress
        Whether to show progress.
    storage_options
        Credentials and endpoints, for the image and for `out`.
    **opening
        `axes`, `channel`, `time`, `series` and `voxel_size`, as in `open_image`.

    Returns
    -------
    Image
        The pyramid.
    """
    forks.require_threads()
    method = validation.choice("method", method, ("mean", "max"))
    image = open_image(image, storage_options=None if isinstance(image, Image) else storage_options, **opening)
    passes = plan_pyramid(image, levels)
    outputs = [output for this_pass in passes for output in this_pass.outputs]
    arrays = PyramidArrays(Folder.of(out, storage_options), image.axes, image.channels, image.dtype)
    target = PyramidFolder(arrays, image, outputs, method, ImageStamp.of(image))
    with target.claim(overwrite) as work:
        _log.info("pyramid of %d levels in %s; left to do: %s", len(outputs), arrays.folder, work.name.lower())
        if work is not Work.NOTHING:
            options = ExecutorOptions.checked(client, None, workers, "cpu")
            workload = Workload(math.prod(image.levels[0].shape), modules=(pyramid_tile.__module__,))
            with (
                open_progress(progress) as shown,
                open_executor(options, workload) as executor,
                executor.broadcast(image, ImagePacking(scratch_bytes=0)),  # Each chunk is read just once.
            ):
                for this_pass in passes[:1] if work is Work.COMPARE else passes:
                    _run_pass(executor, shown, target, this_pass, work)
            target.finish()
    return open_image(arrays.folder.url, axes=arrays.stored_axes, storage_options=storage_options)


def _run_pass(executor: Executor, progress: Progress, target: PyramidFolder, this_pass: Pass, work: Work) -> None:
    progress.start(f"level {', '.join(str(output.number) for output in this_pass.outputs)}")
    written = None if this_pass.reads_image else target.arrays.source(this_pass.source)
    tasks = (
        Task(pyramid_tile, (target.image, written, target.arrays, this_pass, tile, target.method, work))
        for tile in range(this_pass.tiles.count)
    )
    for done, _ in enumerate(executor.stream(lambda: next(tasks, None)), 1):
        progress.update(done, this_pass.tiles.count)
    progress.finish("the same as the image" if work is Work.COMPARE else "written")
