"""A multiresolution image: metadata, and a way to read boxes of it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from cascade_dask import validation
from cascade_dask.errors import InputError
from cascade_dask.formatting import html_table
from cascade_dask.geometry import Box, Level
from cascade_dask.image.source import Array, Reduced, Source

if TYPE_CHECKING:
    import dask.array

    from cascade_dask.image.formats.protocol import Format


@dataclass(frozen=True)
class CoordinateFrame:
    """Level 0 in the file's own coordinates, for outputs that must lie over it. One entry per axis.

    `translation` is the centre of the first voxel. `origin` is its index, where the file does not count from 0.
    """

    units: tuple[str | None, ...]
    scale: tuple[float, ...]
    translation: tuple[float, ...]
    origin: tuple[int, ...] | None = None

    def place(self, level: Level) -> tuple[list[float], list[float]]:
        """A level's scale, and the centre of its first voxel."""
        centre = np.add(level.offset, np.subtract(level.factors, 1) / 2)
        return np.multiply(self.scale, level.factors).tolist(), (self.translation + centre * self.scale).tolist()


@dataclass(frozen=True, eq=False)
class Image:
    """A multiresolution image, as `open_image` returns it. `image[i]` is level `i` as a lazy dask array.

    Where there are several channels, arrays have a channel axis before the others. `len(image)` counts the stored
    levels. Coarser ones follow them, and are computed as they are read.

    Parameters
    ----------
    location : str
        Its path or URL, without credentials.
    axes : tuple of str
        Those of t, z, y and x that it has, in that order.
    dtype : numpy.dtype
        The type of its voxels.
    channel_names : tuple of str
        A name for each channel. One that the file does not name is named by its stored index.
    levels : tuple of Level
        The `shape`, `factors`, `offset`, `voxel_size` and `chunks` of each stored level, from fine to coarse.
    sources : tuple of Source
        What reads the voxels of each stored level.
    frame : CoordinateFrame
        Where level 0 lies in the file's own coordinates.
    options : dict, optional
        The options that `open_image` was given, except credentials.
    paths : tuple of str, optional
        All the files, folders and URLs that voxels are read from. An array in memory has none.
    formats : tuple of Format, optional
        Those that the user's script has registered. Workers open the image's masks with them.
    """

    location: str
    axes: tuple[str, ...]
    dtype: np.dtype[Any]
    channel_names: tuple[str, ...]
    levels: tuple[Level, ...]
    sources: tuple[Source, ...]
    frame: CoordinateFrame
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    paths: tuple[str, ...] = ()
    formats: tuple[Format, ...] = ()

    @classmethod
    def described(cls, saved: dict[str, Any]) -> Image:
        """An image with the geometry that `describe` gave, and no voxels to read."""

        def with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
            return {key: None if value is None else tuple(value) for key, value in fields.items()}

        return cls(
            location=saved["location"],
            axes=tuple(saved["axes"]),
            dtype=np.dtype(saved["dtype"]),
            channel_names=tuple(saved["channels"]),
            levels=tuple(Level(**with_tuples(level)) for level in saved["levels"]),
            sources=(),
            frame=CoordinateFrame(**with_tuples(saved["frame"])),
        )

    @property
    def channels(self) -> int:
        """The number of channels."""
        return len(self.channel_names)

    @property
    def origin(self) -> tuple[int, ...]:
        """The volume's own index of the first voxel of level 0. Regions and tables count from it; arrays from 0."""
        return (0,) * len(self.axes) if self.frame.origin is None else self.frame.origin

    @property
    def spatial_axes(self) -> tuple[str, ...]:
        return tuple(name for name in self.axes if name != "t")

    def __len__(self) -> int:
        return len(self.levels)

    def __iter__(self) -> Iterator[dask.array.Array]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> dask.array.Array:
        from cascade_dask.image.lazy import lazy_array

        if -len(self) <= index < 0:
            index += len(self)
        return lazy_array(self.source(index), self.level(index), self.channels, self.dtype, self.paths)

    def __repr__(self) -> str:
        return f"<Image {self.location}: {self.extent_text()}, {len(self)} stored level(s)>"

    def extent_text(self) -> str:
        """The shape, channels and type, as in "y=512, x=640, 3 × uint8"."""
        shape = ", ".join(f"{name}={n}" for name, n in zip(self.axes, self.levels[0].shape, strict=True))
        return f"{shape}, {self.channels} × {self.dtype}"

    def _repr_html_(self) -> str:
        header = ["level", f"shape ({', '.join(self.axes)})", "factors", "voxel size (µm)", "chunks"]
        rows = map(self.level_cells, range(len(self)))
        channels = f", channels {', '.join(self.channel_names)}" if self.channels > 1 else ""
        return html_table(self.location, header, rows, [f"{self.dtype}{channels}"])

    def level_cells(self, index: int) -> list[Any]:
        """A level's row in a table: its index, shape, factors, voxel size and chunks."""
        level = self.level(index)
        chunks: object = level.chunks
        if index >= len(self):
            chunks = "computed"
        elif max(level.chunks) == 1:
            chunks = "none"
        voxel_size = None if level.voxel_size is None else level.voxel_size[-len(self.spatial_axes) :]
        return [index, level.shape, level.factors, voxel_size, chunks]

    def all_levels(self) -> list[Level]:
        """The stored levels, then every computed one down to a single voxel."""
        levels = list(self.levels)
        while (coarser := self._halved(levels[-1])) is not None:
            levels.append(coarser)
        return levels

    def level(self, index: int, step: Sequence[float] | None = None) -> Level:
        """A stored or computed level. With a `step` for each axis, the level that shrinks that one by it."""
        levels = self.all_levels()
        if not 0 <= index < len(levels):
            raise InputError(
                f"level {index} does not exist: {self.location} stores levels 0 to {len(self) - 1}, "
                f"and computed levels shrink to one voxel at level {len(levels) - 1}"
            )
        return levels[index] if step is None else levels[index].shrunk(step)

    def source(self, index: int, downsample: str = "mean", step: Sequence[float] | None = None) -> Source:
        """The voxels of `level(index, step)`. Computed ones are the "mean" or the "max", as `downsample` says."""
        level = self.level(index)
        if step is not None:
            return Reduced(self.source(index, downsample), level, tuple(step), downsample)
        if index < len(self):
            return self.sources[index]
        last = self.levels[-1]
        from_last = tuple(round(own / stored) for own, stored in zip(level.factors, last.factors, strict=True))
        return Reduced(self.sources[-1], last, from_last, downsample)

    def read(self, index: int, box: Box) -> Array:
        """All channels of `box` of a level, with shape (channels, *axes)."""
        return self.source(index).read(box, range(self.channels))

    def channel_indices(self, channel: Any) -> tuple[int, ...]:
        """The channels meant by an index, a name, a list of those, or None for all."""
        return pick_channels(channel, self.channel_names)

    def describe(self) -> dict[str, Any]:
        """The image's geometry, as values that JSON can hold."""
        return {
            "location": self.location,
            "axes": list(self.axes),
            "origin": list(self.origin),
            "dtype": self.dtype.name,
            "channels": list(self.channel_names),
            "levels": [dataclasses.asdict(level) for level in self.levels],
            "frame": dataclasses.asdict(self.frame),
        }

    def _halved(self, level: Level) -> Level | None:
        """The level after `level`, which halves its finer axes. None if it has one voxel."""
        sizes = (1.0,) * len(self.axes) if level.voxel_size is None else level.voxel_size
        divisible = [axis for axis, name in enumerate(self.axes) if name != "t" and level.shape[axis] > 1]
        if not divisible:
            return None
        # Halving an axis brings it nearer to the finest one only within a ratio of √2.
        limit = min(sizes[axis] for axis in divisible) * math.sqrt(2)
        return level.shrunk([2 if axis in divisible and size < limit else 1 for axis, size in enumerate(sizes)])


def pick_channels(channel: Any, names: Sequence[str]) -> tuple[int, ...]:
    """The indices in `names` that an index, a name, a list of those, or None for all, stands for."""
    if channel is None:
        return tuple(range(len(names)))
    picked = []
    for item in validation.listed(channel) or [channel]:
        if isinstance(item, str):
            found = [i for i, name in enumerate(names) if validation.folded(name) == validation.folded(item)]
        else:
            index = validation.whole("channel", item)
            found = [index] if index < len(names) else []
        if len(found) != 1:
            choices = ", ".join(str(i) if name == str(i) else f"{i} ({name})" for i, name in enumerate(names))
            problem = "is the name of several" if found else "does not exist"
            raise InputError(f"channel {item!r} {problem}; the image's channels are {choices}")
        picked += found
    return tuple(picked)
