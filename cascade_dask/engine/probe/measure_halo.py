"""Measures what a black-box detector needs around a block, by comparing shifted tilings of test patches."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cascade_dask.detectors.base import Patch, Scorer
from cascade_dask.engine.window import ReadWindow, checked, padded
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array

# Halves of these are multiples of every stride that is tried.
_LENGTHS = {1: (384, 3072, 24576), 2: (96, 384, 1536), 3: (96, 384)}
_WIDTHS = (32, 96, 128)
_STRIDES = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
_VARIANTS = {1: 16, 2: 4, 3: 2}
_NOISE = 2e-5


class Reach(NamedTuple):
    """Along one axis: the stride, and the largest change in a score at each distance from a block's edge.

    `errors` is None where scores change however far away the edge is.
    """

    align: int
    errors: Array | None


class Measured(NamedTuple):
    """`spread` is the range of the scores. Scores that are not `smooth` show only part of a detector's reach."""

    reaches: list[Reach]
    spread: float
    smooth: bool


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


def measure(
    scorer: Scorer, make: Callable[[int, Shape], Array], align: Shape | None, thorough: bool
) -> Measured | None:
    """`make` gives the n-th test patch of a shape. The result is None if the detector fails on such patches.

    If `thorough`, more patches are tried where one shows little, and each axis keeps its longest reach.
    """
    ndim, found = scorer.input_spec.ndim, []
    for variant in range(_VARIANTS[ndim] if thorough else 1):
        if (measured := _measure(scorer, partial(make, variant), align)) is None:
            break
        found.append(measured)
        if (measured.smooth and ndim > 1) or any(reach.errors is None for reach in measured.reaches):
            break
    if not found:
        return None
    reaches = [
        Reach(
            math.lcm(*(reach.align for reach in along)),
            max((reach.errors for reach in along), key=lambda errors: math.inf if errors is None else len(errors)),
        )
        for along in zip(*(measured.reaches for measured in found), strict=True)
    ]
    return Measured(reaches, max(item.spread for item in found), any(item.smooth for item in found))


def _measure(scorer: Scorer, make: Callable[[Shape], Array], align: Shape | None) -> Measured | None:
    ndim = scorer.input_spec.ndim
    if scorer.input_spec.tile is None:
        with suppress(Exception):
            if pointwise := _pointwise(scorer, make, align):
                return pointwise
    found = [_along(scorer, make, axis, align) for axis in range(ndim)]
    parts = [part for part in found if part is not None]
    if len(parts) < ndim:
        return None
    return Measured([p.reaches[0] for p in parts], max(p.spread for p in parts), all(p.smooth for p in parts))


def finite_scores(scorer: Scorer, voxels: Array, align: Shape | None) -> Array:
    """As `whole_scores`, in floating point. Raises FloatingPointError if any is not finite."""
    with np.errstate(all="ignore"):
        scores = whole_scores(scorer, voxels, align or (1,) * (voxels.ndim - 1))
    if not np.isfinite(scores).all():
        raise FloatingPointError
    return scores if scores.dtype.kind == "f" else scores.astype(np.float64)


def tolerance(scores: Array) -> float:
    """The largest change in floating-point `scores` that is put down to rounding."""
    return max(_NOISE * float(np.ptp(scores)), _rounding(scores))


def _rounding(scores: Array) -> float:
    return 8 * float(np.finfo(scores.dtype).eps) * float(np.abs(scores).max())


def repeated(sample: Array, shape: Shape, shift: Any = 0) -> Array:
    """`sample`, moved by `shift`, and mirrored again and again to fill `shape`."""
    for axis, (length, move) in enumerate(zip(shape, np.broadcast_to(shift, len(shape)), strict=True), start=1):
        period = np.r_[: sample.shape[axis], sample.shape[axis] - 1 : -1 : -1]
        sample = sample.take(period[(np.arange(length) - move) % len(period)], axis)
    return sample


def takes_any_size(scorer: Scorer, sample: Array) -> bool:
    """Whether the scorer works on inputs that fill no stride."""
    ndim = scorer.input_spec.ndim
    side = _WIDTHS[0] if ndim == 3 else _WIDTHS[1]
    try:
        for more in (1, 2, 3):
            whole_scores(scorer, repeated(sample, (side + more,) * ndim), (1,) * ndim)
    except Exception:
        return False
    return True


