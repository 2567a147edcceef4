"""Checksums of the foreground on a block's faces, which show whether the halo is enough.

Two neighbours both score the two layers of voxels that meet at their common face, one of them from its halo. If the
halo is enough, they find the same foreground there. A face's id is that of its lower block, times the number of
axes, plus its axis.
"""

import zlib
from collections.abc import Iterator

import numpy as np

from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.reading import BlockInput
from cascade_dask.geometry import Grid, Ints
from cascade_dask.image import Array


def face_checksums(stage_plan: StagePlan, block_input: BlockInput, scores: Array) -> Iterator[tuple[int, int]]:
    """The id and checksum of each face that has foreground. `scores` are those of its whole patch.

    The upper block's checksum is negative, so the two cancel if they agree.
    """
    grid, threshold = stage_plan.tiling.blocks, stage_plan.stage.threshold
    axes = len(grid.shape)
    plane = np.array(block_input.core.lo[: axes - scores.ndim]).tobytes()
    blocks_per_step = 1
    for own_axis in reversed(range(scores.ndim)):
        axis, keep = own_axis + axes - scores.ndim, block_input.keep[own_axis]
        sides = [
            (block_input.core.lo[axis] > 0, block_input.block - blocks_per_step, keep.start, -1),
            (block_input.core.hi[axis] < grid.extent[axis], block_input.block, keep.stop, 1),
        ]
        for has_neighbour, lower_block, at, sign in sides:
            if has_neighbour and stage_plan.window.halo[axis]:
                layers = (
                    scores[*block_input.keep[:own_axis], at - 1 : at + 1, *block_input.keep[own_axis + 1 :]] > threshold
                )
                if layers.any():
                    yield lower_block * axes + axis, sign * (1 + zlib.crc32(plane + layers.tobytes()))
        blocks_per_step *= grid.shape[axis]


def blocks_at(grid: Grid, faces: Ints) -> Ints:
    """A row for each face: its lower and its upper block."""
    lower, axis = np.divmod(faces, len(grid.shape))
    upper = grid.ids(grid.indices(lower) + np.eye(len(grid.shape), dtype=np.int64)[axis])
    return np.stack([lower, upper], axis=1)
