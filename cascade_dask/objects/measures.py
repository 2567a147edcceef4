"""What is measured on each object. A measure that is added to `MEASURES` becomes a column of every run's table."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from cascade_dask.errors import InputError
from cascade_dask.geometry import Ints
from cascade_dask.image import Array

SUM: np.ufunc = np.add
MIN: np.ufunc = np.minimum
MAX: np.ufunc = np.maximum
ANY: np.ufunc = np.logical_or

SCORE = "score"
INTENSITY = "intensity"
"""The source that has a value for each channel of the image. Gates do not measure it."""


class Measure(NamedTuple):
    """A column of the table of objects, which is folded from the values of an object's voxels.

    The same fold takes voxels to fragments and fragments to objects, so the result does not depend on the blocks.

    Parameters
    ----------
    name : str
        The column's name. With several channels, a measure of intensity gives a column `name_0`, `name_1`, ... each.
    source : str
        The voxels' values: "score", "intensity", or the name of other values that the kind of object supplies.
    fold : numpy.ufunc
        `SUM`, `MIN`, `MAX` or `ANY`.
    is_mean : bool, default False
        Whether the result is divided by the object's number of voxels.
    transform : callable, optional
        Applied to an array of the values, in `dtype`, before they are folded, element by element.
    dtype : dtype, default float64
        The type in which values are folded. `ANY` always gives booleans.
    """

    name: str
    source: str
    fold: np.ufunc
    is_mean: bool = False
    transform: Callable[[Array], Array] | None = None
    dtype: DTypeLike = np.float64

    @property
    def column_dtype(self) -> DTypeLike:
        return bool if self.fold is ANY else self.dtype

    def transformed(self, values: Array) -> Array:
        # Cast first, since the square of a 16-bit intensity does not fit 16 bits.
        return values if self.transform is None else self.transform(values.astype(self.dtype))


MEASURES = (
    Measure("score", SCORE, SUM, is_mean=True),
    Measure("mean_intensity", INTENSITY, SUM, is_mean=True),
)


_TAKEN_NAMES = re.compile(
    r"id|image|voxels|touches_edge|[tzyx](_min|_max|_um)?|length_um|area_um2|volume_um3"  # The table's own columns.
    r"|key|moments|lo|hi|start|stop|label|block|is_(cut|wanted|duplicate|reported)"  # Those of fragments and pieces.
    r"|.*_\d+"  # Those of a measure in several channels.
)


def check_measures(measures: Sequence[Measure]) -> None:
    """Refuse measures whose columns would clash, or whose values would depend on the blocks."""
    names = [measure.name for measure in measures]
    for built_in in MEASURES:
        if built_in.name not in names:
            raise InputError(f"the measures are {names}, but one must be {built_in.name!r}. Add yours to MEASURES.")
    for measure in measures:
        if names.count(measure.name) > 1 or _TAKEN_NAMES.fullmatch(measure.name):
            raise InputError(
                f"a measure is called {measure.name!r}, but that name is taken, as are all that end in _ and a number. "
                "Give it another."
            )
        if measure.fold not in (SUM, MIN, MAX, ANY):
            raise InputError(f"the fold of {measure.name!r} is {measure.fold!r}, but must be SUM, MIN, MAX or ANY")
        if measure.is_mean and measure.fold is not SUM:
            raise InputError(f"{measure.name!r} is a mean, so its fold must be SUM")


def with_sources(measures: Iterable[Measure], sources: Collection[str]) -> list[Measure]:
    """The measures that can be taken from `sources`. Only intensities may be missing, as they are at a gate."""
    return [measure for measure in measures if measure.source != INTENSITY or INTENSITY in sources]


def measure_spans(measures: Iterable[Measure], values: Mapping[str, Array], firsts: Ints) -> dict[str, Array]:
    """Each measure's column for consecutive spans of voxels, which begin at the rows `firsts` of `values`."""
    return {
        measure.name: measure.fold.reduceat(
            measure.transformed(values[measure.source]), firsts, dtype=measure.column_dtype
        )
        for measure in with_sources(measures, values)
    }


def empty_columns(measures: Iterable[Measure], channels: int) -> dict[str, Array]:
    """Each measure's column without rows, for the intensities of so many `channels`."""
    columns = {}
    for measure in measures:
        if measure.source != INTENSITY:
            columns[measure.name] = np.empty(0, measure.column_dtype)
        elif channels:
            columns[measure.name] = np.empty((0, channels), measure.column_dtype)
    return columns
