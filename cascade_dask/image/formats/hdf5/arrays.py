"""HDF5 datasets that are read a chunk at a time."""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array
from cascade_dask.image.formats.hdf5.files import Hdf5Files, Hdf5Item
from cascade_dask.image.formats.stored import ChunkedArray

# The most chunks along each axis that are read at once.
# HDF5 takes some kilobytes of memory for each chunk of a read.
_CHUNKS_AT_ONCE = 16
_DEFAULT_CHUNK_SIDE = 64


@dataclass(eq=False)
class Datasets(ChunkedArray):
    """Datasets as one array. `paths` has the dataset for each index of the leading axes that choose among them."""

    paths: dict[Shape, str]

    @cached_property
    def _opened(self) -> tuple[Hdf5Files, dict[Shape, Hdf5Item]]:
        import hdf5plugin  # noqa: F401  Registers LZ4 and the other filters.

        files = Hdf5Files()
        weakref.finalize(self, files.close)
        return files, {}

    @property
    def _lock(self) -> threading.Lock:
        files, _ = self._opened
        return files.lock

    @property
    def _leading_axes(self) -> int:
        return len(next(iter(self.paths)))

    def _dataset_of(self, index: Shape) -> Hdf5Item:
        """The dataset that holds the chunk at `index`."""
        files, datasets = self._opened
        which = index[: self._leading_axes]
        with files.lock:
            if which not in datasets:
                datasets[which] = files.dataset(self.location, self.paths[which])
        return datasets[which]

    def _in_dataset(self, box: Box) -> Box:
        """`box` without the leading axes."""
        leading = self._leading_axes
        return Box(box.lo[leading:], box.hi[leading:])

    def chunk(self, index: Shape) -> Array:
        dataset, location, stream = self._dataset_of(index)
        whole = self.chunk_box(index)
        box = self._in_dataset(whole)
        prefetched = None
        if hasattr(stream, "held") and dataset.chunks == self.chunks[-dataset.ndim :]:
            # h5py does one thing at a time, so the bytes are fetched beforehand, beside those of other chunks.
            with self._lock:
                info = dataset.id.get_chunk_info_by_coord(box.lo)
            if info.size:
                (data,) = location.parts([(info.byte_offset, info.size)])
                prefetched = info.byte_offset, data
        with self._lock:
            if prefetched:
                stream.held = prefetched
            voxels = dataset[box.slices]
        # The cast wraps around, which is how BigDataViewer means its signed numbers.
        return np.reshape(voxels, whole.shape).astype(self.dtype, copy=False)

    def fetch(self, indices: list[Shape]) -> list[Array | None]:
        return list(map(self.chunk, indices)) if self.location.is_local else super().fetch(indices)

    def read_many(self, boxes: Sequence[Box]) -> list[Array]:
        return list(map(self._read_at_once, boxes)) if self.location.is_local else super().read_many(boxes)

    def _read_at_once(self, box: Box) -> Array:
        """A box of whole chunks, many to a call, since asking h5py for a tiny chunk costs more than decoding it."""
        if (cells := box.cells(self.chunks)).size == 1:
            return self.chunk(cells.lo)
        out = np.empty(box.shape, self.dtype)
        leading = self._leading_axes
        for part in box.tiles((1,) * leading + tuple(side * _CHUNKS_AT_ONCE for side in self.chunks[leading:])):
            dataset = self._dataset_of(part.cells(self.chunks).lo).node
            with self._lock:
                out[part.within(box)] = dataset[self._in_dataset(part).slices]
        return out

    def exists(self, boxes: Sequence[Box]) -> list[bool]:
        def found(index: Shape) -> bool:
            dataset = self._dataset_of(index).node
            corner = self._in_dataset(self.chunk_box(index)).lo
            with self._lock:
                return dataset.chunks is None or bool(dataset.id.get_chunk_info_by_coord(corner).size)

        return self.chunk_by_chunk(boxes, lambda indices: list(map(found, indices)))


def chunks_of(shape: Shape, stored: Shape | None) -> Shape:
    """A dataset's own chunks, or else small ones to read it by."""
    if stored is not None:
        return stored
    return tuple(max(min(length, _DEFAULT_CHUNK_SIDE), 1) for length in shape)
