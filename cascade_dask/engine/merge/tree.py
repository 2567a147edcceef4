"""The driver's side of merging: it shapes the tree, and sees only counts and a sample of keys."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cascade_dask.engine.fragment_pages import no_fragments
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.merge import files, joining, numbering, splitting
from cascade_dask.engine.merge.files import Merge, Node, NodeResult
from cascade_dask.engine.merge.label_levels import write_levels
from cascade_dask.engine.merge.leaves import LeafLoad, Leaves, choose_leaves
from cascade_dask.engine.merge.numbering import ANY_IDS, CountFrom, Leaf, Numbering, WrittenTable
from cascade_dask.engine.merge.splitting import Batch
from cascade_dask.engine.stage_scan import StageScan
from cascade_dask.executor.base import Executor
from cascade_dask.geometry import Ints
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.results.claim import Claim
from cascade_dask.results.label_levels import label_levels_of
from cascade_dask.results.sparse_zarr import SparseZarr, chunk_for
from cascade_dask.storage import names

# These bound a task's memory. The tree depends only on them and on the foreground, so sums of floats are always taken
# in the same order.
LEAF_ROWS = 2**19
LEAF_VOXELS = 2**26
LEAF_GROUPS = 256
FAN_IN = 8
BORDER_ROWS = 2**19
BATCH_VOXELS = 2**19
PART_ROWS = 2**19

_ROW_NUMBERS = 14
"""What an object's row holds besides its measures, counted in numbers of 8 bytes."""
_USUAL_MEASURES = 2
"""The limits above are for rows with a score and one channel's intensity."""

Tier = dict[Node, list[Node]]
"""The nodes at one height of the tree, each with its children."""


def merge_objects(executor: Executor, scan: StageScan, claim: Claim) -> MergedStage:
    """Merge the fragments of a scanned stage into its objects."""
    stage_plan = scan.stage_plan
    merge = Merge(stage_plan, scan.journal, scan.journal.part(f"merge-{claim.token}"))
    blocks = LEAF_VOXELS // math.prod(stage_plan.tiling.blocks.cell)
    leaves = choose_leaves(scan, LeafLoad(_row_limit(stage_plan, LEAF_ROWS), blocks, LEAF_GROUPS))
    tiers, results = _merge_upward(executor, merge, leaves)
    merged = MergedStage(executor, claim, merge, leaves, tiers, results)
    return _divided(merged) if stage_plan.stage.object_kind.divides else merged


