"""A sharded scale of a precomputed volume."""

from collections.abc import Sequence

import tensorstore

from cascade_dask.geometry import Box, Shape
from cascade_dask.image.formats.tensorstored import TensorStored


class Shards(TensorStored):
    """tensorstore reads these, but has no storage statistics for them, so its store of shards is asked instead."""

    def exists(self, boxes: Sequence[Box]) -> list[bool]:
        scale = self.store.spec().to_json()["scale_metadata"]
        base = (self.location / scale["key"]).kvstore()
        spec = {"driver": "neuroglancer_uint64_sharded", "base": base, "metadata": scale["sharding"]}
        shards = self.result(tensorstore.KvStore.open(spec, context=self.context()))
        grid = Box.of(self.shape).cells(self.chunks).hi

        def found(indices: list[Shape]) -> list[bool]:
            reads = [shards.read(_morton(index[:0:-1], grid[:0:-1]).to_bytes(8, "big")) for index in indices]
            return [self.result(read).state == "value" for read in reads]

        return self.chunk_by_chunk(boxes, found)


def _morton(index: Shape, grid: Shape) -> int:
    """A chunk's id: the bits of x, y and z in turn, without those that an axis is too short to use."""
    turns = ((bit, at, n) for bit in range(max(grid).bit_length()) for at, n in zip(index, grid, strict=True))
    bits = [at >> bit & 1 for bit, at, n in turns if 1 << bit < n]
    return sum(value << place for place, value in enumerate(bits))
