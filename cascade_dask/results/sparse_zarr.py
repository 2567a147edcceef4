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
from cascade_dask.storage.folder import Folder

_CHUNK_VOXELS = 2**17
_ABSENT = 2**64 - 1
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}


@dataclass(frozen=True)
class SparseZarr:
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
        frame = image.frame
        axes = [
            {"name": name, "type": "time" if name == "t" else "space"} | ({"unit": unit} if unit else {})
            for name, unit in zip(image.axes, frame.units, strict=True)
        ]
        datasets = []
        for number, (scale, shift) in enumerate(map(frame.place, levels)):
            transforms = [{"type": "scale", "scale": scale}, {"type": "translation", "translation": shift}]
            datasets.append({"path": str(number), "coordinateTransformations": transforms})
        multiscale = {"name": self.name.split("/")[-1].split(".")[0], "axes": axes, "datasets": datasets}
        ome = {"version": "0.5", "multiscales": [multiscale], "image-label": label or {}}
        self.folder.write_json(
            f"{self.name}/zarr.json", {"zarr_format": 3, "node_type": "group", "attributes": {"ome": ome}}
        )

    def create_array(self, axes: Sequence[str], fill: int = 0) -> None:
        codecs = [_BYTES, {"name": "zstd", "configuration": {"level": 1, "checksum": False}}]
        sharding = {"chunk_shape": self.chunk, "codecs": codecs, "index_codecs": [_BYTES], "index_location": "end"}
        array = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.shards.extent,
            "data_type": self.dtype,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.shards.cell}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": fill,
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "dimension_names": axes,
            "attributes": {},
        }
        self.folder.write_json(f"{self.path}/zarr.json", array)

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
        index = np.full((self.chunks.count, 2), _ABSENT, "<u8")
        content = bytearray()
        for chunk, voxels in chunks:
            packed = zstd_encode(voxels.astype(dtype, copy=False).tobytes(), 1)
            index[chunk] = len(content), len(packed)
            content += packed
        key = "/".join(map(str, np.unravel_index(shard, self.shards.shape)))
        if content:
            self.folder.write(f"{self.path}/c/{key}", bytes(content) + index.tobytes())


def chunk_for(shard: Shape, run_length: int, voxels: int = _CHUNK_VOXELS) -> Shape:
    """A chunk that divides `shard` and cuts no run within a cell of `run_length`, with at most `voxels` if it can."""
    chunk = list(shard)
    while math.prod(chunk) > voxels:
        free = [*chunk[:-1], chunk[-1] // run_length]
        axes = [axis for axis, n in enumerate(free) if n > 1]
        if not axes:
            break
        axis = max(axes, key=lambda a: chunk[a])
        chunk[axis] //= next((p for p in range(2, math.isqrt(free[axis]) + 1) if free[axis] % p == 0), free[axis])
    return tuple(chunk)
