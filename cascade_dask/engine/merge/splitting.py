"""The tasks that split a tree's components.

Once the tree has closed them, the components are put in batches. Each leaf deals its runs out to their batches, and a
batch then has whole components. It acts as a node whose objects are the parts, and whose children are those leaves.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cascade_dask.engine.merge.files import Merge, Node, read_rows
from cascade_dask.engine.merge.joining import Closed, leaf_runs, save_node
from cascade_dask.engine.merge.leaves import LeafInput
from cascade_dask.engine.merge.numbering import Leaf, input_ids
from cascade_dask.engine.restriction import wanted
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box, Ints, by_value
from cascade_dask.image import Array
from cascade_dask.objects import Pieces, Runs
from cascade_dask.objects.raster import stretches
from cascade_dask.objects.runs import spanned

MAX_VOXELS = 45_000_000
RUN_VOXELS = 8
"""The most that one component may have, with each of its runs counted as so many voxels more.

A voxel takes up to 14 bytes, which leaves a third of a worker's 1 GB for the program itself.
"""

_BATCH_HEIGHT = 255  # No node of a tree is so high, so names and numbers stay distinct.


class Batch(NamedTuple):
    """The components that `closer` kept, from row `lo` up to `hi`."""

    serial: int
    closer: Node
    lo: int
    hi: int

    @property
    def node(self) -> Node:
        return Node(_BATCH_HEIGHT, self.serial, self.serial + 1)


def batch_rows(merge: Merge, node: Node, voxels: int) -> list[int]:
    """The rows at which batches of a node's components begin. A batch has about so many `voxels`, or one component."""
    with merge.open(node.name) as file:
        found = Pieces.unpacked(read_rows(file, "closed", 0, int(file["count"])))
    largest = found.voxels.argmax()
    if found.voxels[largest] > MAX_VOXELS:
        raise _too_large(merge, found.take([largest]), f"{found.voxels[largest]:,} voxels")
    is_large = found.voxels > voxels
    begins = np.diff(np.cumsum(found.voxels) // voxels, prepend=-1) != 0
    begins[1:] |= is_large[:-1]
    return list(np.flatnonzero(begins).tolist())


def _too_large(merge: Merge, component: Pieces, size: str) -> InputError:
    bound = merge.plan.stage
    where = Box.between(component.lo[0], component.hi[0]).describe(merge.plan.image.axes)
    return InputError(
        f"stage {bound.index}: the component in {where} of its level has {size}. split takes at most {MAX_VOXELS:,} "
        f"voxels, counting {RUN_VOXELS} more for each run of them along {merge.plan.image.axes[-1]}. "
        "Raise the threshold until the objects no longer all touch, use a coarser level, or leave split out."
    )


def deal(merge: Merge, leaf: Leaf, given: LeafInput, first_id: int, batch_ids: Ints) -> list[int]:
    """Write a leaf's share of each batch, and give those batches. `batch_ids` has the first id of each."""
    runs = leaf_runs(merge, leaf.node, given)
    ids = input_ids(merge, leaf.node, leaf.parent, first_id)
    batch = np.searchsorted(batch_ids, ids, "right") - 1
    firsts = np.cumsum(runs.lengths) - runs.lengths
    arrays: dict[str, Array] = {}
    batches = []
    for index, rows in by_value(batch):
        if index >= 0:
            start, stop = runs.start[rows], runs.stop[rows]
            values = runs.values[spanned(firsts[rows], stop - start)]
            component = (ids[rows] - batch_ids[index]).astype(np.int32)
            share = {"start": start, "stop": stop, "component": component, "values": values}
            arrays |= {f"{index}.{key}": array for key, array in share.items()}
            batches.append(index)
    merge.save(f"shares-{leaf.node.name}", arrays)
    return batches


class _Gathered:
    """A batch's components, one after another in a map that has a place for each voxel.

    `start` and `stop` are their runs in that order, no two end to end, and `firsts` has each run's first place.
    """

    def __init__(self, merge: Merge, batch: Batch, leaves: list[Node]) -> None:
        self.merge, self.batch = merge, batch
        with merge.open(batch.closer.name) as file:
            self.components = Pieces.unpacked(read_rows(file, "closed", batch.lo, batch.hi))
        parts, count = [], 0
        for leaf in leaves:
            parts.append(_end_to_end(*self.share(leaf, "start", "stop", "component")))
            count += len(parts[-1][0])
            # A run that leaves have cut still counts more than once, so this only stops what could not be held.
            if count * RUN_VOXELS > 2 * MAX_VOXELS:
                self._check_size(count)
        start, stop, component = map(np.concatenate, zip(*parts, strict=True))
        del parts
        order = np.lexsort((start, component))
        self.start, self.stop, _ = _end_to_end(start[order], stop[order], component[order])
        del start, stop, component, order
        self._check_size(len(self.start))
        self.firsts = np.append(0, np.cumsum(self.stop - self.start))
        self._by_key = np.argsort(self.stop, kind="stable")

    def _check_size(self, runs: int) -> None:
        """A component that is anywhere near the limit has a batch to itself."""
        voxels = int(self.components.voxels.sum())
        if voxels + RUN_VOXELS * runs > MAX_VOXELS:
            raise _too_large(self.merge, self.components, f"{voxels:,} voxels in {runs:,} runs or more")

    def share(self, leaf: Node, *keys: str) -> list[Array]:
        return self.merge.load(f"shares-{leaf.name}", *(f"{self.batch.serial}.{key}" for key in keys))

    def places(self, start: Ints, stop: Ints) -> Ints:
        """The places of the voxels of some runs."""
        run = self._by_key[np.searchsorted(self.stop, start, "right", self._by_key)]
        return spanned(self.firsts[run] + start - self.start[run], stop - start)


def _end_to_end(start: Ints, stop: Ints, component: Array) -> tuple[Ints, Ints, Array]:
    """Runs with their component, with those that follow each other end to end joined."""
    begins, ends = stretches(start, stop)
    return start[begins], stop[ends], component[begins]


def split_batch(merge: Merge, batch: Batch, leaves: list[Node]) -> Closed:
    """`leaves` are those with a share of the batch."""
    bound = merge.plan.stage
    gathered = _Gathered(merge, batch, leaves)
    begins, part_from = _divide(gathered, leaves)
    arrays: dict[str, Array] = {}
    labels, pieces, piece_labels = [], [], []
    for leaf in leaves:
        start, stop, values = gathered.share(leaf, "start", "stop", "values")
        part = part_from[np.searchsorted(begins, gathered.places(start, stop), "right") - 1]
        runs, label = _cut(start, stop, values, part)
        present, inverse = np.unique(label, return_inverse=True)
        found = Pieces.of(runs, bound.raster)
        found.marked[:] = wanted(merge.plan, found.lo, found.hi)
        pieces.append(found.combine(inverse))
        piece_labels.append(present)
        labels.append(label)
        arrays |= {f"{leaf.name}.start": runs.start, f"{leaf.name}.stop": runs.stop}
    del gathered
    present, inverse = np.unique(np.concatenate(piece_labels), return_inverse=True)
    parts = Pieces.join(pieces).combine(inverse)
    arrays["label"] = np.searchsorted(present, np.concatenate(labels))
    arrays["firsts"] = np.cumsum([0, *map(len, labels)])
    arrays["opened"] = np.empty(0, np.int64)
    return save_node(merge, batch.node, parts, (parts.voxels >= bound.min_size) & parts.marked, arrays)


def _divide(gathered: _Gathered, leaves: list[Node]) -> tuple[Ints, Ints]:
    """The sorted places of the batch's map at which a part begins or goes on, and a number for that part."""
    from cascade_dask.objects.solid import Solid
    from cascade_dask.objects.split import Splitter

    bound, found = gathered.merge.plan.stage, gathered.components
    assert bound.split is not None
    splitter = Splitter(bound.raster, bound.split)
    scores = np.empty(found.voxels.sum(), np.float32)
    for leaf in leaves:
        start, stop, values = gathered.share(leaf, "start", "stop", "values")
        scores[gathered.places(start, stop)] = values[:, 0]
    first_place = np.append(0, np.cumsum(found.voxels))
    first_run = np.searchsorted(gathered.firsts, first_place)
    extents = found.hi - found.lo
    has_room = splitter.has_room(extents)
    # A component has fewer parts than voxels, so numbers that count from its first place are its own.
    begins = [first_place[:-1][~has_room]]
    parts = [begins[0]]
    for row in np.flatnonzero(has_room).tolist():
        runs = slice(first_run[row], first_run[row + 1])
        solid = Solid.of(gathered.start[runs], gathered.stop[runs])
        places, part = splitter.parts(solid, extents[row], scores[first_place[row] : first_place[row + 1]])
        begins.append(first_place[row] + places)
        parts.append(first_place[row] + part)
    order = np.argsort(np.concatenate(begins), kind="stable")
    return np.concatenate(begins)[order], np.concatenate(parts)[order]


def _cut(start: Ints, stop: Ints, values: Array, part: Ints) -> tuple[Runs, Ints]:
    """Runs cut wherever the `part` of their voxels changes, and the part of each."""
    lengths = stop - start
    is_first = np.append(True, part[1:] != part[:-1])
    is_first[np.cumsum(lengths) - lengths] = True
    firsts = np.flatnonzero(is_first)
    start = spanned(start, lengths)[firsts]
    sums = np.stack([np.add.reduceat(column, firsts, dtype=np.float64) for column in values.T], axis=1)
    return Runs(start, start + np.diff(firsts, append=len(part)), sums), part[firsts]
