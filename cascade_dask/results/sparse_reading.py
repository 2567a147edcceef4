"""Walks the stored chunks of the arrays that `SparseZarr` writes, at a cost that follows them and not the array."""

from collections.abc import Iterable, Iterator

import numpy as np

from cascade_dask.errors import InputError
from cascade_dask.geometry import Box, Grid, Ints
from cascade_dask.image import Array
from cascade_dask.results.sparse_zarr import SparseZarr
from cascade_dask.storage.folder import Folder


def open_sparse(folder: Folder, name: str) -> tuple[SparseZarr, int]:
    """The finest array of an image, and the value of its absent chunks."""
    array = folder.read_json(f"{name}/0/zarr.json")
    if array is None:
        raise InputError(f"{folder} has lost its {name}")
    shards = Grid(tuple(array["shape"]), tuple(array["chunk_grid"]["configuration"]["chunk_shape"]))
    chunk = tuple(array["codecs"][0]["configuration"]["chunk_shape"])
    return SparseZarr(folder, name, shards, chunk, array["data_type"]), array["fill_value"]


def stored_shards(array: SparseZarr) -> Ints:
    ndim = len(array.chunk)
    keys = [file.split("/")[-ndim:] for file in array.folder.own_files(f"{array.path}/c")]
    return np.sort(array.shards.ids(np.array(keys, np.int64).reshape(-1, ndim)))


def stored_chunks(array: SparseZarr, shards: Iterable[int]) -> Iterator[tuple[Box, Array]]:
    """The box and the voxels of each chunk that these shards hold, cut to the array. A shard may be absent."""
    from imagecodecs import zstd_decode

    fs, path = array.folder.locate(f"{array.path}/c")
    whole, dtype = Box.of(array.shards.extent), np.dtype(array.dtype).newbyteorder("<")
    for shard in shards:
        cell = np.unravel_index(shard, array.shards.shape)
        try:
            content = fs.cat_file("/".join([path, *map(str, cell)]))
        except FileNotFoundError:
            continue
        index = np.frombuffer(content[-16 * array.chunks.count :], "<u8").reshape(-1, 2)
        present = np.flatnonzero(index[:, 0] < len(content))
        corners = array.chunks.indices(present) * array.chunk + np.multiply(cell, array.shards.cell)
        for corner, (start, size) in zip(corners, index[present].tolist(), strict=True):
            box = Box.between(corner, corner + array.chunk).intersect(whole)
            voxels = np.frombuffer(zstd_decode(content[start : start + size]), dtype).reshape(array.chunk)
            yield box, voxels[Box.of(box.shape).slices]
