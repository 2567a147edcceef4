"""Working memory that each thread keeps, since a fresh array's page faults cost more than a filter pass."""

import threading

import numpy as np

from cascade_dask.detectors.forest.simd import WIDTH
from cascade_dask.image import Array

_CACHE_LINE_BYTES = 64

_local = threading.local()


def scratch(name: str, size: int) -> Array:
    """This thread's float32 buffer of that name, on a cache line's edge. Its last vector may be read past."""
    held: Array | None = getattr(_local, name, None)
    if held is None or len(held) < size + WIDTH:
        fresh = np.zeros(size + 2 * WIDTH, np.float32)
        held = fresh[-fresh.ctypes.data % _CACHE_LINE_BYTES // fresh.itemsize :]
        setattr(_local, name, held)
    return held[:size]


def whole_vectors(count: int) -> int:
    """`count`, rounded up to a multiple of a vector's width."""
    return -(-count // WIDTH) * WIDTH
