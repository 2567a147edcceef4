"""A test pattern that shows whether a detector's reach depends on the objects: a comb, whose teeth are cut off.

The teeth end just past the halo. A detector that asks for an object's size, shape, holes, brightest voxel or contact
with the border then scores them differently without the comb's body.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from cascade_dask.engine.probe.patterns import PatternScorer, changed_past_halo
from cascade_dask.image import Array

_BODY_LENGTH = 24
_THICKEST_TOOTH = {1: 24, 2: 24, 3: 8}
"""By number of axes."""
_MOST_COLOURS = 2**18
"""How many real voxels are enough to take a palette from."""
_JITTER_SHARE = 1e-5


class Palette(NamedTuple):
    """The colours of a comb, each with a value for every channel.

    Attributes:
        seed: The far end of the body, as unlike the background as any colour. Hysteresis and watersheds start there.
        faint: Colours of further teeth, near the edge of what counts as foreground.
    """

    background: Array
    foreground: Array
    seed: Array
    faint: Sequence[Array]


class CombResult(NamedTuple):
    """Whether combs left a seam; and whether each gave both foreground and background, as it must to show one."""

    has_seam: bool
    responded: bool


class _Tooth(NamedTuple):
    length: int
    thickness: int
    colour: Array


def synthetic_palettes(patterns: PatternScorer) -> list[Palette]:
    """Palettes of bright on dark and of dark on bright, to either side of the grey at which the answer changes."""
    greys = patterns.greys()
    turn = _first_change(patterns, greys)

    def grey(index: int) -> Array:
        return np.full(len(patterns.sample), greys[np.clip(index, 0, len(greys) - 1)])

    darkest = grey(0)
    brightest = grey(len(greys))
    # With the change half-way between its two colours, a comb keeps its shape under smoothing.
    bright = grey(int(np.searchsorted(greys, 2 * grey(turn)[0] - darkest[0])))
    return [
        Palette(darkest, bright, seed=brightest, faint=[grey(turn - 8), grey(turn + 1), grey(turn + 4)]),
        Palette(bright, darkest, seed=darkest, faint=[grey(turn - 2), grey(turn - 5)]),
    ]


def _first_change(patterns: PatternScorer, greys: Array) -> int:
    """The index of the first grey that the detector classes otherwise than black; past the end if there is none."""
    with suppress(Exception):
        scores = patterns.scores(patterns.ramp(greys, noisy=False))
        middle_row = tuple(side // 2 for side in scores.shape[:-1])
        is_foreground = scores[middle_row] > patterns.threshold
        changes = np.flatnonzero(is_foreground != is_foreground[0])
        if len(changes):
            return int(changes[0])
    return len(greys)


def real_palettes(voxels: Array, is_foreground: Array) -> list[Palette]:
    """The palette of real voxels of shape (channels, *axes), and its negative. There is none if all are alike."""
    if is_foreground.all() or not is_foreground.any():
        return []

    def colours_of(chosen: Array) -> Array:
        colours = voxels[:, chosen].T
        return np.asarray(colours[:: len(colours) // _MOST_COLOURS + 1])

    background = np.median(colours_of(~is_foreground), axis=0)
    colours = colours_of(is_foreground)
    by_contrast = colours[np.argsort(np.abs(colours - background).sum(axis=1), kind="stable")]

    def quantile(share: float) -> Array:
        return np.asarray(by_contrast[int(share * (len(by_contrast) - 1))])

    strong = quantile(0.75)
    return [
        Palette(background, strong, seed=quantile(1), faint=[quantile(0.05), quantile(0.25)]),
        Palette(strong, background, seed=background, faint=[]),
    ]


def try_combs(patterns: PatternScorer, palettes: Sequence[Palette], halo: int, body_voxels: int = 0) -> CombResult:
    """Whether `halo` leaves a seam on a comb in any of the palettes. Each body has at least about `body_voxels`."""
    halo = patterns.aligned(halo)
    thickness = min(max(halo // 2 + 2, 3), _THICKEST_TOOTH[patterns.ndim])
    all_responded = True
    for palette in palettes:
        teeth = _teeth(palette, halo, thickness)
        # With one axis, there is no room for teeth side by side.
        combs = [teeth] if patterns.ndim > 1 else [[tooth] for tooth in teeth]
        for comb in combs:
            try:
                result = _try_comb(patterns, palette, comb, thickness, halo, body_voxels)
            except Exception:
                result = CombResult(has_seam=False, responded=False)
            if result.has_seam:
                return result
            all_responded &= result.responded
    return CombResult(has_seam=False, responded=all_responded)


def _teeth(palette: Palette, halo: int, thickness: int) -> list[_Tooth]:
    short = halo + 1
    # The long teeth still pass the halo if the detector erodes them first.
    long = halo + halo // 2 + thickness
    plain = [_Tooth(length, width, palette.foreground) for width in (1, thickness) for length in (short, long)]
    return plain + [_Tooth(long, thickness, colour) for colour in palette.faint]


def _try_comb(
    patterns: PatternScorer, palette: Palette, teeth: list[_Tooth], gap: int, halo: int, body_voxels: int
) -> CombResult:
    voxels, cut = _draw_comb(patterns, palette, teeth, gap, body_voxels)
    whole = patterns.scores(voxels)
    is_foreground = whole > patterns.threshold
    responded = bool(is_foreground.any() and not is_foreground.all())
    if not changed_past_halo(whole, patterns.scores(voxels[..., cut:]), cut, halo).any():
        return CombResult(has_seam=False, responded=responded)
    # On flat colours, the rounding of a running sum decides ties. Then scores also change if the far end barely does.
    far_end = voxels[:, *[slice(gap, -gap)] * (patterns.ndim - 1), gap + 1 : gap + 3]
    far_end[...] = _jittered(far_end)
    is_rounding = changed_past_halo(whole, patterns.scores(voxels)[..., cut:], cut, halo).any()
    return CombResult(has_seam=not is_rounding, responded=responded)


def _draw_comb(
    patterns: PatternScorer, palette: Palette, teeth: list[_Tooth], gap: int, body_voxels: int
) -> tuple[Array, int]:
    """The voxels of a comb with a margin of `gap` all round, and the place on the last axis where its teeth begin."""
    # The comb is laid out along z, y and x. A detector with fewer axes gets the last ones.
    missing_axes = 3 - patterns.ndim
    width = gap + sum(tooth.thickness + gap for tooth in teeth)
    across = (3 * gap, width)[missing_axes:]
    body = tuple(slice(gap, side - gap) for side in across)
    body_section = math.prod(side - 2 * gap for side in across)
    cut = patterns.aligned(gap + max(_BODY_LENGTH, body_voxels // body_section))
    length = cut + max(tooth.length for tooth in teeth) + gap
    voxels = np.empty((*across, length, len(patterns.sample)), patterns.sample.dtype)
    voxels[...] = palette.background
    voxels[*body, gap:cut] = palette.foreground
    voxels[*body, gap : gap + _BODY_LENGTH // 2] = palette.seed
    start = gap
    for tooth in teeth:
        place = (slice(gap, gap + tooth.thickness), slice(start, start + tooth.thickness))[missing_axes:]
        voxels[*place, cut : cut + tooth.length] = tooth.colour
        start += tooth.thickness + gap
    return np.ascontiguousarray(np.moveaxis(voxels, -1, 0)), cut


def _jittered(voxels: Array) -> Array:
    """`voxels`, about half of which are changed by a step too small to matter."""
    chosen = np.random.default_rng(0).random(voxels.shape) < 0.5
    if voxels.dtype.kind != "f":
        return np.asarray(voxels ^ chosen)
    scale = float(np.abs(voxels).max()) if voxels.any() else 1.0
    return np.asarray(voxels + np.where(chosen, _JITTER_SHARE * scale, 0.0))
