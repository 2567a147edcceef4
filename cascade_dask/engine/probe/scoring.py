"""Calls a detector on a test array, and says which differences in its scores are only rounding."""

from __future__ import annotations

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from cascade_dask.detectors.base import Patch, Scorer
from cascade_dask.engine.window import ReadWindow, checked, padded
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array

SMALL_SIDE = {1: 96, 2: 96, 3: 32}
"""By number of axes: the side of a patch that is quick to score, and that most networks accept."""

_NOISE_SHARE = 2e-5
"""Scores that differ by less than this share of their range count as equal. Float32 sums in another order do."""
_ROUNDING_STEPS = 8
"""So do scores that differ by this many steps of their floating-point type."""


def whole_scores(scorer: Scorer, voxels: Array, align: Shape, threshold: float | None = None) -> Array:
    """The scores of an array of (channels, *axes), as if it were a whole image."""
    box = Box.of(voxels.shape[1:])
    window = ReadWindow.of(dataclasses.replace(scorer.input_spec, halo=None, align=align), len(align))
    scored = Box.between(*window.scored(np.array(box.lo), np.array(box.hi), box.hi))
    wanted = scored.grow(window.trim)
    patch = Patch(padded(voxels, box, wanted), wanted, box.shape)
    scores = next(scorer.scores([patch], threshold))
    if scores is None:
        return np.full(box.shape, -np.inf)
    return checked(scores, patch.voxels.shape[1:], window.trim)[box.within(scored)].copy()


def finite_scores(scorer: Scorer, voxels: Array, align: Shape | None) -> Array:
    """The `whole_scores` of an array, in floating point. Raises FloatingPointError if any is not finite."""
    if align is None:
        align = (1,) * (voxels.ndim - 1)
    with np.errstate(all="ignore"):
        scores = whole_scores(scorer, voxels, align)
    if not np.isfinite(scores).all():
        raise FloatingPointError
    return scores if scores.dtype.kind == "f" else scores.astype(np.float64)


def rounding_error(scores: Array) -> float:
    """The error that the floating-point type alone can cause in the largest of `scores`."""
    return _ROUNDING_STEPS * float(np.finfo(scores.dtype).eps) * float(np.abs(scores).max())


def tolerance(scores: Array) -> float:
    """The largest change in floating-point `scores` that is put down to rounding."""
    return max(_NOISE_SHARE * float(np.ptp(scores)), rounding_error(scores))


def mirrored(sample: Array, shape: Shape, shift: ArrayLike = 0) -> Array:
    """An array of (channels, *shape) that holds `sample`, moved by `shift` and mirrored again and again."""
    shifts = np.broadcast_to(shift, len(shape))
    for axis, (length, move) in enumerate(zip(shape, shifts, strict=True), start=1):
        forward = np.arange(sample.shape[axis])
        period = np.concatenate([forward, forward[::-1]])
        sample = sample.take(period[(np.arange(length) - move) % len(period)], axis)
    return sample


def takes_any_size(scorer: Scorer, sample: Array) -> bool:
    """Whether the scorer works on inputs whose size is no multiple of a stride."""
    ndim = scorer.input_spec.ndim
    try:
        for extra in (1, 2, 3):
            whole_scores(scorer, mirrored(sample, (SMALL_SIDE[ndim] + extra,) * ndim), (1,) * ndim)
    except Exception:
        return False
    return True


def without_nan(voxels: Array) -> Array:
    """`voxels` with 0 for each value that is not finite, which would otherwise spread through a test patch."""
    return np.nan_to_num(voxels, posinf=0, neginf=0)


def round_up(length: int, step: int) -> int:
    """The least multiple of `step` that is at least `length`."""
    return -(-length // step) * step
