"""The tasks that number a tree's objects, hand the ids back down to the leaves, and use them there."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from cascade_dask.engine.fragment_pages import no_fragments
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.merge.files import Merge, Node, paged, read_rows
from cascade_dask.engine.merge.joining import GEOMETRY
from cascade_dask.geometry import Ints, by_value
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.objects import Fragments, Pieces
from cascade_dask.objects.measures import empty_columns
from cascade_dask.results.claim import Claim
from cascade_dask.results.sparse_zarr import SparseZarr
from cascade_dask.results.table import object_columns, write_part


class WrittenTable(NamedTuple):
    """A table of objects that has been written, and so has given each its id.

    Attributes:
        part_keys: The raster keys at which its parts begin, and then one past all objects.
        crowding: How many objects begin in an object's block, on average.
    """

    part_keys: Ints
    crowding: float


class CountFrom(NamedTuple):
    """Ids that need no table: a node's objects take consecutive ones, from `first_id`."""

    first_id: int


Numbering = WrittenTable | CountFrom
"""Where the ids of a node's objects come from."""

ANY_IDS = CountFrom(1)
"""For when it only matters which objects were kept."""


class Leaf(NamedTuple):
    """A leaf, and the nodes that hand it its ids: its `parent`, or if its objects were divided, their `batches`."""

    node: Node
    parent: Node | None
    batches: tuple[Node, ...] | None = None


def write_table_part(
    merge: Merge, claim: Claim, name: str, part: int, part_keys: Ints, nodes: list[Node], before: int
) -> int:
    """Write one part of the table: the objects whose keys lie from `part_keys[part]` up to the next.

    `nodes` are those that may hold some, and `before` counts the objects of the nodes that lie wholly before.
    The result is the sum, over these objects, of how many of them begin in the same block.
    """
    plan, stage = merge.stage_plan, merge.stage_plan.stage
    measures = stage.object_kind.measures
    parts = [Pieces.empty(len(stage.level.shape), empty_columns(measures, plan.image.channels))]
    for node in nodes:
        earlier, closed = merge.closed_between(node, part_keys[part], part_keys[part + 1])
        parts.append(closed)
        before += earlier
    firsts = np.cumsum([len(rows) for rows in parts])
    objects = Pieces.concatenate(parts)
    del parts
    order = objects.raster_order()
    objects = objects.take(order)
    ids = np.empty(len(order), np.int64)
    ids[order] = before + 1 + np.arange(len(order))
    numbers = np.array([node.number for node in nodes], np.int64)
    merge.save(f"part-{part}", {"nodes": numbers, "firsts": firsts, **paged("ids", ids)})
    claim.confirm()
    columns = object_columns(objects, measures, before + 1, plan.image, stage.level, stage.raster.joined)
    write_part(claim.folder, name, part, columns)
    _, per_block = np.unique(plan.blocks_of(objects.key), return_counts=True)
    return int((per_block**2).sum())


def input_ids(merge: Merge, node: Node, parent: Node | None, numbering: Numbering) -> Ints:
    """The id of each of the pieces that a node was given, or 0 if its object was dropped."""
    with merge.open(node.name) as file:
        owners, opened, kept, keys = (file[key] for key in ("owners", "opened", "kept", "keys"))
    ids = np.zeros(owners.max(initial=-1) + 1, np.int64)
    if isinstance(numbering, CountFrom):
        ids[kept] = numbering.first_id + np.arange(len(kept))
    else:
        for part, rows in by_value(np.searchsorted(numbering.part_keys, keys, "right") - 1):
            with merge.open(f"part-{part}") as file:
                first = int(file["firsts"][np.flatnonzero(file["nodes"] == node.number).item()])
                ids[kept[rows]] = read_rows(file, "ids", first, first + len(rows))
    if parent is not None:
        ids[opened] = _handed_ids(merge, parent, node)
    return np.asarray(ids[owners])


def hand_down(merge: Merge, node: Node, parent: Node | None, numbering: Numbering, children: list[Node]) -> None:
    """Write the ids of the pieces that each child passed up to `node`."""
    parts = np.split(input_ids(merge, node, parent, numbering), merge.load(node.name, "firsts")[1:-1])
    merge.save(f"ids-{node.name}", {child.name: ids for child, ids in zip(children, parts, strict=True)})


def _handed_ids(merge: Merge, parent: Node, child: Node) -> Ints:
    return merge.load(f"ids-{parent.name}", child.name)


def _fragments(merge: Merge, leaf: Leaf, numbering: Numbering) -> tuple[Fragments, Ints]:
    """A leaf's fragments in raster order, without their measures, and the id of each."""
    if leaf.batches is None:
        return merge.load_fragments(leaf.node.name, GEOMETRY), input_ids(merge, leaf.node, leaf.parent, numbering)
    empty = no_fragments(merge.stage_plan).with_columns(id=np.empty(0, np.int64))
    parts = [empty]
    for batch in leaf.batches:
        runs = merge.load_fragments(batch.name, f"{leaf.node.name}.")
        parts.append(runs.with_columns(id=_handed_ids(merge, batch, leaf.node)))
    runs = empty.join(parts)
    return runs.without(["id"]), runs["id"]


def _kept_fragments(merge: Merge, leaf: Leaf, table: WrittenTable) -> tuple[Fragments, Ints]:
    fragments, ids = _fragments(merge, leaf, table)
    is_kept = ids > 0
    return fragments.take(is_kept), ids[is_kept]


def flag(merge: Merge, leaf: Leaf, after: StagePlan) -> tuple[BlockSet, BlockSet]:
    """The blocks of the stage `after` that a leaf's objects flag, and those that its dropped objects would have."""
    plan = merge.stage_plan
    fragments, ids = _fragments(merge, leaf, ANY_IDS)
    lo, hi = plan.stage.object_kind.bounds(fragments, plan.tiling)
    is_kept = ids > 0
    return plan.footprint(lo[is_kept], hi[is_kept], after), plan.footprint(lo[~is_kept], hi[~is_kept], after)


def members(merge: Merge, leaf: Leaf, table: WrittenTable) -> Ints:
    """A row of block and id for each block of each object, as far as they lie in a leaf."""
    plan, grid = merge.stage_plan, merge.stage_plan.tiling.blocks
    fragments, ids = _kept_fragments(merge, leaf, table)
    row, block = grid.met(*plan.stage.object_kind.bounds(fragments, plan.tiling))
    return np.unique(np.stack([grid.ids(block), ids[row]], axis=1), axis=0)


def write_labels(merge: Merge, leaf: Leaf, table: WrittenTable, claim: Claim, labels: SparseZarr) -> None:
    """Write the shards of a leaf that has whole groups."""
    fragments, ids = _kept_fragments(merge, leaf, table)
    claim.confirm()
    for shard, chunks in merge.stage_plan.stage.object_kind.paint(fragments, ids, labels):
        labels.write_shard(shard, chunks)


def write_cut_group(
    merge: Merge, group: int, leaves: list[Leaf], table: WrittenTable, claim: Claim, labels: SparseZarr
) -> None:
    """Write the shard of a group that several leaves share, one leaf at a time. No chunk lies in two."""
    kind = merge.stage_plan.stage.object_kind
    claim.confirm()
    shares = (chunks for leaf in leaves for _, chunks in kind.paint(*_kept_fragments(merge, leaf, table), labels))
    labels.write_shard(group, itertools.chain.from_iterable(shares))
