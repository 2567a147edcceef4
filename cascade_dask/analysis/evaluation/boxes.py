"""Precision, recall and average precision of boxes, by COCO's rules."""

from typing import NamedTuple

import numpy as np

from cascade_dask.analysis.evaluation.scores import Score
from cascade_dask.geometry.overlap import overlapping
from cascade_dask.image import Array

IOU = 0.5
_ROUNDING = 1e-9


class Ranking(NamedTuple):
    """The found boxes that count, best first: their scores, and whether each hit one of the `true` boxes."""

    scores: Array
    hits: Array
    true: int

    def score(self, threshold: float = -np.inf) -> Score:
        hits = self.hits[self.scores > threshold]
        return Score(int(hits.sum()), self.true, len(hits))

    @property
    def average_precision(self) -> float | None:
        """The mean, over 101 recalls, of the best precision at that recall or more."""
        if not self.true:
            return None
        matched = np.cumsum(self.hits)
        best = np.maximum.accumulate(np.append(matched / np.arange(1, len(matched) + 1), 0)[::-1])[::-1]
        return float(best[np.searchsorted(matched / self.true, np.linspace(0, 1, 101))].mean())


def rank(found: Array, scores: Array, true: Array, vague: Array, iou: float = IOU) -> Ranking:
    """Best first, each found box takes the free true box that it overlaps most, by `iou` or more.

    Boxes are rows of the lower and the half-open upper corner; frames are an axis like any other. A box that takes
    none is not counted if that share of it lies in a `vague` true box.
    """
    order = np.argsort(-scores, kind="stable")
    found, sure = found[order], true[~vague]
    rows, columns, overlap = overlapping(found, sure, max(iou - _ROUNDING, 0))
    ranked = np.lexsort((-columns, -overlap, rows))
    hit, taken = [False] * len(found), [False] * len(sure)
    for row, column in zip(rows[ranked].tolist(), columns[ranked].tolist(), strict=True):
        if not hit[row] and not taken[column]:
            hit[row] = taken[column] = True
    hits = np.array(hit, bool)
    rows, columns, _ = overlapping(found, true[vague], 0)
    (lo, hi), (crowd_lo, crowd_hi) = np.split(found[rows], 2, 1), np.split(true[vague][columns], 2, 1)
    share = ((np.minimum(hi, crowd_hi) - np.maximum(lo, crowd_lo)) / (hi - lo)).prod(1)
    counted = hits | ~np.isin(np.arange(len(found)), rows[share >= iou - _ROUNDING])
    return Ranking(scores[order][counted], hits[counted], len(sure))
