"""The tasks that merge a stage's runs into objects, number them, and hand the numbers back down.

Leaves are bundles of neighbouring groups. A node closes the objects that end within it, and passes up only the
pieces that reach another leaf. Nodes talk through files, so that a lost worker costs one task.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cascade_dask.components import Pieces, Runs, components
from cascade_dask.geometry import Ints, by_value
from cascade_dask.image import Array
from cascade_dask.planning.binding import Bound
from cascade_dask.planning.blocks import BlockSet
from cascade_dask.planning.layout import StagePlan
from cascade_dask.results import table
from cascade_dask.results.claim import Claim
from cascade_dask.results.journal import Journal
from cascade_dask.results.sparse_zarr import SparseZarr
from cascade_dask.runtime.detect import score_columns
from cascade_dask.runtime.restriction import wanted
from cascade_dask.runtime.session import Session

SAMPLE_EVERY = 2**10


class Node(NamedTuple):
    """The leaves from `first` up to `stop`, at a height of the tree."""

    height: int
    first: int
    stop: int

    @property
    def name(self) -> str:
        return f"{self.height}-{self.first}"

    @property
    def number(self) -> int:
        return self.first << 8 | self.height


class Closed(NamedTuple):
    """The objects that a node closed and kept: their number, and a regular sample of their keys with the last.

    `unsplit` counts those that were too large to split.
    """

    objects: int
    keys: Ints
    unsplit: int = 0


class _Border(NamedTuple):
    """Runs with their piece, and the lowest and highest leaf that each touches.

    For a box, `start` and `stop` are the block and the serial of its sighting.
    """

    start: Ints
    stop: Ints
    piece: Ints
    low: Ints
    high: Ints


@dataclass(frozen=True)
class Merge:
    """`work` holds the nodes' files."""

    plan: StagePlan
    records: Journal
    work: Journal

    def save(self, name: str, arrays: Mapping[str, Array]) -> None:
        self.work.folder.write_arrays(self.work.path(f"{name}.npz"), arrays)

    def load(self, name: str, *keys: str) -> list[Array]:
        with self.work.folder.arrays(self.work.path(f"{name}.npz")) as file:
            return [file[key] for key in keys]

    def pieces(self, node: Node, kind: str) -> Pieces:
        return Pieces(*self.load(node.name, *(f"{kind}.{field}" for field in Pieces._fields)))


def merge_leaf(
    session: Session, merge: Merge, node: Node, records: list[str], leaves: Ints, examined: BlockSet
) -> Closed:
    """`leaves` has a sorted row of group and leaf, for this leaf's groups and their neighbours with foreground.

    `examined` holds, of those groups, a gate's examined blocks, or for boxes those that an audit keeps out of.
    """
    plan, raster = merge.plan, merge.plan.bound.raster
    own = leaves[leaves[:, 1] == node.first, 0]
    parts = [
        r.take(np.isin(plan.tiling.split(plan.blocks_of(r.start))[0], own))
        for r in merge.records.read_runs(records, *plan.tiling.groups.bounds(own))
    ]
    runs = Runs.join(parts, score_columns(plan, session.image.channels))
    ends, extra = (runs.start, runs.stop), {"start": runs.start, "stop": runs.stop}
    if plan.bound.finds_boxes:
        from cascade_dask.runtime import merge_boxes

        pieces, ends = merge_boxes.sighted(plan, runs, own, examined)
        if not plan.is_gate:
            pieces.marked[~wanted(session, plan, pieces.lo, pieces.hi)] = True
        run, group = merge_boxes.reached(plan, runs.start, pieces)
        extra = {"start": runs.start, "lo": pieces.lo, "hi": pieces.hi}
    else:
        pieces = _marked(session, plan, runs, examined)
        run, group = raster.reached(runs.start, runs.stop, plan.tiling.groups)
    row = np.minimum(np.searchsorted(leaves[:, 0], group), len(leaves) - 1)
    known = leaves[row, 0] == group
    low, high = np.full((2, len(runs.start)), node.first)
    np.minimum.at(low, run[known], leaves[row[known], 1])
    np.maximum.at(high, run[known], leaves[row[known], 1])
    return _close(merge, node, pieces, _Border(*ends, np.arange(len(runs.start)), low, high), extra)


