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
    """A file of one image's table. `renamed` has the cohort's name for each column that it names differently."""

    image: str
    name: str
    renamed: dict[str, str]


def write_joined_table(folder: Folder, channel_names: Mapping[str, Sequence[str]]) -> None:
    """Write the cohort's table in parts of bounded size, which all have the columns of every image.

    `channel_names` has an entry for each finished image.
    """
    parts = [
        _Part(image, name, renamed)
        for image, renamed in _intensity_columns(channel_names).items()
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


def _intensity_columns(channel_names: Mapping[str, Sequence[str]]) -> dict[str, dict[str, str]]:
    """For each image, the new names of its intensities, so that one column is one marker in all images."""
    numbers: dict[str, int] = {}
    renamed: dict[str, dict[str, str]] = {image: {} for image in channel_names}
    for image, channels in channel_names.items():
        if _are_named(channels):
            for index, channel in enumerate(channels):
                number = numbers.setdefault(validation.folded(channel), len(numbers))
                renamed[image][f"mean_intensity_{index}"] = f"mean_intensity_{number}"
    return renamed


def _are_named(channels: Sequence[str]) -> bool:
    """Whether there are several channels, and each has a name of its own that is no mere number."""
    distinct = {validation.folded(name) for name in channels if not name.isdecimal()}
    return len(channels) > 1 and len(distinct) == len(channels)


def _as_cohort_rows(table: pa.Table, part: _Part) -> pa.Table:
    columns = {"image": pa.repeat(part.image, len(table))}
    for name in table.column_names:
        column = table[name]
        if pa.types.is_floating(column.type):
            # A cell is empty both where an image lacks the column and where its value is no number.
            column = pc.if_else(pc.is_nan(column), None, column)
        columns[part.renamed.get(name, name)] = column
    return pa.table(columns)


def _join(tables: Sequence[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="permissive")
