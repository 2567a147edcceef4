"""A sharded scale of a precomputed volume."""

from collections.abc import Sequence

import tensorstore

from cascade_dask.geometry import Box, Shape
from cascade_dask.image.formats.precomputed_axes import to_xyz
from cascade_dask.image.formats.tensorstored import TensorStored


class Shards(TensorStored):
    """A sharded scale. tensorstore reads it, but cannot tell which chunks exist, so its shards are asked instead."""

    def exists(self, boxes: Sequence[Box]) -> list[bool]:
        opened = self.opened()
        scale = opened.array.spec().to_json()["scale_metadata"]
        base = (self.location / scale["key"]).kvstore()
        assert base is not None
        spec = {"driver": "neuroglancer_uint64_sharded", "base": base.spec, "metadata": scale["sharding"]}
        shards = self.result(tensorstore.KvStore.open(spec, context=opened.context))
        grid = to_xyz(Box.of(self.shape).cells(self.chunks).hi)

        def found(indices: list[Shape]) -> list[bool]:
            reads = [shards.read(_morton_code(to_xyz(index), grid).to_bytes(8, "big")) for index in indices]
            return [self.result(read).state == "value" for read in reads]

        return self.chunk_by_chunk(boxes, found)


def _morton_code(index: Shape, grid: Shape) -> int:
    """A chunk's id: the bits of x, y and z in turn, without those that an axis is too short to use."""
    bits = []
    for bit in range(max(grid).bit_length()):
        bits += [(at >> bit) & 1 for at, count in zip(index, grid, strict=True) if 2**bit < count]
    return sum(value << place for place, value in enumerate(bits))
