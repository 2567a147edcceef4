"""The coarser levels of the labels, which let a viewer zoom out.

They lie on the image's own coarser levels. A voxel takes the highest id under it, so that no object fades into the
background. Each is built from the stored chunks of the one before, so the cost follows the objects.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cascade_dask.geometry import Box, Grid, Level, by_value, holders, reduce_spans
from cascade_dask.image import Array, Image
from cascade_dask.results.sparse_reading import stored_chunks
from cascade_dask.results.sparse_zarr import SparseZarr, chunk_for

_SMALL_ENOUGH = 256
_SHARD_VOXELS = 2**24


class LabelLevel(NamedTuple):
    level: Level
    array: SparseZarr


def label_levels_of(labels: SparseZarr, image: Image, first: Level, index: int) -> list[LabelLevel]:
    """The labels' levels: `first`, then the image's coarser stored ones, then computed ones until one is small.

    `first` is the image's level `index`, or lies between that and the next.
    """
    ladder, spatial = image.all_levels(), len(image.spatial_axes)
    found = [LabelLevel(first, labels)]
    for number, level in enumerate(ladder[index + 1 :], 1):
        if index + number >= len(image) and max(found[-1].level.shape[-spatial:]) <= _SMALL_ENOUGH:
            break
        cell = [1] * (len(level.shape) - spatial) + [1 << (n - 1).bit_length() for n in level.shape[-spatial:]]
        while math.prod(cell) > _SHARD_VOXELS:
            cell[cell.index(max(cell))] //= 2
        shards = Grid(level.shape, tuple(cell))
        array = dataclasses.replace(labels, shards=shards, chunk=chunk_for(shards.cell, 1), number=number)
        found.append(LabelLevel(level, array))
    return found


def families(fine: LabelLevel, coarse: LabelLevel, shards: Sequence[int]) -> list[tuple[int, list[int]]]:
    """Each coarse shard that lies over some of these fine ones, with those."""
    ids = np.array(shards, np.int64)
    lo, hi = fine.array.shards.bounds(ids)
    first, last = (holders(corner, fine.level, coarse.level) for corner in (lo, hi - 1))
    rows, cells = coarse.array.shards.met(first, last + 1)
    return [(shard, ids[rows[members]].tolist()) for shard, members in by_value(coarse.array.shards.ids(cells))]


def write_family(fine: LabelLevel, coarse: LabelLevel, shard: int, children: Sequence[int]) -> bool:
    """Write one coarse shard, unless it is empty."""
    array, chunks = coarse.array, dict[int, Array]()
    home = array.shards.box(shard)
    for box, voxels in stored_chunks(fine.array, children):
        covered, reduced = _reduced(box, voxels, fine.level, coarse.level)
        inside = covered.intersect(home)
        for part in inside.tiles(array.chunk) if inside.size else ():
            if (values := reduced[part.within(covered)]).any():
                cell = part.cells(array.chunk)
                key = int(np.ravel_multi_index(np.mod(cell.lo, array.chunks.shape).tolist(), array.chunks.shape))
                if key not in chunks:
                    chunks[key] = np.zeros(array.chunk, array.dtype)
                target = chunks[key][part.within(cell.scale(array.chunk))]
                np.maximum(target, values, out=target)
    if chunks:
        array.write_shard(shard, sorted(chunks.items()))
    return bool(chunks)


def _reduced(box: Box, voxels: Array, fine: Level, coarse: Level) -> tuple[Box, Array]:
    for axis in range(voxels.ndim):
        parents = holders(np.arange(box.lo[axis], box.hi[axis]), fine, coarse, axis)
        wanted = np.arange(parents[0], parents[-1] + 1)
        lo, hi = np.searchsorted(parents, wanted), np.searchsorted(parents, wanted, "right")
        if (hi - lo != 1).any():
            voxels = reduce_spans(voxels, lo, np.maximum(hi, lo + 1), axis, np.maximum)
        box = box.along(axis, int(wanted[0]), int(wanted[-1]) + 1)
    return box, voxels
