"""An array that tensorstore fetches, decodes and caches."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import tensorstore

from cascade_dask import forks
from cascade_dask.errors import redact
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array
from cascade_dask.image.formats.stored import Located
from cascade_dask.image.source import CHUNKS_LISTED
from cascade_dask.storage.location import Location
from cascade_dask.storage.threads import REQUESTS

# By default a dead endpoint is tried for a quarter of an hour, and a stalled transfer for ever.
RETRIES = {"max_retries": 5, "initial_delay": "0.1s", "max_delay": "2s"}
LOOK_S = 3.0
os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", "30")

_METADATA = {"zarr": ".zarray", "zarr3": "zarr.json", "n5": "attributes.json", "neuroglancer_precomputed": "info"}


class UnsupportedError(OSError):
    """tensorstore has fetched something, and does not accept it."""


_ERRORS = {
    "NOT_FOUND": FileNotFoundError,
    **dict.fromkeys(("PERMISSION_DENIED", "UNAUTHENTICATED"), PermissionError),
    **dict.fromkeys(("FAILED_PRECONDITION", "INVALID_ARGUMENT", "DATA_LOSS"), UnsupportedError),
}


@dataclass(eq=False)
class TensorStored(Located):
    """Indices start at 0. N5 and precomputed, which put x first, are seen with their axes reversed."""

    spec: dict[str, Any]

    @classmethod
    def open(cls, location: Location, spec: dict[str, Any]) -> Self:
        array = cls((), np.dtype("u1"), (), 0, location, spec)
        store = array._open(location.kvstore())
        chunks = tuple(n or 1 for n in store.chunk_layout.read_chunk.shape or store.shape)
        fill = 0 if store.fill_value is None else store.fill_value.flat[0]
        return cls(store.shape, store.dtype.numpy_dtype, chunks, fill, location, spec)

    def context(self) -> tensorstore.Context:
        context: dict[str, Any] = {"cache_pool": {"total_bytes_limit": self.cache_bytes(self.location)}}
        for service in ("http", "s3"):
            context |= {f"{service}_request_retries": RETRIES, f"{service}_request_concurrency": {"limit": REQUESTS}}
        return tensorstore.Context(context)

    def _open(self, kvstore: dict[str, Any] | None) -> Any:
        """The metadata is read each time: to a worker that cannot see the image, every chunk would be absent."""
        forks.require_threads("tensorstore")
        spec = {**self.spec, "kvstore": kvstore, "recheck_cached_data": False, "recheck_cached_metadata": False}
        store = self.result(tensorstore.open(spec, read=True, context=self.context()))
        store = store[tensorstore.d[:].translate_to[0]] if store.rank else store
        return store if self.spec["driver"].startswith("zarr") else store.T

    @cached_property
    def _opened(self) -> tuple[threading.Lock, dict[str, Any]]:
        return threading.Lock(), {}

    @property
    def store(self) -> Any:
        lock, last = self._opened
        with lock:
            if not last or not self.location.is_local:
                kvstore = self.location.kvstore()
                if kvstore != last.get("kvstore"):  # Its credentials were renewed.
                    last.update(store=self._open(kvstore), kvstore=kvstore)
            return last["store"]

    def result(self, future: Any) -> Any:
        try:
            while True:
                try:
                    return future.result(timeout=LOOK_S)
                except TimeoutError:
                    # A slow read may go on for as long as the server answers.
                    (self.location / _METADATA[self.spec["driver"]]).content()
        except ValueError as error:
            # What follows in brackets includes the request's headers and the server's echo of them.
            text = re.split(r" \[[\w ]+=| with body:", str(error))[0]
            text = redact(re.sub(r'\?[^"\s]+', "", text))
            kind = _ERRORS.get(text.partition(":")[0], OSError)
            # To a user, a chunk that is not accepted is just one that cannot be read.
            raise (OSError if kind is UnsupportedError and self.shape else kind)(text) from None
        finally:
            future.cancel()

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
