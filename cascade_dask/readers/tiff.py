"""TIFF, OME-TIFF, ImageJ TIFF, and the slides of Aperio and Philips."""

import re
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
from cascade_dask.readers.arrays import Sliced, uncompressed
from cascade_dask.readers.layout import Layout, Series, StoredLevel, axis_letters, pick_series
from cascade_dask.readers.storage import Location, each
from cascade_dask.readers.stored import Chunked, Stored
from cascade_dask.readers.tiff_metadata import philips_spacings, sizes_and_channels

_NOT_IMAGES = {"thumbnail", "label", "macro", "overview", "other"}
_THREADED_BYTES = 2**15


@dataclass(eq=False)
class Segments(Chunked):
    """A level whose chunks are the tiles or strips of its pages. `grid` counts them along each axis.

    tifffile finds and decodes them. Their bytes are read apart from it, so that no file stays open.
    """

    series: int
    level: int
    grid: Shape
    sparse: bool
    """Whether the scanner leaves out tiles by design, so that an absent one says nothing about the pyramid."""
    by_pages: bool
    """Whether series are formed from like pages, and not from tifffile's own notes."""

    @cached_property
    def pages(self) -> tuple[threading.Lock, Any]:
        with _open(self.location) as file:
            if self.by_pages:
                _as_stack(file)
            # tifffile only logs a failed read, and goes on with the pages that it has reached.
            _check_whole(self.location, file, chosen := file.series[self.series], OSError)
            return threading.Lock(), chosen.levels[self.level]

    def _segment(self, index: Shape) -> tuple[Any, int]:
        """The page that holds a chunk, and the chunk's number in it."""
        lock, series = self.pages
        flat = 0
        for at, count in zip(index, self.grid, strict=True):
            flat = flat * count + at
        number, segment = divmod(flat, len(series.keyframe.dataoffsets))
        if number not in self._parsed:
            with lock:
                try:
                    series.parent.filehandle.open()
                    if (page := series[number]) is None:
                        raise OSError(f"plane {number} of {self.location} is missing from the TIFF series")
                    _ = page.keyframe.decode  # Made on first use, perhaps from the file.
                    self._parsed[number] = page
                finally:
                    series.parent.filehandle.close()
        return self._parsed[number], segment

    @cached_property
    def _parsed(self) -> dict[int, Any]:
        return {}

    def fetch(self, indices: list[Shape]) -> list[Array | None]:
        segments = list(map(self._segment, indices))
        files: dict[str, dict[int, tuple[int, int]]] = defaultdict(dict)
        for at, (page, segment) in enumerate(segments):
            if size := page.databytecounts[segment]:
                # The planes of an OME-TIFF may lie in other files.
                path = page.parent.filehandle.path if self.location.is_local else self.location.url
                files[path][at] = page.dataoffsets[segment], size
        found: dict[int, bytes] = {}
        for path, spans in files.items():
            found.update(zip(spans, Location(path, self.location.options).parts(list(spans.values())), strict=True))

        def decode(at: int) -> Array | None:
            if at not in found:
                return None
            page, segment = segments[at]
            options = {"jpegtables": page.jpegtables, "jpegheader": page.keyframe.jpegheader, "_fullsize": True}
            try:
                return np.reshape(page.keyframe.decode(found[at], segment, **options)[0], self.chunks)
            except Exception as error:
                raise OSError(f"segment {indices[at]} of {self.location} cannot be decoded: {cause(error)}") from None

        if Box.of(self.chunks).size * self.dtype.itemsize < _THREADED_BYTES:
            return list(map(decode, range(len(indices))))
        return each(decode, range(len(indices)), remote=False)

    def exists(self, boxes: Sequence[Box]) -> list[bool]:
        def found(indices: list[Shape]) -> list[bool]:
            return [page.databytecounts[segment] > 0 for page, segment in map(self._segment, indices)]

        return super().exists(boxes) if self.sparse else self.chunk_by_chunk(boxes, found)


def _open(location: Location) -> tifffile.TiffFile:
    return tifffile.TiffFile(location.url if location.is_local else location.open())


def _is_appended(file: Any) -> bool:
    """tifffile makes a series of each plane of a stack that was written one plane at a time."""
    if not file.is_shaped or len(file.series) < 2:
        return False
    return len({(item.shape, item.dtype, item.name, len(item)) for item in file.series}) == 1 == len(file.series[0])


