"""How a pyramid is cut into tasks, so that each reads whole source chunks and writes whole shards."""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cascade_dask import validation
from cascade_dask.errors import InputError
from cascade_dask.geometry import Grid, Level, Shape
from cascade_dask.image import Image

_LAST_SIDE = 256
_CHUNK_VOXELS = 2**18
_TILE_BYTES = 2**25
_WIDE_TILE_BYTES = 2**28
"""Allowed where source chunks are wide, as planes are, if that makes the chunks written less thin."""
_LARGEST_SOURCE_CHUNK_BYTES = 2**33
_LEVELS_PER_SWEEP = 2


class Output(NamedTuple):
    """A level that a sweep writes. `step` shrinks the level before to it."""

    number: int
    level: Level
    shard: Shape
    step: Shape


@dataclass(frozen=True)
class Sweep:
    """One pass over level `source`. Each tile gives one shard a channel of each of `outputs`."""

    source: int
    tiles: Grid
    outputs: list[Output]


def plan_pyramid(image: Image, count: int | None) -> list[Sweep]:
    """The first sweep reads the image. Each later one reads the last level written, which is small."""
    if len(image.spatial_axes) < 2:
        raise InputError(f"{image.location} has the axes {', '.join(image.axes)}, but OME-Zarr needs two of z, y, x")
    ladder = dataclasses.replace(image, levels=image.levels[:1]).all_levels()
    if count is None:
        count = 1 + sum(max(level.shape[-len(image.spatial_axes) :]) > _LAST_SIDE for level in ladder)
    levels = ladder[: validation.whole("levels", count, 1, len(ladder))]
    if (size := math.prod(levels[0].chunks) * image.channels * image.dtype.itemsize) > _LARGEST_SOURCE_CHUNK_BYTES:
        raise InputError(
            f"a chunk of {image.location} takes {size / 2**30:.0f} GiB, past the limit of "
            f"{_LARGEST_SOURCE_CHUNK_BYTES // 2**30} GiB. Keep fewer channels, or store it in smaller chunks."
        )
    sweeps = [_sweep(image, levels, 0, 0)]
    while (last := sweeps[-1].outputs[-1]).number < len(levels) - 1:
        levels[last.number] = last.level
        sweeps.append(_sweep(image, levels, last.number, last.number + 1))
    return sweeps


def _ratio(coarse: Level, fine: Level) -> Shape:
    return tuple(round(a / b) for a, b in zip(coarse.factors, fine.factors, strict=True))


def _sweep(image: Image, levels: list[Level], source: int, first: int) -> Sweep:
    base, voxel_bytes = levels[source], image.channels * image.dtype.itemsize

    def size(tile: list[int]) -> int:
        return math.prod(map(min, tile, base.shape)) * voxel_bytes

    for last in reversed(range(first, min(source + _LEVELS_PER_SWEEP + 1, len(levels)))):
        tile = list(map(math.lcm, base.chunks, _ratio(levels[last], base)))
        if size(tile) <= _WIDE_TILE_BYTES:
            break
    side = round(_CHUNK_VOXELS ** (1 / len(image.spatial_axes)))
    while short := [a for a, name in enumerate(image.axes) if name != "t" and tile[a] < base.shape[a]]:
        axis = min(short, key=lambda a: (tile[a], -a))
        if 2 * size(tile) > (_WIDE_TILE_BYTES if tile[axis] < side else _TILE_BYTES):
            break
        tile[axis] *= 2
    outputs = []
    for index in range(first, last + 1):
        level = levels[index]
        spans = [
            None if n >= whole else n // step
            for n, whole, step in zip(tile, base.shape, _ratio(level, base), strict=True)
        ]
        chunk = _chunk(image.axes, level.shape, spans)
        shard = tuple(span or -(-n // c) * c for span, n, c in zip(spans, level.shape, chunk, strict=True))
        step = _ratio(level, levels[max(index - 1, 0)])
        outputs.append(Output(index, dataclasses.replace(level, chunks=chunk), shard, step))
    return Sweep(source, Grid(base.shape, tuple(tile)), outputs)


def _chunk(axes: tuple[str, ...], shape: Shape, spans: list[int | None]) -> Shape:
    """Near a cube that divides the shard. A span is None where one shard covers the axis, and any size will do."""
    chunk, voxels = [1] * len(axes), float(_CHUNK_VOXELS)
    free = sorted((a for a, name in enumerate(axes) if name != "t"), key=lambda a: spans[a] or shape[a])
    for rank, axis in enumerate(free):
        side = voxels ** (1 / (len(free) - rank))
        if span := spans[axis]:
            sizes = np.flatnonzero(span % np.arange(1, span + 1) == 0) + 1
            chunk[axis] = int(sizes[sizes >= min(0.7 * side, span)][0])
        else:
            chunk[axis] = min(2 ** max(round(math.log2(side)), 0), shape[axis])
        voxels /= chunk[axis]
    return tuple(chunk)
