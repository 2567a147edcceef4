"""An array that another library reads. It is all that a format needs in order to give its voxels."""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cascade_dask.geometry import Shape
from cascade_dask.image.formats.stored import ChunkedArray, StoredArray
from cascade_dask.image.source import Array
from cascade_dask.storage.location import Location


def library_array(
    location: Location,
    shape: Sequence[int],
    dtype: DTypeLike,
    chunks: Sequence[int],
    *,
    open: Callable[[], AbstractContextManager[Any]],
    read: Callable[[Any, tuple[slice, ...]], ArrayLike],
) -> StoredArray:
    """An array whose chunks are read by the functions `open` and `read`, and then cached.

    Both functions are pickled for the workers, with what they refer to, so neither may refer to a file that is open.

    Parameters
    ----------
    location : Location
        The file, as `OpenRequest.location` gives it.
    shape : sequence of int
        The array's shape, in the order in which its axes are stored.
    dtype : data type
        The type of its voxels.
    chunks : sequence of int
        The shape of the pieces that the library decodes at once, such as a tile or a plane.
    open : callable
        Takes nothing, and returns the open file as a context manager. Each process calls it before its first read,
        and closes the file when the image is no longer used.
    read : callable
        Takes the open file and a slice for each axis, and returns those voxels, with every axis kept. The slices
        cover one chunk, cut at the array's edge. Only one thread at a time calls it with the same file.
    """
    return _LibraryArray(tuple(map(int, shape)), np.dtype(dtype), tuple(map(int, chunks)), 0, location, open, read)


@dataclass(eq=False)
class _LibraryArray(ChunkedArray):
    open_file: Callable[[], AbstractContextManager[Any]]
    read_slices: Callable[[Any, tuple[slice, ...]], ArrayLike]

    @cached_property
    def _opened(self) -> tuple[threading.Lock, Any]:
        closing = ExitStack()
        file = closing.enter_context(self.open_file())
        weakref.finalize(self, closing.close)
        return threading.Lock(), file

    def fetch(self, indices: list[Shape]) -> list[Array | None]:
        return list(map(self.chunk, indices))

    def chunk(self, index: Shape) -> Array:
        box = self.chunk_box(index)
        lock, file = self._opened
        with lock:
            # A copy, because a library may reuse its buffer, or give a view of a file that it will close.
            voxels = np.array(self.read_slices(file, box.slices))
        if voxels.shape != box.shape or voxels.dtype.name != self.dtype.name:
            raise OSError(
                f"the reader of {self.location} gave {voxels.dtype.name} of shape {voxels.shape} for the chunk at "
                f"{box.lo}, but must give {self.dtype.name} of shape {box.shape}"
            )
        return voxels
