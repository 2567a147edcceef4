"""Suits a stage's work to the stored chunks: the shape of its blocks and groups, and the order in which they run."""

import math

import numpy as np

from cascade_dask.engine.stages import ResolvedStage
from cascade_dask.engine.window import ReadWindow
from cascade_dask.geometry import Box, Grid, Ints, Shape
from cascade_dask.geometry.blocks import Tiling

# A group is one shard of the labels, which one task paints in memory, and one integer of a mask.
_GROUP_VOXELS = 2**24
_GROUP_BLOCKS = 2**12
_GROUP_SMALL_BLOCKS = 2**14
_TASK_GROUPS = 256
# About a gigabyte of voxels, which is seconds of work for the cheapest detector.
_TASK_GROUPS_UNDER_WIDE_CHUNKS = 32
# Scratch is taken to hold this much on any machine, since blocks must not depend on the disk at hand.
_UNDER_BLOCK_BYTES = 2**31
# As deep as a block of a stored level.
_LEAST_STORED_SIDE = 64


def thinned(block: Shape, stage: ResolvedStage, window: ReadWindow) -> Shape:
    """A gate's `block`, cut thinner across chunks that are wider than it, where scratch might not hold those under it.

    A cube of a computed level can lie over thousands of planes, which each of its neighbours would decode again.
    """
    image = stage.image
    stored = image.levels[min(stage.level_index, len(image) - 1)]
    step = np.divide(stage.level.factors, stored.factors)
    least = np.maximum(_LEAST_STORED_SIDE / step, np.multiply(window.halo, 4))
    sides = np.array(block)
    while (sides * step < stored.chunks).any() and not any(window.tile):
        chunks = np.ceil(sides * step / stored.chunks)
        under = math.prod((chunks * stored.chunks).tolist()) * len(stage.channels) * image.dtype.itemsize
        halves = np.ceil(sides / 2 / window.align).astype(int) * window.align
        can_halve = (chunks > 1) & (halves >= least) & (halves < sides)
        if under <= _UNDER_BLOCK_BYTES or not can_halve.any():
            break
        axis = np.argmax(np.where(can_halve, chunks, 0))
        sides[axis] = halves[axis]
    return tuple(sides.tolist())


def blocks_per_group(stage: ResolvedStage, block: Shape, per_area: Shape) -> Shape:
    """The shape of a group, in blocks: near a cube, but first as long as a chunk, so that few groups decode it.

    It is made of whole call areas.
    """
    image = stage.image
    stored = image.levels[min(stage.level_index, len(image) - 1)]
    budget = _GROUP_VOXELS * math.prod(stored.factors) / math.prod(stage.level.factors)
    count = list(per_area)
    size = list(Box.of(per_area).scale(block).hi)
    most_blocks = _GROUP_SMALL_BLOCKS if max(per_area) > 1 else _GROUP_BLOCKS
    while 2 * math.prod(size) <= budget and 2 * math.prod(count) <= most_blocks:
        short = [axis for axis, n in enumerate(size) if n < stage.level.shape[axis]]
        if not short:
            break
        axis = min(short, key=lambda a: (size[a] >= stage.level.chunks[a], image.axes[a] == "t", size[a], -a))
        count[axis] *= 2
        size[axis] *= 2
    return tuple(count)


def groups_per_task(stage: ResolvedStage, tiling: Tiling) -> int:
    """The most groups in a task. Where they share chunks, long tasks would each need planes of their own in scratch."""
    share_chunks = Box.of(stage.level.chunks).cells(tiling.groups.cell).size > 1
    return _TASK_GROUPS_UNDER_WIDE_CHUNKS if share_chunks else _TASK_GROUPS


def running_order(stage: ResolvedStage, tiling: Tiling, groups: Ints) -> Ints:
    """`groups` in the order in which they should run, so that those which share chunks follow each other.

    A chunk that is larger than a group, such as a plane, is then done with before the next is decoded, and scratch
    needs room only for those under a few groups. Within such chunks, raster order is that of their voxels in scratch.
    """
    grid = tiling.groups
    per_chunk = Box.of(stage.level.chunks).cells(grid.cell).hi
    chunks = Grid(grid.shape, per_chunk)
    groups = np.sort(groups)
    under, member = np.unique(chunks.ids(grid.indices(groups) // per_chunk), return_inverse=True)
    turn = np.argsort(chunks.z_order(under))
    return groups[np.argsort(turn[member], kind="stable")]
