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


class BoxScorer(Scorer):
    """A loaded detector of boxes."""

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
    scores, rows = np.full(shape, background, np.float64), rows[np.argsort(rows[:, -1])]
    corners = np.clip(np.floor(rows[:, :-1] + 0.5), 0, shape * 2).astype(int).tolist()
    for box, score in zip(corners, rows[:, -1], strict=True):
        scores[*map(slice, box[: len(shape)], box[len(shape) :])] = score
    return scores


def cleaned(rows: Array, threshold: float | None, suppress: float | None) -> Array:
    """The rows that score above `threshold`, have a volume, and are not suppressed by a better one."""
    if not np.isfinite(rows).all():
        raise InputError("the detector returned a box with NaN or infinity in it, but all must be numbers")
    rows = (rows if threshold is None else rows[rows[:, -1] > np.float64(threshold)]).astype(np.float64)
    lo, hi = np.split(rows[:, :-1], 2, axis=1)
    if (backward := (hi < lo).any(axis=1)).any():
        raise InputError(
            f"the detector returned the box {rows[backward][0].tolist()}, whose upper corner lies before its lower. "
            "A row is the lower corner, the upper corner and the score, as in y0, x0, y1, x1, score."
        )
    rows = rows[(hi > lo).all(axis=1)]
    if suppress is None or len(rows) < 2:
        return rows
    from cascade_dask.geometry.overlap import survivors

    return rows[survivors(rows[:, :-1], rows[:, -1], suppress)]


@dataclass(frozen=True, eq=False)
class Boxes(Function):
    """Calls `target(block, **args)` on each block, and takes back a row for each box.

    A row is the lower corner, the half-open upper corner and the score, in the block's own coordinates: for planes,
    y0, x0, y1, x1, score. With `suppress`, of two boxes whose intersection over union is above it, the better is
    kept. The block and the other keys are as for `Function`.
    """

    kind = "boxes"
    finds_boxes = True
    suppress: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.suppress is not None:
            object.__setattr__(self, "suppress", validation.number("suppress", self.suppress, 0, 1))

    def load(self, view: View, device: str) -> BoxScorer:
        return _Called(self.input_spec(view), self.caller(), self.suppress)


@dataclass(frozen=True)
class _Called(BoxScorer):
    input_spec: InputSpec
    function: Callable[[Array], Any]
    suppress: float | None

    def boxes(self, patches: Iterable[Patch], threshold: float | None) -> Iterator[Array]:
        return (cleaned(self._rows(self.function(patch.voxels)), threshold, self.suppress) for patch in patches)

    def _rows(self, returned: Any) -> Array:
        ndim = self.input_spec.ndim
        needed = (
            f"must return a row of {2 * ndim + 1} numbers for each box: the lower corner on {ndim} axes, the upper "
            "corner and the score" + ". Set ndim = 2 if it takes planes." * (ndim == 3)
        )
        try:
            rows = np.asarray(returned, np.float64)
        except (TypeError, ValueError):
            rows = np.empty(())
        if not rows.ndim:
            raise InputError(f"the detector returned {type(returned).__name__}, but {needed}")
        if len(rows) and rows.shape[1:] != (2 * ndim + 1,):
            raise InputError(f"the detector returned shape {rows.shape}, but {needed}")
        return rows.reshape(-1, 2 * ndim + 1)
