"""Detectors that give boxes rather than a score for each voxel."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from cascade_dask import validation
from cascade_dask.detectors.base import InputSpec, Patch, Scorer, View
from cascade_dask.detectors.function import Function
from cascade_dask.errors import InputError
from cascade_dask.geometry import Shape
from cascade_dask.image import Array

_SCORE = -1
"""A row of a box is its lower corner, its upper corner and, last, its score."""


class BoxScorer(Scorer):
    """A loaded detector of boxes, for a detector that sets `finds_boxes`. A subclass defines `boxes`.

    Attributes
    ----------
    input_spec : InputSpec
        The input that it needs for a block.
    """

    @abstractmethod
    def boxes(self, patches: Iterable[Patch], threshold: float | None) -> Iterator[Array]:
        """For each patch, in order, a float64 row for each box that scores above `threshold`.

        A row is the lower corner, the half-open upper corner and the score. Boxes may pass the patch's edges.
        """

    def scores(self, patches: Iterable[Patch], threshold: float | None) -> Iterator[Array | None]:
        """At each voxel the best score of the boxes over it, or 0."""
        for patch in patches:
            yield best_scores(next(self.boxes([patch], threshold)), patch.voxels.shape[1:], 0)


def best_scores(rows: Array, shape: Shape, background: float) -> Array:
    """An array of `shape` with, at each voxel, the best score of the boxes over it."""
    scores = np.full(shape, background, np.float64)
    lo, hi, score = split_rows(rows[np.argsort(rows[:, _SCORE])])
    starts = np.clip(np.floor(lo + 0.5), 0, shape).astype(int).tolist()
    stops = np.clip(np.floor(hi + 0.5), 0, shape).astype(int).tolist()
    for start, stop, value in zip(starts, stops, score, strict=True):
        scores[*map(slice, start, stop)] = value
    return scores


def split_rows(rows: Array) -> tuple[Array, Array, Array]:
    """The lower corners, the upper corners and the scores in rows of boxes."""
    ndim = rows.shape[1] // 2
    return rows[:, :ndim], rows[:, ndim:_SCORE], rows[:, _SCORE]


def kept_boxes(rows: Array, threshold: float | None, suppress: float | None) -> Array:
    """The rows that score above `threshold`, have a volume, and are not suppressed by a better one."""
    if not np.isfinite(rows).all():
        raise InputError("the detector returned a box with NaN or infinity in it, but all must be numbers")
    if threshold is not None:
        rows = rows[rows[:, _SCORE] > np.float64(threshold)]
    rows = rows.astype(np.float64)
    lo, hi, _ = split_rows(rows)
    if (backward := (hi < lo).any(axis=1)).any():
        raise InputError(
            f"the detector returned the box {rows[backward][0].tolist()}, whose upper corner lies before its lower. "
            "A row is the lower corner, the upper corner and the score, as in y0, x0, y1, x1, score."
        )
    rows = rows[(hi > lo).all(axis=1)]
    if suppress is None or len(rows) < 2:
        return rows
    from cascade_dask.geometry.overlap import survivors

    return rows[survivors(rows[:, :_SCORE], rows[:, _SCORE], suppress)]


@dataclass(frozen=True, eq=False)
class Boxes(Function):
    """A function that maps a block to boxes.

    Parameters
    ----------
    target : callable or str
        The function, or "module:name". It is called as for `Function`, and returns a row for each box: the lower
        corner, the half-open upper corner and the score, in the block's own coordinates. For planes, that is
        y0, x0, y1, x1, score.
    args : mapping, optional
        Its keyword arguments.
    ndim : int, optional
        The number of spatial axes that it takes: 2 calls it plane by plane. By default, all of the image's.
    gpu : bool, default False
        Whether its tasks go to GPU workers.
    suppress : float, optional
        Of two boxes whose intersection over union is above this, only the better is kept.
    """

    kind = "boxes"
    finds_boxes = True
    suppress: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.suppress is not None:
            object.__setattr__(self, "suppress", validation.number("suppress", self.suppress, 0, 1))

    @property
    def box_ndim(self) -> int | None:
        return self.ndim

    @property
    def box_suppress(self) -> float | None:
        return self.suppress

    def load(self, view: View, device: str) -> BoxScorer:
        return _FunctionBoxes(self.input_spec(view), self.caller(), self.suppress)


@dataclass(frozen=True)
class _FunctionBoxes(BoxScorer):
    """The boxes that a user's function returns, checked."""

    input_spec: InputSpec
    function: Callable[[Array], Any]
    suppress: float | None

    def boxes(self, patches: Iterable[Patch], threshold: float | None) -> Iterator[Array]:
        return (kept_boxes(self._rows(self.function(patch.voxels)), threshold, self.suppress) for patch in patches)

    def _rows(self, returned: Any) -> Array:
        ndim = self.input_spec.ndim
        needed = (
            f"must return a row of {2 * ndim + 1} numbers for each box: the lower corner on {ndim} axes, the upper "
            "corner and the score"
        )
        if ndim == 3:
            needed += ". Set ndim = 2 if it takes planes."
        try:
            rows = np.asarray(returned, np.float64)
        except (TypeError, ValueError):
            rows = np.empty(())
        if not rows.ndim:
            raise InputError(f"the detector returned {type(returned).__name__}, but {needed}")
        if len(rows) and rows.shape[1:] != (2 * ndim + 1,):
            raise InputError(f"the detector returned shape {rows.shape}, but {needed}")
        return rows.reshape(-1, 2 * ndim + 1)
