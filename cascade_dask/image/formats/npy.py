"""NumPy's .npy files."""

import math
import os
from dataclasses import dataclass

import numpy as np

from cascade_dask.errors import InputError
from cascade_dask.geometry import Box
from cascade_dask.image.formats.protocol import OpenRequest
from cascade_dask.image.formats.stored import StoredArray
from cascade_dask.image.formats.stored_image import StoredImage, StoredLevel
from cascade_dask.image.formats.uncompressed import uncompressed
from cascade_dask.image.source import Array


@dataclass(eq=False)
class _Transposed(StoredArray):
    """`array` with its axes reversed."""

    array: StoredArray

    def read(self, box: Box) -> Array:
        return self.array.read(Box(box.lo[::-1], box.hi[::-1])).T


def open_npy(request: OpenRequest) -> StoredImage:
    """The array in a .npy file. Only the header is parsed, so an array of pickled objects is refused unread."""
    location = request.location
    with location.open() as file:
        version, _ = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if version == 1 else np.lib.format.read_array_header_2_0
        shape, is_fortran_order, dtype = read_header(file)
        offset = file.tell()
        length = file.seek(0, os.SEEK_END)
    if dtype.kind not in "biuf" or not math.prod(shape):
        raise InputError(f"{location} has shape {shape} and type {dtype}, but must hold real numbers")
    if length < (needed := offset + math.prod(shape) * dtype.itemsize):
        raise InputError(f"{location} is truncated: it has {length:,} bytes, but needs {needed:,}")
    array = uncompressed(location, shape[::-1] if is_fortran_order else shape, dtype, offset)
    if is_fortran_order:
        array = _Transposed(shape, dtype, array.chunks[::-1], 0, array)
    return StoredImage(str(location), [StoredLevel(array)])
