"""Going through a level in tiles that suit its chunks."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from cascade_dask.geometry import Box, Shape
from cascade_dask.image.source import Source

_TILE_VOXELS = 2**22


def doubled_until(shape: Shape, extent: Shape, axes: Sequence[int], is_enough: Callable[[Shape], bool]) -> Shape:
    """`shape` with its shortest side doubled again and again, until it `is_enough` or it covers `extent`.

    Only the sides along `axes` grow. Of equal sides, that whose axis is listed first does.
    """
    sides = list(shape)
    while not is_enough(tuple(sides)) and (short := [axis for axis in axes if sides[axis] < extent[axis]]):
        sides[min(short, key=sides.__getitem__)] *= 2
    return tuple(sides)


def tile_shape(chunks: Shape, extent: Shape) -> Shape:
    """The shape of a tile: whole chunks with a few million voxels, or a part of a chunk that is much larger."""
    tile = list(map(min, chunks, extent))
    while math.prod(tile) > 16 * _TILE_VOXELS:
        axis = int(np.argmax(tile))
        tile[axis] = math.ceil(tile[axis] / 2)
    return doubled_until(tuple(tile), extent, range(len(tile)), lambda shape: 2 * math.prod(shape) > _TILE_VOXELS)


def stored_tiles(source: Source, region: Box, tile: Shape) -> list[Box]:
    """The tiles of `region` that may hold anything but 0. Absent parts are ruled out by halves, not chunk by chunk."""
    if source.fill:
        return list(region.tiles(tile))
    found = []
    spans = [region.cells(tile)]
    while spans:
        boxes = [span.scale(tile).intersect(region) for span in spans]
        halves: list[Box] = []
        for span, box, is_stored in zip(spans, boxes, source.stored(boxes, 0), strict=True):
            if is_stored and span.size == 1:
                found.append(box)
            elif is_stored:
                halves += _halves(span)
        spans = halves
    return sorted(found)


def _halves(box: Box) -> tuple[Box, Box]:
    """`box` cut in two along the first axis that can be cut."""
    axis = next(axis for axis, length in enumerate(box.shape) if length > 1)
    lo, hi = box.lo[axis], box.hi[axis]
    middle = (lo + hi) // 2
    return box.along(axis, lo, middle), box.along(axis, middle, hi)
