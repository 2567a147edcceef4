"""Precision, recall and average precision of boxes, by COCO's rules."""

from typing import NamedTuple

import numpy as np

from cascade_dask.analysis.evaluation.scores import Score
from cascade_dask.geometry.overlap import overlapping
from cascade_dask.image import Array

IOU = 0.5
_ROUNDING = 1e-9
# COCO averages precision at these recalls.
_RECALLS = np.linspace(0, 1, 101)


class Ranking(NamedTuple):
    """The found boxes that count, best first: their scores, and whether each hit one of the `true` boxes."""

    scores: Array
    hits: Array
    true: int

    def score(self, threshold: float = -np.inf) -> Score:
        """The score of the boxes above `threshold`."""
        hits = self.hits[self.scores > threshold]
        return Score(int(hits.sum()), self.true, len(hits))

    @property
    def average_precision(self) -> float | None:
        """The mean, over 101 recalls, of the best precision at that recall or more."""
        if not self.true:
            return None
        matched = np.cumsum(self.hits)
        # The last entry serves the recalls that are never reached.
        precisions = np.append(matched / np.arange(1, len(matched) + 1), 0)
        best = np.maximum.accumulate(precisions[::-1])[::-1]
        return float(best[np.searchsorted(matched / self.true, _RECALLS)].mean())


def rank(found: Array, scores: Array, true: Array, vague: Array, iou: float = IOU) -> Ranking:
    """Match found boxes to true ones. Best first, each takes the free one that it overlaps most, by `iou` or more.

    Boxes are rows of the lower and the half-open upper corner; frames are an axis like any other. A box that takes
    none is not counted if that share of it lies in a `vague` true box.
    """
    order = np.argsort(-scores, kind="stable")
    found = found[order]
    hits = _match(found, true[~vague], iou)
    counted = hits | ~_lie_within(found, true[vague], iou)
    return Ranking(scores[order][counted], hits[counted], int(np.count_nonzero(~vague)))


def _match(found: Array, true: Array, iou: float) -> Array:
    """Whether each of `found`, in order, gets a true box. Of equal overlaps it takes the last, as pycocotools does."""
    rows, columns, overlap = overlapping(found, true, max(iou - _ROUNDING, 0))
    order = np.lexsort((-columns, -overlap, rows))
    has_match = [False] * len(found)
    is_taken = [False] * len(true)
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if not has_match[row] and not is_taken[column]:
            has_match[row] = is_taken[column] = True
    return np.array(has_match, bool)


def _lie_within(boxes: Array, others: Array, share: float) -> Array:
    """Whether each of `boxes` has that share of itself in one of `others`."""
    rows, columns, _ = overlapping(boxes, others, 0)
    lo, hi = np.split(boxes[rows], 2, axis=1)
    other_lo, other_hi = np.split(others[columns], 2, axis=1)
    shares = ((np.minimum(hi, other_hi) - np.maximum(lo, other_lo)) / (hi - lo)).prod(axis=1)
    return np.isin(np.arange(len(boxes)), rows[shares >= share - _ROUNDING])