def _summary(reaches: list[Reach], scores: Array) -> Measured:
    return Measured(reaches, float(np.ptp(scores)), len(np.unique(scores.ravel()[:: scores.size // 4096 | 1])) > 256)


def _extremes(voxels: Array) -> list[Any]:
    """Values far enough from the rest that even a filter's faintest taps can flip a yes or a no."""
    if voxels.dtype.kind in "iu":
        return [np.iinfo(voxels.dtype).max, np.iinfo(voxels.dtype).min]
    return [1000 * np.abs(voxels).max(), 0]


def _swamped(scorer: Scorer, voxels: Array, whole: Array, kept: tuple[slice, ...], align: Shape | None) -> Array:
    """Which scores within `kept` change when all the voxels outside it become extreme."""
    changed = np.zeros(whole[kept].shape, bool)
    for extreme in _extremes(voxels):
        swamped = np.full_like(voxels, extreme)
        swamped[:, *kept] = voxels[:, *kept]
        with suppress(Exception):
            changed |= finite_scores(scorer, swamped, align)[kept] != whole[kept]
    return changed


def _pointwise(scorer: Scorer, make: Callable[[Shape], Array], align: Shape | None) -> Measured | None:
    """The common case, settled in a few calls: two opposite corners score as they do in the whole."""
    ndim = scorer.input_spec.ndim
    steps = align or (1,) * ndim
    voxels = make(tuple(-(-(32 if ndim == 3 else 96) // step) * step for step in steps))
    whole = finite_scores(scorer, voxels, align)
    found = _summary([Reach(step, np.empty(0)) for step in steps], whole)
    cuts = [(n // 2 - 3) // step * step or step for n, step in zip(whole.shape, steps, strict=True)]
    corners = tuple(slice(cut, None) for cut in cuts), tuple(map(slice, cuts))
    if not all(np.array_equal(finite_scores(scorer, voxels[:, *corner], align), whole[corner]) for corner in corners):
        return None
    return found if found.smooth or not _swamped(scorer, voxels, whole, corners[0], align).any() else None


def _along(scorer: Scorer, make: Callable[[Shape], Array], axis: int, align: Shape | None) -> Measured | None:
    """Try longer patches until the edges' effect is seen to end, and wider ones if the detector fails."""
    input_spec = scorer.input_spec
    if input_spec.tile:
        sizes = [[tuple(n - 2 * t for n, t in zip(input_spec.tile, input_spec.trim or (0,) * 3, strict=False))]]
    else:
        widths = _WIDTHS[input_spec.ndim < 3 :]
        sizes = [
            [tuple(length if a == axis else width for a in range(input_spec.ndim)) for width in widths]
            for length in _LENGTHS[input_spec.ndim]
        ]
    result = None
    for shapes in sizes:
        for shape in shapes:
            with suppress(Exception):
                result = _Axis(scorer, make, shape, axis, align).measure()
                break
        if result is not None and result.reaches[0].errors is not None:
            break
    return result


class _Axis:
    """One test patch, tiled in several ways along one axis."""

    def __init__(
        self, scorer: Scorer, make: Callable[[Shape], Array], shape: Shape, axis: int, align: Shape | None
    ) -> None:
        self.scorer, self.axis, self.align, self.length = scorer, axis, align, shape[axis]
        self.is_tile = scorer.input_spec.tile is not None
        self.strides = [n for n in _STRIDES if n <= self.length // 6] or [1]
        # A shift that every stride divides.
        safe = max(n for n in self.strides if n & (n - 1) == 0) if self.is_tile else self.length // 2
        self.safe = safe if align is None else max(safe // align[axis], 1) * align[axis]
        self.voxels = make(Box.of(shape).along(axis, 0, self.length + self.safe * self.is_tile).hi)
        self.whole = self._scores(0, self.length)

    def measure(self) -> Measured:
        found = _summary([], self.whole)
        errors = self._errors(self.safe)
        far = max(len(errors) // 8, 1)
        rounding, allowed = _rounding(self.whole), tolerance(self.whole)
        noise = errors[-far:].max()
        reach = int(np.flatnonzero(errors > max(4 * noise, rounding / 2)).max(initial=-1)) + 1
        if not found.smooth and not self.is_tile:
            reach = max(reach, self._swamped_reach())
        is_local = noise <= allowed and reach <= len(errors) - far
        stride = self.align[self.axis] if self.align else self.safe
        for candidate in (n for n in self.strides if self.align is None and self.safe % n == 0):
            with suppress(Exception):
                shifted = self._errors(candidate if self.is_tile else self.safe - candidate)
                beyond = shifted[min(2 * reach + candidate + 2, len(shifted) - far) :]
                if not is_local or beyond.max() <= max(8 * noise, allowed):
                    stride = candidate
                    break
        return found._replace(reaches=[Reach(stride, errors[:reach] if is_local else None)])

    def _span(self, lo: int, hi: int) -> tuple[slice, ...]:
        return (*[slice(None)] * self.axis, slice(lo, hi))

    def _scores(self, lo: int, hi: int) -> Array:
        return finite_scores(self.scorer, self.voxels[:, *self._span(lo, hi)], self.align)

    def _profile(self, values: Array) -> Array:
        return np.asarray(np.moveaxis(values, self.axis, 0).reshape(values.shape[self.axis], -1).max(axis=1))

    def _errors(self, start: int) -> Array:
        """The largest change in a score at each distance from an edge, when a tile begins at `start`."""
        later = self.whole[self._span(start, self.length)]
        if self.is_tile:
            moved = self._scores(start, start + self.length)[self._span(0, self.length - start)]
            change = self._profile(np.abs(moved - later))
            return np.asarray(np.maximum(change, change[::-1])[: len(change) // 2])
        after = self._profile(np.abs(self._scores(start, self.length) - later))
        before = self._profile(np.abs(self._scores(0, start) - self.whole[self._span(0, start)]))[::-1]
        side = min(len(after), len(before))
        return np.asarray(np.maximum(after[:side], before[:side]))

    def _swamped_reach(self) -> int:
        spans = self._span(self.safe, self.length), self._span(0, self.safe)
        after, before = (self._profile(_swamped(self.scorer, self.voxels, self.whole, s, self.align)) for s in spans)
        return max(int(np.flatnonzero(changed).max(initial=-1)) + 1 for changed in (after, before[::-1]))