def _marked(session: Session, plan: StagePlan, runs: Runs, examined: BlockSet) -> Pieces:
    """At a gate, a mark says that the object touches a skipped block; at the last stage, that it is `wanted`."""
    pieces = Pieces.of(runs, plan.bound.raster)
    if plan.is_gate and plan.bound.min_size > 1:
        run, block = plan.bound.raster.reached(runs.start, runs.stop, plan.tiling.blocks)
        pieces.marked[run[~examined.holds(block)]] = True
    elif not plan.is_gate:
        pieces.marked[:] = wanted(session, plan, pieces.lo, pieces.hi)
    return pieces


def merge_children(session: Session, merge: Merge, node: Node, children: list[Node]) -> Closed:
    parts = [merge.pieces(child, "open") for child in children]
    firsts = np.cumsum([0, *(len(part.key) for part in parts)])
    borders = [
        _Border(*merge.load(child.name, *(f"border.{field}" for field in _Border._fields))) for child in children
    ]
    borders = [border._replace(piece=border.piece + first) for border, first in zip(borders, firsts, strict=False)]
    columns = [np.concatenate(column) for column in zip(*borders, strict=True)]
    order = np.argsort(columns[0], kind="stable")
    return _close(merge, node, Pieces.join(parts), _Border(*(column[order] for column in columns)), {"firsts": firsts})


def _labels(bound: Bound, count: int, border: _Border) -> Ints:
    """The object of each of `count` pieces."""
    if bound.finds_boxes:
        from cascade_dask.runtime.merge_boxes import same_sighting

        first, second = same_sighting(border.start, border.stop)
    else:
        first, second = (bound.raster.links if bound.split else bound.raster.touching)(border.start, border.stop)
    return components(count, border.piece[first], border.piece[second])


def _close(merge: Merge, node: Node, pieces: Pieces, border: _Border, extra: dict[str, Array]) -> Closed:
    bound = merge.plan.bound
    label = _labels(bound, len(pieces.key), border)
    merged = pieces.combine(label)
    outward = (border.low < node.first) | (border.high >= node.stop)
    unsplit = 0
    if bound.split:
        from cascade_dask.components.split import divided

        label, loose, unsplit = divided(
            pieces, label, merged, label[border.piece[outward]], bound.split, bound.min_size, bound.raster.connectivity
        )
        merged, outward = pieces.combine(label), outward | loose[border.piece]
    border = _Border(*(column[outward] for column in border))
    opened, piece = np.unique(label[border.piece], return_inverse=True)
    large = merged.voxels >= bound.min_size
    keep = (
        ~merged.marked if bound.finds_boxes else large | merged.marked if merge.plan.is_gate else large & merged.marked
    )
    keep[opened] = False
    kept = np.flatnonzero(keep)[merged.take(keep).order()]
    arrays = {"label": label, "opened": opened, "kept": kept, **extra}
    for kind, rows in (
        ("open", merged.take(opened)),
        ("closed", merged.take(kept)),
        ("border", border._replace(piece=piece)),
    ):
        arrays |= {f"{kind}.{field}": column for field, column in rows._asdict().items()}
    merge.save(node.name, arrays)
    keys = merged.key[kept]
    return Closed(len(kept), np.concatenate([keys[::SAMPLE_EVERY], keys[-1:]]), unsplit)


def number(
    session: Session, merge: Merge, claim: Claim, name: str, part: int, bounds: Ints, nodes: list[Node], before: int
) -> int:
    """Write one part of the table: the objects whose keys lie from `bounds[part]` up to the next bound.

    `nodes` are those that may hold some, and `before` counts the objects of the nodes that lie wholly before.
    The result is the sum, over these objects, of how many of them begin in the same block.
    """
    bound = merge.plan.bound
    parts = [Pieces.of(Runs.join([], 1 + session.image.channels), bound.raster)]
    for node in nodes:
        closed = merge.pieces(node, "closed")
        lo, hi = np.searchsorted(closed.key, bounds[part : part + 2])
        parts.append(closed.take(np.arange(lo, hi)))
        before += int(lo)
    objects = Pieces.join(parts)
    order = objects.order()
    closer = np.repeat([0, *(node.number for node in nodes)], [len(rows.key) for rows in parts])
    objects = objects.take(order)
    merge.save(f"ranks-{part}", {"closer": closer[order], "first": np.array(before + 1)})
    claim.confirm()
    table.write_part(claim.folder, name, part, table.columns(objects, before + 1, session.image, bound))
    return int((np.unique(merge.plan.blocks_of(objects.key), return_counts=True)[1] ** 2).sum())


