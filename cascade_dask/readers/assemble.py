"""Turns a format's `Layout` into an `Image`: one axis order, chosen channels, and factors between levels."""

import dataclasses
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cascade_dask import checks, units
from cascade_dask.errors import CascadeWarning, InputError
from cascade_dask.geometry import Box, Level
from cascade_dask.image import Array, Image, Source, pick_channels
from cascade_dask.readers.arrays import IN_MEMORY
from cascade_dask.readers.layout import Layout, StoredLevel
from cascade_dask.readers.placement import frame_of, placement, sized
from cascade_dask.readers.stored import Stored


@dataclass(frozen=True)
class Arranged(Source):
    """A stored array seen as (channels, *axes).

    `order` gives the stored position of each of the image's axes, and `at` the index held on all the others.
    """

    array: Stored
    order: tuple[int, ...]
    at: tuple[int, ...]
    channel_axis: int | None
    channels: tuple[int, ...]
    fill: float = 0

    def _stored_box(self, box: Box, first: int, stop: int) -> Box:
        lo, hi = list(self.at), [i + 1 for i in self.at]
        for axis, a, b in zip(self.order, box.lo, box.hi, strict=True):
            lo[axis], hi[axis] = a, b
        if self.channel_axis is not None:
            lo[self.channel_axis], hi[self.channel_axis] = first, stop
        return Box(tuple(lo), tuple(hi))

    def read(self, box: Box, channels: Sequence[int]) -> Array:
        wanted = [self.channels[c] for c in channels]
        if wanted != list(range(wanted[0], wanted[-1] + 1)):
            return np.concatenate([self.read(box, [c]) for c in channels])
        voxels = self.array.read(self._stored_box(box, wanted[0], wanted[-1] + 1))
        others = [axis for axis in range(voxels.ndim) if axis not in self.order]
        voxels = voxels.transpose([*others, *self.order]).reshape(len(wanted), *box.shape)
        return np.ascontiguousarray(voxels, voxels.dtype.newbyteorder("="))

    def stored(self, boxes: Sequence[Box], channel: int) -> list[bool]:
        first = self.channels[channel]
        return self.array.exists([self._stored_box(box, first, first + 1) for box in boxes])

    def digest(self) -> str:
        return f"{self.order} {self.at} {self.channels} {self.array.digest()}"


def stack_levels(layouts: list[Layout]) -> Layout:
    """One pyramid from files or arrays that are each a level of it."""
    if len(layouts) == 1:
        return layouts[0]
    first = layouts[0]
    if len(named := {layout.axes for layout in layouts} - {None}) > 1:
        raise InputError(f"the levels have the axes {' and '.join(sorted(map(str, named)))}, but need the same")
    shapes = [layout.levels[0].array.shape for layout in layouts]
    if first.location != IN_MEMORY and len(set(shapes)) < len(shapes):
        text = "Some of the files have one shape, yet a list is read as the levels of one image."
        warnings.warn(f"{text} For several images, use run_cohort.", CascadeWarning, stacklevel=3)
    # Only the first level's metadata counts: tools that shrink an image often leave its pixel size as it was.
    levels = [first.levels[0], *(StoredLevel(layout.levels[0].array) for layout in layouts[1:])]
    location = " + ".join(dict.fromkeys(layout.location for layout in layouts))
    paths = tuple(dict.fromkeys(path for layout in layouts for path in layout.all_paths))
    return dataclasses.replace(first, location=location, levels=levels, paths=paths)


