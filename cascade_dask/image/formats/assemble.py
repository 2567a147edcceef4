"""Turns a `StoredImage` into an `Image`: one axis order, the chosen channels and time, and factors between levels."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cascade_dask import units, validation
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box, Level
from cascade_dask.image.formats.placement import frame_of, place_level, with_stated_sizes, with_voxel_size
from cascade_dask.image.formats.stored import StoredArray
from cascade_dask.image.formats.stored_image import StoredImage
from cascade_dask.image.image import CoordinateFrame, Image, pick_channels
from cascade_dask.image.source import Array, Source

# An array with 3 or 4 entries on its last axis, and at least this many on the others, looks like RGB or RGBA.
_LEAST_PICTURE_SIDE = 32


@dataclass(frozen=True)
class ArrangedSource(Source):
    """A stored array seen as (channels, *axes).

    `order` gives the stored position of each of the image's axes. `fixed` has an entry for each stored axis: the
    index that is read, if the image lacks that axis. `channels` are the stored indices of the image's channels.
    """

    array: StoredArray
    order: tuple[int, ...]
    fixed: tuple[int, ...]
    channel_axis: int | None
    channels: tuple[int, ...]
    fill: float = 0

    def read(self, box: Box, channels: Sequence[int]) -> Array:
        wanted = [self.channels[channel] for channel in channels]
        first, stop = wanted[0], wanted[-1] + 1
        if wanted != list(range(first, stop)):
            return np.concatenate([self.read(box, [channel]) for channel in channels])
        voxels = self.array.read(self._stored_box(box, first, stop))
        others = [axis for axis in range(voxels.ndim) if axis not in self.order]
        voxels = voxels.transpose([*others, *self.order]).reshape(len(wanted), *box.shape)
        return np.ascontiguousarray(voxels, voxels.dtype.newbyteorder("="))

    def stored(self, boxes: Sequence[Box], channel: int) -> list[bool]:
        first = self.channels[channel]
        return self.array.exists([self._stored_box(box, first, first + 1) for box in boxes])

    def digest(self) -> str:
        return f"{self.order} {self.fixed} {self.channels} {self.array.digest()}"

    def _stored_box(self, box: Box, first_channel: int, stop_channel: int) -> Box:
        """The box of the stored array that holds `box` in a range of stored channels."""
        lo = list(self.fixed)
        hi = [index + 1 for index in self.fixed]
        for axis, start, stop in zip(self.order, box.lo, box.hi, strict=True):
            lo[axis], hi[axis] = start, stop
        if self.channel_axis is not None:
            lo[self.channel_axis], hi[self.channel_axis] = first_channel, stop_channel
        return Box(tuple(lo), tuple(hi))


def assemble(
    stored: StoredImage, axes: Any = None, channel: Any = None, time: int | None = None, voxel_size: Any = None
) -> Image:
    """The image that `stored` is with these options of `open_image`."""
    _require_usable_arrays(stored)
    letters = _stored_axes(stored, axes)
    extents = dict(zip(letters, stored.levels[0].array.shape, strict=True))
    if time is not None:
        time = validation.whole("time", time, 0, extents.get("t", 1) - 1)
    names = _image_axes(extents, drops_padding=axes is None, drops_time=time is not None)
    order = tuple(letters.index(name) for name in names)
    channel_names = stored.channel_names
    if len(channel_names) != extents.get("c", 1):
        channel_names = tuple(map(str, range(extents.get("c", 1))))
    channels = pick_channels(channel, channel_names)
    _require_planes(stored, letters, channels, time)
    stored = with_stated_sizes(stored, letters)
    if voxel_size is not None:
        stored = with_voxel_size(stored, order, names, voxel_size, is_reordered=axes is not None)
    frame = frame_of(stored, order, names)
    finest_um = _voxel_um(frame, names)
    channel_axis = letters.index("c") if "c" in letters else None

    levels = []
    sources = []
    for index, array in enumerate(level.array for level in stored.levels):
        factors, offset = place_level(stored, index, letters)
        levels.append(_level(array, order, factors, offset, finest_um))
        fixed = [0] * len(letters)
        if time is not None and "t" in letters:
            axis = letters.index("t")
            fixed[axis] = min(int(time / factors[axis]), array.shape[axis] - 1)
        sources.append(ArrangedSource(array, order, tuple(fixed), channel_axis, channels, array.fill))
    return Image(
        location=stored.location,
        axes=names,
        dtype=stored.levels[0].array.dtype.newbyteorder("="),
        channel_names=tuple(channel_names[index] for index in channels),
        levels=tuple(levels),
        sources=tuple(sources),
        frame=frame,
        paths=stored.all_paths,
    )


def on_disk(image: Image, folder: str) -> Image:
    """The same image for the workers of one machine, which share its large arrays through files in `folder`."""
    sources = list(image.sources)
    for index, source in enumerate(sources):
        if isinstance(source, ArrangedSource):
            sources[index] = dataclasses.replace(source, array=source.array.on_disk(f"{folder}/level-{index}"))
    return dataclasses.replace(image, sources=tuple(sources))


def _image_axes(extents: dict[str, int], drops_padding: bool, drops_time: bool) -> tuple[str, ...]:
    """The axes that the image keeps of those stored, in the order t, z, y, x."""
    dropped = set()
    if drops_time:
        dropped.add("t")
    if drops_padding:
        # Many writers pad every image to five axes.
        padded = "tz" if len(extents) == 5 else "t"
        dropped.update(name for name in padded if extents.get(name) == 1)
    return tuple(name for name in "tzyx" if name in extents and name not in dropped)


def _voxel_um(frame: CoordinateFrame, names: tuple[str, ...]) -> list[float] | None:
    """The size of a voxel of level 0, if every spatial axis has a unit. Along t it is the scale as it is."""
    sizes = []
    for name, scale, unit in zip(names, frame.scale, frame.units, strict=True):
        microns = 1.0 if name == "t" else units.microns(unit)
        if microns is None:
            return None
        sizes.append(scale * microns)
    return sizes


def _level(
    array: StoredArray, order: tuple[int, ...], factors: list[float], offset: list[float], finest_um: list[float] | None
) -> Level:
    """A level on the image's axes, from its `factors` and `offset` on the stored axes."""

    def on_image_axes(values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(values[axis] for axis in order)

    shape = on_image_axes(array.shape)
    voxel_size = None
    if finest_um is not None:
        # Twelve digits drop the rounding errors of converting units.
        voxel_size = tuple(float(f"{size:.12g}") for size in np.multiply(finest_um, on_image_axes(factors)))
    chunks = tuple(map(min, on_image_axes(array.chunks), shape))
    return Level(shape, on_image_axes(factors), on_image_axes(offset), voxel_size, chunks)


def _require_usable_arrays(stored: StoredImage) -> None:
    if not stored.levels:
        raise InputError(f"{stored.location} lists no level")
    base = stored.levels[0].array
    if base.dtype.kind not in "biuf" or not base.shape or not all(base.shape):
        raise InputError(f"{stored.location} has shape {base.shape} and type {base.dtype}, but must hold real numbers")
    for index, level in enumerate(stored.levels):
        array = level.array
        if len(array.shape) != len(base.shape) or not all(array.shape) or array.dtype.name != base.dtype.name:
            raise InputError(
                f"level {index} of {stored.location} is {array.dtype} of shape {array.shape}, but needs the type "
                f"and the axes of level 0, which is {base.dtype} of shape {base.shape}"
            )
        if len(array.chunks) != len(array.shape) or min(*array.chunks, *array.shape) < 1:
            raise InputError(f"level {index} of {stored.location} has shape {array.shape} in chunks of {array.chunks}")
        if not all(0 < size < math.inf for size in level.scale or ()):
            raise InputError(f"level {index} of {stored.location} has the scale {level.scale}, which must be positive")


def _require_planes(stored: StoredImage, letters: str, channels: Sequence[int], time: int | None) -> None:
    """Refuse an image that lacks planes in the channels and at the times that are kept."""
    if stored.missing is None:
        return

    def is_kept(place: dict[str, int]) -> bool:
        if "c" in place and place["c"] not in channels:
            return False
        return time is None or "t" not in place or place["t"] == time

    places = (dict(zip(letters, plane, strict=False)) for plane in stored.missing.planes)
    if needed := list(filter(is_kept, places)):
        first = ", ".join(f"{name}={index}" for name, index in needed[0].items()) or "its start"
        others = ", or keep a whole time point (--time) or channel (--channel)" if set(needed[0]) & set("tc") else ""
        raise InputError(
            f"{stored.location} lacks {len(needed)} of its planes, the first at {first}. "
            f"{stored.missing.remedy}{others}."
        )


def _stored_axes(stored: StoredImage, given: Any) -> str:
    """A letter for each stored axis: the user's, or else the file's, or else those that the shape suggests."""
    shape = stored.levels[0].array.shape
    if given is None and stored.axes_problem:
        raise InputError(stored.axes_problem)
    if given is None and stored.axes is None:
        return _default_axes(stored.location, shape)
    letters = "".join(given or stored.axes or "").lower().replace(",", "").replace(" ", "")
    if len(letters) != len(shape) or len(set(letters) & set("tczyx")) != len(shape) or not set(letters) & set("zyx"):
        raise InputError(
            f"axes are {letters!r}, but {stored.location} has shape {shape}: give axes (--axes) as "
            f"{len(shape)} different letters of t, c, z, y, x, with at least one spatial axis"
        )
    return letters


def _default_axes(location: str, shape: tuple[int, ...]) -> str:
    """The last of z, y and x, for an array with unnamed axes. Refuses a shape that could mean something else."""
    if len(shape) > 5:
        raise InputError(f"{location} has shape {shape}, but can have five axes at most: t, c, z, y, x")
    if len(shape) > 3:
        guesses = '"czyx", "zyxc" or "tzyx"' if len(shape) == 4 else '"tczyx"'
        raise InputError(f"{location} has shape {shape} and unnamed axes. Give axes (--axes), such as {guesses}.")
    if len(shape) == 3 and shape[2] in (3, 4) and min(shape[:2]) >= _LEAST_PICTURE_SIDE:
        raise InputError(
            f'{location} has shape {shape}, which may be a colour picture. Give axes (--axes): "yxc" or "zyx".'
        )
    return "zyx"[-len(shape) :]
