"""HDF5 datasets that are read a chunk at a time."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array
from cascade_dask.image.formats.hdf5_files import Files, Found
from cascade_dask.image.formats.stored import Chunked

# Along each axis. HDF5 takes some kilobytes of memory for each chunk of a read.
_CHUNKS_AT_ONCE = 16


@dataclass(eq=False)
class Datasets(Chunked):
    """Datasets as one array. `paths` has the dataset for each index of the leading axes that choose among them."""

    paths: dict[Shape, str]

    @cached_property
    def _opened(self) -> tuple[Files, dict[Shape, Found]]:
        import hdf5plugin  # noqa: F401  Registers LZ4 and the other filters.

        files = Files()
        weakref.finalize(self, files.close)
        return files, {}

    def _place(self, index: Shape) -> tuple[Files, Found, Box]:
        """The dataset that holds a chunk, and the chunk's box in it."""
        files, datasets = self._opened
        lead = len(next(iter(self.paths)))
        with files.lock:
            if (which := index[:lead]) not in datasets:
                datasets[which] = files.dataset(self.location, self.paths[which])
        lo, hi = self.chunk_box(index)
        return files, datasets[which], Box(lo[lead:], hi[lead:])

    def chunk(self, index: Shape) -> Array:
        files, (dataset, location, stream), box = self._place(index)
        held = None
        if hasattr(stream, "held") and dataset.chunks == self.chunks[-dataset.ndim :]:
            # h5py does one thing at a time, so the bytes are fetched beforehand, beside those of other chunks.
            with files.lock:
                info = dataset.id.get_chunk_info_by_coord(box.lo)
            if info.size:
                held = info.byte_offset, location.parts([(info.byte_offset, info.size)])[0]
        with files.lock:
            if held:
                stream.held = held
            voxels = dataset[box.slices]
        # The cast wraps around, which is how BigDataViewer means its signed numbers.
        return np.reshape(voxels, self.chunk_box(index).shape).astype(self.dtype, copy=False)

    def read_many(self, boxes: Sequence[Box]) -> list[Array]:
        return list(map(self._read_at_once, boxes)) if self.location.is_local else super().read_many(boxes)

    def _read_at_once(self, box: Box) -> Array:
        """Asking h5py for a tiny chunk costs more than decoding it, so it is asked for many."""
        if (cells := box.cells(self.chunks)).size == 1:
            return self.chunk(cells.lo)
        out, lead = np.empty(box.shape, self.dtype), len(next(iter(self.paths)))
        for part in box.tiles((1,) * lead + tuple(n * _CHUNKS_AT_ONCE for n in self.chunks[lead:])):
            files, (dataset, _, _), _ = self._place(part.cells(self.chunks).lo)
            with files.lock:
                out[part.within(box)] = dataset[part.slices[lead:]]
        return out

    def fetch(self, indices: list[Shape]) -> list[Array | None]:
        return list(map(self.chunk, indices)) if self.location.is_local else super().fetch(indices)

    def exists(self, boxes: Sequence[Box]) -> list[bool]:
        def found(index: Shape) -> bool:
            files, (dataset, _, _), box = self._place(index)
            with files.lock:
                return dataset.chunks is None or bool(dataset.id.get_chunk_info_by_coord(box.lo).size)

        return self.chunk_by_chunk(boxes, lambda indices: list(map(found, indices)))


def chunks_of(shape: Shape, stored: Shape | None) -> Shape:
    """A dataset's own chunks, or else small ones to read it by."""
    return stored or tuple(max(min(n, 64), 1) for n in shape)
