"""What is particular to boxes in the merge tree.

Each sighting is an object, with a run in every group that it meets. A leaf marks those that it sees to be second
sightings; the tree joins each one's runs, so that a mark in one leaf drops it in all.
"""

from collections.abc import Iterator

import numpy as np

from cascade_dask.engine.layout import StagePlan
from cascade_dask.geometry import Grid, Ints, by_value
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.image import Array
from cascade_dask.objects import Pieces, Runs
from cascade_dask.objects.sightings import Sightings, painted
from cascade_dask.results.sparse_zarr import SparseZarr


def sighted(plan: StagePlan, runs: Runs, own: Ints, reported: BlockSet) -> tuple[Pieces, tuple[Ints, Ints]]:
    """The pieces of the runs in the groups `own`, marked if they are to be dropped, and their block and serial.

    The audit leaves out the boxes that meet a block of `reported`, since the run has them already.
    """
    bound, groups = plan.stage, plan.tiling.groups
    seen = Sightings.of(runs, len(bound.level.shape))
    pieces = seen.pieces(runs.start, bound.raster)
    order = np.lexsort((seen.serial, seen.block))
    is_first = (np.diff(seen.block[order], prepend=-1) != 0) | (np.diff(seen.serial[order], prepend=-1) != 0)
    second, shared = seen.take(order[is_first]).outdone(plan.tiling.blocks, bound.same_box or 0)
    # Only the leaf that holds the middle of two sightings is sure to see all their rivals.
    pieces.marked[order[is_first][second[np.isin(groups.ids(shared // groups.cell), own)]]] = True
    pieces.marked[((pieces.hi - pieces.lo).prod(axis=1) < bound.min_size) & ~seen.cut] = True
    if reported:
        run, block = plan.tiling.blocks.met(*within_group(plan, runs.start, pieces.lo, pieces.hi))
        pieces.marked[run[reported.holds(plan.tiling.blocks.ids(block))]] = True
    return pieces, (seen.block, seen.serial)


def reached(plan: StagePlan, start: Ints, pieces: Pieces) -> tuple[Ints, Ints]:
    """Every pair of a run and a group, its own or one beside it, that its box meets."""
    lo, hi = within_group(plan, start, pieces.lo, pieces.hi, 1)
    run, cell = plan.tiling.groups.met(lo, hi)
    return run, plan.tiling.groups.ids(cell)


def within_group(plan: StagePlan, start: Ints, lo: Ints, hi: Ints, beyond: int = 0) -> tuple[Ints, Ints]:
    """Boxes, cut to the group of their run."""
    cell = plan.tiling.groups.cell
    corner = plan.stage.raster.points(start) // cell * cell
    return np.maximum(lo, corner - beyond), np.minimum(hi, corner + cell + beyond)


def write_boxes(labels: SparseZarr, lo: Ints, hi: Ints, ids: Ints) -> None:
    """Paint boxes that each lie within a shard. Later ones cover earlier ones."""
    values = ids.astype(labels.dtype)
    for shard, members in by_value(labels.shards.ids(lo // labels.shards.cell)):
        corner = labels.shards.box(shard).lo
        labels.write_shard(shard, _chunks(labels.chunks, lo[members] - corner, hi[members] - corner, values[members]))


def _chunks(grid: Grid, lo: Ints, hi: Ints, values: Array) -> Iterator[tuple[int, Array]]:
    row, cell = grid.met(lo, hi)
    lo, hi = np.maximum(lo[row] - cell * grid.cell, 0), np.minimum(hi[row] - cell * grid.cell, grid.cell)
    for chunk, inside in by_value(grid.ids(cell)):
        yield chunk, painted(grid.cell, lo[inside], hi[inside], values[row[inside]])
