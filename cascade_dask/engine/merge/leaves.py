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


class Limits(NamedTuple):
    """The most that a leaf takes."""

    runs: int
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
        index, shape = (corner - lo) // self.cells.cell, -((lo - hi) // self.cells.cell)
        place = np.zeros(len(distinct), np.int64)
        for axis in range(index.shape[1]):
            place = place * shape[:, axis] + index[:, axis]
        row = np.minimum(np.searchsorted(self.ids, group), len(self.ids) - 1)
        leaf = self.first_leaf[row] + np.where(self.is_cut[row], place // self.cells_per_leaf, 0)
        return np.asarray(np.where(self.ids[row] == group, leaf, NO_LEAF)[inverse])


class LeafInput(NamedTuple):
    """What a leaf reads: the runs of `records` in the boxes from `lo` up to `hi`, which lie in its `groups`.

    `near` covers those groups and their neighbours. `examined` holds, of those, a gate's examined blocks, or for
    boxes those that an audit keeps out of.
    """

    records: list[str]
    groups: Ints
    lo: Ints
    hi: Ints
    near: LeafMap
    examined: BlockSet


class Layout:
    """The leaves of a scanned stage. They depend only on its foreground.

    `bundles` has each leaf's groups. Cells divide groups and cut no run; without a crowded group they are the groups.
    """

    def __init__(self, scanned: StageScan, limits: Limits) -> None:
        self.scanned = scanned
        tiling = scanned.plan.tiling
        # A box has one run in a group, whatever cells it meets, so a group of boxes must stay whole.
        can_cut = not scanned.plan.stage.finds_boxes
        self.cut = {group for group, found in scanned.found.items() if can_cut and found.runs > limits.runs}
        voxels = 2 * limits.runs  # At most every other voxel begins a run.
        cell = chunk_for(tiling.groups.cell, tiling.blocks.cell[-1], voxels) if self.cut else tiling.groups.cell
        self.cells = Grid(tiling.groups.extent, cell)
        self._cells_per_leaf = max(voxels // math.prod(cell), 1)
        self.bundles: list[list[int]] = []
        self._first_leaf: dict[int, int] = {}
        self._bundle(np.array(limits))

    def input(self, leaf: int) -> LeafInput:
        scanned, bundle = self.scanned, self.bundles[leaf]
        groups = scanned.plan.tiling.groups
        lo, hi = groups.bounds(np.array(bundle))
        around = groups.touched(lo - 1, hi + 1).tolist()
        known = [group for group in around if group in self._first_leaf]
        first_leaf = np.array([self._first_leaf[group] for group in known])
        is_cut = np.array([group in self.cut for group in known])
        near = LeafMap(groups, self.cells, self._cells_per_leaf, np.array(known), first_leaf, is_cut)
        if bundle[0] in self.cut:
            cells = self.cells.touched(lo, hi)
            lo, hi = self.cells.bounds(cells[near.leaves(cells) == leaf])
        records = sorted({record for group in bundle for record in scanned.found[group].records})
        if scanned.plan.stage.finds_boxes:
            examined = scanned.apart_from.only(bundle)
        else:
            examined = scanned.examined.only(around if scanned.plan.is_gate else ())
        return LeafInput(records, np.array(bundle), lo, hi, near, examined)

    def _bundle(self, limits: Ints) -> None:
        groups, found = self.scanned.plan.tiling.groups, self.scanned.found
        load = limits
        for group in groups.z_order(np.fromiter(found, np.int64)).tolist():
            if group in self.cut:
                self._first_leaf[group] = len(self.bundles)
                cells = groups.box(group).cells(self.cells.cell).size
                self.bundles += [[group] for _ in range(0, cells, self._cells_per_leaf)]
                load = limits
                continue
            size = np.array([found[group].runs, found[group].blocks, 1])
            if (load + size > limits).any():
                self.bundles.append([])
                load = np.zeros_like(limits)
            self._first_leaf[group] = len(self.bundles) - 1
            self.bundles[-1].append(group)
            load = load + size
