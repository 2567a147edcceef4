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
from cascade_dask.image.source import Array
from cascade_dask.storage.location import Location
from cascade_dask.storage.threads import map_in_threads

BATCH_BYTES = 2**26
"""The most that is decoded at once, unless chunks are larger."""

_LOCAL_CACHE_BYTES = 2**26
_REMOTE_CACHE_BYTES = 2**28
_MOST_CACHE_BYTES = 2**29
# The cache should hold the chunks under a box of this side, which is two usual blocks.
_CACHED_SIDE = 128
# Asking whether a chunk exists is a request, so a box with more chunks than this is assumed to hold some.
_MOST_CHUNKS_ASKED = 64

Slices = tuple[slice, ...]


@dataclass(eq=False)
class StoredArray(ABC):
    """An array in its stored axis order. `fill` is the value of absent chunks.

    Subclasses hold open files and caches in cached properties, which are left behind when the array is pickled.
    """

    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape
    fill: float
    keeps_chunks: bool = field(default=True, kw_only=True)

    @abstractmethod
    def read(self, box: Box) -> Array:
        """The voxels of `box`."""

    def read_many(self, boxes: Sequence[Box]) -> list[Array]:
        """The voxels of boxes of whole chunks that are wanted just once, in as few requests as possible."""
        return list(map(self.read, boxes))

    def exists(self, boxes: Sequence[Box]) -> list[bool]:
        """Whether any chunk of each box exists, or may."""
        return [True] * len(boxes)

    def digest(self) -> str:
        """Text that tells this array from others where its location does not."""
        return ""

    def on_disk(self, path: str) -> StoredArray:
        """The same array, in a file at `path` if it is in memory, so that local workers need no copy each."""
        return self

    def through(self, wrap: Callable[[StoredArray], StoredArray]) -> StoredArray:
        """The same array, with its chunks read through the array that `wrap` makes."""
        return wrap(self)

    def uncached(self) -> StoredArray:
        """The same array for a reader that keeps the chunks itself."""
        array = copy.copy(self)
        array.keeps_chunks = False
        return array

    def cache_bytes(self, location: Location) -> int:
        """The size of the cache: room for the chunks under a few blocks, which is much where each is a plane."""
        if not self.keeps_chunks:
            return BATCH_BYTES
        # A box that is not aligned with the chunks reaches up to one chunk further.
        voxels = math.prod(
            min(length, _CACHED_SIDE + side) for length, side in zip(self.shape, self.chunks, strict=True)
        )
        least = _LOCAL_CACHE_BYTES if location.is_local else _REMOTE_CACHE_BYTES
        return min(max(voxels * self.dtype.itemsize, least), _MOST_CACHE_BYTES)

    def chunk_by_chunk(self, boxes: Sequence[Box], found: Callable[[list[Shape]], Sequence[bool]]) -> list[bool]:
        """The answer of `exists` for storage that must be asked about each chunk, which `found` does."""
        spans = [box.cells(self.chunks) for box in boxes]
        asked = list({index for span in spans if span.size <= _MOST_CHUNKS_ASKED for index in span.points()})
        answers = dict(zip(asked, found(asked), strict=True))
        return [span.size > _MOST_CHUNKS_ASKED or any(answers[index] for index in span.points()) for span in spans]

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }


class ChunkCache:
    """The most recently used chunks, up to `limit` bytes. The latest is kept even if it is larger."""

    def __init__(self, limit: int) -> None:
        self._free_bytes = limit
        self._lock = threading.Lock()
        self._chunks: OrderedDict[Hashable, Array] = OrderedDict()

    def get(self, key: Hashable) -> Array | None:
        with self._lock:
            if (chunk := self._chunks.get(key)) is not None:
                self._chunks.move_to_end(key)
            return chunk

    def put(self, key: Hashable, chunk: Array) -> None:
        with self._lock:
            if key not in self._chunks:
                self._chunks[key] = chunk
                self._free_bytes -= chunk.nbytes
            while self._free_bytes < 0 and len(self._chunks) > 1:
                _, oldest = self._chunks.popitem(last=False)
                self._free_bytes += oldest.nbytes


@dataclass(eq=False)
class FileArray(StoredArray):
    """An array whose chunks lie in files."""

    location: Location

    def chunk_box(self, index: Shape) -> Box:
        """The voxels of the chunk at `index`, cut at the array's edge."""
        return Box(index, tuple([i + 1 for i in index])).scale(self.chunks).intersect(Box.of(self.shape))


