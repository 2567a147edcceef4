"""The driver's side of merging: it shapes the tree, and sees only counts and a sample of keys."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING

import numpy as np

from cascade_dask.geometry import Ints
from cascade_dask.planning.blocks import BlockSet
from cascade_dask.planning.layout import StagePlan
from cascade_dask.results import names
from cascade_dask.results.claim import Claim
from cascade_dask.results.label_levels import rungs
from cascade_dask.results.sparse_zarr import SparseZarr, chunk_for
from cascade_dask.runtime import merge_tasks as tasks
from cascade_dask.runtime.label_levels import write_levels
from cascade_dask.runtime.merge_tasks import Closed, Merge, Node
from cascade_dask.runtime.stage import Scanned

if TYPE_CHECKING:
    from cascade_dask.runtime.pool import Pool

# The tree depends only on the foreground, so sums of floats are always taken in the same order.
LEAF_RUNS = 2**19
LEAF_VOXELS = 2**26
LEAF_GROUPS = 256
FAN_IN = 8
PART_ROWS = 2**19


class Tree:
    """The objects of a scanned stage, merged. Making one runs the pass up the tree."""

    def __init__(self, pool: Pool, scanned: Scanned, claim: Claim) -> None:
        self.pool, self.claim = pool, claim
        self.merge = Merge(scanned.plan, scanned.journal, scanned.journal.part(f"merge-{claim.token}"))
        bundles, self._groups = _bundles(scanned), sorted(scanned.found)
        leaf_of = {group: leaf for leaf, bundle in enumerate(bundles) for group in bundle}
        self.leaves = [Node(0, leaf, leaf + 1) for leaf in range(len(bundles))]
        calls = ((self.merge, node, *_inputs(scanned, bundles[node.first], leaf_of)) for node in self.leaves)
        self.closed: dict[Node, Closed] = dict(
            zip(self.leaves, pool.map(tasks.merge_leaf, calls, doing="merging objects"), strict=True)
        )
        self.tiers: list[dict[Node, list[Node]]] = []
        self.parent: dict[Node, Node] = {}
        below = self.leaves
        while len(below) > 1:
            families = [below[i : i + FAN_IN] for i in range(0, len(below), FAN_IN)]
            tier = {Node(nodes[0].height + 1, nodes[0].first, nodes[-1].stop): nodes for nodes in families}
            self.closed |= zip(
                tier, pool.map(tasks.merge_children, [(self.merge, *item) for item in tier.items()]), strict=True
            )
            self.parent |= {child: node for node, children in tier.items() for child in children}
            self.tiers.append(tier)
            below = list(tier)
        self.objects = sum(closed.objects for closed in self.closed.values())
        self.unsplit = sum(closed.unsplit for closed in self.closed.values())
        self.crowding = 1.0
        """How many objects begin in an object's block, on average. Known once the table is written."""

    def flag(self, after: StagePlan) -> tuple[BlockSet, BlockSet]:
        """The next stage's mask, and the other blocks that objects dropped for their size would have flagged."""
        self._hand_down(None)
        flagged, dropped = BlockSet(after.tiling), BlockSet(after.tiling)
        calls = [(self.merge, node, self.parent.get(node), after) for node in self.leaves]
        for kept, small in self.pool.map(tasks.flag, calls):
            flagged.add(kept)
            dropped.add(small)
        return flagged, dropped - flagged

    def members(self, bounds: Ints) -> Ints:
        """A row of block and id for each block of each object. For samples: it all comes to the driver."""
        self._hand_down(bounds)
        calls = [(self.merge, node, self.parent.get(node), bounds) for node in self.leaves]
        return np.concatenate([np.empty((0, 2), np.int64), *self.pool.map(tasks.members, calls)])

    def write(self) -> None:
        """Write the table and the labels."""
        plan, folder = self.merge.plan, self.claim.folder
        folder.remove(names.LABELS)
        bounds = self.write_table(names.OBJECTS)
        self._hand_down(bounds)
        shards = plan.tiling.groups
        chunk = chunk_for(shards.cell, plan.tiling.blocks.cell[-1])
        labels = SparseZarr(folder, names.LABELS, shards, chunk, "uint32" if self.objects < 2**32 else "uint64")
        calls = [(self.merge, node, self.parent.get(node), bounds, self.claim, labels) for node in self.leaves]
        self.pool.map(tasks.write_labels, calls, doing="writing the labels")
        image = self.pool.session.image
        ladder = rungs(labels, image, plan.bound.level_index)
        write_levels(self.pool, self.claim, ladder, self._groups)
        for rung in ladder:
            rung.array.create_array(image.axes)
        labels.create_group(image, [rung.level for rung in ladder])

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
        bounds: Ints = np.append(sample[:: max(PART_ROWS // tasks.SAMPLE_EVERY, 1)], np.iinfo(np.int64).max)
        calls = []
        for part, (lo, hi) in enumerate(itertools.pairwise(bounds)):
            inside = [nodes[i] for i in np.flatnonzero((lasts >= lo) & (firsts < hi))]
            calls.append((self.merge, self.claim, name, part, bounds, inside, int(counts[lasts < lo].sum())))
        self.crowding = max(
            sum(self.pool.map(tasks.number, calls, doing="writing the table")) / max(self.objects, 1), 1.0
        )
        return bounds

    def _hand_down(self, bounds: Ints | None) -> None:
        for tier in reversed(self.tiers):
            calls = [(self.merge, node, self.parent.get(node), bounds, children) for node, children in tier.items()]
            self.pool.map(tasks.hand_down, calls)


def _bundles(scanned: Scanned) -> list[list[int]]:
    tiling = scanned.plan.tiling
    limits = np.array([LEAF_RUNS, LEAF_VOXELS // math.prod(tiling.blocks.cell), LEAF_GROUPS])
    bundles: list[list[int]] = []
    load = limits
    for group in tiling.groups.z_order(np.fromiter(scanned.found, np.int64)).tolist():
        size = np.array([scanned.found[group].runs, scanned.found[group].blocks, 1])
        if (load + size > limits).any():
            bundles.append([])
            load = limits * 0
        bundles[-1].append(group)
        load = load + size
    return bundles


def _inputs(scanned: Scanned, bundle: list[int], leaf_of: dict[int, int]) -> tuple[list[str], Ints, BlockSet]:
    groups = scanned.plan.tiling.groups
    lo, hi = groups.bounds(np.array(bundle))
    near = groups.touched(lo - 1, hi + 1).tolist()
    records = sorted({record for group in bundle for record in scanned.found[group].records})
    leaves = np.array([(group, leaf_of[group]) for group in near if group in leaf_of])
    if scanned.plan.bound.finds_boxes:
        return records, leaves, scanned.apart_from.only(bundle)
    return records, leaves, scanned.examined.only(near if scanned.plan.is_gate else ())
