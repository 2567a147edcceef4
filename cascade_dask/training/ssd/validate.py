"""Scores a model on the frames held out, and finds the threshold and suppression that suit it."""

from pathlib import Path
from typing import Any

import numpy as np

from cascade_dask.analysis.evaluation.boxes import Ranking, rank
from cascade_dask.detectors import SSD
from cascade_dask.detectors.base import Patch, View
from cascade_dask.detectors.boxes import kept_boxes, split_rows
from cascade_dask.detectors.ssd.detector import SUPPRESS, THRESHOLD
from cascade_dask.engine.window import padded
from cascade_dask.geometry import Box
from cascade_dask.image import Array
from cascade_dask.training.ssd.frames import Frame

_THRESHOLDS = [step / 20 for step in range(4, 17)]
_SUPPRESSIONS = (0.5, 0.4, 0.3)
# Other settings than the paper's need this many held-out cells, and this much more F1 on them.
_LEAST_CELLS = 100
_LEAST_GAIN = 0.01


def validate(model: Path, frames: list[Frame], view: View, device: str) -> dict[str, Any]:
    """A model's scores on `frames`, with its threshold and suppression.

    Those are the paper's, unless enough cells show that others are clearly better.
    """
    scorer = SSD(model, strict=False, suppress=1).load(view, device)
    candidates: list[Array] = []
    for frame in frames:
        held = Box.of(frame.pixels.shape[1:])
        stride = scorer.input_spec.align or ()
        wanted = held.cells(stride).scale(stride)
        candidates += scorer.boxes([Patch(padded(frame.pixels, held, wanted), wanted, held.hi)], 0)
    rankings = {suppress: _ranking(candidates, frames, suppress) for suppress in _SUPPRESSIONS}
    f1 = {(s, t): ranking.score(t).f1 or 0 for s, ranking in rankings.items() for t in _THRESHOLDS}
    suppress, threshold = max(f1, key=f1.__getitem__)
    if rankings[SUPPRESS].true < _LEAST_CELLS or f1[suppress, threshold] < f1[SUPPRESS, THRESHOLD] + _LEAST_GAIN:
        suppress, threshold = SUPPRESS, THRESHOLD
    scores = {
        **rankings[suppress].score(threshold).to_dict(),
        "average_precision": rankings[suppress].average_precision,
    }
    return {"threshold": threshold, "suppress": suppress, **scores}


def _ranking(candidates: list[Array], frames: list[Frame], suppress: float) -> Ranking:
    """The boxes that are left after suppression, matched to the cells. Frames are stacked along a first axis."""
    found, scores, true = [], [], []
    for index, (rows, frame) in enumerate(zip(candidates, frames, strict=True)):
        lo, hi, score = split_rows(kept_boxes(rows, None, suppress))
        shape = frame.pixels.shape[1:]
        found.append(_in_frame(index, np.clip(lo, 0, shape), np.clip(hi, 0, shape)))
        true.append(_in_frame(index, *np.split(frame.boxes, 2, axis=1)))
        scores.append(score)
    vague = np.concatenate([frame.vague for frame in frames])
    return rank(np.concatenate(found), np.concatenate(scores), np.concatenate(true), vague)


def _in_frame(index: int, lo: Array, hi: Array) -> Array:
    """Rows of the corners of boxes in a plane, with the frame's `index` as their first axis."""
    start = np.full(len(lo), index)
    return np.column_stack([start, lo, start + 1, hi])
