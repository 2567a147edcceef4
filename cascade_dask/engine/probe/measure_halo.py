"""Measures a detector's reach and stride, by scoring a test patch whole and in parts, and comparing the scores."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from cascade_dask.detectors.base import InputSpec, Scorer
from cascade_dask.engine.probe.scoring import (
    SMALL_SIDE,
    finite_scores,
    round_up,
    rounding_error,
    tolerance,
)
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array

_STRIDES = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
_LEAST_STRIDES_IN_PATCH = 6
"""A stride is tried only on a patch that is this many times as long."""
_LENGTHS = {1: (384, 3072, 24576), 2: (96, 384, 1536), 3: (96, 384)}
"""By number of axes: a patch's lengths along the measured axis. Half of each is a multiple of the strides tried."""
_WIDTHS = {1: (96, 128), 2: (96, 128), 3: (32, 96, 128)}
"""By number of axes: a patch's sizes along the other axes. The next is tried if the detector fails."""
_MOST_PATCHES = {1: 16, 2: 4, 3: 2}
"""By number of axes: how many different patches a thorough measurement tries."""
_FAR_PART = 8
"""The last eighth of the distances from an edge is taken to be out of reach, so the changes there are noise."""
_REACH_OVER_NOISE = 4
"""A change of this many times the noise is an effect of the edge."""
_STRIDE_OVER_NOISE = 8
"""A change of this many times the noise, out of the edge's reach, is an effect of a wrong stride."""
_SCORES_COUNTED = 4096
_GRADED_VALUES = 256
"""Scores are graded if about `_SCORES_COUNTED` of them have more values than a byte holds."""

MakePatch = Callable[[Shape], Array]
"""Gives a test patch of (channels, *shape)."""


class Reach(NamedTuple):
    """What a detector needs along one axis.

    Attributes:
        stride: Shifting the input by a multiple of this shifts the scores, and changes nothing else.
        errors: The largest change in a score at each distance from a block's edge, as far as there is any. None if
            scores change however far away the edge is.
    """

    stride: int
    errors: Array | None

    @property
    def length(self) -> float:
        """How far from an edge scores change."""
        return math.inf if self.errors is None else len(self.errors)


class Measurement(NamedTuple):
    """A detector's reach along each of its axes.

    Attributes:
        spread: The range of the scores.
        is_graded: Whether scores take many values. Those of few, such as yes and no, show only part of the reach.
    """

    reaches: list[Reach]
    spread: float
    is_graded: bool

    @classmethod
    def of(cls, reaches: list[Reach], scores: Array) -> Measurement:
        return cls(reaches, float(np.ptp(scores)), _is_graded(scores))

    @property
    def is_global(self) -> bool:
        return any(reach.errors is None for reach in self.reaches)


def measure(
    scorer: Scorer, make_patch: Callable[[int, Shape], Array], align: Shape | None, thorough: bool
) -> Measurement | None:
    """The scorer's reach, or None if it fails on the patches. `make_patch` gives the n-th test patch of a shape.

    If `thorough`, more patches are tried where one shows little, and each axis keeps its longest reach. The strides
    are measured unless `align` gives them.
    """
    ndim = scorer.input_spec.ndim
    measurements = []
    for number in range(_MOST_PATCHES[ndim] if thorough else 1):
        measurement = _measure_once(scorer, partial(make_patch, number), align)
        if measurement is None:
            break
        measurements.append(measurement)
        # With one axis, an edge is a single voxel, so even graded scores can hide some of the reach.
        if measurement.is_global or (measurement.is_graded and ndim > 1):
            break
    return _longest(measurements) if measurements else None


def _longest(measurements: Sequence[Measurement]) -> Measurement:
    """One measurement that covers all those of several patches."""
    reaches = []
    for along_axis in zip(*(item.reaches for item in measurements), strict=True):
        stride = math.lcm(*(reach.stride for reach in along_axis))
        reaches.append(Reach(stride, max(along_axis, key=lambda reach: reach.length).errors))
    spread = max(item.spread for item in measurements)
    return Measurement(reaches, spread, is_graded=any(item.is_graded for item in measurements))