def _as_stack(file: Any) -> None:
    file.is_shaped = False
    vars(file).pop("series", None)


def open_tiff(location: Location, series: Series, plane: bool = False) -> Layout:
    """A `plane` of a folder is read by itself, though its OME metadata may describe all the others."""
    with _open(location) as file:
        if plane:
            file.is_ome = False
        if series is None and _is_appended(file):
            _as_stack(file)
        images = [i for i, item in enumerate(file.series) if item.name.lower() not in _NOT_IMAGES]
        if not images:
            raise InputError(f"{location} holds no image; it may be truncated or damaged")
        index = images[pick_series(location, [file.series[i].name for i in images], series)]
        chosen = file.series[index]
        if file.is_bif or (file.is_philips and chosen.kind != "philips"):
            problem = "overlapping Ventana tiles" if file.is_bif else "Philips metadata that does not match its levels"
            raise InputError(f"{location} has {problem}, which cannot be placed. Convert it to OME-TIFF or OME-Zarr.")
        _check_whole(location, file, chosen)
        # tifffile calls colour samples S, and a run of unnamed planes I or Q.
        letters = axis_letters(re.sub("[IQ]", "Z", chosen.axes.replace("S", "C")))
        sizes, channels = sizes_and_channels(file, index)
        scale = tuple(sizes.get(name, 1.0) for name in letters or "") or None
        arrays = [_stored(location, index, level, item) for level, item in enumerate(chosen.levels)]
        if plane and isinstance(arrays[0], Segments):
            arrays[0].pages = threading.Lock(), chosen
        levels = [StoredLevel(arrays[0], scale), *map(StoredLevel, arrays[1:])]
        if file.is_philips:
            levels = _philips_levels(arrays, philips_spacings(file), letters or "")
        unit = tuple("micrometer" if name in sizes else None for name in letters or "") or None
        return Layout(str(location), levels, letters, unit, channels)


def _philips_levels(arrays: list[Stored], spacings: list[list[float]], letters: str) -> list[StoredLevel]:
    """Levels are padded to whole tiles, so their shapes do not give the factors."""
    levels = []
    for array, spacing in zip(arrays, spacings, strict=True):
        sizes, base = (dict(zip("yx", item, strict=True)) for item in (spacing, spacings[0]))
        factors = tuple(round(sizes.get(name, 1) / base.get(name, 1)) for name in letters)
        array.shape = Box.of(arrays[0].shape).cells(factors).meet(Box.of(array.shape)).hi
        levels.append(StoredLevel(array, tuple(sizes.get(name, 1.0) for name in letters)))
    return levels


def _check_whole(location: Location, file: Any, series: Any, kind: type[Exception] = InputError) -> None:
    """tifffile only logs a broken chain of pages, and returns the planes that it reached."""
    handle = file.filehandle
    whole = series.dataoffset is None or series.dataoffset + series.nbytes <= handle.size
    stated = (file.imagej_metadata or {}).get("images", 0)
    handle.seek(file.pages.next_page_offset)
    ends = handle.read(file.tiff.offsetsize) == bytes(file.tiff.offsetsize)
    if not whole or not (ends or series.is_truncated) or stated * series.keyframe.size > series.size:
        raise kind(f"{location} is truncated or damaged: some of its planes lie past the end of the file")


def _stored(location: Location, index: int, level: int, series: Any) -> Stored:
    page, shape, dtype = series.keyframe, tuple(series.shape), series.dtype
    if series.dataoffset is not None and not series.is_multifile and series.kind != "philips":
        return uncompressed(location, shape, dtype.newbyteorder(series.parent.byteorder), series.dataoffset)
    if shape[-page.ndim :] != page.shape or series.is_truncated:  # Its axes cut across its pages.
        return Sliced(shape, dtype, (1,) * len(shape), 0, series.asarray())
    chunks = (1,) * (len(shape) - len(page.chunks)) + page.chunks
    grid = Box.of(shape).cells(chunks).hi
    if Box.of(grid[-page.ndim :]).size != len(page.dataoffsets):
        raise InputError(f"{location} lists {len(page.dataoffsets)} tiles or strips for a grid of {grid[-page.ndim :]}")
    # Scanners leave out the tiles of bare glass, which is white.
    fill = 255 if page.samplesperpixel == 3 and dtype == np.uint8 else page.nodata
    return Segments(
        shape, dtype, chunks, fill, location, index, level, grid, series.kind == "philips", not series.parent.is_shaped
    )
