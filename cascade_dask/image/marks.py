"""The rules for an image of marks, which has one whole number for each voxel, and 0 for the background.

Masks, training labels and the truth of an evaluation are all such images.
"""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np

from cascade_dask.errors import InputError
from cascade_dask.geometry import Box, Grid
from cascade_dask.image.colours import Colours
from cascade_dask.image.image import Image
from cascade_dask.image.source import Array
from cascade_dask.image.tiles import tile_shape
from cascade_dask.storage import names

# Every worker checks a mask as it loads it, so this is about a second's reading. It holds a 25 um mouse atlas.
_SURVEYED_VOXELS = 2**28
_LISTED_VALUES = 12


@runtime_checkable
class RunResult(Protocol):
    """The result of a run."""

    @property
    def path(self) -> str: ...

    def require_finished(self) -> None: ...


def labels_if_run(source: Any) -> Any:
    """The path of a run's labels, if `source` is a run or its local folder, and otherwise `source`."""
    folder = source.path if isinstance(source, RunResult) else source
    if not isinstance(folder, str | os.PathLike):
        return source
    folder = os.path.expanduser(folder)
    if os.path.isfile(f"{folder}/{names.RUN}"):
        if not os.path.isfile(f"{folder}/{names.SUMMARY}") or not os.path.isdir(f"{folder}/{names.LABELS}"):
            raise InputError(f"{folder} holds a cohort or an unfinished run. Give the folder of one finished run.")
    elif not isinstance(source, RunResult):
        return source
    return f"{folder}/{names.LABELS}"


def colour_axes(source: Any, axes: Sequence[str]) -> str | None:
    """The stored axes of an array that has `axes` and then RGB or RGBA, as `imread` gives it."""
    is_colour = isinstance(source, np.ndarray) and source.ndim == len(axes) + 1 and source.shape[-1] in (3, 4)
    return "".join(axes) + "c" if is_colour else None


def require_whole(values: Array, location: str) -> None:
    """Refuse marks that are not whole numbers of 0 or more."""
    if values.dtype.kind in "bu":
        return
    wrong = values < 0
    if values.dtype.kind == "f":
        wrong |= ~np.isfinite(values) | (np.floor(values) != values)
    if wrong.any():
        raise InputError(
            f"the marks in {location} hold {values[wrong][0]:g}, but must be whole numbers of 0 or more. "
            "Threshold them first if they are probabilities."
        )


@dataclass(frozen=True)
class MarkedImage:
    """A mask or label image, as an `image` of one channel. `colours` are its values but 0, if it was in colours."""

    image: Image
    colours: Sequence[int] = ()

    @classmethod
    def of(cls, picture: Image) -> MarkedImage:
        if picture.channels == 1:
            return cls(picture)
        source = Colours.of(picture)
        plain = replace(picture, dtype=source.dtype, channel_names=("0",), levels=picture.levels[:1], sources=(source,))
        return cls(plain, source.colours)

    def require_background(self) -> None:
        """Refuse an image without a 0, all of which would be marked, unless it has a single value and no colour."""
        values: set[int] = set()
        for voxels in self._tiles():
            require_whole(voxels, self.image.location)
            if not voxels.all():
                return
            values |= {voxels.min(), voxels.max()}
        if len(values) > 1 or self.colours:
            raise InputError(
                f"the marks in {self.image.location} hold {self.listed()}, but no 0, which stands for the background. "
                "Give the value that marks what you want as label, or set the background to 0."
            )

    def require_some(self) -> None:
        """Refuse an image that marks nothing."""
        if self._is_surveyed and not any(voxels.any() for voxels in self._tiles()):
            raise InputError(f"{self.image.location} is 0 everywhere, so it marks nothing. Check the file.")

    def require_value(self, key: str, value: int) -> None:
        """Refuse an image that lacks the `value` which the user gave as `key`."""
        if self._is_surveyed and not any((voxels == value).any() for voxels in self._tiles()):
            raise InputError(
                f"{key} is {value}, but the marks in {self.image.location} hold only {self.listed()}. Choose one."
            )

    def listed(self) -> str:
        """The values, for a message: the commonest, with their shares of the voxels."""
        counts: Counter[Any] = Counter()
        for voxels in self._tiles():
            values, uses = np.unique(voxels.view(np.uint8) if voxels.dtype == bool else voxels, return_counts=True)
            counts.update(dict(zip(values.tolist(), uses.tolist(), strict=True)))
        items = []
        for value, count in sorted(counts.most_common(_LISTED_VALUES)):
            colour = f"the colour #{value:06x}, " if value in self.colours else ""
            items.append(f"{value:.20g} ({colour}{100 * count / counts.total():.3g}%)")
        others = len(counts) - len(items)
        return ", ".join(items) + (f" and {others:,} rarer values" if others else "")

    @property
    def _is_surveyed(self) -> bool:
        """Whether `_tiles` are all of the image."""
        return math.prod(self.image.levels[0].shape) <= _SURVEYED_VOXELS

    def _tiles(self) -> Iterator[Array]:
        """The tiles of the image, or a sample if it is large. A seeded random order lets a search end early."""
        level = self.image.levels[0]
        grid = Grid(level.shape, tile_shape(level.chunks, level.shape))
        count = grid.count if self._is_surveyed else min(grid.count, _SURVEYED_VOXELS // Box.of(grid.cell).size)
        for tile in np.random.default_rng(0).choice(grid.count, count, replace=False).tolist():
            yield self.image.read(0, grid.box(tile))[0]
