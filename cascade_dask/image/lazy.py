"""Dask arrays over sources, which stay cheap to slice at any size."""

from __future__ import annotations

import dataclasses
import uuid
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from dask.array.slicing import normalize_index

from cascade_dask.geometry import Box, Level, Shape
from cascade_dask.image.source import Array, Source

_CHUNK_BYTES = "64MiB"


@dataclass(frozen=True)
class LevelView:
    """A box of (channel, *axes), of which only the axes in `shown` are seen; the others are one thick.

    `paths` are the files that it reads, so that a run on this array does not write over them.
    """

    source: Source
    box: Box
    shown: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks_stored: Shape
    paths: tuple[str, ...]

    @property
    def shape(self) -> Shape:
        return tuple(self.box.shape[axis] for axis in self.shown)

    @property
    def ndim(self) -> int:
        return len(self.shown)

    def narrow(self, index: tuple[slice | int, ...]) -> LevelView:
        """The view of a part. The steps of slices are ignored."""
        box = self.box
        shown = []
        for axis, item in zip(self.shown, index, strict=True):
            if isinstance(item, slice):
                start, stop, _ = item.indices(box.shape[axis])
                shown.append(axis)
            else:
                start, stop = item, item + 1
            box = box.along(axis, box.lo[axis] + start, box.lo[axis] + max(start, stop))
        return dataclasses.replace(self, box=box, shown=tuple(shown))

    def __getitem__(self, index: tuple[slice | int, ...]) -> Array:
        part = self.narrow(index)
        (first, *lo), (stop, *hi) = part.box
        if not part.box.size:
            return np.empty(part.shape, self.dtype)
        return np.array(self.source.read(Box.between(lo, hi), range(first, stop))).reshape(part.shape)


class _LazyArray(da.Array):
    """A dask array that narrows its view when it is sliced, where Dask would walk through all of its chunks."""

    __slots__ = ("level_view",)
    level_view: LevelView

    def __getitem__(self, index: Any) -> da.Array:
        items = index if isinstance(index, tuple) else (index,)
        if all(item is Ellipsis or type(item) in (slice, int, np.int64) for item in items):
            items = tuple(i if isinstance(i, slice) else int(i) for i in normalize_index(items, self.shape))
            steps = [item.step or 1 for item in items if isinstance(item, slice)]
            if min(steps, default=1) > 0:
                narrowed = _wrap(self.level_view.narrow(items))
                return da.Array.__getitem__(narrowed, tuple(slice(None, None, step) for step in steps))  # type: ignore[no-any-return]
        return da.Array.__getitem__(self, index)  # type: ignore[no-any-return]

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError("this array is a read-only view of a file; assign to its .copy() instead")

    def __reduce__(self) -> tuple[Any, ...]:
        return _wrap, (self.level_view,)


def _wrap(view: LevelView) -> da.Array:
    stored = [max(min(view.chunks_stored[axis], view.box.shape[axis]), 1) for axis in view.shown]
    chunks = view.shape
    if view.box.size and view.ndim:
        chunks = da.core.normalize_chunks("auto", view.shape, _CHUNK_BYTES, view.dtype, tuple(stored))
    meta = np.empty((0,) * view.ndim, view.dtype)
    plain = da.from_array(view, chunks, f"read-{uuid.uuid4().hex}", fancy=False, meta=meta, getitem=_take)
    array = _LazyArray(plain.dask, plain.name, plain.chunks, meta=meta)  # type: ignore[no-untyped-call]
    array.level_view = view
    return array


def _take(view: LevelView, index: tuple[slice, ...], *_: Any, **__: Any) -> Array:
    return view[index]


def lazy_array(source: Source, level: Level, channels: int, dtype: np.dtype[Any], paths: tuple[str, ...]) -> da.Array:
    """A level as a dask array, with a channel axis first if there are several."""
    first_shown = 1 if channels == 1 else 0
    shown = tuple(range(first_shown, len(level.shape) + 1))
    return _wrap(LevelView(source, Box.of((channels, *level.shape)), shown, dtype, (channels, *level.chunks), paths))
