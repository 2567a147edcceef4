"""The table of objects."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from cascade_dask.engine.stages import ResolvedStage
from cascade_dask.geometry import map_bounds
from cascade_dask.image import Array, Image
from cascade_dask.objects import Pieces
from cascade_dask.storage.folder import Folder

_SIZE_COLUMNS = {1: "length_um", 2: "area_um2", 3: "volume_um3"}


def columns(objects: Pieces, first_id: int, image: Image, stage: ResolvedStage) -> dict[str, Array]:
    """The rows of whole objects, which are in the order of their ids."""
    level, base, joined = stage.level, image.levels[0], stage.raster.joined
    means = objects.sums / objects.voxels[:, None]
    centre = (objects.moments / objects.voxels[:, None] + 0.5) * level.factors + level.offset - 0.5
    # Positions are those that the volume's viewers show, which need not start at 0.
    lo, hi = (corner + image.origin for corner in map_bounds(objects.lo, objects.hi, level, base))
    # Along an axis that objects do not join across, or that is one voxel thick, the edge cuts nothing.
    cuts = [axis for axis in range(-joined, 0) if level.shape[axis] > 1]
    table: dict[str, Array] = {
        "id": np.arange(first_id, first_id + len(means)),
        "voxels": objects.voxels,
        "score": means[:, 0],
    }
    for channel in range(image.channels):
        table["mean_intensity" + f"_{channel}" * (image.channels > 1)] = means[:, 1 + channel]
    table["touches_edge"] = ((objects.lo == 0) | (objects.hi == level.shape))[:, cuts].any(axis=1)
    for axis, name in enumerate(image.axes):
        table[name] = lo[:, axis] if name == "t" else centre[:, axis] + image.origin[axis]
    for axis, name in enumerate(image.axes):
        table[f"{name}_min"], table[f"{name}_max"] = lo[:, axis], hi[:, axis]
    if base.voxel_size and level.voxel_size:
        for axis, name in enumerate(image.axes):
            if name != "t":
                origin = image.frame.translation[axis] / image.frame.scale[axis]
                table[f"{name}_um"] = (centre[:, axis] + origin) * base.voxel_size[axis]
        table[_SIZE_COLUMNS[joined]] = objects.voxels * math.prod(level.voxel_size[-joined:])
    return table


def as_arrow(table: Mapping[str, Array]) -> Any:
    import pyarrow as pa

    def column(values: Array) -> pa.Array:
        # `pa.array` would import pandas, which takes longer than a small run's whole table.
        data = np.packbits(values, bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)
        return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(data)])

    return pa.Table.from_arrays([column(values) for values in table.values()], list(table))


def write_part(folder: Folder, name: str, number: int, table: Mapping[str, Array]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    sink = pa.BufferOutputStream()
    pq.write_table(as_arrow(table), sink, compression="zstd", use_dictionary=False, row_group_size=2**17)
    folder.write(f"{name}/part-{number:06d}.parquet", sink.getvalue().to_pybytes())
