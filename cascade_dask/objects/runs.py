"""Foreground as runs of voxels along the last axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from cascade_dask.geometry import Ints, Shape, expand
from cascade_dask.objects.raster import Raster

PART_VALUES = 2**20
"""A block is encoded this many values at a time, which bounds the working memory whatever its size."""


class Runs(NamedTuple):
    """Keys from `start` up to `stop`. `sums` has a row a run: its total score, then each channel's total.

    Runs that may later be cut also keep their `values`: the same columns, with a row for each voxel in turn, in the
    image's and the scores' common type. Other runs have no columns there.
    """

    start: Ints
    stop: Ints
    sums: NDArray[np.float64]
    values: NDArray[Any] = np.empty((0, 0), bool)

    @classmethod
    def join(cls, parts: Sequence[Runs], columns: int) -> Runs:
        """All of `parts`, in raster order."""
        empty = cls(np.empty(0, np.int64), np.empty(0, np.int64), np.empty((0, columns)))
        parts = [part for part in parts if len(part.start)] or [empty]
        runs = cls(*map(np.concatenate, zip(*parts, strict=True)))
        return runs.take(np.argsort(runs.start, kind="stable"))

    @property
    def lengths(self) -> Ints:
        return self.stop - self.start

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self)

    def take(self, which: Any) -> Runs:
        values = self.values
        if values.size:
            lengths = self.lengths
            values = values[spanned((np.cumsum(lengths) - lengths)[which], lengths[which])]
        return Runs(self.start[which], self.stop[which], self.sums[which], values)


def longest_run(parts: Sequence[Runs]) -> tuple[int, int]:
    """The start and stop of the longest run in `parts`, which are each in raster order; of equals, the first."""
    rows = [(part, part.lengths.argmax()) for part in parts if len(part.start)]
    spans = sorted((int(part.start[row]), int(part.stop[row])) for part, row in rows)
    return max(spans, key=lambda span: span[1] - span[0], default=(0, 0))


def spanned(firsts: Ints, lengths: Ints) -> Ints:
    """Every integer of the spans that begin at `firsts`, span by span."""
    owner, rank = expand(lengths)
    return np.asarray(firsts[owner] + rank)


def encode(
    mask: NDArray[np.bool_], values: Sequence[NDArray[Any]], corner: Shape, raster: Raster, keep_values: bool = False
) -> list[Runs]:
    """The runs of a block whose first voxel is at `corner`, in parts. `values` have the shape of `mask`."""
    width = mask.shape[-1]
    rows = np.flatnonzero(mask.reshape(-1, width).any(axis=1))
    rows_per_part = max(PART_VALUES // (width * len(values)), 1)
    parts = []
    for first in range(0, len(rows), rows_per_part):
        where = np.unravel_index(rows[first : first + rows_per_part], mask.shape[:-1] or (1,))
        inside = np.atleast_2d(mask)[where]
        padded = np.zeros((len(inside), width + 2), bool)
        padded[:, 1:-1] = inside
        flat = padded.ravel()
        edges = np.flatnonzero(flat[1:] != flat[:-1])
        row, x = np.divmod(edges[::2], width + 2)
        lengths = edges[1::2] - edges[::2]
        start = x + int(raster.keys(np.array(corner)))
        for index, stride in zip(where[: mask.ndim - 1], raster.strides[-mask.ndim :], strict=False):
            start += index[row] * stride
        firsts = np.cumsum(lengths) - lengths
        columns = [np.atleast_2d(array)[where][inside] for array in values]
        sums = np.stack([np.add.reduceat(column, firsts, dtype=np.float64) for column in columns], axis=1)
        runs = Runs(start, start + lengths, sums)
        parts.append(runs._replace(values=np.stack(columns, axis=1)) if keep_values else runs)
    return parts


def paint(offsets: Ints, lengths: Ints, values: NDArray[Any], size: int, dtype: DTypeLike) -> NDArray[Any]:
    """A flat array of `size` zeros, with `values` on sorted runs."""
    edges = np.empty(2 * len(offsets) + 2, np.int64)
    edges[0], edges[1:-1:2], edges[2:-1:2], edges[-1] = 0, offsets, offsets + lengths, size
    colours = np.zeros(len(edges) - 1, dtype)
    colours[1::2] = values
    return np.repeat(colours, np.diff(edges))
