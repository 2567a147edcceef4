"""The report's histograms of sizes and scores."""

import math
from typing import NamedTuple

import numpy as np

from cascade_dask.formatting import number_text
from cascade_dask.image import Array

_FEWEST_BINS = 8
_MOST_BINS = 32
# Sizes whose largest is more than this many times the smallest get a logarithmic axis.
_MOST_LINEAR_RATIO = 50


class Bar(NamedTuple):
    left: float
    right: float
    height: float


class Tick(NamedTuple):
    place: float
    text: str


class Histogram(NamedTuple):
    """A histogram to draw. Places and heights run from 0 to 1, and `peak` is the count of the highest bar."""

    title: str
    bars: list[Bar]
    ticks: list[Tick]
    peak: int
    lower_quartile: str
    median: str
    upper_quartile: str


def histogram(title: str, values: Array, unit: float | None = None) -> Histogram | None:
    """The histogram of the finite `values`, or None if there are none.

    With a `unit`, the values are whole counts of it, and the axis is logarithmic if they span much.
    """
    values = np.sort(values[np.isfinite(values)].astype(float))
    if not len(values):
        return None
    low, high = float(values[0]), float(values[-1])
    bins = min(max(round(2 * math.sqrt(len(values))), _FEWEST_BINS), _MOST_BINS)
    is_log = unit is not None and low > 0 and high > _MOST_LINEAR_RATIO * low
    edges = _real_edges(low, high, bins) if unit is None else _whole_edges(low, high, bins, is_log)
    counts, _ = np.histogram(values, edges)
    size = unit or 1
    on_axis = np.log10 if is_log else np.asarray
    start, stop = on_axis(edges[[0, -1]] * size)
    places = (on_axis(edges * size) - start) / (stop - start)
    peak = int(counts.max())
    bars = [Bar(places[index], places[index + 1], count / peak) for index, count in enumerate(counts) if count]
    tick_values = _log_ticks(start, stop) if is_log else _linear_ticks(start, stop)
    ticks = [Tick((on_axis(value) - start) / (stop - start), f"{value:,.10g}") for value in tick_values]
    ranks = np.array([0.25, 0.5, 0.75]) * (len(values) - 1)
    lower, median, upper = map(number_text, np.interp(ranks, np.arange(len(values)), values) * size)
    return Histogram(f"{title}, on a log scale" if is_log else title, bars, ticks, peak, lower, median, upper)


def _whole_edges(low: float, high: float, bins: int, is_log: bool) -> Array:
    """Edges halfway between whole numbers, so that no bin is empty merely because no whole number falls in it."""
    if is_log:
        return np.asarray(np.unique(np.rint(np.geomspace(low, high + 1, bins + 1))) - 0.5)
    step = math.ceil((high - low + 1) / bins)
    return np.arange(low - step, high + 2 * step + 0.5, step) - 0.5


def _real_edges(low: float, high: float, bins: int) -> Array:
    """The edges of an odd number of bins, so that values which are all equal fall in the middle one."""
    padding = 0.0
    if high - low <= 1e-9 * abs(high):
        padding = abs(low) / 10 if low else 1
    odd_bins = bins if bins % 2 else bins + 1
    return np.linspace(low - padding, high + padding, odd_bins + 1)


def _log_ticks(start: float, stop: float) -> list[float]:
    """Up to about five powers of ten. `start` and `stop` are logarithms."""
    step = int((stop - start) // 5) + 1
    return [10.0**power for power in range(math.ceil(start), math.floor(stop) + 1, step)]


def _linear_ticks(start: float, stop: float) -> list[float]:
    """Up to about six multiples of 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10((stop - start) / 5))
    step = next(n * power for n in (1, 2, 5, 10) if (stop - start) / (n * power) <= 6)
    return [n * step for n in range(math.ceil(start / step), math.floor(stop / step) + 1)]
