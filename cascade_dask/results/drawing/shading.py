"""From stored values to colours."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cascade_dask.image import Array, Image

_HUES = {"green": (0, 1, 0), "magenta": (1, 0, 1), "blue": (0, 0.35, 1)}
_QUANTILES = (0.005, 0.9998)
_OWN_QUANTILE, _AROUND_QUANTILE = 0.98, 0.75
_SAMPLE = 2**18
_PROFILE_ROWS = 96


def is_colour(image: Image) -> bool:
    """Three channels of bytes. In a plane, a fourth without a name is taken for alpha."""
    has_alpha = image.channel_names == ("0", "1", "2", "3") and "z" not in image.axes
    return image.dtype == np.uint8 and (image.channels == 3 or has_alpha)


def shown_channels(image: Image, preferred: Sequence[int]) -> tuple[int, ...]:
    """A colour picture's three, or else the first few of `preferred`."""
    return (0, 1, 2) if is_colour(image) else tuple(preferred[: len(_HUES)])


@dataclass(frozen=True)
class Shading:
    """Each channel runs from black at `low` to its hue at `high`. `key` says so in words."""

    low: Array
    high: Array
    hues: Array
    key: str

    @classmethod
    def of(cls, image: Image, channels: Sequence[int], values: Array) -> Shading:
        """`values` has a row for each of `channels`."""
        if is_colour(image) and len(channels) == 3:
            return cls(np.zeros(3), np.full(3, 255.0), np.eye(3), "colours as stored")
        low, high = np.array([_span(row) for row in values]).T
        spans = [f"{a:.5g} to {b:.5g}" for a, b in zip(low, high, strict=True)]
        names = [f"channel {image.channel_names[channel]}" for channel in channels]
        if len(channels) == 1:
            return cls(low, high, np.ones((1, 3)), f"{names[0]}, " * (image.channels > 1) + f"values {spans[0]}")
        key = "; ".join(f"{name} in {hue}, {span}" for name, hue, span in zip(names, _HUES, spans, strict=False))
        return cls(low, high, np.array(list(_HUES.values())[: len(channels)]), key)

    def gain(self, own: Array, around: Array) -> int:
        """The whole factor that makes a dim object bright, from its `own` values and those `around` it.

        Each has a row a channel. Most of the surroundings stay in range, so that a dark object is not washed out.
        """
        shares = []
        for values, quantile in ((own, _OWN_QUANTILE), (around, _AROUND_QUANTILE)):
            for row, low, high in zip(values, self.low, self.high, strict=True):
                if high > low and len(finite := row[np.isfinite(row)]):
                    shares.append((np.quantile(finite.astype(float), quantile) - low) / (high - low))
        peak = max(shares, default=0)
        return max(int(1 / peak), 1) if peak > 0 else 1

    def brightened(self, gain: int) -> Shading:
        return replace(self, high=self.low + (self.high - self.low) / gain)

    def rgb(self, voxels: Array) -> Array:
        """uint8 (rows, columns, 3) from (channels, rows, columns). (channels, columns) is drawn as a profile."""
        span = np.where(self.high > self.low, self.high - self.low, 1)
        with np.errstate(all="ignore"):
            shares = np.nan_to_num((np.moveaxis(voxels, 0, -1) - self.low) / span).clip(0, 1).astype(np.float32)
        if voxels.ndim == 2:
            shares = np.float32(0.75) * (shares > np.linspace(1.08, -0.02, _PROFILE_ROWS)[:, None, None])
        mixed = sum(shares[..., index, None] * hue for index, hue in enumerate(self.hues.astype(np.float32) * 255))
        return np.asarray(np.minimum(mixed + 0.5, 255), np.uint8)


def _span(values: Array) -> tuple[float, float]:
    values = values[np.isfinite(values)]
    if not len(values):
        return 0, 1
    sample = np.sort(values[:: len(values) // _SAMPLE + 1])
    low, high = (float(sample[round(share * (len(sample) - 1))]) for share in _QUANTILES)
    # In a very sparse image the objects lie beyond any quantile.
    return (low, high) if high > low else (float(values.min()), float(values.max()))
