"""The driver's side of merging: it shapes the tree, and sees only counts and a sample of keys."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from cascade_dask.engine.detect import score_columns
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.merge import joining, numbering, splitting
from cascade_dask.engine.merge.files import Merge, Node
from cascade_dask.engine.merge.joining import Closed
from cascade_dask.engine.merge.label_levels import write_levels
from cascade_dask.engine.merge.leaves import Layout, Limits
from cascade_dask.engine.merge.numbering import Leaf, Numbering
from cascade_dask.engine.merge.splitting import Batch
from cascade_dask.engine.stage_scan import StageScan
from cascade_dask.executor.base import Executor
from cascade_dask.geometry import Ints
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.results import names
from cascade_dask.results.claim import Claim
from cascade_dask.results.label_levels import label_levels_of
from cascade_dask.results.sparse_zarr import SparseZarr, chunk_for

# The tree depends only on the foreground, so sums of floats are always taken in the same order.
LEAF_RUNS = 2**19
LEAF_VOXELS = 2**26
LEAF_GROUPS = 256
FAN_IN = 8
BORDER_RUNS = 2**19
BATCH_VOXELS = 2**19
PART_ROWS = 2**19
_ROW_NUMBERS = 14
"""What an object's row holds besides its sums, counted in numbers of 8 bytes."""


