"""Scores a model on the frames held out, and finds the threshold and suppression that suit it."""

from pathlib import Path
from typing import Any

import numpy as np

from cascade_dask.analysis.evaluation.boxes import Ranking, rank
from cascade_dask.detectors import SSD
from cascade_dask.detectors.base import Patch, View
from cascade_dask.detectors.boxes import cleaned
from cascade_dask.detectors.ssd import SUPPRESS, THRESHOLD
from cascade_dask.engine.window import padded
from cascade_dask.geometry import Box
from cascade_dask.image import Array
from cascade_dask.training.ssd.frames import Frame

_THRESHOLDS = [step / 20 for step in range(4, 17)]
_SUPPRESSIONS = (0.5, 0.4, 0.3)
_LEAST_CELLS = 100
_LEAST_GAIN = 0.01


def validate(model: Path, frames: list[Frame], view: View, device: str) -> dict[str, Any]:
    """The paper's threshold and suppression stand, unless enough cells show that others are clearly better."""
    scorer = SSD(model, strict=False, suppress=1).load(view, device)
    candidates: list[Array] = []
    for frame in frames:
        held, stride = Box.of(frame.pixels.shape[1:]), scorer.input_spec.align or ()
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
    found, scores, true = [], [], []
    for index, (rows, frame) in enumerate(zip(candidates, frames, strict=True)):
        rows = cleaned(rows, None, suppress)
        found.append(np.insert(np.clip(rows[:, :4], 0, frame.pixels.shape[1:] * 2), [0, 2], [index, index + 1], 1))
        true.append(np.insert(frame.boxes, [0, 2], [index, index + 1], 1))
        scores.append(rows[:, 4])
    vague = np.concatenate([frame.vague for frame in frames])
    return rank(np.concatenate(found), np.concatenate(scores), np.concatenate(true), vague)
