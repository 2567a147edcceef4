"""Test patterns that show what noise does not: a reach that depends on the objects, or on the whole input.

Each pattern is scored whole, and again without what lies before a cut across its last axis. A detector that a halo
satisfies gives the same scores both times, from that far past the cut.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cascade_dask.detectors.base import Scorer
from cascade_dask.engine.probe.measure_halo import finite_scores, tolerance
from cascade_dask.geometry import Shape
from cascade_dask.image import Array

_RAMP_LENGTH = 192
_RAMP_WIDTH = {1: 1, 2: 32, 3: 16}
_BODY_LENGTH = 24
_THICKEST = {1: 24, 2: 24, 3: 8}
_FAINTEST_SHARE = 2.0**-14
_CUBE_SIDE = 12
_CUBES = 12
_MOST_COLOURS = 2**18


class Palette(NamedTuple):
    """The colours of a comb, each with a value for every channel.

    `seed` is as unlike the background as any. The `faint` ones lie near the edge of what counts as foreground.
    """

    background: Array
    foreground: Array
    seed: Array
    faint: Sequence[Array]


class _Tooth(NamedTuple):
    length: int
    thickness: int
    colour: Array


class Outcome(NamedTuple):
    """Whether patterns left a seam, and whether each had foreground and background, without which it shows none."""

    has_seam: bool
    responded: bool


@dataclass(frozen=True)
class Patterns:
    """Tests a scorer on voxels like those of `sample`, which has shape (channels, *axes).

    A pattern on which the scorer fails shows nothing.
    """

    scorer: Scorer
    sample: Array
    align: Shape
    threshold: float

    def sees_far_extremes(self, distance: int) -> bool:
        """Whether scores change with the brightest or darkest voxels `distance` away, as after scaling by a maximum."""
        levels = self._levels()
        low, high = levels[0], levels[-1]
        dim = low + (levels[::2] - low) / 4
        bright = high - (high - levels[::-2]) * 15 / 16
        cut = self._aligned(_BODY_LENGTH)
        for extreme, ramp in ((high, dim), (low, bright)):
            row = np.concatenate([np.full(cut, extreme), np.full(distance, ramp[0]), ramp])
            voxels = self._extruded(row, noisy=True)
            with suppress(Exception):
                changed = self._changed(self._scores(voxels), self._scores(voxels[..., cut:]), cut, distance)
                # Rounding flips a voxel here and there. A changed scale moves most of a cross-section.
                if changed.reshape(-1, changed.shape[-1]).mean(axis=0).max() > 0.5:
                    return True
        return False

    def boxes_need_whole(self, halo: int) -> bool:
        """For a detector of boxes: whether it leaves out what an edge cuts, or goes by the brightest voxels far away.

        A box that is cut is read again with a longer halo, but nothing tells of one that is left out.
        """
        levels, ndim = self._levels(), len(self.align)
        greys = np.r_[levels[-1], levels[0] + (levels[:: -(len(levels) // _CUBES)] - levels[0]) / 2]
        starts = _CUBE_SIDE + 2 * _CUBE_SIDE * np.arange(len(greys))
        starts[1:] += halo
        shape = (len(self.sample), *[3 * _CUBE_SIDE] * (ndim - 1), starts[-1] + 2 * _CUBE_SIDE)
        voxels = np.full(shape, levels[0], self.sample.dtype)
        across = [slice(_CUBE_SIDE, 2 * _CUBE_SIDE)] * (ndim - 1)
        for start, grey in zip(starts, greys, strict=True):
            voxels[:, *across, start : start + _CUBE_SIDE] = grey
        dimmed = voxels.copy()
        dimmed[..., : 2 * _CUBE_SIDE] = levels[0]
        middles = starts + _CUBE_SIDE // 2

        def found(patch: Array, at: Array) -> Array:
            return np.asarray(self._scores(patch)[*[3 * _CUBE_SIDE // 2] * (ndim - 1), at] > self.threshold)

        try:
            in_whole = found(voxels, middles)
            if (found(dimmed, middles[1:]) != in_whole[1:]).any():
                return True
            # The first cube keeps its size, and only comes to touch the edge.
            return bool(in_whole[0] and not found(voxels[..., _CUBE_SIDE:], middles[:1] - _CUBE_SIDE)[0])
        except Exception:
            return False

    def made_up_palettes(self) -> list[Palette]:
        """Bright on dark and dark on bright, to either side of the grey at which the detector's answer turns."""
        levels, turns = self._levels(), np.empty(0, np.int64)
        with suppress(Exception):
            scores = self._scores(self._extruded(levels, noisy=False))
            inside = scores[tuple(n // 2 for n in scores.shape[:-1])] > self.threshold
            turns = np.flatnonzero(inside != inside[0])
        turn = int(turns[0]) if len(turns) else len(levels)

        def grey(index: int) -> Array:
            return np.full(len(self.sample), levels[min(max(index, 0), len(levels) - 1)])

        darkest, brightest = grey(0), grey(len(levels))
        # With the turn half-way between its two colours, a comb keeps its shape under smoothing.
        bright = grey(int(np.searchsorted(levels, 2 * grey(turn)[0] - darkest[0])))
        return [
            Palette(darkest, bright, brightest, [grey(turn - 8), grey(turn + 1), grey(turn + 4)]),
            Palette(bright, darkest, darkest, [grey(turn - 2), grey(turn - 5)]),
        ]

    def try_combs(self, palettes: Sequence[Palette], halo: int, body_voxels: int = 0) -> Outcome:
        """Cut the teeth from the body of a comb in each palette.

        The teeth end just past the halo. Whatever asks for an object's size, shape, holes, seed or contact with the
        border then takes them for something else.
        """
        ndim, responded = len(self.align), True
        halo = self._aligned(halo)
        thick = min(max(halo // 2 + 2, 3), _THICKEST[ndim])
        # The longer teeth still pass the halo if the detector erodes them first.
        short, long = halo + 1, halo + halo // 2 + thick
        for palette in palettes:
            teeth = [_Tooth(length, width, palette.foreground) for width in (1, thick) for length in (short, long)]
            teeth += [_Tooth(long, thick, colour) for colour in palette.faint]
            for group in [teeth] if ndim > 1 else [[tooth] for tooth in teeth]:
                try:
                    outcome = self._try_comb(palette, group, thick, halo, body_voxels)
                except Exception:
                    outcome = Outcome(has_seam=False, responded=False)
                if outcome.has_seam:
                    return outcome
                responded &= outcome.responded
        return Outcome(has_seam=False, responded=responded)

    def _try_comb(self, palette: Palette, teeth: list[_Tooth], gap: int, halo: int, body_voxels: int) -> Outcome:
        voxels, cut = self._comb(palette, teeth, gap, body_voxels)
        whole = self._scores(voxels)
        inside = whole > self.threshold
        responded = bool(inside.any() and not inside.all())
        if not self._changed(whole, self._scores(voxels[..., cut:]), cut, halo).any():
            return Outcome(has_seam=False, responded=responded)
        # On flat colours, the rounding of a running sum decides ties. It shows when the far end is barely changed.
        far_end = voxels[:, *[slice(gap, -gap)] * (voxels.ndim - 2), gap + 1 : gap + 3]
        far_end[...] = _jittered(far_end)
        is_rounding = self._changed(whole, self._scores(voxels)[..., cut:], cut, halo).any()
        return Outcome(has_seam=not is_rounding, responded=responded)

    def _comb(self, palette: Palette, teeth: list[_Tooth], gap: int, body_voxels: int) -> tuple[Array, int]:
        """The voxels of a comb with a margin of `gap` all round, and the place where its teeth begin."""
        width = gap + sum(tooth.thickness + gap for tooth in teeth)
        across = (3 * gap, width)[3 - len(self.align) :]
        body = tuple(slice(gap, n - gap) for n in across)
        cut = self._aligned(gap + max(_BODY_LENGTH, body_voxels // math.prod(n - 2 * gap for n in across)))
        shape = (*across, cut + max(tooth.length for tooth in teeth) + gap)
        voxels = np.empty((*shape, len(self.sample)), self.sample.dtype)
        voxels[...] = palette.background
        voxels[*body, gap:cut] = palette.foreground
        voxels[*body, gap : gap + _BODY_LENGTH // 2] = palette.seed
        start = gap
        for tooth in teeth:
            place = (slice(gap, gap + tooth.thickness), slice(start, start + tooth.thickness))[3 - len(self.align) :]
            voxels[*place, cut : cut + tooth.length] = tooth.colour
            start += tooth.thickness + gap
        return np.ascontiguousarray(np.moveaxis(voxels, -1, 0)), cut

    def _levels(self) -> Array:
        """Greys from the darkest to the brightest that the image might hold, each a few percent above the last."""
        dtype, largest = self.sample.dtype, float(np.abs(self.sample).max())
        low, high, finest = min(float(self.sample.min()), 0), 1.0, _FAINTEST_SHARE
        if dtype.kind in "iu":
            high = min(float(np.iinfo(dtype).max), max(2.0**16, 4 * largest))
            finest = max(finest, 1 / (high - low))
        elif dtype.kind == "f":
            high = min(max(high, 256 * largest), float(np.finfo(dtype).max))
        return np.asarray(low + (high - low) * np.r_[0, np.geomspace(finest, 1, _RAMP_LENGTH - 1)])

    def _extruded(self, row: Array, noisy: bool) -> Array:
        ndim = len(self.align)
        values = np.broadcast_to(row, (len(self.sample), *[_RAMP_WIDTH[ndim]] * (ndim - 1), len(row)))
        if noisy:
            values = values * np.random.default_rng(0).uniform(0.95, 1, values.shape)
        return values.astype(self.sample.dtype)

    def _aligned(self, length: int) -> int:
        return -(-length // self.align[-1]) * self.align[-1]

    def _scores(self, voxels: Array) -> Array:
        return finite_scores(self.scorer, voxels, self.align)

    @staticmethod
    def _changed(whole: Array, after_cut: Array, cut: int, halo: int) -> Array:
        return np.asarray(np.abs(whole[..., cut + halo :] - after_cut[..., halo:]) > tolerance(whole))


def _jittered(voxels: Array) -> Array:
    """`voxels`, about half of which are changed by a step too small to matter."""
    chosen = np.random.default_rng(0).random(voxels.shape) < 0.5
    if voxels.dtype.kind == "f":
        return np.asarray(voxels + chosen * 1e-5 * (np.abs(voxels).max() or 1))
    return np.asarray(voxels ^ chosen)


def real_palettes(voxels: Array, inside: Array) -> list[Palette]:
    """The colours of real voxels, of shape (channels, *axes), whose foreground is `inside`; and their negative."""
    if inside.all() or not inside.any():
        return []
    outside, colours = (part[:: len(part) // _MOST_COLOURS + 1] for part in (voxels[:, ~inside].T, voxels[:, inside].T))
    background = np.median(outside, axis=0)
    ranked = colours[np.argsort(np.abs(colours - background).sum(axis=1), kind="stable")]
    faintest, faint, strong, seed = (ranked[int(share * (len(ranked) - 1))] for share in (0.05, 0.25, 0.75, 1))
    return [Palette(background, strong, seed, [faintest, faint]), Palette(strong, background, background, [])]
