"""Boxes: an object is a box that the detector returns.

Every block reports each box that meets it, so no jitter between blocks can lose one. Where two blocks report the same
object, the one that holds its centre is kept. A box has a fragment in each group that it meets. Boxes that overlap
then share a group, each group knows all that it must paint, and a duplicate that is found in one is dropped in all.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from cascade_dask.geometry import Grid, Ints, Shape, by_value
from cascade_dask.geometry.blocks import Tiling
from cascade_dask.image import Array
from cascade_dask.objects.columns import Fragments
from cascade_dask.objects.kind import BlockBoxes, Chunks, LabelImage, ObjectKind
from cascade_dask.objects.measures import INTENSITY, SCORE, SUM, Measure, empty_columns
from cascade_dask.objects.pieces import IS_CUT, IS_DUPLICATE, Pieces
from cascade_dask.objects.raster import equal_pairs

_SAME_BOX = 0.5
"""Two blocks' boxes can be one object above this intersection over union, the usual one for a match in detection."""


def rounded(corners: Array, extent: Shape) -> tuple[Ints, Ints]:
    """The lower and upper corners of boxes inside `extent`, in whole voxels. Each keeps at least one voxel."""
    lo, hi = np.split(np.floor(corners + 0.5).astype(np.int64), 2, axis=1)
    lo = np.minimum(lo, np.subtract(extent, 1))
    return lo, np.maximum(hi, lo + 1)


