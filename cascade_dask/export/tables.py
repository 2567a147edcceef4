"""CSV: the table as it is, or as a layer of points for napari."""

import codecs
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from cascade_dask.export.rows import batches, measures
from cascade_dask.results import names
from cascade_dask.results.cohort import Cohort
from cascade_dask.results.result import Result
from cascade_dask.results.table import as_arrow
from cascade_dask.results.table_reading import Rows, part_names, read_part
from cascade_dask.results.table_sample import positions


def write_csv(result: Result, path: Path) -> None:
    _write(path, batches(result))


def write_cohort_csv(cohort: Cohort, path: Path) -> None:
    """With a byte-order mark, without which Excel garbles the names of images."""
    with pa.OSFile(str(path), "wb") as file:
        file.write(codecs.BOM_UTF8)
        for number, part in enumerate(part_names(cohort.folder, names.OBJECTS)):
            table = pa.Table.from_pandas(read_part(cohort.folder, part), preserve_index=False)
            csv.write_csv(table, file, csv.WriteOptions(include_header=not number))


def write_points(result: Result, path: Path, physical: bool = False) -> None:
    """napari puts a voxel's centre at its index, as the table does, and counts from 0."""
    image = result.layout

    def points(rows: Rows) -> Rows:
        centre = positions(rows, image)[0]
        if physical:
            centre = centre * image.frame.scale + image.frame.translation
        if len(image.axes) == 1:  # napari shows such an image as one row.
            centre = np.hstack([np.zeros_like(centre), centre])
        columns = {"index": rows["id"] - 1} | {f"axis-{axis}": column for axis, column in enumerate(centre.T)}
        columns |= measures(rows, image)
        if physical:
            # As features, these outlive editing in napari, and let `evaluate` and `train` find the voxels again.
            placed = zip(image.frame.scale, image.frame.translation, strict=True)
            for axis, (scale, translation) in enumerate(placed, centre.shape[1] - len(image.axes)):
                columns[f"scale-{axis}"] = np.full(len(centre), float(scale))
                columns[f"translate-{axis}"] = np.full(len(centre), float(translation))
        return columns

    _write(path, map(points, batches(result)))


def _write(path: Path, parts: Iterable[Rows]) -> None:
    with pa.OSFile(str(path), "wb") as file:
        for rows in parts:
            if not file.tell():
                file.write(",".join(rows).encode() + b"\n")
            csv.write_csv(as_arrow(rows), file, csv.WriteOptions(include_header=False))
