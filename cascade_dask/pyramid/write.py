"""Writes an image as a pyramid, on Dask."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, Unpack

import numpy as np

from cascade_dask import forks, validation
from cascade_dask.engine.shipping import ImagePacking
from cascade_dask.errors import InputError
from cascade_dask.executor.base import Task
from cascade_dask.executor.launch import open_executor
from cascade_dask.executor.options import ExecutorOptions, Workload
from cascade_dask.geometry import Box
from cascade_dask.image import Image, Source, reduce
from cascade_dask.image.formats import open_image
from cascade_dask.image.formats.opening import Opening
from cascade_dask.image.stamp import Stamp
from cascade_dask.progress import open_progress
from cascade_dask.pyramid.folder import PyramidFolder, Work
from cascade_dask.pyramid.layout import Sweep, plan_pyramid
from cascade_dask.retry import retried
from cascade_dask.storage.folder import Folder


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
    **opening: Unpack[Opening],
) -> Image:
    """Write level 0 of `image`, and coarser levels, as sharded OME-Zarr 0.5, and open that.

    Each level halves the finer axes of the one before by `method`: "mean", or "max", which keeps small bright
    objects visible. By default levels are added until no side is longer than 256. The same call resumes.
    `axes`, `channel`, `time`, `series` and `voxel_size` are as in `open_image`.
    """
    forks.require_threads()
    method = validation.choice("method", method, ("mean", "max"))
    image = open_image(image, storage_options=None if isinstance(image, Image) else storage_options, **opening)
    sweeps = plan_pyramid(image, levels)
    outputs = [output for sweep in sweeps for output in sweep.outputs]
    target = PyramidFolder(Folder.of(out, storage_options), image.axes, image.channels, image.dtype)
    stamp = Stamp.of(image)
    work = target.begin(image, outputs, method, stamp, overwrite)
    if work is not Work.NOTHING:
        options = ExecutorOptions.checked(client, None, workers, "cpu")
        workload = Workload(math.prod(image.levels[0].shape), modules=(__name__,))
        with (
            open_progress(progress) as shown,
            open_executor(options, workload) as executor,
            executor.broadcast(image, ImagePacking(scratch_bytes=0)),  # Each chunk is read just once.
        ):
            for sweep in sweeps[:1] if work is Work.COMPARE else sweeps:
                shown.start(f"level {', '.join(str(output.number) for output in sweep.outputs)}")
                tasks = _tasks(image, target, sweep, method, work)
                for done, _ in enumerate(executor.stream(lambda: next(tasks, None)), 1):  # noqa: B023
                    shown.update(done, sweep.tiles.count)
                shown.finish("the same as the image" if work is Work.COMPARE else "written")
        target.finish(image, outputs, method, stamp)
    return open_image(target.folder.url, axes=target.stored_axes, storage_options=storage_options)


def _written(target: PyramidFolder, level: int) -> Source:
    path = f"{target.folder.url}/{level}"
    return open_image(path, axes=target.stored_axes, storage_options=target.folder.options).sources[0]


def _tasks(image: Image, target: PyramidFolder, sweep: Sweep, method: str, work: Work) -> Iterator[Task]:
    source = _written(target, sweep.source) if sweep.outputs[0].number else None
    for tile in range(sweep.tiles.count):
        yield Task(pyramid_tile, (image, target, sweep, source, tile, method, work))


def pyramid_tile(
    image: Image, target: PyramidFolder, sweep: Sweep, written: Source | None, tile: int, method: str, work: Work
) -> None:
    """Write a tile's shards from the image, or from a `written` level; or compare a finished tile with the image.

    Shards are written from fine to coarse, so a tile whose last shard exists is done.
    """
    box = sweep.tiles.box(tile)
    index = box.cells(sweep.tiles.cell).lo
    is_done = work is Work.COMPARE or target.holds(sweep.outputs[-1], index)
    if is_done and work is Work.WRITE:
        return
    source, channels = written or image.sources[0], range(target.channels)
    where = f"reading {box.describe(target.axes)} of level {sweep.source} failed"
    voxels = retried(lambda: source.read(box, channels), lambda: where)
    # A later sweep's tile is written again, since a tile under it that was empty, and so never done, may have changed.
    if is_done and written is None:
        if not np.array_equal(voxels, _written(target, 0).read(box, channels), equal_nan=True):
            raise InputError(f"the image has changed since {target.folder} was begun. Use overwrite (--overwrite).")
        return
    for output in sweep.outputs:
        if Box.of(output.step).size > 1:
            voxels = reduce(voxels, (1, *output.step), method)
        target.write(output, index, voxels, replace=work is Work.COMPARE_AND_WRITE)