class BoxKind(ObjectKind[BlockBoxes, Fragments]):
    """Boxes, each of which is reported once and whole.

    A fragment's `start` is its box's first voxel in the group. `block` and `serial` say which box it is, and
    `corners` and `is_cut` are as in `BlockBoxes`. A measure that is summed holds its mean over the box.
    """

    takes_boxes = True

    def encode(self, outputs: Iterable[BlockBoxes], tiling: Tiling) -> list[Fragments]:
        parts = []
        first_serial = 0
        for output in outputs:
            lo, hi = rounded(output.corners, self.raster.shape)
            columns = {
                "corners": output.corners,
                "block": np.full(len(lo), output.block),
                "serial": first_serial + np.arange(len(lo)),
                "is_cut": output.is_cut,
                **self._measured(output, lo, hi),
            }
            first_serial += len(lo)
            box, group = tiling.groups.met(lo, hi)
            start = self.raster.keys(np.maximum(lo[box], group * tiling.groups.cell))
            parts.append(Fragments({"start": start, **{name: column[box] for name, column in columns.items()}}))
        return parts

    def empty(self, channels: int) -> Fragments:
        none = np.empty(0, np.int64)
        corners = np.empty((0, 2 * len(self.raster.shape)))
        columns = {"start": none, "corners": corners, "block": none, "serial": none, "is_cut": np.empty(0, bool)}
        return Fragments({**columns, **empty_columns(self.measures, channels)})

    def pieces(self, fragments: Fragments, tiling: Tiling, groups: Ints) -> Pieces:
        lo, hi = self._whole(fragments)
        key = self.raster.keys(lo)
        # Only the fragment at a box's first voxel adds to its sums.
        voxels = np.where(key == fragments.start, (hi - lo).prod(axis=1), 0)
        measured = {}
        for measure in self.measures:
            if measure.name in fragments:
                column = fragments[measure.name]
                measured[measure.name] = (column.T * voxels).T if measure.fold is SUM else column
        pieces = Pieces.of_boxes(key, lo, hi, voxels, measured).flagged(IS_CUT, fragments["is_cut"])
        return pieces.flagged(IS_DUPLICATE, self._are_duplicates(fragments, tiling, groups))

    def bounds(self, fragments: Fragments, tiling: Tiling) -> tuple[Ints, Ints]:
        return self._within_cell(fragments, tiling.groups)

    def reached(self, fragments: Fragments, cells: Grid) -> tuple[Ints, Ints]:
        row, cell = cells.met(*self._within_cell(fragments, cells, margin=1))
        return row, cells.ids(cell)

    def touching(self, fragments: Fragments) -> tuple[Ints, Ints]:
        return equal_pairs(fragments["block"], fragments["serial"])

    def paint(self, fragments: Fragments, ids: Ints, labels: LabelImage) -> Iterator[tuple[int, Chunks]]:
        """The largest boxes are painted first, so that few are hidden."""
        whole_lo, whole_hi = self._whole(fragments)
        order = np.lexsort((ids, -(whole_hi - whole_lo).prod(axis=1)))
        lo, hi = (corners[order] for corners in self._within_cell(fragments, labels.shards))
        values = ids[order].astype(labels.dtype)
        for shard, rows in by_value(labels.shards.ids(lo // labels.shards.cell)):
            origin = labels.shards.box(shard).lo
            yield shard, _painted_chunks(labels.chunks, lo[rows] - origin, hi[rows] - origin, values[rows])

    def _whole(self, fragments: Fragments) -> tuple[Ints, Ints]:
        return rounded(fragments["corners"], self.raster.shape)

    def _within_cell(self, fragments: Fragments, cells: Grid, margin: int = 0) -> tuple[Ints, Ints]:
        """Each fragment's box, cut to the cell that the fragment lies in and a `margin` around it."""
        lo, hi = self._whole(fragments)
        origin = self.raster.points(fragments.start) // cells.cell * cells.cell
        return np.maximum(lo, origin - margin), np.minimum(hi, origin + cells.cell + margin)

    def _measured(self, output: BlockBoxes, lo: Ints, hi: Ints) -> dict[str, Array]:
        columns = {}
        for measure in self.measures:
            if measure.source != INTENSITY:
                values = measure.transformed({SCORE: output.scores}[measure.source])
                columns[measure.name] = values.astype(measure.column_dtype)
            elif output.intensities is not None:
                own_axes = slice(1 - output.intensities.ndim, None)
                first, stop = ((corners - output.window.lo)[:, own_axes] for corners in (lo, hi))
                columns[measure.name] = _measure_within(measure, output.intensities, first, stop)
        return columns

    def _are_duplicates(self, fragments: Fragments, tiling: Tiling, groups: Ints) -> Array:
        """Flags one fragment of each box that `groups` can tell to be a duplicate."""
        order = np.lexsort((fragments["serial"], fragments["block"]))
        one_a_box = order[_begins_group(fragments["block"][order], fragments["serial"][order])]
        suppress = self.detector.box_suppress
        least_overlap = _SAME_BOX if suppress is None else min(suppress, _SAME_BOX)
        duplicate, shared_voxel = duplicates(fragments.take(one_a_box), tiling.blocks, least_overlap)
        # Only the group that holds the middle of two boxes is sure to see all their rivals.
        is_decided_here = np.isin(tiling.groups.ids(shared_voxel // tiling.groups.cell), groups)
        flags = np.zeros(len(fragments), bool)
        flags[one_a_box[duplicate[is_decided_here]]] = True
        return flags


def duplicates(boxes: Fragments, blocks: Grid, least_overlap: float) -> tuple[Ints, Ints]:
    """The rows of the boxes that repeat another block's, and for each the middle voxel of what the two share."""
    lo, hi = rounded(boxes["corners"], blocks.extent)
    block_lo, block_hi = blocks.bounds(boxes["block"])
    leaves_block = np.asarray(((lo < block_lo) | (hi > block_hi)).any(axis=1))
    first, second = _best_matches(boxes, leaves_block, least_overlap)
    centre = (lo + hi) // 2
    distance_to_block = np.maximum(np.maximum(block_lo - centre, centre + 1 - block_hi), 0).sum(axis=1)
    # The box whose centre is further from its block goes; of equals, the lower score, and then the later block.
    first_goes = np.zeros(len(first), bool)
    for rank in (boxes["block"], -boxes["score"], distance_to_block):
        first_goes = np.where(rank[first] == rank[second], first_goes, rank[first] > rank[second])
    shared_voxel = (np.maximum(lo[first], lo[second]) + np.minimum(hi[first], hi[second]) - 1) // 2
    return np.where(first_goes, first, second), shared_voxel


def _best_matches(boxes: Fragments, leaves_block: Array, least_overlap: float) -> tuple[Ints, Ints]:
    """The pairs of boxes from two blocks that overlap enough, where each is the other's best match in its block.

    Close neighbours therefore stay apart however much they overlap.
    """
    from cascade_dask.geometry.overlap import overlapping

    corners, block = boxes["corners"], boxes["block"]
    first, second, overlap = overlapping(corners[leaves_block], corners, least_overlap)
    first = np.flatnonzero(leaves_block)[first]
    # A pair of boxes that both leave their blocks has been found from both sides.
    is_candidate = (block[first] != block[second]) & ((first < second) | ~leaves_block[second])
    is_candidate &= ~boxes["is_cut"][first] & ~boxes["is_cut"][second]
    first, second, overlap = first[is_candidate], second[is_candidate], overlap[is_candidate]
    score_gap = np.abs(boxes["score"][first] - boxes["score"][second])
    own, other = np.append(first, second), np.append(second, first)
    order = np.lexsort((boxes["serial"][other], np.tile(score_gap, 2), -np.tile(overlap, 2), block[other], own))
    is_best = np.zeros(len(order), bool)
    is_best[order] = _begins_group(own[order], block[other][order])
    is_mutual = is_best[: len(first)] & is_best[len(first) :]
    return first[is_mutual], second[is_mutual]


def _begins_group(major: Ints, minor: Ints) -> Array:
    """Which rows of two sorted columns of natural numbers differ from the row before."""
    return np.asarray((np.diff(major, prepend=-1) != 0) | (np.diff(minor, prepend=-1) != 0))


def _measure_within(measure: Measure, intensities: Array, lo: Ints, hi: Ints) -> Array:
    """A measure of each box in each channel. For one that is summed, its mean."""
    values = measure.transformed(intensities)
    if measure.fold is SUM:
        from cascade_dask.objects.box_kernels import mean_within

        return mean_within(values, lo, hi)
    column = np.empty((len(lo), len(values)), measure.column_dtype)
    for row, (first, stop) in enumerate(zip(lo.tolist(), hi.tolist(), strict=True)):
        inside = values[:, *map(slice, first, stop)]
        column[row] = measure.fold.reduce(inside.reshape(len(values), -1), axis=1)
    return column


def _painted_chunks(chunks: Grid, lo: Ints, hi: Ints, values: Array) -> Chunks:
    from cascade_dask.objects.box_kernels import painted

    box, index = chunks.met(lo, hi)
    origin = index * chunks.cell
    lo, hi = np.maximum(lo[box] - origin, 0), np.minimum(hi[box] - origin, chunks.cell)
    for chunk, rows in by_value(chunks.ids(index)):
        yield chunk, painted(chunks.cell, lo[rows], hi[rows], values[box[rows]])
