"""Reads the Parquet tables of an output folder. A table is a folder of files, its parts.

Only `read_frame` and `read_table` import pandas, which takes longer than a small run's whole table.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.image import Array
from cascade_dask.results.records import RUN_AGAIN
from cascade_dask.storage import names
from cascade_dask.storage.folder import Folder

if TYPE_CHECKING:
    import pandas
    import pyarrow as pa
    import pyarrow.parquet as pq

Rows = dict[str, Array]
"""Some rows of a table, as an array for each column. Text is an array of objects."""


def part_names(folder: Folder, name: str) -> list[str]:
    """The files of the table `name`, in order."""
    parts = [f"{name}/{part}" for part in folder.names(name) if re.fullmatch(names.TABLE_PART, part)]
    if not parts:
        raise InputError(f"{folder} has lost its {name}. {RUN_AGAIN}")
    return parts


@contextmanager
def _open_part(folder: Folder, part: str) -> Iterator[pq.ParquetFile]:
    import pyarrow.parquet as pq

    with wrap_errors(f"{folder}/{part} cannot be read"), folder.open(part) as file:
        try:
            parquet = pq.ParquetFile(file)
        except ValueError:
            raise InputError(f"{folder}/{part} is damaged. {RUN_AGAIN}") from None
        yield parquet


def count_rows(folder: Folder, name: str) -> int:
    """The number of rows in a table, from the footers of its parts."""
    count = 0
    for part in part_names(folder, name):
        with _open_part(folder, part) as parquet:
            count += parquet.metadata.num_rows
    return count


def read_schema(folder: Folder, part: str) -> pa.Schema:
    """The names and types of a part's columns."""
    with _open_part(folder, part) as parquet:
        return parquet.schema_arrow


def read_part(folder: Folder, part: str) -> pa.Table:
    """One whole part."""
    with _open_part(folder, part) as parquet:
        return parquet.read()


def read_frame(folder: Folder, part: str) -> pandas.DataFrame:
    """One whole part, for pandas."""
    frame: pandas.DataFrame = read_part(folder, part).to_pandas()
    return frame


def read_table(folder: Folder, name: str) -> pandas.DataFrame:
    """A whole table, for pandas."""
    import pandas

    return pandas.concat([read_frame(folder, part) for part in part_names(folder, name)], ignore_index=True)


def read_row_groups(folder: Folder, parts: Sequence[str], columns: list[str] | None = None) -> Iterator[pa.Table]:
    """The rows of `parts`, a bounded number at a time. Even an empty part gives one group."""
    for part in parts:
        with _open_part(folder, part) as parquet:
            for group in range(parquet.num_row_groups):
                yield parquet.read_row_group(group, columns, use_threads=False)


def read_batches(folder: Folder, parts: Sequence[str], columns: list[str] | None = None) -> Iterator[Rows]:
    """The same groups as `read_row_groups`, for NumPy."""
    return map(as_rows, read_row_groups(folder, parts, columns))


def as_rows(table: pa.Table) -> Rows:
    """An Arrow table's columns as NumPy arrays."""
    import pyarrow as pa

    return {name: _as_numpy(pa.concat_arrays(table[name].chunks)) for name in table.column_names}


def _as_numpy(column: pa.Array) -> Array:
    """A column as a NumPy array. Arrow's own `to_numpy` would import pandas."""
    import pyarrow as pa

    if pa.types.is_boolean(column.type):
        return _as_numpy(column.cast("uint8")).view(bool)
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return np.from_dlpack(column)
    return np.array(column.to_pylist(), dtype=object)


def take_rows(rows: Rows, which: Any) -> Rows:
    """The rows that `which`, any NumPy index, picks."""
    return {name: column[which] for name, column in rows.items()}


def join_rows(batches: Sequence[Rows]) -> Rows:
    """The rows of all `batches`, which have the same columns."""
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
