"""An array whose chunks are the segments of a TIFF: its tiles or its strips."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cascade_dask.errors import cause
from cascade_dask.geometry import Box, Shape
from cascade_dask.image.formats.stored import ChunkedArray
from cascade_dask.image.formats.tiff.decoding import decode_segment
from cascade_dask.image.formats.tiff.files import TiffSource, is_missing, require_whole
from cascade_dask.image.source import Array
from cascade_dask.storage.location import Location
from cascade_dask.storage.threads import map_in_threads

# A smaller segment is decoded in less time than it takes to hand it to a thread.
_LEAST_THREADED_BYTES = 2**15


class _Segment(NamedTuple):
    """A tile or strip, by its page and its `number` in that page."""

    page: Any
    number: int


@dataclass(eq=False)
class Segments(ChunkedArray):
    """One level of a TIFF. tifffile finds its segments, but their bytes are read here, so that no file stays open."""

    source: TiffSource
    series: int
    level: int
    page_numbers: Sequence[int]
    """The pages of the series that make up this array, in C order."""
    palette: Array | None
    """The value or the colour that each stored index stands for."""
    omits_tiles: bool
    """Whether the scanner leaves out tiles by design, so that an absent one says nothing about the pyramid."""

    def use_pages_of(self, file: Any) -> None:
        """Take the pages from a `file` that is open already, which spares opening and parsing it again."""
        self._series = threading.Lock(), file.series[self.series].levels[self.level]

    @cached_property
    def _series(self) -> tuple[threading.Lock, Any]:
        """tifffile's series for this level, and the lock under which it may parse a page."""
        with self.source.open() as file:
            series = file.series[self.series]
            # tifffile only logs a failed read, and goes on with the pages that it has reached.
            require_whole(self.location, file, series, OSError)
            return threading.Lock(), series.levels[self.level]

    @cached_property
    def _grid(self) -> Shape:
        return Box.of(self.shape).cells(self.chunks).hi

    @cached_property
    def _parsed_pages(self) -> dict[int, Any]:
        return {}

    def fetch(self, indices: list[Shape]) -> list[Array | None]:
        segments = list(map(self._segment, indices))
        encoded = self._read_bytes(segments)

        def decode(at: int) -> Array | None:
            if at not in encoded:
                return None
            try:
                samples = decode_segment(segments[at].page, segments[at].number, encoded[at])
                return np.reshape(samples if self.palette is None else self.palette.take(samples, axis=0), self.chunks)
            except Exception as error:
                raise OSError(f"segment {indices[at]} of {self.location} cannot be decoded: {cause(error)}") from None

        if Box.of(self.chunks).size * self.dtype.itemsize < _LEAST_THREADED_BYTES:
            return list(map(decode, range(len(indices))))
        return map_in_threads(decode, range(len(indices)), remote=False)

    def exists(self, boxes: Sequence[Box]) -> list[bool]:
        def found(indices: list[Shape]) -> list[bool]:
            return [page.databytecounts[number] > 0 for page, number in map(self._segment, indices)]

        return super().exists(boxes) if self.omits_tiles else self.chunk_by_chunk(boxes, found)

    def _read_bytes(self, segments: list[_Segment]) -> dict[int, bytes]:
        """The stored bytes of each of `segments` that has any, by its position in the list."""
        spans_by_file: dict[str, dict[int, tuple[int, int]]] = defaultdict(dict)
        for at, (page, number) in enumerate(segments):
            if size := page.databytecounts[number]:
                spans_by_file[self.source.file_of(page).url][at] = page.dataoffsets[number], size
        encoded: dict[int, bytes] = {}
        for url, spans in spans_by_file.items():
            encoded.update(zip(spans, Location(url, self.location.options).parts(list(spans.values())), strict=True))
        return encoded

    def _segment(self, index: Shape) -> _Segment:
        """The segment that holds the chunk at `index`."""
        lock, series = self._series
        flat = 0
        for at, count in zip(index, self._grid, strict=True):
            flat = flat * count + at
        plane, number = divmod(flat, len(series.keyframe.dataoffsets))
        if plane not in self._parsed_pages:
            with lock:
                self._parsed_pages[plane] = self._parse_page(series, self.page_numbers[plane])
        return _Segment(self._parsed_pages[plane], number)

    def _parse_page(self, series: Any, number: int) -> Any:
        with _reopened(series.parent):
            page = series[number]
        if is_missing(page):
            raise OSError(f"plane {number} of {self.location} is missing from the TIFF series")
        found, needed = _structure(page.keyframe), _structure(series.keyframe)
        if found != needed:
            raise OSError(f"plane {number} of {self.location} is {found}, but the first is {needed}")
        with _reopened(page.parent):
            _ = page.keyframe.decode  # tifffile makes the decoder on first use, and may read the file to do so.
        return page


@contextmanager
def _reopened(file: Any) -> Iterator[None]:
    """Let tifffile read a `file` that it has closed."""
    file.filehandle.open()
    try:
        yield
    finally:
        file.filehandle.close()


def _structure(page: Any) -> str:
    return f"{page.dtype} of shape {page.shape} in segments of {page.chunks}"
