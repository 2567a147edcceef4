"""Test patterns that show what noise does not: that a detector's scores depend on its whole input.

Each pattern is scored whole, and again without what lies before a cut across its last axis. A detector that a halo
satisfies gives the same scores both times, from that far past the cut. A pattern on which it fails shows nothing.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from cascade_dask.detectors.base import Scorer
from cascade_dask.engine.probe.scoring import finite_scores, round_up, tolerance
from cascade_dask.geometry import Shape
from cascade_dask.image import Array

_GREYS = 192
_FAINTEST_SHARE = 2.0**-14
"""The darkest grey but black, as a share of the brightest. With `_GREYS` of them, each is 5% above the last."""
_RAMP_WIDTH = {1: 1, 2: 32, 3: 16}
"""By number of axes: the size of a ramp across its direction."""
_RAMP_NOISE = 0.05
_EXTREME_LENGTH = 24
"""The length of the stretch of extreme voxels that is cut from a ramp."""
_CUBE_SIDE = 12
_CUBES = 12


@dataclass(frozen=True)
class PatternScorer:
    """Scores patterns whose channels and type are those of `sample`, which has shape (channels, *axes)."""

    scorer: Scorer
    sample: Array
    align: Shape
    threshold: float

    @property
    def ndim(self) -> int:
        return len(self.align)

    def scores(self, voxels: Array) -> Array:
        return finite_scores(self.scorer, voxels, self.align)

    def aligned(self, length: int) -> int:
        """`length`, rounded up to the stride of the last axis."""
        return round_up(length, self.align[-1])

    def greys(self) -> Array:
        """Values from the darkest to the brightest that the image might hold, each a few percent above the last."""
        dtype = self.sample.dtype
        largest = float(np.abs(self.sample).max())
        low = min(float(self.sample.min()), 0)
        high = 1.0
        faintest_share = _FAINTEST_SHARE
        # The sample may be all background, so objects can be far brighter.
        if dtype.kind in "iu":
            high = min(float(np.iinfo(dtype).max), max(2.0**16, 4 * largest))
            faintest_share = max(faintest_share, 1 / (high - low))
        elif dtype.kind == "f":
            high = min(max(high, 256 * largest), float(np.finfo(dtype).max))
        return np.asarray(low + (high - low) * np.r_[0, np.geomspace(faintest_share, 1, _GREYS - 1)])

    def ramp(self, row: Array, noisy: bool) -> Array:
        """A patch that has the values of `row` along its last axis, in every channel."""
        across = [_RAMP_WIDTH[self.ndim]] * (self.ndim - 1)
        values = np.broadcast_to(row, (len(self.sample), *across, len(row)))
        if noisy:
            values = values * np.random.default_rng(0).uniform(1 - _RAMP_NOISE, 1, values.shape)
        return values.astype(self.sample.dtype)


def changed_past_halo(whole: Array, after_cut: Array, cut: int, halo: int) -> Array:
    """Which scores, from `halo` past the cut onward, differ between a whole pattern and its part after the cut."""
    return np.asarray(np.abs(whole[..., cut + halo :] - after_cut[..., halo:]) > tolerance(whole))


def sees_far_extremes(patterns: PatternScorer, distance: int) -> bool:
    """Whether scores change with the brightest or darkest voxels `distance` away, as after scaling by a maximum."""
    greys = patterns.greys()
    low, high = greys[0], greys[-1]
    # Each ramp stays well short of the extreme that is cut from it, so that the cut changes the input's range.
    dim_ramp = low + (greys[::2] - low) / 4
    bright_ramp = high - (high - greys[::-2]) * 15 / 16
    cut = patterns.aligned(_EXTREME_LENGTH)
    for extreme, ramp in ((high, dim_ramp), (low, bright_ramp)):
        row = np.concatenate([np.full(cut, extreme), np.full(distance, ramp[0]), ramp])
        voxels = patterns.ramp(row, noisy=True)
        with suppress(Exception):
            changed = changed_past_halo(patterns.scores(voxels), patterns.scores(voxels[..., cut:]), cut, distance)
            # Rounding flips a voxel here and there. A changed scale moves most of a cross-section.
            if changed.reshape(-1, changed.shape[-1]).mean(axis=0).max() > 0.5:
                return True
    return False


def boxes_are_global(patterns: PatternScorer, halo: int) -> bool:
    """Whether a detector of boxes leaves out objects that touch an edge, or depends on the brightest voxels far away.

    A box that an edge cuts is read again with a longer halo, but nothing tells of one that is left out.
    """
    voxels, starts = _row_of_cubes(patterns, halo)
    middles = starts + _CUBE_SIDE // 2
    without_brightest = voxels.copy()
    without_brightest[..., : 2 * _CUBE_SIDE] = patterns.greys()[0]
    middle_row = [3 * _CUBE_SIDE // 2] * (patterns.ndim - 1)

    def found(patch: Array, places: Array) -> Array:
        return np.asarray(patterns.scores(patch)[*middle_row, places] > patterns.threshold)

    try:
        in_whole = found(voxels, middles)
        if (found(without_brightest, middles[1:]) != in_whole[1:]).any():
            return True
        # The first cube keeps its size, and only comes to touch the edge.
        return bool(in_whole[0] and not found(voxels[..., _CUBE_SIDE:], middles[:1] - _CUBE_SIDE)[0])
    except Exception:
        return False


def _row_of_cubes(patterns: PatternScorer, halo: int) -> tuple[Array, Array]:
    """A patch with one very bright cube and, more than `halo` after it, ever dimmer ones; and where each starts."""
    greys = patterns.greys()
    darkest = greys[0]
    dimmer = darkest + (greys[:: -(len(greys) // _CUBES)] - darkest) / 2
    colours = np.r_[greys[-1], dimmer]
    starts = _CUBE_SIDE + 2 * _CUBE_SIDE * np.arange(len(colours))
    starts[1:] += halo
    shape = (len(patterns.sample), *[3 * _CUBE_SIDE] * (patterns.ndim - 1), starts[-1] + 2 * _CUBE_SIDE)
    voxels = np.full(shape, darkest, patterns.sample.dtype)
    across = [slice(_CUBE_SIDE, 2 * _CUBE_SIDE)] * (patterns.ndim - 1)
    for start, colour in zip(starts, colours, strict=True):
        voxels[:, *across, start : start + _CUBE_SIDE] = colour
    return voxels, starts
