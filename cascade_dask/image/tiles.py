"""Going through a level in tiles that suit its chunks."""

import math

import numpy as np

from cascade_dask.geometry import Box, Shape
from cascade_dask.image.source import Source

_TILE_VOXELS = 2**22


def tile_shape(chunks: Shape, extent: Shape) -> Shape:
    """Whole chunks, a few million voxels of them; or a part of one that is much larger."""
    tile = list(map(min, chunks, extent))
    while math.prod(tile) > 16 * _TILE_VOXELS:
        axis = int(np.argmax(tile))
        tile[axis] = -(-tile[axis] // 2)
    while 2 * math.prod(tile) <= _TILE_VOXELS and (short := [a for a, n in enumerate(tile) if n < extent[a]]):
        tile[min(short, key=tile.__getitem__)] *= 2
    return tuple(tile)


def stored_tiles(source: Source, region: Box, tile: Shape) -> list[Box]:
    """The tiles of `region` that may hold anything but 0. Absent parts are ruled out by halves, not chunk by chunk."""
    if source.fill:
        return list(region.tiles(tile))
    found, spans = [], [region.cells(tile)]
    while spans:
        boxes = [span.scale(tile).intersect(region) for span in spans]
        halves = []
        for span, box, stored in zip(spans, boxes, source.stored(boxes, 0), strict=True):
            if stored and span.size == 1:
                found.append(box)
            elif stored:
                axis = next(a for a, n in enumerate(span.shape) if n > 1)
                lo, hi = span.lo[axis], span.hi[axis]
                halves += [span.along(axis, lo, (lo + hi) // 2), span.along(axis, (lo + hi) // 2, hi)]
        spans = halves
    return sorted(found)
