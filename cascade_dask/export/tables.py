"""CSV: the table as it is, or as a layer of points for napari."""

import codecs
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from cascade_dask.export.objects import feature_names
from cascade_dask.image import Image
from cascade_dask.results.cohort import Cohort
from cascade_dask.results.result import Result
from cascade_dask.results.table import as_arrow
from cascade_dask.results.table_reading import as_rows, part_names, read_row_groups
from cascade_dask.results.table_sample import position_columns, positions
from cascade_dask.storage import names


def write_csv(result: Result, path: Path) -> None:
    """Write a run's table."""
    _write(path, _row_groups(result))


def write_cohort_csv(cohort: Cohort, path: Path) -> None:
    """Write a cohort's table, with a byte-order mark, without which Excel garbles the names of images."""
    with pa.OSFile(str(path), "wb") as file:
        file.write(codecs.BOM_UTF8)
        for number, table in enumerate(_row_groups(cohort)):
            csv.write_csv(table, file, csv.WriteOptions(include_header=number == 0))


def write_points(result: Result, path: Path, physical: bool = False) -> None:
    """Write the centroids as a napari layer, with the other measures as its features."""
    _write(path, (_as_points(table, result.layout, physical) for table in _row_groups(result)))


def _as_points(table: pa.Table, image: Image, physical: bool) -> pa.Table:
    """Rows of the table as those of a layer. napari counts from 0, and puts a voxel's centre at its index."""
    rows = as_rows(table.select(["id", *position_columns(image.axes)]))
    centres = positions(rows, image).centres
    if physical:
        centres = centres * image.frame.scale + image.frame.translation
    if len(image.axes) == 1:  # napari shows such an image as one row.
        centres = np.hstack([np.zeros_like(centres), centres])
    coordinates = {f"axis-{axis}": column for axis, column in enumerate(centres.T)}
    points = as_arrow({"index": rows["id"] - 1, **coordinates})
    for name in feature_names(table.column_names, image):
        column = table[name]
        points = points.append_column(name, column.cast("uint8") if pa.types.is_boolean(column.type) else column)
    if not physical:
        return points
    # As features, these outlive editing in napari, and let `evaluate` and `train` find the voxels again.
    transform = {}
    first_axis = len(coordinates) - len(image.axes)
    for axis in range(len(image.axes)):
        transform[f"scale-{first_axis + axis}"] = np.full(len(points), float(image.frame.scale[axis]))
        transform[f"translate-{first_axis + axis}"] = np.full(len(points), float(image.frame.translation[axis]))
    return pa.Table.from_arrays([*points.columns, *as_arrow(transform).columns], [*points.column_names, *transform])


def _row_groups(output: Result | Cohort) -> Iterator[pa.Table]:
    return read_row_groups(output.folder, part_names(output.folder, names.OBJECTS))


def _write(path: Path, tables: Iterable[pa.Table]) -> None:
    with pa.OSFile(str(path), "wb") as file:
        for number, table in enumerate(tables):
            if number == 0:  # Arrow would quote the names.
                file.write(",".join(table.column_names).encode() + b"\n")
            csv.write_csv(table, file, csv.WriteOptions(include_header=False))
