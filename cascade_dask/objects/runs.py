"""Foreground as runs of voxels along the last axis."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from cascade_dask.geometry import Ints, Shape, expand
from cascade_dask.image import Array
from cascade_dask.objects.columns import Fragments
from cascade_dask.objects.measures import Measure, measure_spans
from cascade_dask.objects.pieces import Pieces
from cascade_dask.objects.raster import Raster

PART_VALUES = 2**20
"""A block is encoded this many values at a time, which bounds the working memory whatever its size."""

PER_VOXEL = "voxel."
"""The prefix of the columns that have a row for each voxel."""


class Foreground(NamedTuple):
    """The voxels of a block that belong to objects.

    Parameters
    ----------
    mask : numpy.ndarray of bool
        Which voxels are foreground.
    values : mapping of str to numpy.ndarray
        What measures are taken from, by the name of their source. Each has the shape of `mask`, and intensities have
        an axis of channels before that.
    labels : numpy.ndarray of int, optional
        With these, voxels that touch are one object only if their labels are equal. A label must mean the same in
        every block.
    """

    mask: Array
    values: Mapping[str, Array]
    labels: Array | None = None


class Runs(Fragments):
    """Fragments that each cover the raster keys from `start` up to `stop`, within one row of one block.

    If the foreground has labels, each run has one `label`. Runs that may later be cut also keep their voxels' values,
    in columns whose names begin with `PER_VOXEL`. Those have a row for each voxel of each run in turn.
    """

    @property
    def stop(self) -> Ints:
        return self["stop"]

    @property
    def label(self) -> Ints | None:
        return self.columns.get("label")

    @property
    def lengths(self) -> Ints:
        return self.stop - self.start

    @cached_property
    def first_voxels(self) -> Ints:
        """The row of each run's first voxel in the voxels' values."""
        return _firsts(self.lengths)

    @property
    def voxel_values(self) -> dict[str, Array]:
        """The values that are kept for each voxel, by source."""
        return {name.removeprefix(PER_VOXEL): self[name] for name in self._voxel_columns}

    @property
    def amounts(self) -> Ints:
        return self.lengths

    @property
    def costs(self) -> Ints | None:
        return self.lengths if self._voxel_columns else None

    @property
    def _voxel_columns(self) -> list[str]:
        return [name for name in self.columns if name.startswith(PER_VOXEL)]

    def take(self, rows: Any) -> Self:
        per_voxel = self._voxel_columns
        if not per_voxel:
            return super().take(rows)
        voxels = spanned(self.first_voxels[rows], self.lengths[rows])
        return type(self)({name: self[name][voxels if name in per_voxel else rows] for name in self.columns})

    def geometry(self, measures: Collection[str]) -> Self:
        return self.without([*measures, *self._voxel_columns])

    def pieces(self, raster: Raster, measures: Sequence[Measure]) -> Pieces:
        """A piece for each run."""
        lo, hi = raster.bounds(self.start, self.stop)
        measured = {measure.name: self[measure.name] for measure in measures if measure.name in self}
        return Pieces.of_boxes(self.start, lo, hi, self.lengths, measured)


def encode(
    foreground: Foreground, corner: Shape, raster: Raster, measures: Sequence[Measure], keep_values: bool = False
) -> list[Runs]:
    """The runs of a block whose first voxel is at `corner`, in parts that are each in raster order."""
    mask = foreground.mask
    width = mask.shape[-1]
    occupied = np.flatnonzero(mask.reshape(-1, width).any(axis=1))
    values_per_voxel = sum(math.prod(array.shape[: -mask.ndim]) for array in foreground.values.values())
    rows_per_part = max(PART_VALUES // (width * values_per_voxel), 1)
    parts = []
    for first in range(0, len(occupied), rows_per_part):
        rows = np.unravel_index(occupied[first : first + rows_per_part], mask.shape[:-1] or (1,))
        inside = np.atleast_2d(mask)[rows]
        row, x, lengths = _spans_of_true(inside)
        start = x + int(raster.keys(np.array(corner)))
        for index, stride in zip(rows, raster.strides[-mask.ndim : -1], strict=False):
            start += index[row] * stride
        values = {name: _gather(array, mask.ndim, rows, inside) for name, array in foreground.values.items()}
        labels = None if foreground.labels is None else _gather(foreground.labels, mask.ndim, rows, inside)
        runs = measured_runs(start, lengths, values, labels, measures)
        if keep_values:
            runs = runs.with_columns(**{PER_VOXEL + name: column for name, column in values.items()})
        parts.append(runs)
    return parts


def voxel_fragments(foreground: Foreground, corner: Shape, raster: Raster, measures: Sequence[Measure]) -> Fragments:
    """A fragment for each foreground voxel of a block whose first voxel is at `corner`."""
    mask = foreground.mask
    start = np.argwhere(mask) @ raster.strides[-mask.ndim :] + int(raster.keys(np.array(corner)))
    values = {name: array[..., mask].T for name, array in foreground.values.items()}
    return Fragments({"start": start, **measure_spans(measures, values, np.arange(len(start)))})


def measured_runs(
    start: Ints, lengths: Ints, values: Mapping[str, Array], labels: Array | None, measures: Sequence[Measure]
) -> Runs:
    """Spans of voxels as runs, which break wherever the label changes. `values` and `labels` have a row a voxel."""
    firsts = _firsts(lengths)
    if labels is None:
        return Runs({"start": start, "stop": start + lengths, **measure_spans(measures, values, firsts)})
    begins_run = np.append(True, labels[1:] != labels[:-1])
    begins_run[firsts] = True
    run_firsts = np.flatnonzero(begins_run)
    span = np.searchsorted(firsts, run_firsts, "right") - 1
    start = start[span] + run_firsts - firsts[span]
    stop = start + np.diff(run_firsts, append=len(labels))
    label = labels[run_firsts].astype(np.int64)
    return Runs({"start": start, "stop": stop, "label": label, **measure_spans(measures, values, run_firsts)})


def spanned(firsts: Ints, lengths: Ints) -> Ints:
    """Every integer of the spans that begin at `firsts`, span by span."""
    owner, rank = expand(lengths)
    return np.asarray(firsts[owner] + rank)


def paint(offsets: Ints, lengths: Ints, values: Array, size: int, dtype: DTypeLike) -> Array:
    """A flat array of `size` zeros, with `values` on the sorted runs that begin at `offsets`."""
    # Gaps and runs take turns, with a gap, which may be empty, at each end.
    edges = np.empty(2 * len(offsets) + 2, np.int64)
    edges[0] = 0
    edges[1:-1:2] = offsets
    edges[2:-1:2] = offsets + lengths
    edges[-1] = size
    fills = np.zeros(len(edges) - 1, dtype)
    fills[1::2] = values
    return np.repeat(fills, np.diff(edges))


def _firsts(lengths: Ints) -> Ints:
    return np.cumsum(lengths) - lengths


def _spans_of_true(inside: Array) -> tuple[Ints, Ints, Ints]:
    """The row, first column and length of each span of true values in a 2D array."""
    padded = np.zeros((len(inside), inside.shape[1] + 2), bool)
    padded[:, 1:-1] = inside
    flat = padded.ravel()
    edges = np.flatnonzero(flat[1:] != flat[:-1])
    row, x = np.divmod(edges[::2], padded.shape[1])
    return row, x, edges[1::2] - edges[::2]


def _gather(array: Array, ndim: int, rows: tuple[Ints, ...], inside: Array) -> Array:
    """The values of the voxels `inside` some rows of a block of `ndim` axes, with a column a channel if it has any."""
    if array.ndim == ndim:
        return np.asarray(np.atleast_2d(array)[rows][inside])
    return np.stack([_gather(channel, ndim, rows, inside) for channel in array]).T
