"""The chunks in which a dask array is best computed."""

import math
from typing import Any

from cascade_dask.geometry import Shape

# Computing a part takes about twice its size in memory, beside the tasks' inputs.
_MOST_BYTES = 2**28


def computed_chunks(array: Any) -> Shape:
    """The array's own chunks, or several of them together where it was rechunked from wider ones.

    A cube that `rechunk` cuts from planes computes all of those planes, and so does each of its neighbours.
    """
    annotations = [layer.collection_annotations or {} for layer in array.dask.layers.values()]
    earlier = [note["chunksize"] for note in annotations if note.get("shape") == array.shape and "chunksize" in note]
    widest = [max(sides) for sides in zip(array.chunksize, *earlier, strict=True)]
    chunks = [max(int(side), 1) for side in array.chunksize]
    # Add one of the array's chunks at a time to the shortest side.
    while short := [axis for axis, side in enumerate(chunks) if side < widest[axis]]:
        axis = min(short, key=chunks.__getitem__)
        grown = chunks.copy()
        grown[axis] = min(chunks[axis] + array.chunksize[axis], array.shape[axis])
        if math.prod(grown) * array.dtype.itemsize > _MOST_BYTES:
            break
        chunks = grown
    return tuple(map(int, chunks))
