"""The nodes of the merge tree, and the files through which they talk, so that a lost worker costs one task."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cascade_dask.engine.journal import Journal
from cascade_dask.engine.layout import StagePlan
from cascade_dask.image import Array

PAGE_ROWS = 2**13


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
        return self.first << 8 | self.height


@dataclass(frozen=True)
class Merge:
    """What all tasks of a tree share. `records` holds the stage's runs, and `work` the nodes' files."""

    plan: StagePlan
    records: Journal
    work: Journal

    def save(self, name: str, arrays: Mapping[str, Array]) -> None:
        self.work.folder.write_arrays(self.work.path(f"{name}.npz"), arrays)

    def open(self, name: str) -> AbstractContextManager[Mapping[str, Array]]:
        return self.work.folder.arrays(self.work.path(f"{name}.npz"))

    def load(self, name: str, *keys: str) -> list[Array]:
        with self.open(name) as file:
            return [file[key] for key in keys]


def paged(key: str, rows: Array) -> dict[str, Array]:
    """`rows` as arrays to save, such that `read_rows` can load a few of them without the rest."""
    firsts = range(0, len(rows) + 1, PAGE_ROWS)
    return {f"{key}.{page}": rows[first : first + PAGE_ROWS] for page, first in enumerate(firsts)}


def read_rows(file: Mapping[str, Array], key: str, lo: int, hi: int) -> Array:
    pages = range(lo // PAGE_ROWS, hi // PAGE_ROWS + 1)
    return np.concatenate(
        [file[f"{key}.{page}"][max(lo - page * PAGE_ROWS, 0) : hi - page * PAGE_ROWS] for page in pages]
    )