class ChunkedArray(FileArray):
    """An array whose library decodes whole chunks and caches none. A subclass defines `chunk` or `fetch`."""

    def chunk(self, index: Shape) -> Array | None:
        """The chunk at `index`, or None if it is absent."""
        raise NotImplementedError

    def fetch(self, indices: list[Shape]) -> list[Array | None]:
        """The chunks at `indices`, or None where absent. One at the far edge may be cut to the array or not."""
        return map_in_threads(self.chunk, indices, remote=not self.location.is_local)

    @cached_property
    def cache(self) -> ChunkCache:
        """Chunks by the file's URL and their index. The files of a folder of planes are given one cache to share."""
        return ChunkCache(self.cache_bytes(self.location))

    def read(self, box: Box) -> Array:
        out = np.empty(box.shape, self.dtype)
        cache = self.cache
        url = self.location.url
        missing = []
        for index, in_chunk, in_box in self._pieces(box):
            if (chunk := cache.get((url, index))) is None:
                missing.append((index, in_chunk, in_box))
            else:
                out[in_box] = chunk[in_chunk]
        batch_size = max(BATCH_BYTES // (math.prod(self.chunks) * self.dtype.itemsize), 2)
        for first in range(0, len(missing), batch_size):
            batch = missing[first : first + batch_size]
            chunks = self._fetched([index for index, _, _ in batch])
            for (index, in_chunk, in_box), chunk in zip(batch, chunks, strict=True):
                out[in_box] = chunk[in_chunk]
                cache.put((url, index), chunk)
        return out

    def read_many(self, boxes: Sequence[Box]) -> list[Array]:
        indices = [index for box in boxes for index in box.cells(self.chunks).points()]
        # Opening a picture has decoded it, and left it in the cache.
        chunks = {
            index: chunk for index in indices if (chunk := self.cache.get((self.location.url, index))) is not None
        }
        if missing := [index for index in indices if index not in chunks]:
            chunks.update(zip(missing, self._fetched(missing), strict=True))
        return [self._gather(box, chunks) for box in boxes]

    def _gather(self, box: Box, chunks: dict[Shape, Array]) -> Array:
        """The voxels of `box` from the `chunks` under it."""
        pieces = list(self._pieces(box))
        if len(pieces) == 1:  # A view, since the chunk may be too large to copy.
            ((index, in_chunk, _),) = pieces
            return chunks[index][in_chunk]
        out = np.empty(box.shape, self.dtype)
        for index, in_chunk, in_box in pieces:
            out[in_box] = chunks[index][in_chunk]
        return out

    def _pieces(self, box: Box) -> Iterator[tuple[Shape, Slices, Slices]]:
        """Each chunk under `box`: its index, the part of it that is wanted, and that part's place in the box."""
        along_axes = [_pieces_along(lo, hi, side) for lo, hi, side in zip(box.lo, box.hi, self.chunks, strict=True)]
        for piece in itertools.product(*along_axes):
            index, in_chunk, in_box = zip(*piece, strict=True)
            yield index, in_chunk, in_box

    def _fetched(self, indices: list[Shape]) -> list[Array]:
        """The chunks at `indices`, with the fill value for those that are absent."""
        return [
            np.broadcast_to(np.array(self.fill, self.dtype), self.chunks) if chunk is None else chunk
            for chunk in self.fetch(indices)
        ]


def _pieces_along(lo: int, hi: int, side: int) -> list[tuple[int, slice, slice]]:
    """`Chunked._pieces` along one axis, whose chunks have the length `side`."""
    pieces = []
    for index in range(lo // side, -(-hi // side)):
        first = index * side
        start, stop = max(lo, first), min(hi, first + side)
        pieces.append((index, slice(start - first, stop - first), slice(start - lo, stop - lo)))
    return pieces


def unpacked(data: Any, dtype: np.dtype[Any], shape: Shape, what: object) -> Array:
    """Raw bytes as an array in C order. `what` names them in the error, if they are too few or too many."""
    if len(data) != (size := math.prod(shape) * dtype.itemsize):
        raise OSError(f"{what} is truncated or damaged: it has {len(data):,} bytes of voxels, but needs {size:,}")
    return np.frombuffer(data, dtype).reshape(shape)
