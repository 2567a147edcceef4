"""Walks the stored chunks of the arrays that `SparseZarr` writes, at a cost that follows them and not the array."""

from collections.abc import Iterable, Iterator

import numpy as np

from cascade_dask.errors import InputError
from cascade_dask.geometry import Box, Grid, Ints
from cascade_dask.image import Array
from cascade_dask.results.records import RUN_AGAIN
from cascade_dask.results.sparse_zarr import ABSENT, SHARD_INDEX, SparseZarr
from cascade_dask.storage import ome
from cascade_dask.storage.folder import Folder


def open_sparse(folder: Folder, name: str) -> tuple[SparseZarr, int]:
    """The finest array of an image, and the value of its absent chunks."""
    metadata = folder.read_json(f"{name}/0/{ome.METADATA}")
    if metadata is None:
        raise InputError(f"{folder} has lost its {name}")
    array = ome.ShardedArray.from_metadata(metadata)
    shards = Grid(tuple(array.shape), tuple(array.shard))
    return SparseZarr(folder, name, shards, tuple(array.chunk), array.dtype), array.fill


def stored_shards(array: SparseZarr) -> Ints:
    """The sorted ids of the shards that have a file."""
    ndim = len(array.chunk)
    keys = [file.split("/")[-ndim:] for file in array.folder.own_files(f"{array.path}/c")]
    return np.sort(array.shards.ids(np.array(keys, np.int64).reshape(-1, ndim)))


def stored_chunks(array: SparseZarr, shards: Iterable[int]) -> Iterator[tuple[Box, Array]]:
    """The box and the voxels of each chunk that these shards hold, cut to the array. A shard may be absent."""
    from imagecodecs import zstd_decode

    whole = Box.of(array.shards.extent)
    dtype = np.dtype(array.dtype).newbyteorder("<")
    for shard in shards:
        try:
            content = array.folder.read(array.shard_file(shard))
        except FileNotFoundError:
            continue
        present, entries = _stored_entries(array, shard, content)
        shard_corner = np.multiply(np.unravel_index(shard, array.shards.shape), array.shards.cell)
        corners = shard_corner + array.chunks.indices(present) * array.chunk
        for corner, (offset, size) in zip(corners, entries, strict=True):
            box = Box.between(corner, corner + array.chunk).intersect(whole)
            voxels = np.frombuffer(zstd_decode(content[offset : offset + size]), dtype).reshape(array.chunk)
            yield box, voxels[Box.of(box.shape).slices]


def _stored_entries(array: SparseZarr, shard: int, content: bytes) -> tuple[Ints, list[tuple[int, int]]]:
    """The ids of the chunks that a shard stores, and the offset and size of each.

    A shard that was cut short is refused. Other bytes then stand in place of its index, which has no checksum.
    """
    chunk_bytes = len(content) - array.chunks.count * SHARD_INDEX.itemsize
    if chunk_bytes > 0:
        index = np.frombuffer(content, SHARD_INDEX, offset=chunk_bytes)
        present = np.flatnonzero(index["offset"] != ABSENT)
        entries = index[present].tolist()
        if entries and all(offset + size <= chunk_bytes and size > 0 for offset, size in entries):
            return present, entries
    raise InputError(f"{array.folder}/{array.shard_file(shard)} is damaged. {RUN_AGAIN}")
