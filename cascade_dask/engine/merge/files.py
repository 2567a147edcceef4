"""The nodes of the merge tree, and the files through which they talk, so that a lost worker costs one task."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cascade_dask.engine.journal import Journal
from cascade_dask.engine.layout import StagePlan
from cascade_dask.geometry import Ints
from cascade_dask.image import Array
from cascade_dask.objects import Fragments, Pieces
from cascade_dask.objects.pieces import FLAGS

PAGE_ROWS = 2**13
SAMPLE_EVERY = 2**10
"""The driver learns the key of one in so many objects, from which it chooses where the table's parts begin."""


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
        """An integer that no other node of the tree has. Heights are below 256."""
        return self.first << 8 | self.height


class NodeResult(NamedTuple):
    """What the driver learns of a node.

    Attributes:
        objects: How many objects it closed and kept.
        keys: A regular sample of their keys, with the first and the last.
        border_rows: How many rows it passes up to its parent.
        touches: For a leaf, the other leaves that its fragments reach.
    """

    objects: int
    keys: Ints
    border_rows: int = 0
    touches: tuple[int, ...] = ()


@dataclass(frozen=True)
class Merge:
    """What all tasks of a tree share. `records` holds the stage's fragments, and `work` the nodes' files."""

    stage_plan: StagePlan
    records: Journal
    work: Journal

    def save(self, name: str, arrays: Mapping[str, Array]) -> None:
        self.work.folder.write_arrays(self.work.path(f"{name}.npz"), arrays)

    def open(self, name: str) -> AbstractContextManager[Mapping[str, Array]]:
        return self.work.folder.arrays(self.work.path(f"{name}.npz"))

    def load(self, name: str, key: str) -> Array:
        with self.open(name) as file:
            return file[key]

    def load_fragments(self, name: str, prefix: str) -> Fragments:
        with self.open(name) as file:
            return self.stage_plan.stage.object_kind.fragment_type.from_arrays(file, prefix)

    def save_node(self, node: Node, objects: Pieces, is_kept: Array, arrays: Mapping[str, Array]) -> NodeResult:
        """Write a node's file: `arrays`, and in raster order the whole `objects` that it keeps."""
        kept = np.flatnonzero(is_kept)
        closed = objects.without(FLAGS).take(kept)
        order = closed.raster_order()
        closed = closed.take(order)
        keys = closed.key
        index = {"kept": kept[order], "keys": keys, "page_keys": keys[::PAGE_ROWS], "count": np.array(len(kept))}
        self.save(node.name, {**arrays, **index, **paged("closed", closed.packed())})
        return NodeResult(len(kept), np.concatenate([keys[::SAMPLE_EVERY], keys[-1:]]))

    def closed_rows(self, node: Node, lo: int, hi: int) -> Pieces:
        """The objects that a node kept, from row `lo` up to `hi`."""
        with self.open(node.name) as file:
            return Pieces.unpacked(read_rows(file, "closed", lo, hi))

    def closed_between(self, node: Node, first_key: int, stop_key: int) -> tuple[int, Pieces]:
        """How many of a node's objects lie before `first_key`, and those from there up to `stop_key`."""
        with self.open(node.name) as file:
            first_page, stop_page = np.searchsorted(file["page_keys"], [first_key, stop_key]).tolist()
            skipped = max(first_page - 1, 0) * PAGE_ROWS
            rows = read_rows(file, "closed", skipped, min(stop_page * PAGE_ROWS, int(file["count"])))
        lo, hi = np.searchsorted(rows["key"], [first_key, stop_key]).tolist()
        return skipped + lo, Pieces.unpacked(rows[lo:hi].copy())


def paged(key: str, rows: Array) -> dict[str, Array]:
    """`rows` as arrays to save, such that `read_rows` can load a few of them without the rest."""
    firsts = range(0, len(rows) + 1, PAGE_ROWS)
    return {f"{key}.{page}": rows[first : first + PAGE_ROWS] for page, first in enumerate(firsts)}


def read_rows(file: Mapping[str, Array], key: str, lo: int, hi: int) -> Array:
    """The rows from `lo` up to `hi` of an array that was saved by `paged`."""
    pages = range(lo // PAGE_ROWS, hi // PAGE_ROWS + 1)
    return np.concatenate(
        [file[f"{key}.{page}"][max(lo - page * PAGE_ROWS, 0) : hi - page * PAGE_ROWS] for page in pages]
    )
