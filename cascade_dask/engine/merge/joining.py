"""The tasks that merge a stage's runs into objects, on the way up the tree.

A node closes the objects that end within it, and passes up only the pieces that reach another leaf.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cascade_dask.engine.detect import score_columns
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.merge.files import PAGE_ROWS, Merge, Node, paged
from cascade_dask.engine.merge.leaves import NO_LEAF, LeafInput
from cascade_dask.engine.restriction import wanted
from cascade_dask.geometry import Ints
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.image import Array
from cascade_dask.objects import Pieces, Raster, Runs, components

SAMPLE_EVERY = 2**10


class Closed(NamedTuple):
    """The objects that a node closed and kept: their number, and a regular sample of their keys with the last.

    `border_rows` counts what it passes up, and `touches` are the other leaves that a leaf's runs reach.
    """

    objects: int
    keys: Ints
    border_rows: int = 0
    touches: tuple[int, ...] = ()


class _Border(NamedTuple):
    """Runs with their piece, and the lowest and highest leaf that each touches.

    Rows can be named instead, and then those with the same `start` and `stop` join. A box is named by the block and
    the serial of its sighting, and a contact by the two pieces that touch.
    """

    start: Ints
    stop: Ints
    piece: Ints
    low: Ints
    high: Ints

    @classmethod
    def of(cls, merge: Merge, node: Node) -> _Border:
        return cls(*merge.load(node.name, *(f"border.{field}" for field in cls._fields)))

    @classmethod
    def join(cls, parts: list[_Border]) -> _Border:
        """All of `parts`, in the order of `start`."""
        border = cls(*map(np.concatenate, zip(*parts, strict=True)))
        return border.take(np.argsort(border.start, kind="stable"))

    def take(self, which: Array) -> _Border:
        return _Border(*(column[which] for column in self))

    def facing(self, leaf: Node) -> _Border:
        return self.take((self.low <= leaf.first) & (leaf.first <= self.high))


def leaf_runs(merge: Merge, node: Node, given: LeafInput) -> Runs:
    """A leaf's runs, from the journal."""
    cells, parts = given.near.cells, []
    for runs in merge.records.read_runs(given.records, given.lo, given.hi):
        cell = cells.ids(merge.plan.stage.raster.points(runs.start) // cells.cell)
        parts.append(runs.take(given.near.leaves(cell) == node.first))
    return Runs.join(parts, score_columns(merge.plan, merge.plan.image.channels))


def merge_leaf(merge: Merge, node: Node, given: LeafInput) -> Closed:
    plan = merge.plan
    runs = leaf_runs(merge, node, given)
    ends, extra = (runs.start, runs.stop), {"start": runs.start, "stop": runs.stop}
    if plan.stage.finds_boxes:
        from cascade_dask.engine.merge import boxes

        pieces, ends = boxes.sighted(plan, runs, given.groups, given.examined)
        if not plan.is_gate:
            pieces.marked[~wanted(plan, pieces.lo, pieces.hi)] = True
        run, cell = boxes.reached(plan, runs.start, pieces)
        extra = {"start": runs.start, "lo": pieces.lo, "hi": pieces.hi}
    else:
        pieces = _marked(plan, runs, given.examined)
        run, cell = plan.stage.raster.reached(runs.start, runs.stop, given.near.cells)
    leaf = given.near.leaves(cell)
    is_other = (leaf != NO_LEAF) & (leaf != node.first)
    run, leaf = run[is_other], leaf[is_other]
    low, high = np.full((2, len(runs.start)), node.first)
    np.minimum.at(low, run, leaf)
    np.maximum.at(high, run, leaf)
    border = _Border(*ends, np.arange(len(runs.start)), low, high)
    closed = _close(merge, node, pieces, border, plan.stage.finds_boxes, extra)
    return closed._replace(touches=tuple(np.unique(leaf).tolist()))


def _marked(plan: StagePlan, runs: Runs, examined: BlockSet) -> Pieces:
    """At a gate, a mark says that the object touches a skipped block; at the last stage, that it is `wanted`."""
    pieces = Pieces.of(runs, plan.stage.raster)
    if plan.is_gate and plan.stage.min_size > 1:
        run, block = plan.stage.raster.reached(runs.start, runs.stop, plan.tiling.blocks)
        blocks, inverse = np.unique(block, return_inverse=True)
        pieces.marked[run[~examined.holds(blocks)[inverse]]] = True
    elif not plan.is_gate:
        pieces.marked[:] = wanted(plan, pieces.lo, pieces.hi)
    return pieces


def find_contacts(merge: Merge, node: Node, leaf: Node, others: list[Node]) -> Closed:
    """Replace the runs on a leaf's border by a named row for each piece of `others` that a piece of it touches.

    The nodes above then hold only the objects that really cross between leaves, however many runs lie on the borders.
    """
    own = _Border.of(merge, leaf)
    contacts = [own.take(np.empty(0, np.int64))]
    for other in others:
        piece, far_piece = _touching_pieces(
            merge.plan.stage.raster, own.facing(other), _Border.of(merge, other).facing(leaf)
        )
        lesser, greater = np.sort([leaf.first << 32 | piece, other.first << 32 | far_piece], axis=0)
        low, high = (np.full(len(piece), end) for end in sorted((leaf.first, other.first)))
        contacts.append(_Border(lesser, greater, piece, low, high))
    pieces = _open_pieces(merge, leaf)
    return _close(merge, node, pieces, _Border.join(contacts), True, {"firsts": np.array([0, len(pieces.key)])})


def _touching_pieces(raster: Raster, own: _Border, far: _Border) -> tuple[Ints, Ints]:
    """Each distinct pair of a piece of `own` and a piece of `far` that touch."""
    both = _Border.join([own, far._replace(piece=~far.piece)])
    far_piece, piece = np.sort(both.piece[np.array(raster.touching(both.start, both.stop))], axis=0)
    across = (far_piece < 0) & (piece >= 0)
    return np.divmod(np.unique(piece[across] << 32 | ~far_piece[across]), 2**32)


def merge_children(merge: Merge, node: Node, children: list[Node], is_named: bool) -> Closed:
    """`is_named` says whether the children's borders have named rows, or runs."""
    parts = [_open_pieces(merge, child) for child in children]
    firsts = np.cumsum([0, *(len(part.key) for part in parts)])
    pieces = Pieces.join(parts)
    del parts
    borders = (_Border.of(merge, child) for child in children)
    border = _Border.join(
        [rows._replace(piece=rows.piece + first) for rows, first in zip(borders, firsts, strict=False)]
    )
    return _close(merge, node, pieces, border, is_named, {"firsts": firsts})


def _open_pieces(merge: Merge, node: Node) -> Pieces:
    return Pieces.unpacked(*merge.load(node.name, "open"))


def _labels(raster: Raster, count: int, border: _Border, is_named: bool) -> Ints:
    """The object of each of `count` pieces."""
    if is_named:
        order = np.lexsort((border.stop, border.start))
        same = np.flatnonzero((np.diff(border.start[order]) == 0) & (np.diff(border.stop[order]) == 0))
        first, second = order[same], order[same + 1]
    else:
        first, second = raster.links(border.start, border.stop)
    first, second = border.piece[first], border.piece[second]
    return components(count, first, second)


def _close(
    merge: Merge, node: Node, pieces: Pieces, border: _Border, is_named: bool, extra: dict[str, Array]
) -> Closed:
    bound = merge.plan.stage
    label = _labels(bound.raster, len(pieces.key), border, is_named)
    merged = pieces.combine(label)
    border = border.take((border.low < node.first) | (border.high >= node.stop))
    opened, piece = np.unique(label[border.piece], return_inverse=True)
    if bound.finds_boxes:
        keep = ~merged.marked
    elif merge.plan.is_gate:
        keep = (merged.voxels >= bound.min_size) | merged.marked
    else:
        keep = (merged.voxels >= bound.min_size) & merged.marked
    keep[opened] = False
    arrays = {"label": label, "opened": opened, "open": merged.take(opened).packed(), **extra}
    arrays |= {f"border.{field}": column for field, column in border._replace(piece=piece)._asdict().items()}
    return save_node(merge, node, merged, keep, arrays)._replace(border_rows=len(piece))


def save_node(merge: Merge, node: Node, objects: Pieces, keep: Array, arrays: dict[str, Array]) -> Closed:
    """Write a node's file: `arrays`, and in raster order the `objects` to `keep`."""
    kept = np.flatnonzero(keep)[objects.take(keep).order()]
    keys = objects.key[kept]
    index = {"kept": kept, "keys": keys, "page_keys": keys[::PAGE_ROWS], "count": np.array(len(kept))}
    merge.save(node.name, arrays | index | paged("closed", objects.take(kept).packed()))
    return Closed(len(kept), np.concatenate([keys[::SAMPLE_EVERY], keys[-1:]]))
