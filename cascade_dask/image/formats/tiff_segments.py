"""The tiles and strips of a TIFF, read and decoded one by one."""

import math
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tifffile

from cascade_dask.errors import InputError, cause
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array
from cascade_dask.image.formats.pictures import require_end_marker
from cascade_dask.image.formats.stored import Chunked
from cascade_dask.image.formats.tiff_colours import JPEG_2000, holds_ycbcr, ycbcr_to_rgb
from cascade_dask.storage.location import Location
from cascade_dask.storage.threads import each

_THREADED_BYTES = 2**15


@dataclass(frozen=True)
class TiffSource:
    """A TIFF file and how tifffile is to group its pages, so that every process finds the same series."""

    location: Location
    omexml: str | None = None
    """OME metadata from a companion file."""
    ignored: tuple[str, ...] = ()
    """The kinds of metadata to pass over, as tifffile names them."""

    def open(self) -> Any:
        flags: dict[str, Any] = {f"is_{kind}": False for kind in self.ignored}
        if self.location.suffix == ".ndpi":  # Only the name tells that its offsets have 64 bits.
            flags["is_ndpi"] = True
        file = self.location.url if self.location.is_local else self.location.open()
        return tifffile.TiffFile(file, omexml=self.omexml, **flags)

    def file_of(self, page: Any) -> Location:
        """The file that holds a page, which in a set of files need not be this one."""
        return Location(page.parent.filehandle.path, {}) if self.location.is_local else self.location


@dataclass(eq=False)
class Segments(Chunked):
    """A level whose chunks are the tiles or strips of its pages.

    tifffile finds them. Their bytes are read apart from it, so that no file stays open.
    """

    source: TiffSource
    series: int
    level: int
    numbers: Sequence[int]
    """The pages of the series that make up this array, in C order."""
    palette: Array | None
    """The value or the colour that each stored index stands for."""
    sparse: bool
    """Whether the scanner leaves out tiles by design, so that an absent one says nothing about the pyramid."""

    @cached_property
    def pages(self) -> tuple[threading.Lock, Any]:
        with self.source.open() as file:
            # tifffile only logs a failed read, and goes on with the pages that it has reached.
            require_whole(self.location, file, chosen := file.series[self.series], OSError)
            return threading.Lock(), chosen.levels[self.level]

    @cached_property
    def _grid(self) -> Shape:
        return Box.of(self.shape).cells(self.chunks).hi

    @cached_property
    def _parsed(self) -> dict[int, Any]:
        return {}

    def _segment(self, index: Shape) -> tuple[Any, int]:
        """The page that holds a chunk, and the chunk's number in it."""
        lock, series = self.pages
        flat = 0
        for at, count in zip(index, self._grid, strict=True):
            flat = flat * count + at
        number, segment = divmod(flat, len(series.keyframe.dataoffsets))
        if number not in self._parsed:
            with lock:
                self._parsed[number] = self._page(series, self.numbers[number])
        return self._parsed[number], segment

    def _page(self, series: Any, number: int) -> Any:
        series.parent.filehandle.open()
        try:
            page = series[number]
        finally:
            series.parent.filehandle.close()
        if is_missing(page):
            raise OSError(f"plane {number} of {self.location} is missing from the TIFF series")
        found, needed = _structure(page.keyframe), _structure(series.keyframe)
        if found != needed:
            raise OSError(f"plane {number} of {self.location} is {found}, but the first is {needed}")
        page.parent.filehandle.open()
        try:
            _ = page.keyframe.decode  # Made on first use, perhaps from the file.
        finally:
            page.parent.filehandle.close()
        return page

    def fetch(self, indices: list[Shape]) -> list[Array | None]:
        segments = list(map(self._segment, indices))
        files: dict[str, dict[int, tuple[int, int]]] = defaultdict(dict)
        for at, (page, segment) in enumerate(segments):
            if size := page.databytecounts[segment]:
                files[self.source.file_of(page).url][at] = page.dataoffsets[segment], size
        found: dict[int, bytes] = {}
        for path, spans in files.items():
            found.update(zip(spans, Location(path, self.location.options).parts(list(spans.values())), strict=True))

        def decode(at: int) -> Array | None:
            if at not in found:
                return None
            try:
                samples = _decoded(*segments[at], found[at])
                return np.reshape(samples if self.palette is None else self.palette.take(samples, axis=0), self.chunks)
            except Exception as error:
                raise OSError(f"segment {indices[at]} of {self.location} cannot be decoded: {cause(error)}") from None

        if Box.of(self.chunks).size * self.dtype.itemsize < _THREADED_BYTES:
            return list(map(decode, range(len(indices))))
        return each(decode, range(len(indices)), remote=False)

    def exists(self, boxes: Sequence[Box]) -> list[bool]:
        def found(indices: list[Shape]) -> list[bool]:
            return [page.databytecounts[segment] > 0 for page, segment in map(self._segment, indices)]

        return super().exists(boxes) if self.sparse else self.chunk_by_chunk(boxes, found)


