"""The Zarr arrays that only zarr-python reads."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest
from zarr.storage import MemoryStore, StorePath

from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array
from cascade_dask.image.formats.stored import ChunkedArray
from cascade_dask.storage.location import Location
from cascade_dask.storage.threads import map_in_threads


class _Store(MemoryStore):
    """A store that reads through `Location`, for the same credentials, retries and errors as every other format."""

    def __init__(self, location: Location) -> None:
        super().__init__(read_only=True)
        self.location = location

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        data = await asyncio.to_thread(_bytes, self.location / key, byte_range)
        return None if data is None else prototype.buffer.from_bytes(data)


def _bytes(file: Location, span: Any) -> bytes | None:
    """A whole file, or the part that one of zarr-python's byte requests names. None if there is no such file."""
    if span is None:
        return file.content()
    try:
        if isinstance(span, RangeByteRequest):
            return file.parts([(span.start, span.end - span.start)])[0]
        _, length = file.read_range(0, 1)
        start = span.offset if isinstance(span, OffsetByteRequest) else max(length - span.suffix, 0)
        return file.parts([(start, max(length - start, 1))])[0]
    except FileNotFoundError:
        return None


def _array(location: Location, metadata: dict[str, Any]) -> Any:
    metadata = dict(metadata)
    if metadata.get("filters") == []:  # Common, and harmless, but zarr-python warns of it.
        metadata["filters"] = None
    return zarr.Array.from_dict(StorePath(_Store(location)), metadata)


@dataclass(eq=False)
class ZarrStored(ChunkedArray):
    """An array that zarr-python decodes. `metadata` is the content of its file `name`."""

    name: str
    metadata: dict[str, Any]

    @classmethod
    def open(cls, location: Location, name: str, metadata: dict[str, Any]) -> ZarrStored:
        array = _array(location, metadata)
        fill = 0 if array.fill_value is None else array.fill_value
        return cls(array.shape, np.dtype(array.dtype), array.chunks, fill, location, name, metadata)

    @cached_property
    def array(self) -> Any:
        if (self.location / self.name).content() is None:
            raise FileNotFoundError(f"{self.location / self.name} does not exist here")
        return _array(self.location, self.metadata)

    def chunk(self, index: Shape) -> Array:
        return np.asarray(self.array[self.chunk_box(index).slices])

    def exists(self, boxes: Sequence[Box]) -> list[bool]:
        def found(index: Shape) -> bool:
            file = self.chunk_box(index).cells(self.array.shards or self.chunks).lo
            key = self.array.metadata.encode_chunk_key(file)
            return _bytes(self.location / key, RangeByteRequest(0, 1)) is not None

        return self.chunk_by_chunk(boxes, lambda indices: map_in_threads(found, indices, not self.location.is_local))
