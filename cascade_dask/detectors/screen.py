"""A cheap gate made of a few fixed filters, as calibration learns it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from cascade_dask import validation
from cascade_dask.detectors.base import Detector, Filter, InputSpec, Scorer, View
from cascade_dask.errors import InputError
from cascade_dask.geometry import Shape
from cascade_dask.image import Array

_SCALES = 3
_ROUND_UP = 0.4
"""A step is rounded up from 0.6 of a voxel. At 0.5, voxels just twice as long would lie on the boundary."""
FILTERS = (
    *(f"value{scale}" for scale in range(_SCALES)),
    *(f"contrast{scale}" for scale in range(_SCALES)),
    *(f"band{scale}" for scale in range(_SCALES - 1)),
    *(f"texture{scale}" for scale in range(1, _SCALES + 1)),
    "eroded",
    "dilated",
)
"""The number is how often the image is smoothed, each time twice as widely. A contrast is against the widest
smoothing, and a band against the next. Texture is the smoothed size of the finest detail. Eroded and dilated are
contrasts that ignore specks."""


class Bank:
    """The filters of one channel. They are sums of shifted copies, so no rounding depends on where a block starts."""

    def __init__(self, voxels: Array, steps: list[Shape]) -> None:
        self.steps = steps
        self._smooth = [voxels.astype(np.float32)]
        self._detail: list[Array] = []

    def apply(self, name: str) -> Array:
        """The values of one of `FILTERS`."""
        if name in ("eroded", "dilated"):
            fold = np.minimum if name == "eroded" else np.maximum
            return np.asarray(_spread(self._smooth[0], self.steps[0], fold) - self._smoothed(self._smooth, _SCALES))
        family, scale = _parse(name)
        if family == "texture":
            if not self._detail:
                self._detail.append(np.abs(self._smooth[0] - self._smoothed(self._smooth, 1)))
            return self._smoothed(self._detail, scale)
        values = self._smoothed(self._smooth, scale)
        if family == "value":
            return values
        surround = scale + 1 if family == "band" else _SCALES
        return np.asarray(values - self._smoothed(self._smooth, surround))

    def _smoothed(self, versions: list[Array], scale: int) -> Array:
        """`versions[0]` smoothed `scale` times. Each smoothing is added to `versions`, and so is done once."""
        while len(versions) <= scale:
            steps = self.steps[len(versions) - 1]
            versions.append(_spread(versions[-1], steps, np.add) * np.float32(3.0 ** -np.count_nonzero(steps)))
        return versions[scale]


def _parse(name: str) -> tuple[str, int]:
    """The family and the scale in a name such as "band1"."""
    return name[:-1], int(name[-1])


def _spread(values: Array, steps: Shape, fold: np.ufunc) -> Array:
    """Fold each voxel with those a step before and after it, axis by axis. Past the edge it stands in for them."""
    for axis, step in enumerate(steps):
        if step:
            source = np.moveaxis(values, axis, 0)
            out = np.empty_like(source)
            fold(source[step:], source[:-step], out=out[step:])
            fold(source[:step], source[:step], out=out[:step])
            fold(out[:-step], source[step:], out=out[:-step])
            fold(out[-step:], source[-step:], out=out[-step:])
            values = np.moveaxis(out, 0, axis)
    return values


def steps_of(view: View, ndim: int) -> list[Shape]:
    """The step of each smoothing along each of the last `ndim` axes. Steps are shorter where voxels are longer."""
    size = np.array((view.voxel_size or (1.0,) * ndim)[-ndim:])
    return [tuple((2**scale * size.min() / size + _ROUND_UP).astype(int).tolist()) for scale in range(_SCALES)]


def halo_of(steps: list[Shape], names: Sequence[str] = FILTERS) -> Shape:
    """The halo that the filters with these `names` need."""
    reaches = [_steps_taken(steps, name) for name in names]
    return tuple(max(sum(step[axis] for step in taken) for taken in reaches) for axis in range(len(steps[0])))


def _steps_taken(steps: list[Shape], name: str) -> list[Shape]:
    """The steps of the smoothings that a filter's value depends on."""
    if name in ("eroded", "dilated"):
        return steps
    family, scale = _parse(name)
    if family == "value":
        return steps[:scale]
    if family == "band":
        return steps[: scale + 1]
    if family == "texture":
        return [steps[0], *steps[:scale]]
    return steps


@dataclass(frozen=True, eq=False)
class Screen(Detector):
    """The gate that calibration learns: the highest of a few rules, each a fixed filter that is shifted and scaled.

    Parameters
    ----------
    rules : sequence of mappings
        Each has the keys `filter`, `channel`, `base` and `spread`, and scores ``(filter - base) / spread`` on that
        channel of the stage. A negative spread looks for dark objects.
    ndim : int, optional
        The number of axes to filter: 2 filters each plane alone. By default, all of the image's spatial axes.
    """

    kind = "screen"
    is_learned_gate = True
    rules: Sequence[Mapping[str, Any]]
    ndim: int | None = None

    def __post_init__(self) -> None:
        keys = ["filter", "channel", "base", "spread"]
        for rule in validation.listed(self.rules) or [None]:
            if not isinstance(rule, Mapping) or set(rule) != set(keys):
                raise InputError(f"a rule is {rule!r}, but must be a table of {', '.join(keys)}")
            if rule["filter"] not in FILTERS:
                raise InputError(
                    f"filter {rule['filter']!r} is unknown. {validation.nearest(str(rule['filter']), FILTERS)}"
                )
            validation.whole("channel", rule["channel"])
            validation.number("base", rule["base"])
            if not validation.number("spread", rule["spread"]):
                raise InputError("spread is 0, but must not be")
        if self.ndim is not None:
            validation.whole("ndim", self.ndim, 1, 3)

    def load(self, view: View, device: str) -> Scorer:
        rules = validation.listed(self.rules)
        channels = {validation.whole("a rule's channel", rule["channel"], 0, view.channels - 1) for rule in rules}
        steps = steps_of(view, min(self.ndim or 3, len(view.axes)))

        def score(voxels: Array) -> Array:
            banks = {channel: Bank(voxels[channel], steps) for channel in channels}
            scores = ((banks[r["channel"]].apply(r["filter"]) - r["base"]) / r["spread"] for r in rules)
            return np.asarray(reduce(np.maximum, scores))

        return Filter(InputSpec.known(halo_of(steps, [rule["filter"] for rule in rules])), score)
