"""From stored values to colours."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cascade_dask.image import Array, Image

# These stay apart for readers who confuse red and green.
_HUES = {"green": (0, 1, 0), "magenta": (1, 0, 1), "blue": (0, 0.35, 1)}
# The quantiles of black and of full brightness. The upper is high because objects are sparse.
_BLACK_QUANTILE = 0.005
_BRIGHT_QUANTILE = 0.9998
# A gain keeps these shares of an object's own values, and of those around it, below full brightness.
_OWN_QUANTILE = 0.98
_AROUND_QUANTILE = 0.75
_SAMPLE_VALUES = 2**18
_PROFILE_ROWS = 96


def is_colour(image: Image) -> bool:
    """Whether an image is red, green and blue bytes. In a plane, a fourth channel without a name is taken for alpha."""
    has_alpha = image.channel_names == ("0", "1", "2", "3") and "z" not in image.axes
    return image.dtype == np.uint8 and (image.channels == 3 or has_alpha)


def shown_channels(image: Image, preferred: Sequence[int]) -> tuple[int, ...]:
    """The channels to draw: a colour picture's three, or else the first few of `preferred`."""
    return (0, 1, 2) if is_colour(image) else tuple(preferred[: len(_HUES)])


@dataclass(frozen=True)
class Shading:
    """A colour map. Each channel runs from black at `low` to its hue at `high`, and `key` says so in words."""

    low: Array
    high: Array
    hues: Array
    key: str

    @classmethod
    def of(cls, image: Image, channels: Sequence[int], values: Array) -> Shading:
        """The shading that suits `values`, which has a row for each of `channels`."""
        if is_colour(image) and len(channels) == 3:
            return cls(np.zeros(3), np.full(3, 255.0), np.eye(3), "colours as stored")
        low, high = np.array([_contrast_limits(row) for row in values]).T
        spans = [f"{a:.5g} to {b:.5g}" for a, b in zip(low, high, strict=True)]
        names = [f"channel {image.channel_names[channel]}" for channel in channels]
        if len(channels) == 1:
            key = f"{names[0]}, values {spans[0]}" if image.channels > 1 else f"values {spans[0]}"
            return cls(low, high, np.ones((1, 3)), key)
        key = "; ".join(f"{name} in {hue}, {span}" for name, hue, span in zip(names, _HUES, spans, strict=False))
        return cls(low, high, np.array(list(_HUES.values())[: len(channels)]), key)

    def gain(self, own: Array, around: Array) -> int:
        """The whole factor that makes a dim object bright, from its `own` values and those `around` it.

        Each has a row for each channel. Most of the surroundings stay in range, so a dark object is not washed out.
        """
        brightness = []
        for values, quantile in ((own, _OWN_QUANTILE), (around, _AROUND_QUANTILE)):
            for row, low, high in zip(values, self.low, self.high, strict=True):
                finite = row[np.isfinite(row)]
                if high > low and len(finite):
                    brightness.append((np.quantile(finite.astype(float), quantile) - low) / (high - low))
        peak = max(brightness, default=0)
        return max(int(1 / peak), 1) if peak > 0 else 1

    def brightened(self, gain: int) -> Shading:
        return replace(self, high=self.low + (self.high - self.low) / gain)

    def rgb(self, voxels: Array) -> Array:
        """A picture, uint8 (rows, columns, 3), of (channels, rows, columns). (channels, columns) gives a profile."""
        span = np.where(self.high > self.low, self.high - self.low, 1)
        with np.errstate(all="ignore"):
            shares = np.nan_to_num((np.moveaxis(voxels, 0, -1) - self.low) / span).clip(0, 1).astype(np.float32)
        if voxels.ndim == 2:
            # The rows reach a little past both ends, so that the highest and the lowest value show.
            heights = np.linspace(1.08, -0.02, _PROFILE_ROWS)[:, None, None]
            shares = np.where(shares > heights, np.float32(0.75), np.float32(0))
        mixed = sum(shares[..., index, None] * hue for index, hue in enumerate(self.hues.astype(np.float32) * 255))
        return np.asarray(np.minimum(mixed + 0.5, 255), np.uint8)


def _contrast_limits(values: Array) -> tuple[float, float]:
    """The values to show as black and as fully bright."""
    values = values[np.isfinite(values)]
    if not len(values):
        return 0, 1
    sample = np.sort(values[:: len(values) // _SAMPLE_VALUES + 1])
    low, high = (float(sample[round(share * (len(sample) - 1))]) for share in (_BLACK_QUANTILE, _BRIGHT_QUANTILE))
    # In a very sparse image the objects lie beyond any quantile.
    return (low, high) if high > low else (float(values.min()), float(values.max()))
