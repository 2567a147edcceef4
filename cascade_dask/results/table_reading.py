"""Reads the Parquet data sets of an output folder."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.image import Array
from cascade_dask.results import names
from cascade_dask.results.records import RUN_AGAIN
from cascade_dask.storage.folder import Folder

if TYPE_CHECKING:
    import pandas

Rows = dict[str, Array]


def part_names(folder: Folder, name: str) -> list[str]:
    parts = [f"{name}/{part}" for part in folder.names(name) if re.fullmatch(names.TABLE_PART, part)]
    if not parts:
        raise InputError(f"{folder} has lost its {name}. {RUN_AGAIN}")
    return parts


def count_rows(folder: Folder, name: str) -> int:
    """The rows of a table, from the footers of its parts."""
    import pyarrow.parquet as pq

    rows = 0
    for part in part_names(folder, name):
        fs, path = folder.locate(part)
        with wrap_errors(f"{folder} cannot be read"), fs.open(path, "rb") as file:
            try:
                rows += pq.read_metadata(file).num_rows
            except ValueError:
                raise InputError(f"{folder}/{part} is damaged. {RUN_AGAIN}") from None
    return rows


def read_part(folder: Folder, name: str, rows: bool = True) -> pandas.DataFrame:
    """One file, or without `rows` only its columns."""
    import pyarrow.parquet as pq

    fs, path = folder.locate(name)
    with wrap_errors(f"{folder}/{name} cannot be read"), fs.open(path, "rb") as file:
        frame: pandas.DataFrame = (pq.read_table(file) if rows else pq.read_schema(file).empty_table()).to_pandas()
    return frame


def read_table(folder: Folder, name: str) -> pandas.DataFrame:
    import pandas

    return pandas.concat([read_part(folder, part) for part in part_names(folder, name)], ignore_index=True)


def read_batches(folder: Folder, parts: Sequence[str], columns: list[str] | None = None) -> Iterator[Rows]:
    """A bounded number of rows at a time, and one batch even of an empty table. pandas is not imported."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def values(column: Any) -> Array:
        if column.type == "bool":
            return values(column.cast("uint8")).view(bool)
        return np.from_dlpack(column)

    for name in parts:
        fs, path = folder.locate(name)
        with wrap_errors(f"{folder}/{name} cannot be read"), fs.open(path, "rb") as file:
            parquet = pq.ParquetFile(file)
            for group in range(parquet.num_row_groups):
                table = parquet.read_row_group(group, columns, use_threads=False)
                yield {key: values(pa.concat_arrays(table[key].chunks)) for key in table.column_names}


def take_rows(rows: Rows, which: Any) -> Rows:
    return {key: column[which] for key, column in rows.items()}


def join_rows(parts: Sequence[Rows]) -> Rows:
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
