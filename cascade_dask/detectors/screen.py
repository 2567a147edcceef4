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
        if name in ("eroded", "dilated"):
            fold = np.minimum if name == "eroded" else np.maximum
            return np.asarray(_spread(self._smooth[0], self.steps[0], fold) - self._at(self._smooth, _SCALES))
        scale = int(name[-1])
        if name.startswith("texture"):
            self._detail = self._detail or [np.abs(self._smooth[0] - self._at(self._smooth, 1))]
            return self._at(self._detail, scale)
        values = self._at(self._smooth, scale)
        surround = scale + 1 if name.startswith("band") else _SCALES
        return values if name.startswith("value") else values - self._at(self._smooth, surround)

    def _at(self, ladder: list[Array], scale: int) -> Array:
        while len(ladder) <= scale:
            steps = self.steps[len(ladder) - 1]
            ladder.append(_spread(ladder[-1], steps, np.add) * np.float32(3.0 ** -np.count_nonzero(steps)))
        return ladder[scale]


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
    return [tuple((2**scale * size.min() / size + 0.4).astype(int).tolist()) for scale in range(_SCALES)]


def halo_of(steps: list[Shape], names: Sequence[str] = FILTERS) -> Shape:
    def reach(name: str) -> list[Shape]:
        is_short = name.startswith(("value", "texture", "band"))
        own = steps[: int(name[-1]) + name.startswith("band")] if is_short else steps
        return own + steps[:1] * name.startswith("texture")

    return tuple(max(sum(step[axis] for step in reach(name)) for name in names) for axis in range(len(steps[0])))


@dataclass(frozen=True, eq=False)
class Screen(Detector):
    """Scores by the highest of its `rules`, each `(filter - base) / spread` on one `channel` of the stage.

    A negative spread looks for dark objects. `ndim=2` filters each plane alone.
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
