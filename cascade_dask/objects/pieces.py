"""Measurements of parts of objects, which add up to those of whole ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cascade_dask.geometry import Ints
from cascade_dask.objects.raster import Raster
from cascade_dask.objects.runs import Runs


class Pieces(NamedTuple):
    """A row a piece, in voxels of its level.

    `key` is that of its first voxel. `sums` are as in `Runs`, and `moments` are the sums of its coordinates.
    `lo` and `hi` are its box. A mark on any part of an object is a mark on the whole.
    """

    key: Ints
    voxels: Ints
    sums: NDArray[np.float64]
    moments: NDArray[np.float64]
    lo: Ints
    hi: Ints
    marked: NDArray[np.bool_]

    @classmethod
    def of(cls, runs: Runs, raster: Raster) -> Pieces:
        lo, hi = raster.bounds(runs.start, runs.stop)
        voxels = runs.stop - runs.start
        moments = (lo + hi - 1) * (voxels[:, None] / 2)
        return cls(runs.start, voxels, runs.sums, moments, lo, hi, np.zeros(len(voxels), bool))

    @classmethod
    def join(cls, parts: Sequence[Pieces]) -> Pieces:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @classmethod
    def unpacked(cls, rows: NDArray[Any]) -> Pieces:
        return cls(*(rows[field] for field in cls._fields))

    def packed(self) -> NDArray[Any]:
        """As one structured array."""
        fields = self._asdict().items()
        rows = np.empty(len(self.key), np.dtype([(name, c.dtype, c.shape[1:]) for name, c in fields], align=True))
        for name, column in fields:
            rows[name] = column
        return rows

    def take(self, which: Any) -> Pieces:
        return Pieces(*(column[which] for column in self))

    def order(self) -> Ints:
        """Raster order. Only boxes can share a first voxel, and then their last voxel and their score decide."""
        order = np.argsort(self.key)
        if np.diff(self.key[order]).all():
            return order
        return np.lexsort((self.sums[:, 0], *self.hi.T[::-1], self.key))

    def combine(self, labels: Ints) -> Pieces:
        """One row for each label, in order. Every label from 0 to the greatest must occur."""
        order = np.argsort(labels, kind="stable")
        firsts = np.flatnonzero(np.diff(labels[order], prepend=-1))
        folds = (np.minimum, np.add, np.add, np.add, np.minimum, np.maximum, np.logical_or)
        return Pieces(*(fold.reduceat(column[order], firsts) for fold, column in zip(folds, self, strict=True)))
