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
class _Window:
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

    def narrow(self, index: tuple[slice | int, ...]) -> _Window:
        box, shown = self.box, []
        for axis, item in zip(self.shown, index, strict=True):
            start, stop = (item, item + 1) if isinstance(item, int) else item.indices(box.shape[axis])[:2]
            box = box.along(axis, box.lo[axis] + start, box.lo[axis] + max(start, stop))
            shown += [axis] * isinstance(item, slice)
        return dataclasses.replace(self, box=box, shown=tuple(shown))

    def __getitem__(self, index: tuple[slice | int, ...]) -> Array:
        part = self.narrow(index)
        (first, *lo), (stop, *hi) = part.box
        if not part.box.size:
            return np.empty(part.shape, self.dtype)
        return np.array(self.source.read(Box.between(lo, hi), range(first, stop))).reshape(part.shape)


class _LazyArray(da.Array):
    """Dask walks every chunk of an array to slice it. This one narrows its window first."""

    __slots__ = ("window",)
    window: _Window

    def __getitem__(self, index: Any) -> da.Array:
        items = index if isinstance(index, tuple) else (index,)
        if all(item is Ellipsis or type(item) in (slice, int, np.int64) for item in items):
            items = tuple(i if isinstance(i, slice) else int(i) for i in normalize_index(items, self.shape))
            steps = [item.step or 1 for item in items if isinstance(item, slice)]
            if min(steps, default=1) > 0:
                narrowed = _wrap(self.window.narrow(items))
                return da.Array.__getitem__(narrowed, tuple(slice(None, None, step) for step in steps))  # type: ignore[no-any-return]
        return da.Array.__getitem__(self, index)  # type: ignore[no-any-return]

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError("this array is a read-only view of a file; assign to its .copy() instead")

    def __reduce__(self) -> tuple[Any, ...]:
        return _wrap, (self.window,)


def _wrap(window: _Window) -> da.Array:
    stored = [max(min(window.chunks_stored[axis], window.box.shape[axis]), 1) for axis in window.shown]
    chunks = window.shape
    if window.box.size and window.ndim:
        chunks = da.core.normalize_chunks("auto", window.shape, _CHUNK_BYTES, window.dtype, tuple(stored))
    meta = np.empty((0,) * window.ndim, window.dtype)
    plain = da.from_array(window, chunks, f"read-{uuid.uuid4().hex}", fancy=False, meta=meta, getitem=_take)
    array = _LazyArray(plain.dask, plain.name, plain.chunks, meta=meta)  # type: ignore[no-untyped-call]
    array.window = window
    return array


def _take(window: _Window, index: tuple[slice, ...], *_: Any, **__: Any) -> Array:
    return window[index]


def lazy_array(source: Source, level: Level, channels: int, dtype: np.dtype[Any], paths: tuple[str, ...]) -> da.Array:
    """A level as a dask array, with a channel axis first if there are several."""
    shown = tuple(range(channels == 1, len(level.shape) + 1))
    return _wrap(_Window(source, Box.of((channels, *level.shape)), shown, dtype, (channels, *level.chunks), paths))
