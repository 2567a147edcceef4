"""Neuroglancer precomputed volumes. Their vectors are x, y, z; arrays here are channel, z, y, x."""

import bz2
import lzma
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import imagecodecs
import numpy as np

from cascade_dask.errors import InputError, cause
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array
from cascade_dask.image.formats.pictures import decode_picture
from cascade_dask.image.formats.precomputed_axes import to_xyz
from cascade_dask.image.formats.stored import ChunkedArray, StoredArray, unpacked
from cascade_dask.image.formats.stored_image import StoredImage, StoredLevel, well_formed
from cascade_dask.storage.location import Location
from cascade_dask.storage.threads import map_in_threads

FILE = "info"

_DRIVER = "neuroglancer_precomputed"
_ENCODINGS = ("raw", "jpeg", "png", "compressed_segmentation")
_GZIP = b"\x1f\x8b\x08"
_SUFFIXES: dict[str, Callable[[bytes], Any]] = {
    "": bytes,
    ".gz": lambda data: imagecodecs.gzip_decode(data),
    ".br": lambda data: imagecodecs.brotli_decode(data),
    ".zstd": lambda data: imagecodecs.zstd_decode(data),
    ".xz": lzma.decompress,
    ".bz2": bz2.decompress,
}


@dataclass(eq=False)
class ChunkFiles(ChunkedArray):
    """A scale with a file a chunk. tensorstore would take the files that CloudVolume compresses for absent."""

    scale: dict[str, Any]

    @cached_property
    def _seen(self) -> set[str]:
        """The suffixes that chunks have had."""
        if (self.location / FILE).content() is None:
            raise FileNotFoundError(f"{self.location / FILE} does not exist here")
        return set()

    def _find(self, index: Shape, read: Callable[[Location], Any]) -> tuple[str, str, Any]:
        """A chunk's name, its file's suffix, and what `read` gives for that file; None if it is absent."""
        lo, hi = (np.add(to_xyz(corner), self.scale.get("voxel_offset", 0)) for corner in self.chunk_box(index))
        name = f"{self.scale['key']}/" + "_".join(f"{a}-{b}" for a, b in zip(lo, hi, strict=True))
        seen = list(self._seen)
        # Each miss is a request, so on a server the rarer suffixes are dropped once a chunk has shown which it has.
        others = ("", ".gz") if seen and not self.location.is_local else _SUFFIXES
        for suffix in dict.fromkeys([*seen, *others]):
            if (found := read(self.location / f"{name}{suffix}")) is not None:
                self._seen.add(suffix)
                return name, suffix, found
        return name, "", None

    def chunk(self, index: Shape) -> Array | None:
        name, suffix, data = self._find(index, Location.content)
        if data is None:
            return None
        shape = self.chunk_box(index).shape
        channels, *sides = shape
        is_raw = self.scale["encoding"] == "raw"
        try:
            # A copy from a bucket loses the header that said gzip. Raw voxels can begin like gzip too.
            if not suffix and data.startswith(_GZIP):
                may_be_voxels = is_raw and len(data) == np.prod(shape) * self.dtype.itemsize
                if not may_be_voxels or _is_gzip(data):
                    suffix = ".gz"
            data = _SUFFIXES[suffix](data)
            if self.scale["encoding"] in ("jpeg", "png"):
                # A picture of any width, whose rows follow each other, with the channels last.
                voxels = unpacked(decode_picture(data).data.cast("B"), self.dtype, (*sides, channels), "it")
                return voxels.transpose(3, 0, 1, 2)
            return unpacked(data, self.dtype, shape, "it") if is_raw else self._segmentation(data, shape)
        except Exception as error:
            raise OSError(f"the chunk {self.location / name} cannot be decoded: {cause(error)}") from None

    def _segmentation(self, data: bytes, shape: Shape) -> Array:
        """The voxels of a chunk in compressed_segmentation, which tensorstore decodes as a volume in memory."""
        import tensorstore

        channels = shape[0]
        size = list(to_xyz(shape))
        scale = {
            key: self.scale[key] for key in ("encoding", "compressed_segmentation_block_size") if key in self.scale
        }
        spec: dict[str, Any] = {
            "driver": _DRIVER,
            "kvstore": {"driver": "memory"},
            "multiscale_metadata": {"type": "image", "data_type": self.dtype.name, "num_channels": channels},
            "scale_metadata": {**scale, "key": "s", "size": size, "chunk_size": size, "resolution": [1, 1, 1]},
        }
        volume: Any = tensorstore.open(spec, open=True, assume_metadata=True).result()
        volume.kvstore["s/" + "_".join(f"0-{n}" for n in size)] = bytes(data)
        return np.asarray(volume.T.read().result())

    def exists(self, boxes: Sequence[Box]) -> list[bool]:
        def probe(file: Location) -> object:
            try:
                return file.read_range(0, 1) if file.is_local else file.content()
            except FileNotFoundError:
                return None

        def found(indices: list[Shape]) -> list[bool]:
            return map_in_threads(
                lambda index: self._find(index, probe)[2] is not None, indices, not self.location.is_local
            )

        return self.chunk_by_chunk(boxes, found)


def _is_gzip(data: bytes) -> bool:
    try:
        imagecodecs.gzip_decode(data)
    except (RuntimeError, ValueError, MemoryError):
        return False
    return True


def open_precomputed(location: Location, info: dict[str, Any], first: int = 0) -> StoredImage:
    """The layout of a volume's scales from `first` on. `info` is the content of its file of that name."""
    with well_formed(location / FILE):
        return _volume(location, info, first)


def _volume(location: Location, info: dict[str, Any], first: int) -> StoredImage:
    if "scales" not in info:
        raise InputError(f"{location} holds Neuroglancer data of type {info.get('@type')!r}, which is not a volume")
    if "data_dir" in info:
        raise InputError(
            f"{location} is a graphene segmentation, whose ids need its server. "
            f"Its supervoxels are a precomputed volume at {info['data_dir']}."
        )
    scales = info["scales"]
    if not first < len(scales):
        raise InputError(f"{location} has {len(scales)} scales, and none numbered {first}")

    def level(index: int) -> StoredLevel:
        scale = scales[index]
        resolution = scale["resolution"][::-1]
        origin = scale.get("voxel_offset", [0, 0, 0])[::-1]
        return StoredLevel.offset_by(_array(location, info, index), [1, *resolution], [0, *origin])

    order = sorted(range(first, len(scales)), key=lambda index: np.prod(scales[index]["resolution"], dtype=float))
    levels = map_in_threads(level, order, not location.is_local)
    paths = location.with_outside(scales[index]["key"] for index in order)
    return StoredImage(str(location), levels, "czyx", (None, *["nanometer"] * 3), paths=paths)


def _array(location: Location, info: dict[str, Any], index: int) -> StoredArray:
    scale = info["scales"][index]
    if scale["encoding"] not in _ENCODINGS:
        raise InputError(
            f"scale {scale['key']} of {location} has the encoding {scale['encoding']}, but only "
            f"{', '.join(_ENCODINGS)} can be read. Convert it with CloudVolume or Igneous."
        )
    if scale.get("sharding"):
        from cascade_dask.image.formats.precomputed_shards import Shards

        return Shards.open(location, {"driver": _DRIVER, "scale_index": index})
    shape, chunks = ((info["num_channels"], *map(int, size[::-1])) for size in (scale["size"], scale["chunk_sizes"][0]))
    return ChunkFiles(shape, np.dtype(info["data_type"]).newbyteorder("<"), chunks, 0, location, scale)
