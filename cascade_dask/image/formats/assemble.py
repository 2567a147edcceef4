"""Turns a format's `Layout` into an `Image`: one axis order, chosen channels, and factors between levels."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cascade_dask import units, validation
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box, Level
from cascade_dask.image import Array, Image, Source, pick_channels
from cascade_dask.image.formats.layout import Layout
from cascade_dask.image.formats.placement import frame_of, placement, sized, with_stated_sizes
from cascade_dask.image.formats.stored import Stored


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


def assemble(
    layout: Layout, axes: Any = None, channel: Any = None, time: int | None = None, voxel_size: Any = None
) -> Image:
    base = layout.levels[0]
    _check_arrays(layout)
    letters = _letters(layout, axes)
    extent = dict(zip(letters, base.array.shape, strict=True))
    if time is not None:
        time = validation.whole("time", time, 0, extent.get("t", 1) - 1)
    # Many writers pad every image to five axes.
    padding = {name for name in ("tz" if len(letters) == 5 else "t") if axes is None and extent.get(name) == 1}
    names = tuple(n for n in "tzyx" if n in letters and n not in padding and (n != "t" or time is None))
    order = tuple(letters.index(name) for name in names)
    count = extent.get("c", 1)
    known = layout.channel_names if len(layout.channel_names) == count else tuple(map(str, range(count)))
    channels = pick_channels(channel, known)
    _require_planes(layout, letters, channels, time)
    layout = with_stated_sizes(layout, letters)
    if voxel_size is not None:
        layout = sized(layout, order, names, voxel_size, is_reordered=axes is not None)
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
        if len(array.chunks) != len(array.shape) or min(*array.chunks, *array.shape) < 1:
            raise InputError(f"level {index} of {layout.location} has shape {array.shape} in chunks of {array.chunks}")
        if not all(0 < size < math.inf for size in level.scale or ()):
            raise InputError(f"level {index} of {layout.location} has the scale {level.scale}, which must be positive")


def _require_planes(layout: Layout, letters: str, channels: Sequence[int], time: int | None) -> None:
    """Refuse an image that lacks planes in the channels and at the times that are kept."""
    if layout.missing is None:
        return
    places = [dict(zip(letters, plane, strict=False)) for plane in layout.missing.planes]
    needed = [
        place
        for place in places
        if place.get("c", channels[0]) in channels and (time is None or place.get("t", time) == time)
    ]
    if needed:
        first = ", ".join(f"{name}={index}" for name, index in needed[0].items()) or "its start"
        others = ", or keep a whole time point (--time) or channel (--channel)" if set(needed[0]) & set("tc") else ""
        raise InputError(
            f"{layout.location} lacks {len(needed)} of its planes, the first at {first}. "
            f"{layout.missing.remedy}{others}."
        )


def _letters(layout: Layout, axes: Any) -> str:
    shape = layout.levels[0].array.shape
    if axes is None and layout.doubt:
        raise InputError(layout.doubt)
    if axes is None and layout.axes is None:
        if len(shape) > 5:
            raise InputError(f"{layout.location} has shape {shape}, but can have five axes at most: t, c, z, y, x")
        if len(shape) > 3:
            guesses = '"czyx", "zyxc" or "tzyx"' if len(shape) == 4 else '"tczyx"'
            raise InputError(
                f"{layout.location} has shape {shape} and unnamed axes. Give axes (--axes), such as {guesses}."
            )
        if len(shape) == 3 and shape[2] in (3, 4) and min(shape[:2]) >= 32:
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
