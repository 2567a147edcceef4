"""What every kind of remote storage offers, and how fsspec alone provides it."""

import os
import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from cascade_dask.storage.kvstore import KvStore
from cascade_dask.storage.ranges import read_range_of
from cascade_dask.storage.remote.transport import PastTheEndError

T = TypeVar("T")

_shared: dict[Hashable, Any] = {}
_creating = threading.RLock()


@dataclass(frozen=True)
class Service:
    """One file or folder at a URL. This class serves any protocol of fsspec's, and subclasses refine it."""

    url: str = field(repr=False)
    options: Mapping[str, Any] = field(repr=False)

    reads_by_request: ClassVar[bool] = False
    """Whether every read is a request of its own, so that nothing is gained by holding a file open."""

    def filesystem(self) -> tuple[Any, str]:
        """The fsspec file system, which caches no listing, and the path in it."""
        import fsspec

        filesystem, path = fsspec.url_to_fs(self.url, **{"use_listings_cache": False, **self.options})
        return filesystem, path

    def logins(self) -> list[dict[str, Any]]:
        """The options to try in turn, until the server does not refuse. The last is the one to write with."""
        return [dict(self.options)]

    def kvstore(self) -> KvStore | None:
        """This folder for tensorstore, if that can reach it. It changes when credentials are renewed."""
        return None

    def read(self) -> bytes:
        """The whole file."""
        filesystem, path = self.filesystem()
        return bytes(filesystem.cat_file(path))

    def read_range(self, start: int, size: int) -> tuple[bytes, int]:
        """At most `size` bytes from `start`, and the file's length."""
        try:
            return self._read_range(start, size)
        except PastTheEndError:
            return b"", start

    def _read_range(self, start: int, size: int) -> tuple[bytes, int]:
        filesystem, path = self.filesystem()
        with filesystem.open(path, "rb") as file:
            return read_range_of(file, start, size)

    def names(self) -> list[str]:
        """The names of the files and folders in this folder."""
        filesystem, path = self.filesystem()
        entries = (entry.rstrip("/") for entry in filesystem.ls(path, detail=False))
        # fsspec lists a file, or the marker of an empty folder, as itself.
        return [entry.rpartition("/")[2] for entry in entries if entry != path]


def split_bucket(url: str) -> tuple[str, str]:
    """The bucket of a URL, and the key in it."""
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key


def shared(key: Hashable, create: Callable[[], T]) -> T:
    """The one value for `key` in this process, created on first use. A failure to create it is not remembered.

    fsspec would keep a file system for each thread, and each would open connections of its own.
    """
    key = os.getpid(), key  # A forked child cannot use its parent's connections.
    if key not in _shared:
        with _creating:
            if key not in _shared:
                _shared[key] = create()
    value: T = _shared[key]
    return value
