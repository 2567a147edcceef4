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
"""By default, levels are added until no side is longer than this."""
_CHUNK_VOXELS = 2**18
"""64³ or 512², which viewers and detectors both read well."""
_SHORTEST_SIDE_SHARE = 0.7
"""A chunk's side must divide the shard's, and may be this share of the ideal: about half-way to the next halving."""
_TILE_BYTES = 2**25
_WIDE_TILE_BYTES = 2**28
"""Allowed where source chunks are wide, as planes are, if that makes the chunks written less thin."""
_LARGEST_SOURCE_CHUNK_BYTES = 2**33
_HALVINGS_PER_PASS = 2
"""More would make the coarsest shards of a tile tiny."""


class OutputLevel(NamedTuple):
    """A level to write. `step` is the factor, on each axis, by which the level before is reduced to it."""

    number: int
    level: Level
    shard: Shape
    step: Shape


@dataclass(frozen=True)
class Pass:
    """One pass over the level numbered `source`. Each tile gives one shard a channel of each of `outputs`."""

    source: int
    tiles: Grid
    outputs: list[OutputLevel]

    @property
    def reads_image(self) -> bool:
        """Whether this is the first pass. Later ones read a level that has been written."""
        return self.outputs[0].number == 0


def plan_pyramid(image: Image, count: int | None) -> list[Pass]:
    """The passes that write `count` levels. Each but the first reads the last level written, which is small."""
    levels = _levels(image, count)
    chunk_bytes = math.prod(levels[0].chunks) * image.channels * image.dtype.itemsize
    if chunk_bytes > _LARGEST_SOURCE_CHUNK_BYTES:
        raise InputError(
            f"a chunk of {image.location} takes {chunk_bytes / 2**30:.0f} GiB, past the limit of "
            f"{_LARGEST_SOURCE_CHUNK_BYTES // 2**30} GiB. Keep fewer channels, or store it in smaller chunks."
        )
    passes = [_plan_pass(image, levels, source=0, first=0)]
    while (last := passes[-1].outputs[-1]).number < len(levels) - 1:
        levels[last.number] = last.level  # With the chunks that it is written in.
        passes.append(_plan_pass(image, levels, source=last.number, first=last.number + 1))
    return passes


def _levels(image: Image, count: int | None) -> list[Level]:
    """Level 0 of the image, and those that halving it gives. The image's own coarser levels are not used."""
    spatial = len(image.spatial_axes)
    if spatial < 2:
        raise InputError(f"{image.location} has the axes {', '.join(image.axes)}, but OME-Zarr needs two of z, y, x")
    levels = dataclasses.replace(image, levels=image.levels[:1]).all_levels()
    if count is None:
        count = 1 + sum(max(level.shape[-spatial:]) > _LAST_SIDE for level in levels)
    return levels[: validation.whole("levels", count, 1, len(levels))]


def _step(fine: Level, coarse: Level) -> Shape:
    return tuple(round(a / b) for a, b in zip(coarse.factors, fine.factors, strict=True))


def _plan_pass(image: Image, levels: list[Level], source: int, first: int) -> Pass:
    """The pass that reads level `source`, and writes as many levels from `first` on as a tile has room for."""
    base = levels[source]
    for last in reversed(range(first, min(source + _HALVINGS_PER_PASS + 1, len(levels)))):
        # The least tile that is whole chunks of the source, and whole voxels of the last level.
        least = tuple(map(math.lcm, base.chunks, _step(base, levels[last])))
        if _tile_bytes(image, base, least) <= _WIDE_TILE_BYTES:
            break
    tile = _grown(image, base, least)
    outputs = []
    for number in range(first, last + 1):
        level = levels[number]
        sides = [
            None if side >= extent else side // step
            for side, extent, step in zip(tile, base.shape, _step(base, level), strict=True)
        ]
        chunk = _chunk(image.axes, level.shape, sides)
        shard = tuple(
            math.ceil(extent / size) * size if side is None else side
            for side, extent, size in zip(sides, level.shape, chunk, strict=True)
        )
        step = _step(levels[max(number - 1, 0)], level)
        outputs.append(OutputLevel(number, dataclasses.replace(level, chunks=chunk), shard, step))
    return Pass(source, Grid(base.shape, tile), outputs)


def _tile_bytes(image: Image, level: Level, tile: Shape) -> int:
    return math.prod(map(min, tile, level.shape)) * image.channels * image.dtype.itemsize


def _grown(image: Image, level: Level, least: Shape) -> Shape:
    """The tile that `least` becomes when its shortest side is doubled for as long as there is room."""
    chunk_side = round(_CHUNK_VOXELS ** (1 / len(image.spatial_axes)))
    tile = list(least)
    while growable := [axis for axis, name in enumerate(image.axes) if name != "t" and tile[axis] < level.shape[axis]]:
        shortest = min(reversed(growable), key=tile.__getitem__)  # Of equal sides, the last.
        room = _WIDE_TILE_BYTES if tile[shortest] < chunk_side else _TILE_BYTES
        if 2 * _tile_bytes(image, level, tuple(tile)) > room:
            break
        tile[shortest] *= 2
    return tuple(tile)


def _chunk(axes: tuple[str, ...], shape: Shape, shard_sides: list[int | None]) -> Shape:
    """A chunk, near a cube, that divides the shard. A side is None where one shard covers the axis, so any will do."""
    limits = [extent if side is None else side for side, extent in zip(shard_sides, shape, strict=True)]
    chunk = [1] * len(axes)
    voxels_left = float(_CHUNK_VOXELS)
    # The most limited axis comes first, so that the others can make up for it.
    spatial = sorted((axis for axis, name in enumerate(axes) if name != "t"), key=limits.__getitem__)
    for done, axis in enumerate(spatial):
        ideal = voxels_left ** (1 / (len(spatial) - done))
        limit = limits[axis]
        if shard_sides[axis] is None:
            chunk[axis] = min(2 ** max(round(math.log2(ideal)), 0), limit)
        else:
            divisors = np.flatnonzero(limit % np.arange(1, limit + 1) == 0) + 1
            chunk[axis] = int(divisors[divisors >= min(_SHORTEST_SIDE_SHARE * ideal, limit)][0])
        voxels_left /= chunk[axis]
    return tuple(chunk)
