"""Signs, in a last stage's scores, that they are not what its settings take them for."""

import math
from dataclasses import dataclass

import numpy as np

from cascade_dask.cascade import Stage
from cascade_dask.engine.layout import StagePlan
from cascade_dask.errors import InputError
from cascade_dask.image import Array

# A block that is smaller than this may well lie inside one object.
_TELLING_VOXELS = 64**2
# Neighbours within labels outnumber those between labels by about a label's width. Those of intensities seldom match.
_FLAT_PAIRS_PER_STEP = 2
_LEAST_FLAT_PAIRS = 16


def may_lack_threshold(stage: Stage) -> bool:
    """Whether scores that can be on any scale are cut at the default, which suits probabilities."""
    detector = stage.detector
    return detector.has_unscaled_scores and not detector.finds_boxes and stage.threshold == detector.threshold


@dataclass(frozen=True)
class ScoreCheck:
    """Refuses scores above 1 that are cut as if they were probabilities, where that would give a wrong count."""

    stage_plan: StagePlan
    has_default_threshold: bool
    may_be_labels: bool

    @classmethod
    def of(cls, stage: Stage, stage_plan: StagePlan) -> "ScoreCheck | None":
        """None where the stage's settings leave no doubt."""
        detector = stage.detector
        if stage_plan.is_gate or detector.finds_boxes:
            return None
        is_default = may_lack_threshold(stage)
        may_be_labels = detector.may_return_labels and 0 <= stage.threshold < 1
        return cls(stage_plan, is_default, may_be_labels) if is_default or may_be_labels else None

    def check(self, scores: Array) -> None:
        """`scores` are those of a block, or of one of its planes."""
        peak = scores.max()
        if peak <= 1:
            return
        stage = self.stage_plan.stage
        inside = scores > stage.threshold
        values = scores[inside]
        if values.min() == peak:
            return  # A mask of one value, such as 255.
        if self.may_be_labels and _has_touching_labels(scores, inside):
            raise InputError(
                f"stage {stage.index}: the function returns what looks like labels, up to {peak:g}, and those that "
                "touch would count as one object. Set instances = true to keep them apart, or instances = false if "
                "they are scores or classes."
            )
        is_telling = scores.size >= min(_TELLING_VOXELS, math.prod(stage.level.shape[-scores.ndim :]))
        if self.has_default_threshold and is_telling and len(values) == scores.size:
            raise InputError(
                f"stage {stage.index}: the threshold is {stage.threshold:g}, the default, but the scores of a whole "
                f"block lie above it, from {values.min():.4g} to {peak:.4g}. Set the threshold: to a score that only "
                "objects pass, or to 0 if all of those count."
            )


def _has_touching_labels(scores: Array, inside: Array) -> bool:
    """Whether the foreground is made of flat patches of whole numbers, some of which meet."""
    values = scores[inside]
    if values.dtype.kind == "f" and (values != np.floor(values)).any():
        return False
    # Saturated intensities are flat too, but only at their peak.
    below_peak = scores < values.max()
    flat = steps = 0
    for axis in range(scores.ndim):
        here, there = ((*[slice(None)] * axis, part) for part in (slice(1, None), slice(-1)))
        both, same = inside[here] & inside[there], scores[here] == scores[there]
        flat += int(np.count_nonzero(both & same & below_peak[here]))
        steps += int(np.count_nonzero(both & ~same))
    return bool(steps and flat >= max(_FLAT_PAIRS_PER_STEP * steps, _LEAST_FLAT_PAIRS))