def assemble(layout: Layout, axes: Any, channel: Any, time: int | None, voxel_size: Any) -> Image:
    base = layout.levels[0]
    _check_arrays(layout)
    letters = _letters(layout, axes)
    extent = dict(zip(letters, base.array.shape, strict=True))
    if time is not None:
        time = checks.whole("time", time, 0, extent.get("t", 1) - 1)
    # Many writers pad every image to five axes.
    padding = {name for name in ("tz" if len(letters) == 5 else "t") if axes is None and extent.get(name) == 1}
    names = tuple(n for n in "tzyx" if n in letters and n not in padding and (n != "t" or time is None))
    order = tuple(letters.index(name) for name in names)
    count = extent.get("c", 1)
    known = layout.channel_names if len(layout.channel_names) == count else tuple(map(str, range(count)))
    channels = pick_channels(channel, known)
    if voxel_size is not None:
        if axes is not None and list(order) != sorted(order) and len(set(map(str, checks.listed(voxel_size)))) > 1:
            text = f"voxel_size is taken in the order {', '.join(n for n in names if n != 't')}, not that of axes."
            warnings.warn(text, CascadeWarning, stacklevel=3)
        layout = sized(layout, order, names, voxel_size)
    frame = frame_of(layout, order, names)
    lengths = [1.0 if n == "t" else units.microns(unit) for n, unit in zip(names, frame.units, strict=True)]
    microns = np.multiply(frame.scale, np.array(lengths, float))

    levels, sources = [], []
    for index, stored in enumerate(layout.levels):
        factors, offset = placement(layout, index, letters)
        shape, chunks = (tuple(v[a] for a in order) for v in (stored.array.shape, stored.array.chunks))
        steps = tuple(factors[a] for a in order)
        size = None if None in lengths else tuple(float(f"{v:.12g}") for v in microns * steps)
        levels.append(Level(shape, steps, tuple(offset[a] for a in order), size, tuple(map(min, chunks, shape))))
        at = tuple(
            min(int((time or 0) / factors[a]), stored.array.shape[a] - 1) if name == "t" else 0
            for a, name in enumerate(letters)
        )
        channel_axis = letters.index("c") if "c" in letters else None
        sources.append(Arranged(stored.array, order, at, channel_axis, channels, stored.array.fill))
    dtype = base.array.dtype.newbyteorder("=")
    kept = tuple(known[c] for c in channels)
    return Image(layout.location, names, dtype, kept, tuple(levels), tuple(sources), frame, paths=layout.all_paths)


def _check_arrays(layout: Layout) -> None:
    base = layout.levels[0].array
    if base.dtype.kind not in "biuf" or not base.shape or not all(base.shape):
        raise InputError(f"{layout.location} has shape {base.shape} and type {base.dtype}, but must hold real numbers")
    for index, level in enumerate(layout.levels):
        array = level.array
        if len(array.shape) != len(base.shape) or not all(array.shape) or array.dtype.name != base.dtype.name:
            raise InputError(
                f"level {index} of {layout.location} is {array.dtype} of shape {array.shape}, but needs the type "
                f"and the axes of level 0, which is {base.dtype} of shape {base.shape}"
            )


def _letters(layout: Layout, axes: Any) -> str:
    array = layout.levels[0].array
    shape = array.shape
    if axes is None and layout.axes is None:
        if len(shape) > 5:
            raise InputError(f"{layout.location} has shape {shape}, but can have five axes at most: t, c, z, y, x")
        if len(shape) > 3:
            guesses = '"czyx", "zyxc" or "tzyx"' if len(shape) == 4 else '"tczyx"'
            raise InputError(
                f"{layout.location} has shape {shape} and unnamed axes. Give axes (--axes), such as {guesses}."
            )
        if len(shape) == 3 and shape[2] in (3, 4) and min(shape[:2]) >= 32 and array.dtype == np.uint8:
            raise InputError(
                f"{layout.location} has shape {shape}, which may be a colour picture. "
                'Give axes (--axes): "yxc" or "zyx".'
            )
        return "zyx"[-len(shape) :]
    letters = "".join(c for c in "".join(axes or layout.axes or "").lower() if c not in ", ")
    if len(letters) != len(shape) or len(set(letters) & set("tczyx")) != len(shape) or not set(letters) & set("zyx"):
        raise InputError(
            f"axes are {letters!r}, but {layout.location} has shape {shape}: give axes (--axes) as "
            f"{len(shape)} different letters of t, c, z, y, x, with at least one spatial axis"
        )
    return letters


def on_disk(image: Image, folder: str) -> Image:
    """The same image for the workers of one machine, which share large arrays and remote chunks through `folder`."""
    sources = [
        dataclasses.replace(source, array=source.array.on_disk(f"{folder}/level-{index}"))
        if isinstance(source, Arranged)
        else source
        for index, source in enumerate(image.sources)
    ]
    return dataclasses.replace(image, sources=tuple(sources))
