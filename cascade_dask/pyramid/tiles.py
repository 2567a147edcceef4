"""The task of a pyramid: write one tile's shards, or compare them with the image."""

from collections.abc import Iterator

import numpy as np

from cascade_dask.errors import InputError
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array, Image, Source, reduce
from cascade_dask.pyramid.arrays import PyramidArrays
from cascade_dask.pyramid.folder import Work
from cascade_dask.pyramid.plan import OutputLevel, Pass
from cascade_dask.retry import retried


def pyramid_tile(
    image: Image, written: Source | None, arrays: PyramidArrays, this_pass: Pass, tile: int, method: str, work: Work
) -> None:
    """Do the `work` on one tile, which is read from the `written` level, or in the first pass from the image."""
    box = this_pass.tiles.box(tile)
    index = box.cells(this_pass.tiles.cell).lo
    # Shards are written from fine to coarse, so a tile whose last shard exists is done.
    is_done = work is Work.COMPARE or arrays.has_tile(this_pass.outputs[-1], index)
    if is_done and work is Work.WRITE:
        return
    source = image.sources[0] if written is None else written
    voxels = retried(
        lambda: source.read(box, range(arrays.channels)),
        lambda: f"reading {box.describe(arrays.axes)} of level {this_pass.source} failed",
    )
    for output, reduced in _reductions(voxels, this_pass, method):
        # A later pass writes its tiles again: one of the pass before that was empty, so never done, may have changed.
        if is_done and this_pass.reads_image:
            _require_same(arrays, output, index, reduced)
        else:
            arrays.write(output, index, reduced, replace=work is Work.COMPARE_AND_WRITE)


def _reductions(voxels: Array, this_pass: Pass, method: str) -> Iterator[tuple[OutputLevel, Array]]:
    """A tile's voxels at each level that the pass writes."""
    for output in this_pass.outputs:
        if max(output.step) > 1:
            voxels = reduce(voxels, (1, *output.step), method)
        yield output, voxels


def _require_same(arrays: PyramidArrays, output: OutputLevel, tile: Shape, voxels: Array) -> None:
    corner = np.multiply(tile, output.shard)
    box = Box.between(corner, corner + voxels.shape[1:])
    stored = arrays.source(output.number).read(box, range(arrays.channels))
    if np.array_equal(voxels, stored, equal_nan=True):
        return
    raise InputError(
        f"the image has changed since {arrays.folder} was begun, or a power cut has damaged that. "
        "Use overwrite (--overwrite)."
    )
