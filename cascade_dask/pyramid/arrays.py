"""The arrays of a pyramid: one for each level, written a whole shard at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorstore

from cascade_dask.geometry import Shape
from cascade_dask.image import Array, Source
from cascade_dask.image.opening import open_image
from cascade_dask.pyramid.plan import OutputLevel
from cascade_dask.storage import ome
from cascade_dask.storage.contents import ZARR, Contents
from cascade_dask.storage.folder import Folder

# On microscope noise this is three times as fast as Zstandard's lowest level, and about 15% larger.
_BLOSC = {"cname": "lz4", "clevel": 5, "shuffle": "bitshuffle", "blocksize": 0}


@dataclass(frozen=True)
class PyramidArrays:
    """The arrays in `folder`. They have the image's `axes`, and one for the channels after t if there are several."""

    folder: Folder
    axes: tuple[str, ...]
    channels: int
    dtype: np.dtype[Any]

    def with_channel(self, values: Sequence[Any], channel: Any) -> list[Any]:
        """One value for each stored axis, from `values` for the image's axes and `channel` for that of the channels."""
        stored = list(values)
        if self.channels > 1:
            stored.insert(1 if "t" in self.axes else 0, channel)
        return stored

    @property
    def stored_axes(self) -> list[str]:
        return self.with_channel(self.axes, "c")

    def create(self, output: OutputLevel) -> None:
        """Write the metadata of a level's array."""
        self.folder.write(f"{output.number}/{ome.METADATA}", self._in_memory(output).kvstore[ome.METADATA])

    def write(self, output: OutputLevel, tile: Shape, voxels: Array, replace: bool) -> None:
        """Write a tile's shards at one level, from `voxels` of shape (channels, *axes).

        A shard that is all 0 is not written. With `replace`, an earlier one in its place is removed.
        """
        starts = np.multiply(tile, output.shard).tolist()
        place = [slice(start, start + side) for start, side in zip(starts, voxels.shape[1:], strict=True)]
        for channel, values in enumerate(voxels):
            array = self._in_memory(output)
            target = array[tuple(self.with_channel(place, channel))]
            target.write(values, can_reference_source_data_indefinitely=True).result()
            key = ome.shard_key(self.with_channel(tile, channel))
            if content := array.kvstore.read(key).result().value:
                # Not synced, which would halve the speed. After a restart the shards are compared with the image.
                self.folder.write(f"{output.number}/{key}", content, durable=False)
            elif replace:
                self.folder.remove(f"{output.number}/{key}", Contents(ZARR))

    def has_tile(self, output: OutputLevel, tile: Shape) -> bool:
        """Whether the last of a tile's shards at this level has been written."""
        return self.folder.is_file(f"{output.number}/{ome.shard_key(self.with_channel(tile, self.channels - 1))}")

    def count_shards(self) -> int:
        return sum("/c/" in name for name in self.folder.own_files(contents=Contents(ZARR)))

    def source(self, number: int) -> Source:
        """A level that has been written, to read from."""
        path = f"{self.folder.url}/{number}"
        return open_image(path, axes=self.stored_axes, storage_options=self.folder.options).sources[0]

    def _in_memory(self, output: OutputLevel) -> Any:
        """A level's array, empty and in memory. tensorstore encodes a shard there, which then lands in one write."""
        array = ome.ShardedArray(
            shape=self.with_channel(output.level.shape, self.channels),
            shard=self.with_channel(output.shard, 1),
            chunk=self.with_channel(output.level.chunks, 1),
            dtype=self.dtype.name,
        )
        blosc = {"name": "blosc", "configuration": {**_BLOSC, "typesize": self.dtype.itemsize}}
        metadata = array.metadata(self.stored_axes, blosc, index_checksum=True)
        spec = {"driver": "zarr3", "kvstore": {"driver": "memory"}, "metadata": metadata}
        return tensorstore.open(spec, create=True).result()
