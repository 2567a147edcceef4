"""The shape of a stage's groups of blocks, and the order in which they run."""

import math

from cascade_dask.geometry import Ints, Shape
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
    """`groups` in the order in which they should run, so that those which share chunks follow each other."""
    return tiling.groups.z_order(groups)
