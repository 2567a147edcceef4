"""The coarser levels of the labels, which let a viewer zoom out.

They lie on the image's own coarser levels. A voxel takes the highest id under it, so that no object fades into the
background. Each is built from the stored chunks of the one before, so the cost follows the objects.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cascade_dask.geometry import Box, Grid, Level, Shape, by_value, holders, reduce_spans
from cascade_dask.image import Array, Image
from cascade_dask.results.sparse_reading import stored_chunks
from cascade_dask.results.sparse_zarr import SparseZarr, chunk_for

_LAST_SIDE = 256
"""Computed levels are added until no side is longer than this."""
_SHARD_VOXELS = 2**24


class LabelLevel(NamedTuple):
    """One level of the labels, and the array that holds it."""

    level: Level
    array: SparseZarr


def label_levels_of(labels: SparseZarr, image: Image, first: Level, index: int) -> list[LabelLevel]:
    """The labels' levels: `first`, then the image's coarser stored ones, then computed ones until one is small.

    `first` is the image's level `index`, or lies between that and the next.
    """
    spatial = len(image.spatial_axes)
    found = [LabelLevel(first, labels)]
    for number, level in enumerate(image.all_levels()[index + 1 :], 1):
        is_computed = index + number >= len(image)
        if is_computed and max(found[-1].level.shape[-spatial:]) <= _LAST_SIDE:
            break
        shards = Grid(level.shape, _shard_shape(level.shape, spatial))
        array = dataclasses.replace(labels, shards=shards, chunk=chunk_for(shards.cell, 1), number=number)
        found.append(LabelLevel(level, array))
    return found


def _shard_shape(shape: Shape, spatial: int) -> Shape:
    """A shard of one time point, whose last `spatial` sides are powers of two, as large as there is room for."""
    shard = [1] * (len(shape) - spatial) + [2 ** (side - 1).bit_length() for side in shape[-spatial:]]
    while math.prod(shard) > _SHARD_VOXELS:
        shard[shard.index(max(shard))] //= 2
    return tuple(shard)


def parent_shards(fine: LabelLevel, coarse: LabelLevel, shards: Sequence[int]) -> list[tuple[int, list[int]]]:
    """Each coarse shard that lies over some of these fine shards, with those that it lies over."""
    ids = np.array(shards, np.int64)
    lo, hi = fine.array.shards.bounds(ids)
    first, last = (holders(corner, fine.level, coarse.level) for corner in (lo, hi - 1))
    rows, cells = coarse.array.shards.met(first, last + 1)
    return [(shard, ids[rows[members]].tolist()) for shard, members in by_value(coarse.array.shards.ids(cells))]


def write_parent_shard(fine: LabelLevel, coarse: LabelLevel, shard: int, children: Sequence[int]) -> bool:
    """Write one coarse shard from the fine shards under it, unless it is empty. Returns whether it was written."""
    array = coarse.array
    chunks: dict[int, Array] = {}
    shard_box = array.shards.box(shard)
    for box, voxels in stored_chunks(fine.array, children):
        covered, reduced = _reduced(box, voxels, fine.level, coarse.level)
        inside = covered.intersect(shard_box)
        if inside.size == 0:
            continue
        for part in inside.tiles(array.chunk):
            values = reduced[part.within(covered)]
            if not values.any():
                continue
            cell = part.cells(array.chunk)
            chunk = int(np.ravel_multi_index(np.mod(cell.lo, array.chunks.shape).tolist(), array.chunks.shape))
            if chunk not in chunks:
                chunks[chunk] = np.zeros(array.chunk, array.dtype)
            target = chunks[chunk][part.within(cell.scale(array.chunk))]
            np.maximum(target, values, out=target)
    array.write_shard(shard, sorted(chunks.items()))
    return bool(chunks)


def _reduced(box: Box, voxels: Array, fine: Level, coarse: Level) -> tuple[Box, Array]:
    """The box at the coarse level over a fine `box`, and the highest of the `voxels` under each of its voxels."""
    for axis in range(voxels.ndim):
        parents = holders(np.arange(box.lo[axis], box.hi[axis]), fine, coarse, axis)
        wanted = np.arange(parents[0], parents[-1] + 1)
        lo = np.searchsorted(parents, wanted)
        hi = np.searchsorted(parents, wanted, "right")
        if (hi - lo != 1).any():
            voxels = reduce_spans(voxels, lo, np.maximum(hi, lo + 1), axis, np.maximum)
        box = box.along(axis, int(wanted[0]), int(wanted[-1]) + 1)
    return box, voxels