@dataclass(frozen=True)
class MergedStage:
    """The objects of a stage, which lie in the files of the tree's nodes until they are written.

    Attributes:
        tiers: The nodes above the leaves, from the lowest up.
        results: What each node that may hold objects has closed.
        batches: If the objects were divided, the batches in which each leaf has a share. They are the only tier.
    """

    executor: Executor
    claim: Claim
    merge: Merge
    leaves: Leaves
    tiers: list[Tier]
    results: dict[Node, NodeResult]
    batches: list[tuple[Node, ...]] | None = None

    @property
    def objects(self) -> int:
        return sum(result.objects for result in self.results.values())

    @cached_property
    def leaf_sources(self) -> list[Leaf]:
        """Each leaf, with the nodes that hand it its ids."""
        nodes = _leaf_nodes(self.leaves)
        if self.batches is None:
            return [Leaf(node, self._parents.get(node)) for node in nodes]
        return [Leaf(node, None, batches) for node, batches in zip(nodes, self.batches, strict=True)]

    def flag(self, after: StagePlan) -> tuple[BlockSet, BlockSet]:
        """The blocks of the stage `after` that the objects flag, and the others that dropped objects would have."""
        self.hand_down(lambda _: ANY_IDS)
        flagged = BlockSet(after.tiling)
        dropped = BlockSet(after.tiling)
        calls = [(self.merge, leaf, after) for leaf in self.leaf_sources]
        for by_kept, by_dropped in self.executor.map(numbering.flag, calls):
            flagged.add(by_kept)
            dropped.add(by_dropped)
        return flagged, dropped - flagged

    def members(self, table: WrittenTable) -> Ints:
        """A row of block and id for each block of each object. It is for samples, as all of it comes to the driver."""
        self.hand_down(lambda _: table)
        calls = [(self.merge, leaf, table) for leaf in self.leaf_sources]
        rows = np.concatenate([np.empty((0, 2), np.int64), *self.executor.map(numbering.members, calls)])
        # The leaves of a cut group can share a block.
        return np.unique(rows, axis=0) if self.leaves.cut_groups else rows

    def write(self) -> WrittenTable:
        """Write the run's table and its labels."""
        plan, folder = self.merge.stage_plan, self.claim.folder
        folder.remove(names.LABELS)
        table = self.write_table(names.OBJECTS)
        chunk = chunk_for(self.leaves.cells.cell, plan.tiling.blocks.cell[-1])
        dtype = "uint32" if self.objects < 2**32 else "uint64"
        labels = SparseZarr(folder, names.LABELS, plan.tiling.groups, chunk, dtype)
        self._write_labels(table, labels)
        levels = label_levels_of(labels, plan.image, plan.stage.level, plan.stage.level_index)
        write_levels(self.executor, self.claim, levels, sorted(self.leaves.first_leaf))
        for level in levels:
            level.array.create_array(plan.image.axes)
        labels.create_group(plan.image, [level.level for level in levels])
        return table

    def write_table(self, name: str) -> WrittenTable:
        """Number the objects in raster order, and write them as the Parquet table `name`."""
        self.claim.folder.remove(name)
        nodes = [node for node, result in self.results.items() if result.objects]
        results = [self.results[node] for node in nodes]
        counts = np.array([result.objects for result in results], np.int64)
        first_keys = np.array([result.keys[0] for result in results], np.int64)
        last_keys = np.array([result.keys[-1] for result in results], np.int64)
        sample = np.unique(np.concatenate([[0], *(result.keys for result in results)]))
        samples_per_part = max(_row_limit(self.merge.stage_plan, PART_ROWS) // files.SAMPLE_EVERY, 1)
        part_keys = np.append(sample[::samples_per_part], np.iinfo(np.int64).max)
        calls = []
        for part, (lo, hi) in enumerate(itertools.pairwise(part_keys)):
            inside = [nodes[row] for row in np.flatnonzero((last_keys >= lo) & (first_keys < hi))]
            calls.append((self.merge, self.claim, name, part, part_keys, inside, int(counts[last_keys < lo].sum())))
        neighbours = sum(self.executor.map(numbering.write_table_part, calls, doing="writing the table"))
        return WrittenTable(part_keys, crowding=max(neighbours / max(self.objects, 1), 1.0))

    def hand_down(self, numbering_of: Callable[[Node], Numbering]) -> None:
        """Pass the ids of the objects that each node closed down to the leaves."""
        for tier in reversed(self.tiers):
            calls = [
                (self.merge, node, self._parents.get(node), numbering_of(node), children)
                for node, children in tier.items()
            ]
            self.executor.map(numbering.hand_down, calls)

    @cached_property
    def _parents(self) -> dict[Node, Node]:
        return {child: node for tier in self.tiers for node, children in tier.items() for child in children}

    def _write_labels(self, table: WrittenTable, labels: SparseZarr) -> None:
        self.hand_down(lambda _: table)
        whole = []
        by_cut_group = defaultdict(list)
        for leaf, (group, *_) in zip(self.leaf_sources, self.leaves.bundles, strict=True):
            if group in self.leaves.cut_groups:
                by_cut_group[group].append(leaf)
            else:
                whole.append((self.merge, leaf, table, self.claim, labels))
        self.executor.map(numbering.write_labels, whole, doing="writing the labels")
        cut = [(self.merge, group, leaves, table, self.claim, labels) for group, leaves in by_cut_group.items()]
        self.executor.map(numbering.write_cut_group, cut, doing="writing the labels")


def _row_limit(stage_plan: StagePlan, limit: int) -> int:
    """As many of a stage's rows as take the memory of `limit` usual ones."""
    width = max(no_fragments(stage_plan).width, _USUAL_MEASURES)
    return max(limit * (_ROW_NUMBERS + _USUAL_MEASURES) // (_ROW_NUMBERS + width), 1)


def _leaf_nodes(leaves: Leaves) -> list[Node]:
    return [Node(0, leaf, leaf + 1) for leaf in range(len(leaves.bundles))]


def _merge_upward(executor: Executor, merge: Merge, leaves: Leaves) -> tuple[list[Tier], dict[Node, NodeResult]]:
    """Run the leaves, and then tiers of nodes until one node is left."""
    nodes = _leaf_nodes(leaves)
    inputs = ((merge, leaf, leaves.input(leaf.first)) for leaf in nodes)
    results = dict(zip(nodes, executor.map(joining.merge_leaf, inputs, doing="merging objects"), strict=True))
    tiers: list[Tier] = []
    has_contacts = sum(result.border_rows for result in results.values()) > _row_limit(merge.stage_plan, BORDER_ROWS)
    if has_contacts:
        tier = {leaf._replace(height=1): [leaf] for leaf in nodes}
        searches = [
            (merge, node, leaf, [nodes[other] for other in results[leaf].touches]) for node, (leaf,) in tier.items()
        ]
        results |= zip(tier, executor.map(joining.find_contacts, searches, doing="merging objects"), strict=True)
        tiers.append(tier)
        nodes = list(tier)
    while len(nodes) > 1:
        siblings = (nodes[first : first + FAN_IN] for first in range(0, len(nodes), FAN_IN))
        tier = {Node(row[0].height + 1, row[0].first, row[-1].stop): row for row in siblings}
        merges = [(merge, node, children, has_contacts) for node, children in tier.items()]
        results |= zip(tier, executor.map(joining.merge_children, merges), strict=True)
        tiers.append(tier)
        nodes = list(tier)
    return tiers, results


def _divided(whole: MergedStage) -> MergedStage:
    """The parts of a stage's objects. They are made in batches, which take the place of all nodes but the leaves."""
    executor, merge = whole.executor, whole.merge
    first_ids = itertools.accumulate((result.objects for result in whole.results.values()), initial=1)
    ids = {node: CountFrom(first_id) for node, first_id in zip(whole.results, first_ids, strict=False)}
    batches = _batches(whole)
    batch_ids = np.array([ids[batch.closed_by].first_id + batch.lo for batch in batches], np.int64)
    whole.hand_down(ids.__getitem__)
    leaves = whole.leaf_sources
    inputs = ((merge, leaf, whole.leaves.input(leaf.node.first), ids[leaf.node], batch_ids) for leaf in leaves)
    shares = executor.map(splitting.share_out, inputs, doing="gathering components")
    batches_by_leaf = [tuple(batches[serial].node for serial in serials) for serials in shares]
    tier: Tier = {batch.node: [] for batch in batches}
    for leaf, nodes in zip(leaves, batches_by_leaf, strict=True):
        for node in nodes:
            tier[node].append(leaf.node)
    calls = [(merge, batch, tier[batch.node]) for batch in batches]
    results = dict(zip(tier, executor.map(splitting.divide_batch, calls, doing="splitting components"), strict=True))
    return dataclasses.replace(whole, tiers=[tier], results=results, batches=batches_by_leaf)


def _batches(merged: MergedStage) -> list[Batch]:
    counts = {node: result.objects for node, result in merged.results.items() if result.objects}
    voxels = _row_limit(merged.merge.stage_plan, BATCH_VOXELS)
    calls = [(merged.merge, node, count, voxels) for node, count in counts.items()]
    batches: list[Batch] = []
    for node, rows in zip(counts, merged.executor.map(splitting.batch_rows, calls), strict=True):
        for lo, hi in itertools.pairwise([*rows, counts[node]]):
            batches.append(Batch(len(batches), node, lo, hi))
    return batches