def _measure_once(scorer: Scorer, make_patch: MakePatch, align: Shape | None) -> Measurement | None:
    if scorer.input_spec.tile is None:
        with suppress(Exception):
            if pointwise := _if_pointwise(scorer, make_patch, align):
                return pointwise
    tried = [_measure_axis(scorer, make_patch, axis, align) for axis in range(scorer.input_spec.ndim)]
    by_axis = [item for item in tried if item is not None]
    if len(by_axis) < len(tried):
        return None
    reaches = [reach for item in by_axis for reach in item.reaches]
    spread = max(item.spread for item in by_axis)
    return Measurement(reaches, spread, is_graded=all(item.is_graded for item in by_axis))


def _is_graded(scores: Array) -> bool:
    # An odd step does not fall in with the patch's rows.
    step = (scores.size // _SCORES_COUNTED) | 1
    return len(np.unique(scores.ravel()[::step])) > _GRADED_VALUES


def _if_pointwise(scorer: Scorer, make_patch: MakePatch, align: Shape | None) -> Measurement | None:
    """A reach of 0, if two opposite corners of a patch score as they do in the whole. This takes only a few calls."""
    ndim = scorer.input_spec.ndim
    strides = (1,) * ndim if align is None else align
    voxels = make_patch(tuple(round_up(SMALL_SIDE[ndim], stride) for stride in strides))
    whole = finite_scores(scorer, voxels, align)
    # Three voxels off the middle, the cut falls on no usual stride that was left unstated.
    cuts = [max((side // 2 - 3) // stride, 1) * stride for side, stride in zip(whole.shape, strides, strict=True)]
    far_corner = tuple(slice(cut, None) for cut in cuts)
    near_corner = tuple(slice(cut) for cut in cuts)
    for corner in (far_corner, near_corner):
        if not np.array_equal(finite_scores(scorer, voxels[:, *corner], align), whole[corner]):
            return None
    measurement = Measurement.of([Reach(stride, np.empty(0)) for stride in strides], whole)
    if not measurement.is_graded and _changed_by_extremes(scorer, voxels, whole, far_corner, align).any():
        return None
    return measurement


def _changed_by_extremes(
    scorer: Scorer, voxels: Array, whole: Array, kept: tuple[slice, ...], align: Shape | None
) -> Array:
    """Which scores within `kept` change when all the voxels outside it take an extreme value.

    Such values let even a filter's smallest weights turn a no into a yes, which noise seldom does.
    """
    if voxels.dtype.kind in "iu":
        extremes = [np.iinfo(voxels.dtype).max, np.iinfo(voxels.dtype).min]
    else:
        extremes = [1000 * np.abs(voxels).max(), 0]
    changed = np.zeros(whole[kept].shape, bool)
    for extreme in extremes:
        surrounded = np.full_like(voxels, extreme)
        surrounded[:, *kept] = voxels[:, *kept]
        with suppress(Exception):
            changed |= finite_scores(scorer, surrounded, align)[kept] != whole[kept]
    return changed


def _measure_axis(scorer: Scorer, make_patch: MakePatch, axis: int, align: Shape | None) -> Measurement | None:
    """The reach along one axis. Patches get longer until it is seen to end, and wider if the detector fails."""
    measurement = None
    for same_length in _patch_shapes(scorer.input_spec, axis):
        for shape in same_length:
            with suppress(Exception):
                measurement = _ScoredPatch.of(scorer, make_patch, shape, axis, align).measure()
                break
        if measurement is not None and not measurement.is_global:
            break
    return measurement


def _patch_shapes(input_spec: InputSpec, axis: int) -> list[list[Shape]]:
    """For each length along `axis`, the shapes to try."""
    if input_spec.tile:
        return [[tile_output_shape(input_spec)]]
    ndim = input_spec.ndim
    return [
        [tuple(length if other == axis else width for other in range(ndim)) for width in _WIDTHS[ndim]]
        for length in _LENGTHS[ndim]
    ]


def tile_output_shape(input_spec: InputSpec) -> Shape:
    """The shape of the scores of a scorer that takes only one shape of input."""
    assert input_spec.tile is not None
    trim = (0,) * len(input_spec.tile) if input_spec.trim is None else input_spec.trim
    return tuple(side - 2 * cut for side, cut in zip(input_spec.tile, trim, strict=True))


def _strides_for(length: int) -> list[int]:
    return [stride for stride in _STRIDES if stride == 1 or stride * _LEAST_STRIDES_IN_PATCH <= length]


def _span(axis: int, lo: int, hi: int) -> tuple[slice, ...]:
    """The index of a range along one axis."""
    return (*[slice(None)] * axis, slice(lo, hi))


@dataclass(frozen=True)
class _ScoredPatch:
    """A test patch with its scores, to be scored again from other starting points along `axis`.

    Attributes:
        whole: The scores of the first `length` voxels. There are more voxels only for a scorer with a fixed tile,
            which is shifted where another is cut short.
        aligned_start: A starting point that every likely stride divides.
    """

    scorer: Scorer
    align: Shape | None
    axis: int
    length: int
    aligned_start: int
    voxels: Array
    whole: Array

    @classmethod
    def of(cls, scorer: Scorer, make_patch: MakePatch, shape: Shape, axis: int, align: Shape | None) -> _ScoredPatch:
        length = shape[axis]
        has_tile = scorer.input_spec.tile is not None
        start = max(stride for stride in _strides_for(length) if stride.bit_count() == 1) if has_tile else length // 2
        if align is not None:
            start = max(start // align[axis], 1) * align[axis]
        voxels = make_patch(Box.of(shape).along(axis, 0, length + start).hi if has_tile else shape)
        whole = finite_scores(scorer, voxels[:, *_span(axis, 0, length)], align)
        return cls(scorer, align, axis, length, start, voxels, whole)

    @property
    def has_tile(self) -> bool:
        return self.scorer.input_spec.tile is not None

    def measure(self) -> Measurement:
        errors = self._errors(self.aligned_start)
        far = max(len(errors) // _FAR_PART, 1)
        noise = errors[-far:].max()
        reach = _length_of(errors > max(_REACH_OVER_NOISE * noise, rounding_error(self.whole) / 2))
        if not _is_graded(self.whole) and not self.has_tile:
            reach = max(reach, self._reach_of_extremes())
        is_local = noise <= tolerance(self.whole) and reach <= len(errors) - far
        if self.align is not None:
            stride = self.align[self.axis]
        else:
            allowed = max(_STRIDE_OVER_NOISE * noise, tolerance(self.whole)) if is_local else math.inf
            stride = self._least_stride(reach, far, allowed)
        return Measurement.of([Reach(stride, errors[:reach] if is_local else None)], self.whole)

    def _least_stride(self, reach: int, far: int, allowed: float) -> int:
        """The least shift that the detector accepts, and that changes no score out of reach by more than `allowed`."""
        for stride in _strides_for(self.length):
            if self.aligned_start % stride:
                continue
            with suppress(Exception):
                errors = self._errors(stride if self.has_tile else self.aligned_start - stride)
                out_of_reach = errors[min(2 * reach + stride + 2, len(errors) - far) :]
                if out_of_reach.max() <= allowed:
                    return stride
        return self.aligned_start

    def _errors(self, start: int) -> Array:
        """The largest change in a score at each distance from an edge, when a block begins at `start`."""
        expected = self.whole[_span(self.axis, start, self.length)]
        if self.has_tile:
            shifted = self._scores(start, start + self.length)[_span(self.axis, 0, self.length - start)]
            change = self._profile(np.abs(shifted - expected))
            return np.asarray(np.maximum(change, change[::-1])[: len(change) // 2])
        after = self._profile(np.abs(self._scores(start, self.length) - expected))
        before = self._profile(np.abs(self._scores(0, start) - self.whole[_span(self.axis, 0, start)]))[::-1]
        common = min(len(after), len(before))
        return np.asarray(np.maximum(after[:common], before[:common]))

    def _reach_of_extremes(self) -> int:
        """How far extreme values on one side of a cut change the scores on the other."""

        def changed(lo: int, hi: int) -> Array:
            kept = _span(self.axis, lo, hi)
            return self._profile(_changed_by_extremes(self.scorer, self.voxels, self.whole, kept, self.align))

        after = changed(self.aligned_start, self.length)
        before = changed(0, self.aligned_start)[::-1]
        return max(_length_of(after), _length_of(before))

    def _scores(self, lo: int, hi: int) -> Array:
        return finite_scores(self.scorer, self.voxels[:, *_span(self.axis, lo, hi)], self.align)

    def _profile(self, values: Array) -> Array:
        """The largest of `values` at each place along the axis."""
        return np.asarray(np.moveaxis(values, self.axis, 0).reshape(values.shape[self.axis], -1).max(axis=1))


def _length_of(changed: Array) -> int:
    """The length of a row of flags, up to its last true one."""
    return int(np.flatnonzero(changed).max(initial=-1)) + 1
