"""Lets the workers of one machine decode each chunk once between them, however the chunks lie.

A block under chunks that are planes, rows or one huge array needs far more of them than a worker can keep in memory,
and a remote chunk is slow to fetch again. Such chunks are decoded into scratch files, and read by memory map.
"""

from __future__ import annotations

import itertools
import math
import mmap
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np

from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array
from cascade_dask.image.formats.stored import BATCH_BYTES, StoredArray
from cascade_dask.image.scratch.folder import Scratch, locked
from cascade_dask.image.tiles import doubled_until

# Opening and mapping a file costs about as much as copying this many bytes.
_PAGE_BYTES = 2**19
# As many as there are requests at once, and few enough that a worker's threads stay under the limit on open files.
_OPEN_PAGES = 64


@dataclass(eq=False)
class ScratchArray(StoredArray):
    """An array whose decoded chunks are kept in `scratch`, in files whose names begin with `name`.

    Each file is a page: a box of whole chunks, of shape `page`. Only the chunks that are read get decoded.
    `chunks_decoded` and `decoding_seconds` count what this process has put there.
    """

    array: StoredArray
    scratch: Scratch
    name: str
    page: Shape
    chunks_decoded: int = 0
    decoding_seconds: float = 0.0

    @classmethod
    def of(cls, array: StoredArray, scratch: Scratch, name: str, spatial: Sequence[int]) -> ScratchArray:
        """`array` kept in `scratch`, in pages that are as near to cubes as its chunks allow on the `spatial` axes."""

        def is_large(page: Shape) -> bool:
            return math.prod(map(min, page, array.shape)) * array.dtype.itemsize >= _PAGE_BYTES

        page = doubled_until(array.chunks, array.shape, spatial[::-1], is_large)
        return cls(array.shape, array.dtype, array.chunks, array.fill, array, scratch, name, page)

    def exists(self, boxes: Sequence[Box]) -> list[bool]:
        return self.array.exists(boxes)

    def digest(self) -> str:
        return self.array.digest()

    def read(self, box: Box) -> Array:
        out = np.empty(box.shape, self.dtype)
        # The chunks that are in scratch are copied first, before new ones can push them out.
        waiting = [part for part in box.tiles(self.page) if not self._copy_if_held(part, out[part.within(box)])]
        try:
            while waiting:
                with ExitStack() as stack:
                    pages = self._lock(waiting, stack)
                    self._decode(pages, box)
                    with _scratch_errors():
                        for part, page in pages.items():
                            page.copy(part, out[part.within(box)])
                waiting = [part for part in waiting if part not in pages]
        except _ScratchError:
            return self.array.read(box)
        return out

    @cached_property
    def _decoder(self) -> StoredArray:
        return self.array.uncached()

    def _page(self, part: Box, stack: ExitStack, create: bool) -> _Page:
        """The page that holds `part`."""
        index = part.cells(self.page)
        file = stack.enter_context(self.scratch.open("-".join(map(str, (self.name, *index.lo))), create))
        return _Page(file, index.scale(self.page).intersect(Box.of(self.shape)), self.chunks, self.dtype)

    def _copy_if_held(self, part: Box, out: Array) -> bool:
        """Copy `part` into `out` if scratch has all of its chunks. Returns whether it had."""
        with suppress(OSError), ExitStack() as stack:
            page = self._page(part, stack, create=False)
            if page.holds(part).all():
                page.copy(part, out)
                return True
        return False

    def _lock(self, parts: list[Box], stack: ExitStack) -> dict[Box, _Page]:
        """Lock the pages of some of `parts` that no one else is filling. If there are none, wait for the first."""
        count = min(max(BATCH_BYTES // (math.prod(self.page) * self.dtype.itemsize), 1), _OPEN_PAGES)
        pages: dict[Box, _Page] = {}

        def take(part: Box, wait: bool) -> None:
            with suppress(BlockingIOError), ExitStack() as attempt:
                page = self._page(part, attempt, create=True)
                attempt.enter_context(locked(page.file, wait=wait))
                if page.is_new:
                    self.scratch.allot(page.file, page.file_bytes)
                pages[part] = page
                stack.push(attempt.pop_all())

        with _scratch_errors():
            for part in parts:
                take(part, wait=False)
                if len(pages) == count:
                    break
            if not pages:
                take(parts[0], wait=True)  # With no other lock held, waiting cannot deadlock.
        return pages

    def _decode(self, pages: dict[Box, _Page], box: Box) -> None:
        """Give each page the chunks that it lacks under its part of `box`."""
        started = time.perf_counter()
        cells = box.cells(self.chunks)
        missing = np.zeros(cells.shape, bool)
        with _scratch_errors():
            for part, page in pages.items():
                missing[part.cells(self.chunks).within(cells)] = ~page.holds(part)
        boxes = [span.scale(self.chunks).intersect(Box.of(self.shape)) for span in _true_boxes(missing, cells)]
        if not boxes:
            return
        decoded = dict(zip(boxes, self._decoder.read_many(boxes), strict=True))
        with _scratch_errors():
            try:
                for page in pages.values():
                    page.add(decoded)
            except OSError:
                self.scratch.halve()
                raise
        self.chunks_decoded += int(missing.sum())
        self.decoding_seconds += time.perf_counter() - started


@dataclass(frozen=True)
class _Page:
    """A file with the voxels of `box` in C order, and then a byte for each chunk that says whether it is there.

    A chunk is flagged after its voxels are written, and they never change afterwards, so reading needs no lock.
    """

    file: BinaryIO
    box: Box
    chunks: Shape
    dtype: np.dtype[Any]

    @property
    def is_new(self) -> bool:
        return not os.fstat(self.file.fileno()).st_size

    @property
    def file_bytes(self) -> int:
        return self._voxel_bytes + self._cells.size

    @cached_property
    def _voxel_bytes(self) -> int:
        return self.box.size * self.dtype.itemsize

    @cached_property
    def _cells(self) -> Box:
        return self.box.cells(self.chunks)

    def holds(self, part: Box) -> Array:
        """Whether each chunk under `part` is there."""
        return self._present()[part.cells(self.chunks).within(self._cells)]

    def copy(self, part: Box, out: Array) -> None:
        # Mapped anew each time, so that what was read does not count as the worker's memory.
        mapped = mmap.mmap(self.file.fileno(), self._voxel_bytes, access=mmap.ACCESS_READ)
        out[...] = np.ndarray(self.box.shape, self.dtype, mapped)[part.within(self.box)]

    def add(self, decoded: dict[Box, Array]) -> None:
        """Store what lies here of boxes of whole chunks. The caller holds the file's lock."""
        parts = {
            part: voxels[part.within(box)] for box, voxels in decoded.items() if (part := box.intersect(self.box)).size
        }
        if not parts:
            return
        present = self._present().copy()
        if self.box in parts:
            voxels = np.ascontiguousarray(parts[self.box], self.dtype)
        else:
            before = bytearray(self._voxel_bytes)
            if present.any():
                before[:] = os.pread(self.file.fileno(), self._voxel_bytes, 0)
            voxels = np.ndarray(self.box.shape, self.dtype, before)
            for part, values in parts.items():
                voxels[part.within(self.box)] = values
        for part in parts:
            present[part.cells(self.chunks).within(self._cells)] = True
        self._write(voxels, 0)
        self._write(present, self._voxel_bytes)

    def _present(self) -> Array:
        """Whether each chunk of the page is there. A new file is empty, and has none."""
        flags = os.pread(self.file.fileno(), self._cells.size, self._voxel_bytes)
        return np.ndarray(self._cells.shape, bool, flags) if flags else np.zeros(self._cells.shape, bool)

    def _write(self, array: Array, offset: int) -> None:
        """Write `array` at `offset`. Writing through a memory map would kill the process on a full disk."""
        data = array.reshape(-1).view(np.uint8).data
        done = 0
        while done < len(data):
            done += os.pwrite(self.file.fileno(), data[done:], offset + done)


class _ScratchError(Exception):
    """Scratch cannot be used. That costs only speed, so it must be told apart from an error of the image."""


@contextmanager
def _scratch_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _ScratchError from error


def _true_boxes(flags: Array, cells: Box) -> Iterator[Box]:
    """A few boxes that hold just the true ones of `flags`, which has an entry for each of `cells`."""
    if flags.all():
        yield cells
        return
    for axis in range(flags.ndim):
        others = tuple(other for other in range(flags.ndim) if other != axis)
        if len(changes := np.flatnonzero(np.diff(flags, axis=axis).any(axis=others))):
            cuts = [cells.lo[axis], *(cells.lo[axis] + 1 + changes).tolist(), cells.hi[axis]]
            for lo, hi in itertools.pairwise(cuts):
                layer = cells.along(axis, lo, hi)
                yield from _true_boxes(flags[layer.within(cells)], layer)
            return
