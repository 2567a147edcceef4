"""Joins the tables of a cohort's images into one, with the column `image`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from cascade_dask import validation
from cascade_dask.results.table import write_arrow_part
from cascade_dask.results.table_reading import part_names, read_part, read_schema
from cascade_dask.storage import names
from cascade_dask.storage.folder import Folder

_PART_ROWS = 2**19


class _Part(NamedTuple):
    """A file of one image's table. `channels` has the cohort's number for each of its channels, if they are named."""

    image: str
    name: str
    channels: list[int]


def write_joined_table(folder: Folder, channel_names: Mapping[str, Sequence[str]]) -> None:
    """Write the cohort's table in parts of bounded size, which all have the columns of every image.

    `channel_names` has an entry for each finished image.
    """
    parts = [
        _Part(image, name, channels)
        for image, channels in _channel_numbers(channel_names).items()
        for name in part_names(folder, f"{names.IMAGES}/{image}/{names.OBJECTS}")
    ]
    all_columns = _join([_as_cohort_rows(read_schema(folder, part.name).empty_table(), part) for part in parts])
    waiting: list[pa.Table] = []
    written = 0
    for part in parts:
        waiting.append(_as_cohort_rows(read_part(folder, part.name), part))
        if part is parts[-1] or sum(map(len, waiting)) >= _PART_ROWS:
            write_arrow_part(folder, names.OBJECTS, written, _join([all_columns, *waiting]))
            waiting = []
            written += 1


def _channel_numbers(channel_names: Mapping[str, Sequence[str]]) -> dict[str, list[int]]:
    """For each image, numbers for its channels such that one number is one marker in all images."""
    numbers: dict[str, int] = {}
    by_image: dict[str, list[int]] = {image: [] for image in channel_names}
    for image, channels in channel_names.items():
        if _are_named(channels):
            by_image[image] = [numbers.setdefault(validation.folded(name), len(numbers)) for name in channels]
    return by_image


def _renamed_columns(columns: Sequence[str], channels: Sequence[int]) -> dict[str, str]:
    """The cohort's name for each column of a measure that is taken in every channel."""
    measures = [column.removesuffix("_0") for column in columns if column.endswith("_0")]
    return {f"{name}_{index}": f"{name}_{number}" for name in measures for index, number in enumerate(channels)}


def _are_named(channels: Sequence[str]) -> bool:
    """Whether there are several channels, and each has a name of its own that is no mere number."""
    distinct = {validation.folded(name) for name in channels if not name.isdecimal()}
    return len(channels) > 1 and len(distinct) == len(channels)


def _as_cohort_rows(table: pa.Table, part: _Part) -> pa.Table:
    columns = {"image": pa.repeat(part.image, len(table))}
    renamed = _renamed_columns(table.column_names, part.channels)
    for name in table.column_names:
        column = table[name]
        if pa.types.is_floating(column.type):
            # A cell is empty both where an image lacks the column and where its value is no number.
            column = pc.if_else(pc.is_nan(column), None, column)
        columns[renamed.get(name, name)] = column
    return pa.table(columns)


def _join(tables: Sequence[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="permissive")