def is_missing(page: Any) -> bool:
    """Whether a series lists a page that its files do not hold. tifffile would read it as zeros."""
    return page is None or not (page.offset or any(page.dataoffsets))


def require_whole(location: Location, file: Any, series: Any, kind: type[Exception] = InputError) -> None:
    """Refuse a file that was cut short. tifffile only logs a broken chain of pages, and returns those it reached."""
    size = series.keyframe.parent.filehandle.size
    whole = series.dataoffset is None or series.dataoffset + series.nbytes <= size
    # A file of a set may count the images of them all.
    stated = 0 if series.kind in ("ome", "mmstack") else (file.imagej_metadata or {}).get("images", 0)
    file.filehandle.seek(file.pages.next_page_offset)
    ends = file.filehandle.read(file.tiff.offsetsize) == bytes(file.tiff.offsetsize)
    if not whole or not (ends or series.is_truncated) or stated * series.keyframe.size > series.size:
        raise kind(
            f"{location} is truncated or damaged: some of its planes lie past the end of the file. Copy it again."
        )


def _structure(page: Any) -> str:
    return f"{page.dtype} of shape {page.shape} in segments of {page.chunks}"


def _decoded(page: Any, segment: int, data: bytes) -> Array:
    """A segment as depth, rows, columns and samples, padded to the full size of a tile or strip."""
    key = page.keyframe
    if key.compression in tifffile.TIFF.IMAGE_COMPRESSIONS:
        # NDPI's segments are stretches of one JPEG, so they have no end marker.
        if key.compression in (tifffile.COMPRESSION.JPEG, *JPEG_2000) and key.jpegheader is None:
            require_end_marker(data)
        samples = key.decode(data, segment, jpegtables=page.jpegtables, jpegheader=key.jpegheader)[0]
    elif key.compression in (2, 3, 4):  # The fax codecs, which are given the shape to decode to.
        samples = key.decode(data, segment)[0]
    else:
        samples = _decompressed(key, segment, data)
    if holds_ycbcr(key, data):
        samples = ycbcr_to_rgb(samples)
    depth, rows, columns, _ = samples.shape
    full = (key.tiledepth, key.tilelength, key.tilewidth) if key.is_tiled else (1, key.rowsperstrip, key.imagewidth)
    if (depth, rows, columns) == full:
        return np.asarray(samples)
    return np.pad(samples, [(0, n - have) for n, have in zip(full, samples.shape, strict=False)] + [(0, 0)])


def _decompressed(key: Any, segment: int, data: bytes) -> Array:
    """A segment whose codec gives plain bytes. They are counted here, since tifffile pads short ones with zeros."""
    _, (_, _, top, _, _), (depth, rows, columns, count) = key.decode(None, segment)
    bits = key.bitspersample
    pixel_bits = sum(bits) if isinstance(bits, tuple) else bits * count
    row_bytes = math.ceil(columns * pixel_bits / 8)
    raw = data if key.fillorder == tifffile.FILLORDER.MSB2LSB else _bits_reversed(data)
    is_compressed = key.compression != tifffile.COMPRESSION.NONE
    if is_compressed:
        raw = tifffile.TIFF.DECOMPRESSORS[key.compression](raw, out=depth * rows * columns * count * key.dtype.itemsize)
    if depth == 1:  # Some writers leave out the rows of a tile that lie below the image.
        rows = min(rows, key.imagelength - top)
    if len(raw) < (needed := depth * rows * row_bytes):
        raise OSError(f"it holds {len(raw):,} bytes of pixels, but needs {needed:,}")
    if bits != 8 * key.dtype.itemsize or key.dtype.kind not in "iuf" or key.predictor > 2 or key.is_subsampled:
        return np.asarray(key.decode(data, segment)[0])
    stored = key.dtype.newbyteorder(key.parent.byteorder)
    samples = np.frombuffer(raw, stored, needed // stored.itemsize).reshape(depth, rows, columns, count)
    samples = samples.astype(key.dtype, copy=False)
    if is_compressed and key.predictor == tifffile.PREDICTOR.HORIZONTAL:
        return np.asarray(tifffile.TIFF.UNPREDICTORS[key.predictor](samples, axis=-2))
    return samples


def _bits_reversed(data: bytes) -> bytes:
    return np.packbits(np.unpackbits(np.frombuffer(data, np.uint8)), bitorder="little").tobytes()