class MergeTree:
    """The objects of a scanned stage, merged. Making one runs the pass up the tree."""

    def __init__(self, executor: Executor, scanned: StageScan, claim: Claim) -> None:
        self.executor, self.claim = executor, claim
        self.merge = Merge(scanned.plan, scanned.journal, scanned.journal.part(f"merge-{claim.token}"))
        self._columns = score_columns(scanned.plan, self.merge.plan.image.channels)
        blocks = LEAF_VOXELS // math.prod(scanned.plan.tiling.blocks.cell)
        self.layout = Layout(scanned, Limits(self._rows(LEAF_RUNS), blocks, LEAF_GROUPS))
        self.closed: dict[Node, Closed] = {}
        self.tiers: list[dict[Node, list[Node]]] = []
        self.parent: dict[Node, Node] = {}
        self.leaves = [Leaf(node, self.parent.get(node)) for node in self._merge()]
        if scanned.plan.stage.split:
            self._split()
        self.objects = sum(closed.objects for closed in self.closed.values())
        self.crowding = 1.0
        """How many objects begin in an object's block, on average. Known once the table is written."""

    def _rows(self, limit: int) -> int:
        """As many rows of this stage as take the memory of `limit` rows with a score and one channel."""
        return max(limit * (_ROW_NUMBERS + 2) // (_ROW_NUMBERS + max(self._columns, 2)), 1)

    def _merge(self) -> list[Node]:
        """Run the pass up the tree, and give its leaves."""
        leaves = [Node(0, leaf, leaf + 1) for leaf in range(len(self.layout.bundles))]
        calls = ((self.merge, node, self.layout.input(node.first)) for node in leaves)
        self.closed |= zip(leaves, self.executor.map(joining.merge_leaf, calls, doing="merging objects"), strict=True)
        below, is_named = leaves, self.merge.plan.stage.finds_boxes
        if not is_named and sum(closed.border_rows for closed in self.closed.values()) > self._rows(BORDER_RUNS):
            tier = {leaf._replace(height=1): [leaf] for leaf in leaves}
            pairs = [
                (self.merge, node, leaf, [leaves[other] for other in self.closed[leaf].touches])
                for node, (leaf,) in tier.items()
            ]
            self._add_tier(tier, self.executor.map(joining.find_contacts, pairs, doing="merging objects"))
            below, is_named = list(tier), True
        while len(below) > 1:
            families = [below[i : i + FAN_IN] for i in range(0, len(below), FAN_IN)]
            tier = {Node(nodes[0].height + 1, nodes[0].first, nodes[-1].stop): nodes for nodes in families}
            merges = [(self.merge, node, children, is_named) for node, children in tier.items()]
            self._add_tier(tier, self.executor.map(joining.merge_children, merges))
            below = list(tier)
        return leaves

    def _add_tier(self, tier: dict[Node, list[Node]], closed: list[Closed]) -> None:
        self.closed |= zip(tier, closed, strict=True)
        self.parent |= {child: node for node, children in tier.items() for child in children}
        self.tiers.append(tier)

    def _split(self) -> None:
        """Split the components in batches, which then take the place of all nodes but the leaves."""
        counts = [closed.objects for closed in self.closed.values()]
        first_id = dict(zip(self.closed, itertools.accumulate(counts, initial=1), strict=False))
        batches = self._batches()
        batch_ids = np.array([first_id[batch.closer] + batch.lo for batch in batches], np.int64)
        self._hand_down(first_id.__getitem__)
        deals = (
            (self.merge, leaf, self.layout.input(leaf.node.first), first_id[leaf.node], batch_ids)
            for leaf in self.leaves
        )
        shares = self.executor.map(splitting.deal, deals, doing="gathering components")
        tier: dict[Node, list[Node]] = {batch.node: [] for batch in batches}
        for number, serials in enumerate(shares):
            leaf = Leaf(self.leaves[number].node, None, tuple(batches[serial].node for serial in serials))
            self.leaves[number] = leaf
            for node in leaf.batches:
                tier[node].append(leaf.node)
        calls = [(self.merge, batch, tier[batch.node]) for batch in batches]
        closed = self.executor.map(splitting.split_batch, calls, doing="splitting components")
        self.closed = dict(zip(tier, closed, strict=True))
        self.tiers = [tier]
        self.parent = {}

    def _batches(self) -> list[Batch]:
        nodes = [node for node, closed in self.closed.items() if closed.objects]
        calls = [(self.merge, node, self._rows(BATCH_VOXELS)) for node in nodes]
        batches: list[Batch] = []
        for node, rows in zip(nodes, self.executor.map(splitting.batch_rows, calls), strict=True):
            for lo, hi in itertools.pairwise([*rows, self.closed[node].objects]):
                batches.append(Batch(len(batches), node, lo, hi))
        return batches

    def flag(self, after: StagePlan) -> tuple[BlockSet, BlockSet]:
        """The next stage's mask, and the other blocks that objects dropped for their size would have flagged."""
        self._hand_down(lambda _: 1)
        flagged, dropped = BlockSet(after.tiling), BlockSet(after.tiling)
        for kept, small in self.executor.map(numbering.flag, [(self.merge, leaf, after) for leaf in self.leaves]):
            flagged.add(kept)
            dropped.add(small)
        return flagged, dropped - flagged

    def members(self, bounds: Ints) -> Ints:
        """A row of block and id for each block of each object. For samples: it all comes to the driver."""
        self._hand_down(lambda _: bounds)
        calls = [(self.merge, leaf, bounds) for leaf in self.leaves]
        rows = np.concatenate([np.empty((0, 2), np.int64), *self.executor.map(numbering.members, calls)])
        # The leaves of a cut group can share a block.
        return np.unique(rows, axis=0) if self.layout.cut else rows

    def write(self) -> None:
        """Write the table and the labels."""
        plan, folder = self.merge.plan, self.claim.folder
        folder.remove(names.LABELS)
        bounds = self.write_table(names.OBJECTS)
        self._hand_down(lambda _: bounds)
        chunk = chunk_for(self.layout.cells.cell, plan.tiling.blocks.cell[-1])
        dtype = "uint32" if self.objects < 2**32 else "uint64"
        labels = SparseZarr(folder, names.LABELS, plan.tiling.groups, chunk, dtype)
        self._write_labels(bounds, labels)
        image = self.merge.plan.image
        ladder = label_levels_of(labels, image, plan.stage.level, plan.stage.level_index)
        write_levels(self.executor, self.claim, ladder, sorted(self.layout.scanned.found))
        for rung in ladder:
            rung.array.create_array(image.axes)
        labels.create_group(image, [rung.level for rung in ladder])

    def _write_labels(self, bounds: Ints, labels: SparseZarr) -> None:
        whole, shared = [], defaultdict(list)
        for leaf, (group, *_) in zip(self.leaves, self.layout.bundles, strict=True):
            if group in self.layout.cut:
                shared[group].append(leaf)
            else:
                whole.append((self.merge, leaf, bounds, self.claim, labels))
        self.executor.map(numbering.write_labels, whole, doing="writing the labels")
        cut = [(self.merge, group, leaves, bounds, self.claim, labels) for group, leaves in shared.items()]
        self.executor.map(numbering.write_cut_group, cut, doing="writing the labels")

    def write_table(self, name: str) -> Ints:
        """Number the objects in raster order, and give the keys at which the table's parts begin and end."""
        self.claim.folder.remove(name)
        nodes = [node for node, closed in self.closed.items() if closed.objects]
        counts, firsts, lasts = (
            np.array([(c.objects, c.keys[0], c.keys[-1]) for c in map(self.closed.__getitem__, nodes)], np.int64)
            .reshape(-1, 3)
            .T
        )
        sample = np.unique(np.concatenate([[0], *(self.closed[node].keys for node in nodes)]))
        bounds: Ints = np.append(
            sample[:: max(self._rows(PART_ROWS) // joining.SAMPLE_EVERY, 1)], np.iinfo(np.int64).max
        )
        calls = []
        for part, (lo, hi) in enumerate(itertools.pairwise(bounds)):
            inside = [nodes[i] for i in np.flatnonzero((lasts >= lo) & (firsts < hi))]
            calls.append((self.merge, self.claim, name, part, bounds, inside, int(counts[lasts < lo].sum())))
        self.crowding = max(
            sum(self.executor.map(numbering.number, calls, doing="writing the table")) / max(self.objects, 1), 1.0
        )
        return bounds

    def _hand_down(self, first_id: Callable[[Node], Numbering]) -> None:
        for tier in reversed(self.tiers):
            calls = [
                (self.merge, node, self.parent.get(node), first_id(node), children) for node, children in tier.items()
            ]
            self.executor.map(numbering.hand_down, calls)
