"""An array that tensorstore fetches, decodes and caches."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import tensorstore

from cascade_dask import forks
from cascade_dask.errors import redact
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array
from cascade_dask.image.formats.stored import FileArray
from cascade_dask.image.source import CHUNKS_LISTED
from cascade_dask.storage.kvstore import KvStore
from cascade_dask.storage.location import Location
from cascade_dask.storage.threads import REQUESTS

# By default a dead endpoint is tried for a quarter of an hour.
RETRIES = {"max_retries": 5, "initial_delay": "0.1s", "max_delay": "2s"}

CHECK_SERVER_S = 3.0
"""How often, during a slow read, the server is asked whether it still answers."""

STALLED_S = 600.0
"""When a remote read is given up though the server answers. tensorstore would wait for a stalled transfer for ever."""

_METADATA = {"zarr": ".zarray", "zarr3": "zarr.json", "n5": "attributes.json", "neuroglancer_precomputed": "info"}


class UnsupportedError(OSError):
    """tensorstore cannot reach an array, or does not accept its metadata."""


_ERRORS = {
    "NOT_FOUND": FileNotFoundError,
    **dict.fromkeys(("PERMISSION_DENIED", "UNAUTHENTICATED"), PermissionError),
    **dict.fromkeys(("FAILED_PRECONDITION", "INVALID_ARGUMENT", "DATA_LOSS"), UnsupportedError),
}


class OpenArray(NamedTuple):
    """An open array, with the key-value store that it was opened on and the context that holds its credentials."""

    array: Any
    kvstore: KvStore
    context: tensorstore.Context


@dataclass
class _Handle:
    """The open array that the threads of one process share."""

    opened: OpenArray | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass(eq=False)
class TensorStored(FileArray):
    """An array that tensorstore reads by `spec`.

    Indices start at 0. N5 and precomputed, which put x first, are seen with their axes reversed.
    """

    spec: dict[str, Any]

    @classmethod
    def open(cls, location: Location, spec: dict[str, Any]) -> Self:
        store = cls((), np.dtype("u1"), (), 0, location, spec).store
        # An axis that is empty, or not cut into chunks, has the chunk size 0.
        chunks = tuple(max(n, 1) for n in store.chunk_layout.read_chunk.shape or store.shape)
        fill = 0 if store.fill_value is None else store.fill_value.flat[0]
        return cls(store.shape, store.dtype.numpy_dtype, chunks, fill, location, spec)

    def _open(self, kvstore: KvStore) -> OpenArray:
        """Open the array. Its metadata is read each time: to a worker that cannot see it, every chunk is absent."""
        forks.require_threads("tensorstore")
        resources: dict[str, Any] = {"cache_pool": {"total_bytes_limit": self.cache_bytes(self.location)}}
        for driver in ("http", "s3"):
            resources[f"{driver}_request_retries"] = RETRIES
            resources[f"{driver}_request_concurrency"] = {"limit": REQUESTS}
        spec = {**self.spec, "kvstore": kvstore.spec, "recheck_cached_data": False, "recheck_cached_metadata": False}
        with kvstore.credentials() as credentials:
            context = tensorstore.Context(resources | credentials)
            array = self.result(tensorstore.open(spec, read=True, context=context))
        if array.rank:
            array = array[tensorstore.d[:].translate_to[0]]
        if not self.spec["driver"].startswith("zarr"):
            array = array.T
        return OpenArray(array, kvstore, context)

    @cached_property
    def _handle(self) -> _Handle:
        return _Handle()

    def opened(self) -> OpenArray:
        """The open array. A remote one is opened again when its credentials have been renewed."""
        handle = self._handle
        with handle.lock:
            opened = handle.opened
            if opened and self.location.is_local:
                return opened
            kvstore = self.location.kvstore()
            if kvstore is None:
                raise UnsupportedError(f"tensorstore cannot reach {self.location}")
            if opened is None or opened.kvstore != kvstore:
                opened = handle.opened = self._open(kvstore)
            return opened

    @property
    def store(self) -> Any:
        """The open array as tensorstore's `TensorStore`."""
        return self.opened().array

    def result(self, future: Any) -> Any:
        """The result of one of tensorstore's futures. Its errors are raised as OSError, without credentials."""
        try:
            return self._wait(future)
        except ValueError as error:
            # What follows in brackets includes the request's headers and the server's echo of them.
            text = re.split(r" \[[\w ]+=| with body:", str(error))[0]
            text = redact(re.sub(r'\?[^"\s]+', "", text))
            kind = _ERRORS.get(text.partition(":")[0], OSError)
            if kind is UnsupportedError and self.shape:
                # The array has been opened, so this is a chunk that cannot be read, and no other library would help.
                kind = OSError
            raise kind(text) from None
        finally:
            future.cancel()

    def _wait(self, future: Any) -> Any:
        deadline = time.monotonic() + STALLED_S
        while self.location.is_local or time.monotonic() < deadline:
            try:
                return future.result(timeout=CHECK_SERVER_S)
            except TimeoutError:
                (self.location / _METADATA[self.spec["driver"]]).content()
        self._handle.opened = None  # Or the next read of these chunks would wait for the same transfer.
        raise TimeoutError(f"a read of {self.location} has not ended after {STALLED_S:.0f} s")

    def read(self, box: Box) -> Array:
        return np.asarray(self.result(self.store[box.slices].read()))

    def read_many(self, boxes: Sequence[Box]) -> list[Array]:
        store = self.store
        with tensorstore.Batch() as batch:  # Neighbours in a shard come in one request.
            reads = [store[box.slices].read(batch=batch) for box in boxes]
        return [np.asarray(self.result(read)) for read in reads]

    def exists(self, boxes: Sequence[Box]) -> list[bool]:
        def found(boxes: Sequence[Box]) -> list[bool]:
            store = self.store
            queries = [store[box.slices].storage_statistics(query_not_stored=True) for box in boxes]
            return [not self.result(query).not_stored for query in queries]

        def first_voxels(indices: list[Shape]) -> list[Box]:
            corners = np.multiply(np.reshape(indices, (-1, len(self.shape))), self.chunks)
            return [Box.between(corner, corner + 1) for corner in corners]

        # tensorstore lists the keys of a larger box, which a web server cannot do and a bucket may refuse.
        if not self.location.is_local:
            return self.chunk_by_chunk(boxes, lambda at: found(first_voxels(at)))
        listed = [box for box in boxes if box.cells(self.chunks).size <= CHUNKS_LISTED]
        answers = dict(zip(listed, found(listed), strict=True))
        return [answers.get(box, True) for box in boxes]
