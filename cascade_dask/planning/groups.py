"""The shape of a stage's groups of blocks, and the order in which they run."""

import math

import numpy as np

from cascade_dask.geometry import Box, Grid, Ints, Shape
from cascade_dask.image import Image
from cascade_dask.planning.binding import Bound
from cascade_dask.planning.blocks import Tiling

_GROUP_VOXELS = 2**24
_GROUP_BLOCKS = 2**12


def blocks_per_group(bound: Bound, block: Shape, image: Image) -> Shape:
    """Near a cube, but first as long as a stored chunk, so that few groups decode each one."""
    stored = image.levels[min(bound.level_index, len(image) - 1)]
    budget = _GROUP_VOXELS * math.prod(stored.factors) / math.prod(bound.level.factors)
    if bound.split:
        budget /= 4  # Its foreground is merged voxel by voxel, which takes more memory than runs.
    count, size = [1] * len(block), list(block)
    while 2 * math.prod(size) <= budget and 2 * math.prod(count) <= _GROUP_BLOCKS:
        short = [axis for axis, n in enumerate(size) if n < bound.level.shape[axis]]
        if not short:
            break
        axis = min(short, key=lambda a: (size[a] >= bound.level.chunks[a], image.axes[a] == "t", size[a], -a))
        count[axis] *= 2
        size[axis] *= 2
    return tuple(count)


def running_order(bound: Bound, tiling: Tiling, groups: Ints) -> Ints:
    """`groups` in the order in which they should run, so that those which share chunks follow each other.

    A chunk that is larger than a group, such as a plane, is then done with before the next is decoded, and scratch
    needs room only for those under a few groups. Within such chunks, raster order is that of their voxels in scratch.
    """
    grid = tiling.groups
    per_chunk = Box.of(bound.level.chunks).cells(grid.cell).hi
    chunks = Grid(grid.shape, per_chunk)
    groups = np.sort(groups)
    under, member = np.unique(chunks.ids(grid.indices(groups) // per_chunk), return_inverse=True)
    turn = np.argsort(chunks.z_order(under))
    return groups[np.argsort(turn[member], kind="stable")]
