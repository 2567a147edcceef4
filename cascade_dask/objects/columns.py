"""Tables of NumPy columns that are known by name."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np

from cascade_dask.geometry import Ints
from cascade_dask.image import Array


class Table:
    """Named arrays with the same number of rows. A column may have several values a row, such as one an axis."""

    def __init__(self, columns: Mapping[str, Array]) -> None:
        self.columns = dict(columns)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """The rows of one or more tables, in turn. Tables without rows need not have the others' columns."""
        parts = [part for part in parts if len(part)] or parts[:1]
        return cls({name: np.concatenate([part[name] for part in parts]) for name in parts[0].columns})

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], prefix: str) -> Self:
        """The table that `as_arrays` gave under `prefix`. Other arrays are not read."""
        return cls({name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)})

    @classmethod
    def unpacked(cls, rows: Array) -> Self:
        """The table of a structured array."""
        return cls({name: rows[name] for name in rows.dtype.names or ()})

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, name: str) -> Array:
        return self.columns[name]

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())

    def take(self, rows: Any) -> Self:
        """Some rows, chosen by indices or by a boolean array."""
        if not isinstance(rows, np.ndarray):
            return type(self)({name: column[rows] for name, column in self.columns.items()})
        # For columns of several values, this is several times as fast as indexing.
        indices = np.flatnonzero(rows) if rows.dtype == bool else rows
        return type(self)({name: _taken(column, indices) for name, column in self.columns.items()})

    def with_columns(self, **columns: Array) -> Self:
        """This table with columns added or replaced."""
        return type(self)(self.columns | columns)

    def without(self, names: Collection[str]) -> Self:
        """This table without any of these columns."""
        return type(self)({name: column for name, column in self.columns.items() if name not in names})

    def as_arrays(self, prefix: str) -> dict[str, Array]:
        """The columns under names that begin with `prefix`, to be saved in one file with other arrays."""
        return {prefix + name: column for name, column in self.columns.items()}

    def packed(self) -> Array:
        """The table as one structured array."""
        fields = [(name, column.dtype, column.shape[1:]) for name, column in self.columns.items()]
        rows = np.empty(len(self), np.dtype(fields, align=True))
        for name, column in self.columns.items():
            rows[name] = column
        return rows


def _taken(column: Array, indices: Ints) -> Array:
    # `take` would first copy all of a column that is not contiguous, such as a field of packed rows.
    return column.take(indices, axis=0) if column.flags.c_contiguous else column[indices]


class Fragments(Table):
    """Parts of objects as blocks find them, a row each. The journal holds these.

    The column `start` is the raster key of a voxel of the fragment, and says which block and group it belongs to.
    There is also a column for each measure, and any others that the kind of object needs.
    """

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The rows of one or more tables, in the order of `start`."""
        return cls.concatenate(parts).in_raster_order()

    def in_raster_order(self) -> Self:
        return self.take(np.argsort(self.start, kind="stable"))

    def __len__(self) -> int:
        return len(self.start)

    @property
    def start(self) -> Ints:
        return self["start"]

    @property
    def amounts(self) -> Ints:
        """How much foreground each row stands for, by which blocks are compared."""
        return np.ones(len(self), np.int64)

    @property
    def costs(self) -> Ints | None:
        """How many rows each one counts as toward a task's memory, or None if each counts as one."""
        return None

    @property
    def width(self) -> int:
        """How many numbers a row holds besides its position."""
        return sum(math.prod(column.shape[1:]) for column in self.without(("start", "stop")).columns.values())

    def geometry(self, measures: Collection[str]) -> Self:
        """The columns that say where the fragments lie and which belong together: all but these `measures`."""
        return self.without(measures)
