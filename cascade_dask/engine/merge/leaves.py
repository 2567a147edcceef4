"""The leaves of the merge tree: bundles of neighbouring groups, or for a crowded group, shares of its cells."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cascade_dask.engine.stage_scan import StageScan
from cascade_dask.geometry import Grid, Ints
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.image import Array
from cascade_dask.results.sparse_zarr import chunk_for

NO_LEAF = -1


class LeafLoad(NamedTuple):
    """What a leaf holds, or the most that it may: its rows of fragments, and its blocks and groups that have any."""

    rows: int
    blocks: int
    groups: int


@dataclass(frozen=True)
class LeafMap:
    """Which leaf has each cell of some groups. `ids` are those groups, sorted.

    A group that `is_cut` has a leaf for every `cells_per_leaf` of its cells, in raster order from its `first_leaf`.
    """

    groups: Grid
    cells: Grid
    cells_per_leaf: int
    ids: Ints
    first_leaf: Ints
    is_cut: Array

    def leaves(self, cell_ids: Ints) -> Ints:
        """The leaf of each cell, or `NO_LEAF` if its group has no foreground."""
        distinct, inverse = np.unique(cell_ids, return_inverse=True)
        corner = self.cells.bounds(distinct)[0]
        group = self.groups.ids(corner // self.groups.cell)
        lo, hi = self.groups.bounds(group)
        index = (corner - lo) // self.cells.cell
        shape = -((lo - hi) // self.cells.cell)
        place = np.zeros(len(distinct), np.int64)
        for axis in range(index.shape[1]):
            place = place * shape[:, axis] + index[:, axis]
        row = np.minimum(np.searchsorted(self.ids, group), len(self.ids) - 1)
        leaf = self.first_leaf[row] + np.where(self.is_cut[row], place // self.cells_per_leaf, 0)
        return np.asarray(np.where(self.ids[row] == group, leaf, NO_LEAF)[inverse])


class LeafInput(NamedTuple):
    """What a leaf reads: the fragments of `records` in the boxes from `lo` up to `hi`, which lie in its `groups`.

    Attributes:
        near: The leaves of those groups and of their neighbours.
        examined: At a gate, the blocks of those groups and of their neighbours that the stage has run.
        audited: In an audit, the blocks of its groups that the audited run examined.
    """

    records: list[str]
    groups: Ints
    lo: Ints
    hi: Ints
    near: LeafMap
    examined: BlockSet
    audited: BlockSet


@dataclass(frozen=True)
class Leaves:
    """The leaves of a scanned stage. They depend only on its foreground.

    Attributes:
        bundles: Each leaf's groups.
        cut_groups: The groups that are too crowded for one leaf.
        cells: A grid that divides groups and cuts no fragment. If no group is cut, its cells are the groups.
        cells_per_leaf: How many cells of a cut group a leaf takes.
        first_leaf: The first leaf of each group that has foreground.
    """

    scan: StageScan
    bundles: list[list[int]]
    cut_groups: set[int]
    cells: Grid
    cells_per_leaf: int
    first_leaf: dict[int, int]

    def input(self, leaf: int) -> LeafInput:
        scan, bundle = self.scan, self.bundles[leaf]
        groups = scan.stage_plan.tiling.groups
        lo, hi = groups.bounds(np.array(bundle))
        around = groups.touched(lo - 1, hi + 1).tolist()
        known = [group for group in around if group in self.first_leaf]
        first_leaf = np.array([self.first_leaf[group] for group in known])
        is_cut = np.array([group in self.cut_groups for group in known])
        near = LeafMap(groups, self.cells, self.cells_per_leaf, np.array(known), first_leaf, is_cut)
        if bundle[0] in self.cut_groups:
            cells = self.cells.touched(lo, hi)
            lo, hi = self.cells.bounds(cells[near.leaves(cells) == leaf])
        records = sorted({record for group in bundle for record in scan.found[group].records})
        examined = scan.examined.only(around if scan.stage_plan.is_gate else ())
        return LeafInput(records, np.array(bundle), lo, hi, near, examined, scan.apart_from.only(bundle))


def choose_leaves(scan: StageScan, limit: LeafLoad) -> Leaves:
    """Bundle the groups that have foreground, along a Morton curve, into leaves that are within `limit`."""
    tiling = scan.stage_plan.tiling
    cut_groups = set()
    if not scan.stage_plan.stage.object_kind.needs_whole_groups:
        cut_groups = {group for group, found in scan.found.items() if found.fragments > limit.rows}
    leaf_voxels = 2 * limit.rows  # Without labels, at most every other voxel begins a run.
    cell = chunk_for(tiling.groups.cell, tiling.blocks.cell[-1], leaf_voxels) if cut_groups else tiling.groups.cell
    cells_per_leaf = max(leaf_voxels // math.prod(cell), 1)
    bundles: list[list[int]] = []
    first_leaf = {}
    room = np.zeros_like(limit)
    for group in tiling.groups.z_order(np.fromiter(scan.found, np.int64)).tolist():
        if group in cut_groups:
            first_leaf[group] = len(bundles)
            bundles += [[group] for _ in range(0, tiling.groups.box(group).cells(cell).size, cells_per_leaf)]
            room = np.zeros_like(limit)
            continue
        load = np.array(LeafLoad(scan.found[group].fragments, scan.found[group].blocks, groups=1))
        if (load > room).any():
            bundles.append([])
            room = np.array(limit)
        first_leaf[group] = len(bundles) - 1
        bundles[-1].append(group)
        room = room - load
    return Leaves(scan, bundles, cut_groups, Grid(tiling.groups.extent, cell), cells_per_leaf, first_leaf)
