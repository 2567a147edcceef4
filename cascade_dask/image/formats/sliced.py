"""A stored array over any object that slices like a NumPy array."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cascade_dask.errors import wrap_errors
from cascade_dask.geometry import Box
from cascade_dask.image.formats.stored import StoredArray
from cascade_dask.image.formats.uncompressed import MemoryMapped
from cascade_dask.image.source import Array, array_digest

# A smaller array costs each worker too little to be worth a file.
_LEAST_SHARED_BYTES = 2**22


@dataclass(eq=False)
class SlicedArray(StoredArray):
    """Anything that slices like a NumPy array."""

    array: Any

    def read(self, box: Box) -> Array:
        return read_box(self.array, box)

    def digest(self) -> str:
        return array_digest(self.array)

    def on_disk(self, path: str) -> StoredArray:
        if not isinstance(self.array, np.ndarray) or self.array.nbytes < _LEAST_SHARED_BYTES:
            return self
        with wrap_errors(f"the array cannot be shared with the workers through {path}; set TMPDIR to a roomier disk"):
            np.asarray(self.array).tofile(path)  # A masked array has no `tofile`, even if nothing is masked.
        return MemoryMapped(self.shape, self.dtype, self.chunks, self.fill, path, 0)


def read_box(array: Any, box: Box) -> Array:
    """The voxels of `box`, computed if `array` is a dask array."""
    part = array[box.slices]
    # This already runs in a task, which must not wait for other tasks.
    return np.asarray(part.compute(scheduler="synchronous") if hasattr(part, "dask") else part)
