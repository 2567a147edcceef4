"""The images that a TIFF holds, of which the option `series` picks one, and the meaning of their axes.

tifffile groups pages into series. Here `series` is one of those, and `file` is an open `tifffile.TiffFile`.
"""

import itertools
import json
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from tifffile import TIFF

from cascade_dask.errors import InputError
from cascade_dask.image.formats.tiff import micro_manager
from cascade_dask.image.source import Array
from cascade_dask.storage.location import Location, natural_order

FILE_SETS = ("ome", "mmstack", "ndtiff")
"""tifffile's kinds of series that list their planes, which may lie in several files."""

_PREVIEW_NAMES = {"thumbnail", "label", "macro", "overview", "other"}


class TiffImage(NamedTuple):
    """One image of a TIFF: a series, at one index of each axis that runs over images, such as stage positions.

    `series` is the series' index in the file. `fixed` maps each such axis to the index along it.
    """

    name: str
    series: int
    fixed: dict[int, int]

    @property
    def slices(self) -> tuple[int | slice, ...]:
        """The index that cuts this image from its series."""
        return tuple(self.fixed.get(axis, slice(None)) for axis in range(max(self.fixed, default=-1) + 1))

    def without_fixed(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Those of `values`, one for each axis of the series, whose axes the image keeps."""
        return tuple(value for axis, value in enumerate(values) if axis not in self.fixed)

    def page_numbers(self, series: Any) -> Array | None:
        """The number of the page at each index of the axes that run over pages. None if axes cut across pages."""
        page = series.keyframe
        shape = tuple(series.shape)
        over_pages = shape[: -page.ndim]
        if shape[-page.ndim :] != page.shape or len(self.slices) > len(over_pages):
            return None
        return np.asarray(np.arange(math.prod(over_pages)).reshape(over_pages)[self.slices])


def images_of(location: Location, file: Any) -> list[TiffImage]:
    """The images of a file, without its thumbnails and its photographs of the slide, unless it has nothing else."""
    if not file.series:
        raise InputError(f"{location} holds no image; it may be truncated or damaged")
    indices = list(range(len(file.series)))
    for is_unwanted in (_is_preview, _is_reduced):
        if wanted := [index for index in indices if not is_unwanted(file.series[index])]:
            indices = wanted
    return [image for index in indices for image in _images_in_series(file, index)]


def _is_preview(series: Any) -> bool:
    name = series.name.lower()
    return bool(name in _PREVIEW_NAMES or (series.kind == "ndpi" and name == "map"))


def _is_reduced(series: Any) -> bool:
    return bool(series.keyframe.is_reduced)


def _images_in_series(file: Any, index: int) -> list[TiffImage]:
    """An image for each stage position, tile or angle of a series. Stacked as z, their objects would merge."""
    series = file.series[index]
    names = {
        axis: _names_along(file, series, letter, count)
        for axis, (letter, count) in enumerate(zip(axes_of(series), series.shape, strict=True))
        if letter not in "TCZYX" and count > 1
    }
    images = []
    for place in itertools.product(*(range(len(along)) for along in names.values())):
        fixed = dict(zip(names, place, strict=True))
        words = [series.name, *(names[axis][at] for axis, at in fixed.items())]
        images.append(TiffImage(" ".join(filter(None, words)), index, fixed))
    if series.kind == "ndtiff":  # Its index lists the positions in the order that they were visited.
        images.sort(key=lambda image: natural_order(image.name))
    return images


def _names_along(file: Any, series: Any, letter: str, count: int) -> list[str]:
    """A name for each of the `count` images along the axis that tifffile calls `letter`."""
    if letter == "R" and file.is_micromanager:
        stated = micro_manager.position_names(file, series)
        if len(set(stated)) == len(stated) == count:
            return stated
    word = "position" if letter == "R" or series.kind == "lsm" else TIFF.AXES_NAMES.get(letter, letter)
    return [f"{word} {at}" for at in range(count)]


def axes_of(series: Any) -> str:
    """tifffile's letters for the axes, with C for colour samples and spectra, and Z for unnamed planes."""
    axes = str(series.axes).replace("S", "C")
    if "C" not in axes:
        axes = re.sub("[EH]", "C", axes, count=1)
    # In a set of files, Q is an axis whose name tifffile does not know.
    return re.sub("I" if series.kind in FILE_SETS else "[IQ]", "Z", axes)


def is_appended_stack(file: Any) -> bool:
    """Whether a stack was written one plane at a time, so that tifffile makes a series of each plane."""
    if not file.is_shaped or len(file.series) < 2:
        return False
    are_alike = len({(series.shape, series.dtype, series.name) for series in file.series}) == 1
    return are_alike and all(len(series) == 1 for series in file.series)


def has_unlisted_pages(file: Any) -> bool:
    """Whether tifffile's own description of the file leaves out some of its pages.

    It does if another program has changed the image and kept the description.
    """
    if not file.is_shaped or not file.series or file.series[0].kind != "shaped":
        return False
    levels = [level for series in file.series for level in series.levels]
    listed = sum(level.size // level.keyframe.size for level in levels if level.keyframe.size)
    return bool(listed < len(file.pages))


def lost_channels_or_times(file: Any, series: Any) -> bool:
    """Whether the metadata has channels or times, but fits the pages so badly that tifffile just lists those."""
    if "I" not in series.axes or series.kind not in ("generic", "uniform"):
        return False
    if imagej := file.imagej_metadata:
        return bool(imagej.get("channels", 1) > 1 or imagej.get("frames", 1) > 1)
    description = series.keyframe.shaped_description or ""
    if not description.startswith("{"):
        return False
    stated = json.loads(description)
    over_pages = list(zip(stated.get("axes", ""), stated["shape"], strict=False))[: -series.keyframe.ndim]
    return any(letter in "CT" and count > 1 for letter, count in over_pages)
