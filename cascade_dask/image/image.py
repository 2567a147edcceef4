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


@dataclass(frozen=True)
class Frame:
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
    """A pyramid, as `open_image` returns it. `image[i]` is level `i` as a lazy dask array.

    `axes` is a subset of t, z, y, x, in that order. Where there are several channels, arrays have a channel
    axis before those. `levels` and `len(image)` cover the stored levels; later ones are computed as read.
    `options` are those that `open_image` was given, but for credentials. `paths` are all the files, folders and URLs
    that voxels are read from; an array in memory has none.
    """

    location: str
    axes: tuple[str, ...]
    dtype: np.dtype[Any]
    channel_names: tuple[str, ...]
    levels: tuple[Level, ...]
    sources: tuple[Source, ...]
    frame: Frame
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    paths: tuple[str, ...] = ()

    @classmethod
    def described(cls, saved: dict[str, Any]) -> Image:
        """The geometry that `describe` gave, with no voxels to read."""

        def tuples(fields: dict[str, Any]) -> dict[str, Any]:
            return {key: value and tuple(value) for key, value in fields.items()}

        levels, frame = tuple(Level(**tuples(level)) for level in saved["levels"]), Frame(**tuples(saved["frame"]))
        axes, channels = tuple(saved["axes"]), tuple(saved["channels"])
        return cls(saved["location"], axes, np.dtype(saved["dtype"]), channels, levels, (), frame)

    @property
    def channels(self) -> int:
        return len(self.channel_names)

    @property
    def origin(self) -> tuple[int, ...]:
        """The volume's own index of the first voxel of level 0. Regions and tables count from it; arrays from 0."""
        return self.frame.origin or (0,) * len(self.axes)

    @property
    def spatial_axes(self) -> tuple[str, ...]:
        return tuple(name for name in self.axes if name != "t")

    def __len__(self) -> int:
        return len(self.levels)

    def __iter__(self) -> Iterator[dask.array.Array]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> dask.array.Array:
        from cascade_dask.image.lazy import lazy_array

        index = index + len(self) if -len(self) <= index < 0 else index
        return lazy_array(self.source(index), self.level(index), self.channels, self.dtype, self.paths)

    def __repr__(self) -> str:
        return f"<Image {self.location}: {self.extent_text()}, {len(self)} stored level(s)>"

    def extent_text(self) -> str:
        shape = ", ".join(f"{name}={n}" for name, n in zip(self.axes, self.levels[0].shape, strict=True))
        return f"{shape}, {self.channels} × {self.dtype}"

    def _repr_html_(self) -> str:
        header = ["level", f"shape ({', '.join(self.axes)})", "factors", "voxel size (µm)", "chunks"]
        rows = map(self.level_cells, range(len(self)))
        channels = f", channels {', '.join(self.channel_names)}" * (self.channels > 1)
        return html_table(self.location, header, rows, [f"{self.dtype}{channels}"])

    def level_cells(self, index: int) -> list[Any]:
        """A level's row in a table: its index, shape, factors, voxel size and chunks."""
        level = self.level(index)
        chunks = "computed" if index >= len(self) else level.chunks if max(level.chunks) > 1 else "none"
        return [
            index,
            level.shape,
            level.factors,
            level.voxel_size and level.voxel_size[-len(self.spatial_axes) :],
            chunks,
        ]

    def all_levels(self) -> list[Level]:
        """The stored levels, then every computed one down to a single voxel."""
        levels = list(self.levels)
        while (coarser := self._halved(levels[-1])) is not None:
            levels.append(coarser)
        return levels

    def level(self, index: int, step: Sequence[float] | None = None) -> Level:
        """A stored or computed level. With a `step` for each axis, the level that shrinks that one by it."""
        ladder = self.all_levels()
        if not 0 <= index < len(ladder):
            raise InputError(
                f"level {index} does not exist: {self.location} stores levels 0 to {len(self) - 1}, "
                f"and computed levels shrink to one voxel at level {len(ladder) - 1}"
            )
        return ladder[index] if step is None else ladder[index].shrunk(step)

    def source(self, index: int, downsample: str = "mean", step: Sequence[float] | None = None) -> Source:
        """The voxels of `level(index, step)`."""
        level, last = self.level(index), self.levels[-1]
        if step is not None:
            return Reduced(self.source(index, downsample), level, tuple(step), downsample)
        if index < len(self):
            return self.sources[index]
        whole_step = tuple(round(a / b) for a, b in zip(level.factors, last.factors, strict=True))
        return Reduced(self.sources[-1], last, whole_step, downsample)

    def read(self, index: int, box: Box) -> Array:
        """All channels of `box` of a level, with shape (channels, *axes)."""
        return self.source(index).read(box, range(self.channels))

    def channel_indices(self, channel: Any) -> tuple[int, ...]:
        """The channels meant by an index, a name, a list of those, or None for all."""
        return pick_channels(channel, self.channel_names)

    def describe(self) -> dict[str, Any]:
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
        sizes = level.voxel_size or (1.0,) * len(self.axes)
        long = [a for a, name in enumerate(self.axes) if name != "t" and level.shape[a] > 1]
        if not long:
            return None
        # Halving an axis brings it nearer to the finest one only within a ratio of √2.
        limit = min(sizes[a] for a in long) * math.sqrt(2)
        return level.shrunk([2 if a in long and sizes[a] < limit else 1 for a in range(len(sizes))])


def pick_channels(channel: Any, names: Sequence[str]) -> tuple[int, ...]:
    if channel is None:
        return tuple(range(len(names)))
    picked = []
    for item in validation.listed(channel) or [channel]:
        if isinstance(item, str):
            found = [i for i, name in enumerate(names) if validation.folded(name) == validation.folded(item)]
        else:
            found = [i for i in [validation.whole("channel", item)] if i < len(names)]
        if len(found) != 1:
            choices = ", ".join(str(i) if name == str(i) else f"{i} ({name})" for i, name in enumerate(names))
            problem = "is the name of several" if found else "does not exist"
            raise InputError(f"channel {item!r} {problem}; the image's channels are {choices}")
        picked += found
    return tuple(picked)
