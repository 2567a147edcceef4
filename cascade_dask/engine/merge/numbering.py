"""The tasks that number a tree's objects, hand the numbers back down to the leaves, and use them there."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.merge.files import PAGE_ROWS, Merge, Node, paged, read_rows
from cascade_dask.geometry import Ints, by_value
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.objects import Pieces, Runs
from cascade_dask.results import table
from cascade_dask.results.claim import Claim
from cascade_dask.results.sparse_zarr import SparseZarr

Numbering = Ints | int
"""The keys that bound the parts of a table, whose ids objects take; or the id of a node's first object."""


class Leaf(NamedTuple):
    """A leaf, and the nodes that hand it its ids: its `parent`, or after splitting, the `batches` with its runs."""

    node: Node
    parent: Node | None
    batches: tuple[Node, ...] = ()


def number(merge: Merge, claim: Claim, name: str, part: int, bounds: Ints, nodes: list[Node], before: int) -> int:
    """Write one part of the table: the objects whose keys lie from `bounds[part]` up to the next bound.

    `nodes` are those that may hold some, and `before` counts the objects of the nodes that lie wholly before.
    The result is the sum, over these objects, of how many of them begin in the same block.
    """
    bound = merge.plan.stage
    parts = [Pieces.of(Runs.join([], 1 + merge.plan.image.channels), bound.raster)]
    for node in nodes:
        earlier, closed = _closed_between(merge, node, bounds[part : part + 2])
        parts.append(closed)
        before += earlier
    firsts = np.cumsum([len(rows.key) for rows in parts])
    objects = Pieces.join(parts)
    del parts
    order = objects.order()
    objects = objects.take(order)
    ids = np.empty(len(order), np.int64)
    ids[order] = before + 1 + np.arange(len(order))
    closers = np.array([node.number for node in nodes], np.int64)
    merge.save(f"ranks-{part}", {"closers": closers, "firsts": firsts, **paged("ids", ids)})
    claim.confirm()
    table.write_part(claim.folder, name, part, table.columns(objects, before + 1, merge.plan.image, bound))
    return int((np.unique(merge.plan.blocks_of(objects.key), return_counts=True)[1] ** 2).sum())


def _closed_between(merge: Merge, node: Node, keys: Ints) -> tuple[int, Pieces]:
    """How many of a node's objects lie before the first of two keys, and those from there up to the second."""
    with merge.open(node.name) as file:
        first_page, stop_page = np.searchsorted(file["page_keys"], keys).tolist()
        skipped = max(first_page - 1, 0) * PAGE_ROWS
        rows = read_rows(file, "closed", skipped, min(stop_page * PAGE_ROWS, int(file["count"])))
    lo, hi = np.searchsorted(rows["key"], keys).tolist()
    return skipped + lo, Pieces.unpacked(rows[lo:hi].copy())


def input_ids(merge: Merge, node: Node, parent: Node | None, numbering: Numbering) -> Ints:
    """The id of each of a node's inputs, or 0 if its object was dropped."""
    label, opened, kept, keys = merge.load(node.name, "label", "opened", "kept", "keys")
    ids = np.zeros(label.max(initial=-1) + 1, np.int64)
    if isinstance(numbering, int):
        ids[kept] = numbering + np.arange(len(kept))
    else:
        for part, rows in by_value(np.searchsorted(numbering, keys, "right") - 1):
            with merge.open(f"ranks-{part}") as file:
                first = int(file["firsts"][np.flatnonzero(file["closers"] == node.number).item()])
                ids[kept[rows]] = read_rows(file, "ids", first, first + len(rows))
    if parent is not None:
        ids[opened] = merge.load(f"ids-{parent.name}", node.name)[0]
    return np.asarray(ids[label])


def hand_down(merge: Merge, node: Node, parent: Node | None, numbering: Numbering, children: list[Node]) -> None:
    parts = np.split(input_ids(merge, node, parent, numbering), merge.load(node.name, "firsts")[0][1:-1])
    merge.save(f"ids-{node.name}", {child.name: ids for child, ids in zip(children, parts, strict=True)})


def _runs(merge: Merge, leaf: Leaf, numbering: Numbering) -> tuple[Ints, Ints, Ints]:
    """The lower and upper corners of a leaf's runs, and their ids.

    Boxes are cut to the leaf's groups, and the largest come first, so that painting them in turn hides few.
    """
    bound, name = merge.plan.stage, leaf.node.name
    if bound.split:
        parts = [np.empty((3, 0), np.int64)]
        for batch in leaf.batches:
            ends = merge.load(batch.name, f"{name}.start", f"{name}.stop")
            parts.append(np.stack([*ends, *merge.load(f"ids-{batch.name}", name)]))
        start, stop, ids = np.hstack(parts)
        order = np.argsort(start)
        return *bound.raster.bounds(start[order], stop[order]), ids[order]
    ids = input_ids(merge, leaf.node, leaf.parent, numbering)
    if not bound.finds_boxes:
        return *bound.raster.bounds(*merge.load(name, "start", "stop")), ids
    from cascade_dask.engine.merge.boxes import within_group

    start, lo, hi = merge.load(name, "start", "lo", "hi")
    order = np.lexsort((ids, -(hi - lo).prod(axis=1)))
    return *within_group(merge.plan, start[order], lo[order], hi[order]), ids[order]


def _kept_runs(merge: Merge, leaf: Leaf, bounds: Ints) -> tuple[Ints, Ints, Ints]:
    """The lower and upper corners of a leaf's runs that belong to objects, and their ids."""
    lo, hi, ids = _runs(merge, leaf, bounds)
    return lo[ids > 0], hi[ids > 0], ids[ids > 0]


def flag(merge: Merge, leaf: Leaf, after: StagePlan) -> list[BlockSet]:
    """The blocks that a leaf's objects flag, and those that its objects dropped for size would have."""
    lo, hi, ids = _runs(merge, leaf, 1)
    return [merge.plan.footprint(lo[which], hi[which], after) for which in (ids > 0, ids == 0)]


def members(merge: Merge, leaf: Leaf, bounds: Ints) -> Ints:
    lo, hi, ids = _kept_runs(merge, leaf, bounds)
    grid = merge.plan.tiling.blocks
    run, block = grid.met(lo, hi)
    return np.unique(np.stack([grid.ids(block), ids[run]], axis=1), axis=0)


def write_labels(merge: Merge, leaf: Leaf, bounds: Ints, claim: Claim, labels: SparseZarr) -> None:
    """Write the shards of a leaf that has whole groups."""
    lo, hi, ids = _kept_runs(merge, leaf, bounds)
    claim.confirm()
    if merge.plan.stage.finds_boxes:
        from cascade_dask.engine.merge.boxes import write_boxes

        write_boxes(labels, lo, hi, ids)
    else:
        labels.write(lo, (hi - lo)[:, -1], ids)


def write_cut_group(
    merge: Merge, group: int, leaves: list[Leaf], bounds: Ints, claim: Claim, labels: SparseZarr
) -> None:
    """Write the shard of a group that several leaves share, one leaf at a time. No chunk lies in two."""
    claim.confirm()
    runs = (_kept_runs(merge, leaf, bounds) for leaf in leaves)
    chunks = (labels.painted(lo, (hi - lo)[:, -1], ids) for lo, hi, ids in runs)
    labels.write_shard(group, itertools.chain.from_iterable(chunks))