def _ids(merge: Merge, node: Node, parent: Node | None, bounds: Ints | None) -> Ints:
    """The id of each of a node's inputs, or 0 if its object was dropped. Without `bounds`, every id is 1."""
    label, opened, kept, keys = merge.load(node.name, "label", "opened", "kept", "closed.key")
    ids = np.zeros(label.max(initial=-1) + 1, np.int64)
    ids[kept] = 1
    for part, rows in by_value(np.searchsorted(bounds, keys, "right") - 1) if bounds is not None else ():
        closer, first = merge.load(f"ranks-{part}", "closer", "first")
        ids[kept[rows]] = first + np.flatnonzero(closer == node.number)
    if parent is not None:
        ids[opened] = merge.load(f"ids-{parent.name}", node.name)[0]
    return np.asarray(ids[label])


def hand_down(
    session: Session, merge: Merge, node: Node, parent: Node | None, bounds: Ints | None, children: list[Node]
) -> None:
    parts = np.split(_ids(merge, node, parent, bounds), merge.load(node.name, "firsts")[0][1:-1])
    merge.save(f"ids-{node.name}", {child.name: ids for child, ids in zip(children, parts, strict=True)})


def _leaf(merge: Merge, node: Node, parent: Node | None, bounds: Ints | None) -> tuple[Ints, Ints, Ints]:
    """The lower and upper corners of a leaf's runs, and their ids.

    Boxes are cut to the leaf's groups, and the largest come first, so that painting them in turn hides few.
    """
    ids = _ids(merge, node, parent, bounds)
    if not merge.plan.bound.finds_boxes:
        return *merge.plan.bound.raster.bounds(*merge.load(node.name, "start", "stop")), ids
    from cascade_dask.runtime.merge_boxes import within_group

    start, lo, hi = merge.load(node.name, "start", "lo", "hi")
    order = np.lexsort((ids, -(hi - lo).prod(axis=1)))
    return *within_group(merge.plan, start[order], lo[order], hi[order]), ids[order]


def kept_runs(merge: Merge, node: Node, parent: Node | None, bounds: Ints | None) -> tuple[Ints, Ints, Ints]:
    """The lower and upper corners of a leaf's runs that belong to objects, and their ids."""
    lo, hi, ids = _leaf(merge, node, parent, bounds)
    return lo[ids > 0], hi[ids > 0], ids[ids > 0]


def flag(session: Session, merge: Merge, node: Node, parent: Node | None, after: StagePlan) -> list[BlockSet]:
    """The blocks that a leaf's objects flag, and those that its objects dropped for size would have."""
    lo, hi, ids = _leaf(merge, node, parent, None)
    return [merge.plan.footprint(lo[which], hi[which], after) for which in (ids > 0, ids == 0)]


def members(session: Session, merge: Merge, node: Node, parent: Node | None, bounds: Ints) -> Ints:
    lo, hi, ids = kept_runs(merge, node, parent, bounds)
    grid = merge.plan.tiling.blocks
    run, block = grid.met(lo, hi)
    return np.unique(np.stack([grid.ids(block), ids[run]], axis=1), axis=0)


def write_labels(
    session: Session, merge: Merge, node: Node, parent: Node | None, bounds: Ints, claim: Claim, labels: SparseZarr
) -> None:
    lo, hi, ids = kept_runs(merge, node, parent, bounds)
    claim.confirm()
    if merge.plan.bound.finds_boxes:
        from cascade_dask.runtime.merge_boxes import write_boxes

        write_boxes(labels, lo, hi, ids)
    else:
        labels.write(lo, (hi - lo)[:, -1], ids)
