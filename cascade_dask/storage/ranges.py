"""Reads of many small parts of a remote file, in few requests."""

import io
import os
from collections.abc import Callable, Sequence
from typing import Any

from cascade_dask.storage.threads import map_in_threads

Span = tuple[int, int]
"""The start and the size of a range of bytes."""

ReadRange = Callable[[int, int], tuple[bytes, int]]
"""Given a start and a size, returns at most that many bytes of a file, and the file's length."""

# Past this size, requests in parallel are quicker than one long one.
_MERGED_BYTES = 2**22
# Writers of TIFF pad each tile to a multiple of up to 16 bytes.
_GAP_BYTES = 16
_CACHE_BYTES = 2**24


def read_range_of(file: Any, start: int, size: int) -> tuple[bytes, int]:
    """At most `size` bytes from `start` of an open file, and the file's length."""
    length = file.seek(0, os.SEEK_END)
    file.seek(start)
    return file.read(max(min(size, length - start), 0)), length


def read_spans(read_range: ReadRange, spans: Sequence[Span], name: str, remote: bool) -> list[bytes]:
    """The bytes of each span of the file `name`. Spans that adjoin are read together."""

    def read_group(group: list[Span]) -> dict[Span, bytes]:
        first, _ = group[0]
        end = max(start + size for start, size in group)
        data, length = read_range(first, end - first)
        if len(data) < end - first:
            raise OSError(f"{name} is truncated: it has {length:,} bytes, but needs at least {end:,}")
        return {(start, size): data[start - first : start - first + size] for start, size in group}

    groups = _adjoining(spans)
    found: dict[Span, bytes] = {}
    for parts in map_in_threads(read_group, groups, remote=True) if remote else map(read_group, groups):
        found.update(parts)
    return [found[span] for span in spans]


def _adjoining(spans: Sequence[Span]) -> list[list[Span]]:
    groups: list[list[Span]] = []
    first = end = 0
    for start, size in sorted(set(spans)):
        if not groups or start > end + _GAP_BYTES or start - first >= _MERGED_BYTES:
            groups.append([])
            first = end = start
        groups[-1].append((start, size))
        end = max(end, start + size)
    return groups


class RemoteFile(io.RawIOBase):
    """A seekable file that fetches and caches whole pages, for libraries that walk headers in small reads.

    A caller that has fetched some bytes itself may set `held` to their start and content, and they are then read
    from there.
    """

    def __init__(
        self, read_range: ReadRange, description: str, page_bytes: int, first_page: bytes, length: int
    ) -> None:
        self.held = (0, b"")
        self._read_range = read_range
        self._description = description
        self._page_bytes = page_bytes
        self._pages = {0: first_page}
        self._length = length
        self._position = 0

    @classmethod
    def open(cls, read_range: ReadRange, description: str, page_bytes: int) -> "RemoteFile":
        """Fetch the first page, whose reply also tells the file's length. `description` is for messages."""
        return cls(read_range, description, page_bytes, *read_range(0, page_bytes))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._length}
        self._position = origins[whence] + offset
        return self._position

    def readall(self) -> bytes:
        return self.read(max(self._length - self._position, 0))

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        size = max(min(len(view), self._length - self._position), 0)
        if size == 0:
            return 0
        start, data = self.held
        if not start <= self._position <= start + len(data) - size:
            start, data = self._pages_over(self._position, size)
        offset = self._position - start
        view[:size] = data[offset : offset + size]
        self._position += size
        return size

    def _pages_over(self, start: int, size: int) -> tuple[int, bytes]:
        """The start and the content of the whole pages that hold a span."""
        page_bytes = self._page_bytes
        wanted = range(start // page_bytes, (start + size - 1) // page_bytes + 1)
        if len(self._pages) * page_bytes > _CACHE_BYTES:
            self._pages.clear()
        missing = [page for page in wanted if page not in self._pages]
        spans = [(page * page_bytes, min(page_bytes, self._length - page * page_bytes)) for page in missing]
        fetched = read_spans(self._read_range, spans, self._description, remote=True)
        self._pages.update(zip(missing, fetched, strict=True))
        return wanted.start * page_bytes, b"".join(self._pages[page] for page in wanted)
