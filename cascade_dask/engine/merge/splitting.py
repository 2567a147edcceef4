"""The tasks that divide a tree's objects, for a kind of object that `divides`.

Once the tree has closed them, the objects are put in batches. Each leaf shares its runs out among their batches, and a
batch then has whole objects. It acts as a node whose objects are the parts, and whose children are those leaves.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cascade_dask.engine.merge.files import Merge, Node, NodeResult
from cascade_dask.engine.merge.joining import leaf_fragments
from cascade_dask.engine.merge.leaves import LeafInput
from cascade_dask.engine.merge.numbering import CountFrom, Leaf, input_ids
from cascade_dask.engine.restriction import wanted
from cascade_dask.errors import InputError
from cascade_dask.executor.allocator import release_memory
from cascade_dask.geometry import Box, Ints, by_value
from cascade_dask.image import Array
from cascade_dask.objects import Pieces, Runs
from cascade_dask.objects.measures import SCORE
from cascade_dask.objects.pieces import IS_WANTED
from cascade_dask.objects.raster import stretches
from cascade_dask.objects.runs import PER_VOXEL, measured_runs, spanned

MAX_VOXELS = 45_000_000
"""The most that one component may have.

A voxel takes up to 14 bytes, which leaves a third of a worker's 1 GB for the program itself.
"""
RUN_VOXELS = 8
"""Toward that limit, each run counts as so many voxels more."""

_MANY_RUNS = 2**20
_BATCH_HEIGHT = 255  # No node of a tree is so high, so names and numbers stay distinct.


class Batch(NamedTuple):
    """The objects that the node `closed_by` kept, from row `lo` up to `hi`."""

    serial: int
    closed_by: Node
    lo: int
    hi: int

    @property
    def node(self) -> Node:
        return Node(_BATCH_HEIGHT, self.serial, self.serial + 1)


def batch_rows(merge: Merge, node: Node, count: int, voxels: int) -> list[int]:
    """The rows at which batches of a node's `count` objects begin. Each has about `voxels`, or one object."""
    objects = merge.closed_rows(node, 0, count)
    largest = objects.voxels.argmax()
    if objects.voxels[largest] > MAX_VOXELS:
        raise _too_large(merge, objects.take([largest]), f"{objects.voxels[largest]:,} voxels")
    is_large = objects.voxels > voxels
    begins = np.diff(np.cumsum(objects.voxels) // voxels, prepend=-1) != 0
    begins[1:] |= is_large[:-1]
    return list(np.flatnonzero(begins).tolist())


def share_out(merge: Merge, leaf: Leaf, given: LeafInput, ids: CountFrom, batch_ids: Ints) -> list[int]:
    """Write a leaf's share of each batch, and give those batches. `batch_ids` has the first id of each.

    In a share, a run's label is the row of its object in the batch.
    """
    measures = [measure.name for measure in merge.stage_plan.stage.object_kind.measures]
    object_ids = input_ids(merge, leaf.node, leaf.parent, ids)
    batch = np.searchsorted(batch_ids, object_ids, "right") - 1
    runs = leaf_fragments(merge, leaf.node, given).without(measures)
    arrays: dict[str, Array] = {}
    serials = []
    for serial, rows in by_value(batch):
        # Dropped objects have the id 0, which lies before the first batch.
        if serial >= 0:
            row_in_batch = (object_ids[rows] - batch_ids[serial]).astype(np.int32)
            arrays |= runs.take(rows).with_columns(label=row_in_batch).as_arrays(f"{serial}.")
            serials.append(serial)
    merge.save(f"shares-{leaf.node.name}", arrays)
    return serials


def divide_batch(merge: Merge, batch: Batch, leaves: list[Node]) -> NodeResult:
    """Divide a batch's objects and measure the parts. `leaves` are those with a share of it."""
    stage = merge.stage_plan.stage
    measures = stage.object_kind.measures
    objects = merge.closed_rows(batch.closed_by, batch.lo, batch.hi)
    gathered = _gather(merge, batch, leaves, objects)
    run_count = len(gathered.start)
    _release_after(run_count)
    changes, part_after = _divide(merge, batch, leaves, objects, gathered)
    _release_after(run_count)
    arrays: dict[str, Array] = {}
    run_parts, pieces, piece_parts = [], [], []
    for leaf in leaves:
        share = _share(merge, batch, leaf)
        voxel_part = part_after[np.searchsorted(changes, gathered.places(share), "right") - 1]
        runs = measured_runs(share.start, share.lengths, share.voxel_values, voxel_part, measures)
        parts_here, owners = np.unique(runs["label"], return_inverse=True)
        found = runs.pieces(stage.raster, measures)
        pieces.append(found.flagged(IS_WANTED, wanted(merge.stage_plan, found.lo, found.hi)).combine(owners, measures))
        piece_parts.append(parts_here)
        run_parts.append(runs["label"].astype(np.int32))  # A part's number is below `MAX_VOXELS`.
        arrays |= Runs({"start": runs.start, "stop": runs.stop}).as_arrays(f"{leaf.name}.")
    del gathered
    _release_after(run_count)
    all_parts, owners = np.unique(np.concatenate(piece_parts), return_inverse=True)
    parts = Pieces.concatenate(pieces).combine(owners, measures)
    arrays["owners"] = np.concatenate([np.searchsorted(all_parts, labels).astype(np.int32) for labels in run_parts])
    arrays["firsts"] = np.cumsum([0, *map(len, run_parts)])
    arrays["opened"] = np.empty(0, np.int64)
    result = merge.save_node(batch.node, parts, parts.are_kept(stage.min_size), arrays)
    del arrays, run_parts
    _release_after(run_count)
    return result


def _release_after(runs: int) -> None:
    """The large arrays of one step leave holes in the heap that those of the next do not fit."""
    if runs > _MANY_RUNS:
        release_memory()


@dataclass(frozen=True)
class _BatchRuns:
    """The runs of a batch's objects, one object after another. Each of their voxels has a place, in the same order."""

    start: Ints
    stop: Ints

    @cached_property
    def _first_places(self) -> Ints:
        return np.append(0, np.cumsum(self.stop - self.start))

    @cached_property
    def _raster_order(self) -> Ints:
        return np.argsort(self.stop, kind="stable")

    def places(self, share: Runs) -> Ints:
        """The places of the voxels of a leaf's share."""
        run = self._raster_order[np.searchsorted(self.stop, share.start, "right", self._raster_order)]
        return spanned(self._first_places[run] + share.start - self.start[run], share.lengths)


def _share(merge: Merge, batch: Batch, leaf: Node, columns: Collection[str] | None = None) -> Runs:
    """A leaf's share of a batch, or only some of its `columns`."""
    prefix = f"{batch.serial}."
    with merge.open(f"shares-{leaf.name}") as file:
        if columns is None:
            return Runs.from_arrays(file, prefix)
        return Runs({name: file[prefix + name] for name in columns})


def _gather(merge: Merge, batch: Batch, leaves: list[Node], objects: Pieces) -> _BatchRuns:
    parts = []
    count = 0
    for leaf in leaves:
        parts.append(_joined_end_to_end(_share(merge, batch, leaf, ("start", "stop", "label"))))
        count += len(parts[-1])
        # A run that leaves have cut still counts more than once, so this only stops what could not be held.
        if count * RUN_VOXELS > 2 * MAX_VOXELS:
            _check_size(merge, objects, count)
    runs = Runs.concatenate(parts)
    del parts
    runs = _joined_end_to_end(runs.take(np.lexsort((runs.start, runs["label"]))))
    _check_size(merge, objects, len(runs))
    return _BatchRuns(runs.start, runs.stop)


def _joined_end_to_end(runs: Runs) -> Runs:
    begins, ends = stretches(runs.start, runs.stop, runs.label)
    return Runs({"start": runs.start[begins], "stop": runs.stop[ends], "label": runs["label"][begins]})


def _divide(merge: Merge, batch: Batch, leaves: list[Node], objects: Pieces, runs: _BatchRuns) -> tuple[Ints, Ints]:
    """The sorted places at which the part changes, and a number for the part that follows each."""
    scores = np.empty(objects.voxels.sum(), np.float32)
    for leaf in leaves:
        share = _share(merge, batch, leaf, ("start", "stop", PER_VOXEL + SCORE))
        scores[runs.places(share)] = share.voxel_values[SCORE]
    return merge.stage_plan.stage.object_kind.divide(objects, runs.start, runs.stop, scores)


def _check_size(merge: Merge, objects: Pieces, runs: int) -> None:
    """Raise InputError if a batch is too large. An object that is anywhere near the limit has a batch to itself."""
    voxels = int(objects.voxels.sum())
    if voxels + RUN_VOXELS * runs > MAX_VOXELS:
        raise _too_large(merge, objects, f"{voxels:,} voxels in {runs:,} runs or more")


def _too_large(merge: Merge, component: Pieces, size: str) -> InputError:
    axes = merge.stage_plan.image.axes
    where = Box.between(component.lo[0], component.hi[0]).describe(axes)
    return InputError(
        f"stage {merge.stage_plan.stage.index}: the component in {where} of its level has {size}. split takes at most "
        f"{MAX_VOXELS:,} voxels, counting {RUN_VOXELS} more for each run of them along {axes[-1]}. "
        "Raise the threshold until the objects no longer all touch, use a coarser level, or leave split out."
    )
