"""Writes runs as a sharded OME-Zarr 0.5 label image, a whole shard at a time.

Each shard has one writer and lands in one write, so none is ever read back, patched or half there.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cascade_dask.geometry import Grid, Ints, Level, Shape, by_value
from cascade_dask.image import Array, Image
from cascade_dask.objects import paint
from cascade_dask.storage import ome
from cascade_dask.storage.folder import Folder

_CHUNK_VOXELS = 2**17
_ZSTD_LEVEL = 1

ABSENT = 2**64 - 1
"""The offset and the size that a shard's index gives a chunk that is not stored."""

SHARD_INDEX = np.dtype([("offset", "<u8"), ("size", "<u8")])
"""An entry of the index that ends a shard, which has one for each chunk."""


@dataclass(frozen=True)
class SparseZarr:
    """One array of the image `name` in `folder`. Only its chunks that are not all 0 are stored."""

    folder: Folder
    name: str
    shards: Grid
    chunk: Shape
    dtype: str
    number: int = 0
    """The array's place among the image's levels."""

    @property
    def path(self) -> str:
        return f"{self.name}/{self.number}"

    def create_group(self, image: Image, levels: Sequence[Level], label: dict[str, Any] | None = None) -> None:
        """Write the metadata that lays the arrays, which are at `levels`, over `image`."""
        placements = [ome.Placement(*image.frame.place(level)) for level in levels]
        title = self.name.split("/")[-1].split(".")[0]
        multiscale = ome.multiscale(title, image.axes, image.frame.units, placements)
        group = ome.group_metadata(multiscale, {"image-label": {} if label is None else label})
        self.folder.write_json(f"{self.name}/{ome.METADATA}", group)

    def create_array(self, axes: Sequence[str], fill: int = 0) -> None:
        """Write the array's metadata. Its absent chunks read as `fill`."""
        array = ome.ShardedArray(self.shards.extent, self.shards.cell, self.chunk, self.dtype, fill)
        zstd = {"name": "zstd", "configuration": {"level": _ZSTD_LEVEL, "checksum": False}}
        self.folder.write_json(f"{self.path}/{ome.METADATA}", array.metadata(axes, zstd, index_checksum=False))

    def shard_file(self, shard: int) -> str:
        """The name in the folder of the shard with this id."""
        return f"{self.path}/{ome.shard_key(map(int, np.unravel_index(shard, self.shards.shape)))}"

    @property
    def chunks(self) -> Grid:
        """The chunks of a shard."""
        return Grid(self.shards.cell, self.chunk)

    def write(self, points: Ints, lengths: Ints, values: Array) -> None:
        """Write every shard that holds one of these runs, which are in raster order and each within a chunk."""
        for shard, rows in by_value(self.shards.ids(points // self.shards.cell)):
            self.write_shard(shard, self.painted(points[rows], lengths[rows], values[rows]))

    def painted(self, points: Ints, lengths: Ints, values: Array) -> Iterator[tuple[int, Array]]:
        """The id and the voxels of each chunk that holds one of these runs, which all lie in one shard."""
        size = math.prod(self.chunk)
        chunk_index, place = np.divmod(points % self.shards.cell, self.chunk)
        offsets = np.ravel_multi_index(tuple(place.T), self.chunk)
        for chunk, rows in by_value(self.chunks.ids(chunk_index)):
            yield chunk, paint(offsets[rows], lengths[rows], values[rows], size, self.dtype)

    def write_shard(self, shard: int, chunks: Iterable[tuple[int, Array]]) -> None:
        """Write a shard from the id and the voxels of each chunk that is not all 0, if there is any."""
        from imagecodecs import zstd_encode

        dtype = np.dtype(self.dtype).newbyteorder("<")
        index = np.full(self.chunks.count, np.array((ABSENT, ABSENT), SHARD_INDEX))
        content = bytearray()
        for chunk, voxels in chunks:
            packed = zstd_encode(voxels.astype(dtype, copy=False).tobytes(), _ZSTD_LEVEL)
            index[chunk] = len(content), len(packed)
            content += packed
        if content:
            self.folder.write(self.shard_file(shard), bytes(content) + index.tobytes())


def chunk_for(shard: Shape, run_length: int, voxels: int = _CHUNK_VOXELS) -> Shape:
    """A chunk that divides `shard` and cuts no run within a cell of `run_length`, with at most `voxels` if it can."""
    chunk = list(shard)
    while math.prod(chunk) > voxels:
        # Along the last axis, a chunk is counted in cells.
        counts = [*chunk[:-1], chunk[-1] // run_length]
        divisible = [axis for axis, count in enumerate(counts) if count > 1]
        if not divisible:
            break
        longest = max(divisible, key=chunk.__getitem__)
        chunk[longest] //= _least_prime_factor(counts[longest])
    return tuple(chunk)


def _least_prime_factor(number: int) -> int:
    return next((factor for factor in range(2, math.isqrt(number) + 1) if number % factor == 0), number)
