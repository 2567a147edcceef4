"""What the labels say of a trained model: its held-out scores, a gate's threshold, and the least object size."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from cascade_dask.analysis.evaluation.scores import Score
from cascade_dask.geometry import Box
from cascade_dask.image import Array
from cascade_dask.training.examples import Example
from cascade_dask.training.marks import BACKGROUND, OBJECT, bounds

THRESHOLD = 0.5
# A gate's miss loses an object, and its false alarm only costs time, so its threshold is lower.
_LOWEST_GATE_THRESHOLD = 0.1
_HIGHEST_GATE_THRESHOLD = 0.3
# Low quantiles stand for the faintest and the smallest object, so that one stray label does not decide.
_FAINT_QUANTILE = 0.02
_SMALL_QUANTILE = 0.05


@dataclass(frozen=True)
class Assessment:
    """A model's scores at `threshold`: on the held-out `voxels`, and on `objects`, each found if any voxel is."""

    threshold: float
    voxels: Score
    objects: Score


def assess(examples: list[Example], score: Callable[[Array, Box], Array], is_gate: bool, assumed: bool) -> Assessment:
    """A model's threshold, and its scores on the held-out marks.

    Precision is unknown if no background is held out, or if it is only `assumed` and may hide objects.
    """
    parts: dict[int, list[Array]] = {mark: [np.empty(0, np.float32)] for mark in (BACKGROUND, OBJECT)}
    peaks: list[float] = []
    for example in examples:
        if example.test.any():
            box = bounds(example.test)
            scores = score(example.voxels, box)
            marks = example.test[box.slices]
            parts[OBJECT].append(scores[marks == OBJECT])
            parts[BACKGROUND].append(scores[(marks == BACKGROUND) & (scores > _LOWEST_GATE_THRESHOLD)])
            ids, count = _objects(marks)
            highest = np.zeros(count + 1)
            np.maximum.at(highest, ids[marks == OBJECT], parts[OBJECT][-1])
            peaks += highest[1:].tolist()
    threshold = THRESHOLD
    if is_gate:
        faintest = float(np.quantile(peaks, _FAINT_QUANTILE, method="lower")) if peaks else 0.0
        threshold = round(float(np.clip(faintest / 2, _LOWEST_GATE_THRESHOLD, _HIGHEST_GATE_THRESHOLD)), 2)
    hits, alarms = (int((np.concatenate(parts[mark]) > threshold).sum()) for mark in (OBJECT, BACKGROUND))
    known = not assumed and any((example.test == BACKGROUND).any() for example in examples)
    voxels = Score(hits, sum(map(len, parts[OBJECT])), hits + alarms if known else None)
    return Assessment(threshold, voxels, Score(sum(peak > threshold for peak in peaks), len(peaks), None))


def least_size(examples: list[Example]) -> int:
    """Half the size of a small labelled object. Objects that an example cuts only make it safer."""
    sizes = []
    for example in examples:
        ids, _ = _objects(example.marks)
        sizes += np.bincount(ids[ids > 0])[1:].tolist()
    return int(np.quantile(sizes, _SMALL_QUANTILE, method="lower")) // 2


def _objects(marks: Array) -> tuple[Array, int]:
    ids, count = ndimage.label(marks == OBJECT, np.ones((3,) * marks.ndim))
    return ids, count
