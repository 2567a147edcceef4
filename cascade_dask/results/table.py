"""The table of objects: its columns, and its Parquet files."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from cascade_dask.geometry import Level, map_bounds
from cascade_dask.image import Array, Image
from cascade_dask.objects import Measure, Pieces
from cascade_dask.storage.folder import Folder

_SIZE_COLUMNS = {1: "length_um", 2: "area_um2", 3: "volume_um3"}
_ROW_GROUP_ROWS = 2**17


def object_columns(
    objects: Pieces, measures: Iterable[Measure], first_id: int, image: Image, level: Level, joined: int
) -> dict[str, Array]:
    """The table's columns for whole objects, which are in the order of their ids.

    The objects were found at `level` of `image`, and extend along its last `joined` axes.
    """
    table: dict[str, Array] = {"id": np.arange(first_id, first_id + len(objects)), "voxels": objects.voxels}
    for measure in measures:
        table |= _measure_columns(objects, measure)
    # Along an axis that objects do not join across, or that is one voxel thick, the edge cuts nothing.
    cutting_axes = [axis for axis in range(-joined, 0) if level.shape[axis] > 1]
    table["touches_edge"] = ((objects.lo == 0) | (objects.hi == level.shape))[:, cutting_axes].any(axis=1)

    base = image.levels[0]
    centre = (objects.moments / objects.voxels[:, None] + 0.5) * level.factors + level.offset - 0.5
    # Positions are those that the volume's viewers show, which need not start at 0.
    lo, hi = (corner + image.origin for corner in map_bounds(objects.lo, objects.hi, level, base))
    for axis, name in enumerate(image.axes):
        table[name] = lo[:, axis] if name == "t" else centre[:, axis] + image.origin[axis]
    for axis, name in enumerate(image.axes):
        table[f"{name}_min"] = lo[:, axis]
        table[f"{name}_max"] = hi[:, axis]
    if base.voxel_size and level.voxel_size:
        for axis, name in enumerate(image.axes):
            if name != "t":
                origin = image.frame.translation[axis] / image.frame.scale[axis]
                table[f"{name}_um"] = (centre[:, axis] + origin) * base.voxel_size[axis]
        table[_SIZE_COLUMNS[joined]] = objects.voxels * math.prod(level.voxel_size[-joined:])
    return table


def _measure_columns(objects: Pieces, measure: Measure) -> dict[str, Array]:
    """A measure's column, or one for each channel if it has several."""
    folded = objects[measure.name]
    by_channel = [folded] if folded.ndim == 1 else list(folded.T)
    if measure.is_mean:
        by_channel = [column / objects.voxels for column in by_channel]
    if len(by_channel) == 1:
        return {measure.name: by_channel[0]}
    return {f"{measure.name}_{channel}": column for channel, column in enumerate(by_channel)}


def as_arrow(table: Mapping[str, Array]) -> Any:
    """Columns of numbers, booleans or text as an Arrow table."""
    import pyarrow as pa

    return pa.Table.from_arrays([_arrow_column(values) for values in table.values()], list(table))


def _arrow_column(values: Array) -> Any:
    """Built from its buffers, since `pa.array` imports pandas, which takes longer than a small run's whole table."""
    import pyarrow as pa

    if values.dtype.kind in "OUT":
        encoded = [text.encode() for text in values.tolist()]
        offsets = np.array([0, *itertools.accumulate(map(len, encoded))], np.int32)
        return pa.StringArray.from_buffers(len(values), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))
    data = np.packbits(values, bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(data)])


def write_part(folder: Folder, name: str, number: int, table: Mapping[str, Array]) -> None:
    """Write NumPy columns as file `number` of the Parquet table `name`."""
    write_arrow_part(folder, name, number, as_arrow(table))


def write_arrow_part(folder: Folder, name: str, number: int, table: Any) -> None:
    """Write an Arrow table as file `number` of the Parquet table `name`."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", use_dictionary=False, row_group_size=_ROW_GROUP_ROWS)
    folder.write(f"{name}/part-{number:06d}.parquet", sink.getvalue().to_pybytes())
