"""Arrays as they are stored, and the cache that keeps halos from decoding a chunk twice."""

from __future__ import annotations

import copy
import itertools
import math
import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array
from cascade_dask.storage.location import Location
from cascade_dask.storage.threads import each

_CACHE_BYTES = {"local": 2**26, "remote": 2**28, "most": 2**29}
_CHUNKS_ASKED = 64

BATCH_BYTES = 2**26
"""The most that is decoded at once, unless chunks are larger."""


@dataclass(eq=False)
class Stored(ABC):
    """An array in its stored axis order. Handles are cached properties, which are left behind when it pickles."""

    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape
    fill: float
    keeps_chunks: bool = field(default=True, kw_only=True)

    @abstractmethod
    def read(self, box: Box) -> Array: ...

    def read_many(self, boxes: Sequence[Box]) -> list[Array]:
        """Boxes of whole chunks that are wanted just once, in as few requests as may be."""
        return list(map(self.read, boxes))

    def exists(self, boxes: Sequence[Box]) -> list[bool]:
        """Whether any chunk of each box exists, or may."""
        return [True] * len(boxes)

    def digest(self) -> str:
        return ""

    def on_disk(self, path: str) -> Stored:
        """The same array, in a file at `path` if it is in memory, so that local workers need no copy each."""
        return self

    def through(self, wrap: Callable[[Stored], Stored]) -> Stored:
        """The same array, with its chunks read through the one that `wrap` makes."""
        return wrap(self)

    def uncached(self) -> Stored:
        """The same array for a reader that keeps the chunks itself."""
        array = copy.copy(self)
        array.keeps_chunks = False
        return array

    def cache_bytes(self, location: Location) -> int:
        """Room for the chunks under a few blocks, which is a lot where each chunk is a plane."""
        if not self.keeps_chunks:
            return BATCH_BYTES
        under = math.prod(min(n, max(c, 128 + c * (c < n))) for n, c in zip(self.shape, self.chunks, strict=True))
        least = _CACHE_BYTES["local" if location.is_local else "remote"]
        return min(max(under * self.dtype.itemsize, least), _CACHE_BYTES["most"])

    def chunk_by_chunk(self, boxes: Sequence[Box], found: Callable[[list[Shape]], Sequence[bool]]) -> list[bool]:
        """`exists` for storage that must be asked about each chunk. Large boxes are not asked about."""
        cells = [box.cells(self.chunks) for box in boxes]
        asked = list({index for span in cells if span.size <= _CHUNKS_ASKED for index in span.points()})
        answers = dict(zip(asked, found(asked), strict=True))
        return [span.size > _CHUNKS_ASKED or any(answers[index] for index in span.points()) for span in cells]

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if not isinstance(getattr(type(self), k, None), cached_property)}


class ChunkCache:
    """The chunks last used, up to `room` bytes, and always the very last."""

    def __init__(self, room: int) -> None:
        self.room, self.lock = room, threading.Lock()
        self.chunks: OrderedDict[Hashable, Array] = OrderedDict()

    def get(self, key: Hashable) -> Array | None:
        with self.lock:
            if (chunk := self.chunks.get(key)) is not None:
                self.chunks.move_to_end(key)
            return chunk

    def put(self, key: Hashable, chunk: Array) -> None:
        with self.lock:
            if key not in self.chunks:
                self.chunks[key] = chunk
                self.room -= chunk.nbytes
            while self.room < 0 and len(self.chunks) > 1:
                self.room += self.chunks.popitem(last=False)[1].nbytes


@dataclass(eq=False)
class Located(Stored):
    """An array of chunks in files."""

    location: Location

    def chunk_box(self, index: Shape) -> Box:
        return Box(index, tuple([i + 1 for i in index])).scale(self.chunks).intersect(Box.of(self.shape))


class Chunked(Located):
    """An array whose library decodes whole chunks and keeps none. A subclass gives `chunk` or `fetch`."""

    def chunk(self, index: Shape) -> Array | None:
        raise NotImplementedError

    def fetch(self, indices: list[Shape]) -> list[Array | None]:
        """The chunks at `indices`, or None where absent. One at the far edge may be cut to the array or not."""
        return each(self.chunk, indices, remote=not self.location.is_local)

    @cached_property
    def cache(self) -> ChunkCache:
        return ChunkCache(self.cache_bytes(self.location))

    def read(self, box: Box) -> Array:
        out, cache, name = np.empty(box.shape, self.dtype), self.cache, self.location.url
        missing = []
        for index, inner, outer in self._pieces(box):
            if (chunk := cache.get((name, index))) is None:
                missing.append((index, inner, outer))
            else:
                out[outer] = chunk[inner]
        step = max(BATCH_BYTES // (math.prod(self.chunks) * self.dtype.itemsize), 2)
        for first in range(0, len(missing), step):
            batch = missing[first : first + step]
            for (index, inner, outer), chunk in zip(batch, self._fetched([item[0] for item in batch]), strict=True):
                out[outer] = chunk[inner]
                cache.put((name, index), chunk)
        return out

    def read_many(self, boxes: Sequence[Box]) -> list[Array]:
        cells = [box.cells(self.chunks) for box in boxes]
        indices = [index for span in cells for index in span.points()]
        # Opening a picture has decoded it, and left it in the cache.
        chunks = {
            index: chunk for index in indices if (chunk := self.cache.get((self.location.url, index))) is not None
        }
        if missing := [index for index in indices if index not in chunks]:
            chunks.update(zip(missing, self._fetched(missing), strict=True))
        arrays = []
        for box, span in zip(boxes, cells, strict=True):
            if span.size == 1:  # It may be too large to copy.
                arrays.append(chunks[span.lo][Box.of(box.shape).slices])
                continue
            arrays.append(np.empty(box.shape, self.dtype))
            for index, inner, outer in self._pieces(box):
                arrays[-1][outer] = chunks[index][inner]
        return arrays

    def _pieces(self, box: Box) -> Iterator[tuple[Shape, tuple[slice, ...], tuple[slice, ...]]]:
        """Each chunk under `box`: its index, the part of it that is wanted, and that part's place in the box."""
        cuts = [_cuts(*axis) for axis in zip(box.lo, box.hi, self.chunks, strict=True)]
        for cut in itertools.product(*cuts):
            index, inner, outer = zip(*cut, strict=True)
            yield index, inner, outer

    def _fetched(self, indices: list[Shape]) -> list[Array]:
        return [
            np.broadcast_to(np.array(self.fill, self.dtype), self.chunks) if chunk is None else chunk
            for chunk in self.fetch(indices)
        ]


def _cuts(lo: int, hi: int, size: int) -> list[tuple[int, slice, slice]]:
    """`Chunked._pieces` along one axis."""
    spans = ((i, max(lo, i * size), min(hi, (i + 1) * size)) for i in range(lo // size, -(-hi // size)))
    return [(i, slice(a - i * size, b - i * size), slice(a - lo, b - lo)) for i, a, b in spans]


def unpacked(data: Any, dtype: np.dtype[Any], shape: Shape, what: object) -> Array:
    """Raw bytes as an array in C order."""
    if len(data) != (size := math.prod(shape) * dtype.itemsize):
        raise OSError(f"{what} is truncated or damaged: it has {len(data):,} bytes of voxels, but needs {size:,}")
    return np.frombuffer(data, dtype).reshape(shape)
