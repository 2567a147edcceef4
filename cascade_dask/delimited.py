"""Tables as people save them: any separator, with title rows, empty rows and remarks, and many names for a column."""

import csv
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cascade_dask import validation
from cascade_dask.errors import InputError

ChooseColumns = Callable[[list[str]], dict[str, int] | None]
"""Given a row's cells: the place of each wanted column under the caller's name for it, or None if it is no header."""

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".tab")
SPREADSHEET_SUFFIXES = (".xlsx", ".xls")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 100
_SUMMARY_WORDS = {"total", "totals", "sum", "mean", "average", "median", "sd", "min", "max", "count"}
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")


def heading_words(heading: str) -> list[str]:
    """The words of a column's heading in lower case, however they are joined: "voxel_size (µm)", "PhysicalSizeX"."""
    return re.findall(r"[^\W_]+", validation.folded(re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", heading)))


def heading_key(heading: str) -> str:
    """A heading without what differs between ways of writing it: "File name" and "file_name" both give "filename"."""
    return "".join(heading_words(heading))


def find_column(keys: Sequence[str], aliases: Iterable[str]) -> int | None:
    """The place among `keys` of the first of `aliases` that they hold."""
    return next((keys.index(alias) for alias in aliases if alias in keys), None)


def is_data_frame(source: Any) -> bool:
    """Whether `source` is a pandas table. It cannot be one unless pandas has been imported."""
    return "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame)


def table_name(source: Any) -> str:
    """What messages call a table."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the table"


@dataclass(frozen=True)
class UserTable:
    """The wanted `columns` of a user's table, as text. `lines` has each row's line number, for messages."""

    name: str
    lines: list[int]
    columns: dict[str, list[str]]

    def numbers(self, keys: Sequence[str]) -> dict[str, NDArray[np.float64]]:
        """These columns as finite numbers. Any other cell is refused."""
        cells = zip(*(self.columns[key] for key in keys), strict=True)
        values = cell_numbers(list(zip(self.lines, cells, strict=True)), self.name, keys)
        return dict(zip(keys, values.T, strict=True))

    def without_empty(self, keys: Sequence[str]) -> "UserTable":
        """The table without the rows that have nothing in these columns."""
        kept = [row for row in range(len(self.lines)) if any(self.columns[key][row] for key in keys)]
        columns = {key: [cells[row] for row in kept] for key, cells in self.columns.items()}
        return UserTable(self.name, [self.lines[row] for row in kept], columns)


def read_user_table(source: Any, choose: ChooseColumns) -> UserTable | None:
    """The chosen columns of a text file, a Parquet file or a pandas table. None if it has no header that fits."""
    name = table_name(source)
    if is_data_frame(source):
        return _of_data_frame(source, name, choose)
    if Path(name).suffix.lower() in SPREADSHEET_SUFFIXES:
        raise InputError(f"{name} is a spreadsheet, which is not read. Save it as CSV.")
    path = validation.path("the table", source)
    if path.suffix.lower() == ".parquet":
        import pandas

        return _of_data_frame(pandas.read_parquet(path), name, choose)
    found = text_cells(path.read_text("utf-8-sig", errors="replace"), name, choose)
    if found is None:
        return None
    keys, rows = found
    columns = {key: [cells[place] for _, cells in rows] for place, key in enumerate(keys)}
    return UserTable(name, [line for line, _ in rows], columns)


def _of_data_frame(frame: Any, name: str, choose: ChooseColumns) -> UserTable | None:
    places = choose([str(heading) for heading in frame.columns])
    if not places:
        return None
    frame = frame.dropna(how="all")
    columns = {}
    for key, place in places.items():
        column = frame.iloc[:, place]
        columns[key] = ["" if empty else str(cell) for cell, empty in zip(column.tolist(), column.isna(), strict=True)]
    # Rows are numbered as they would be under a header line.
    return UserTable(name, list(range(2, len(frame) + 2)), columns)


class _Header(NamedTuple):
    line: int
    separator: str
    cells: list[str]
    places: dict[str, int]


def text_cells(text: str, name: str, choose: ChooseColumns) -> tuple[list[str], list[tuple[int, list[str]]]] | None:
    """The names of the chosen columns, and each row's line number and cells in those. None if no header fits."""
    lines = text.split("\n")
    header = _find_header(lines, choose)
    if header is None:
        return None
    rows = []
    for offset, row in _split(lines[header.line :], header.separator):
        line = header.line + offset
        cells = [row[place] if place < len(row) else "" for place in header.places.values()]
        if _is_data(row, cells, header, f"{name}, line {line}"):
            rows.append((line, cells))
    return list(header.places), rows


def _find_header(lines: Sequence[str], choose: ChooseColumns) -> _Header | None:
    """The last header above the data, since a title such as "x y z of cells" can pass for one."""
    found = None
    for number, line in enumerate(lines[:_HEADER_WITHIN_LINES], 1):
        if header := _as_header(line, number, choose):
            found = header
        elif found and any(character.isdigit() for character in line):
            break
    return found


def _as_header(line: str, number: int, choose: ChooseColumns) -> _Header | None:
    if "\0" in line:  # The file is UTF-16, or no text at all.
        return None
    # Spaces part the cells only of a line with no other separator; "Centroid X µm" is one name.
    separators = [separator for separator in _SEPARATORS if separator in line] or [",", " "]
    for separator in separators:
        _, cells = next(_split([line], separator))
        if places := choose(cells):
            return _Header(number, separator, cells, places)
    return None


def _is_data(row: list[str], cells: list[str], header: _Header, where: str) -> bool:
    """Whether a row holds data. `cells` are its chosen ones. A row that may or may not is refused."""
    if not any(row) or row == header.cells:
        return False
    # In a column that is not read, "#1" numbers its row.
    is_numbered = re.fullmatch(r"#\s?\d+", row[0]) and 0 not in header.places.values() and any(cells)
    is_remark = row[0].startswith("#") and not is_numbered
    if is_remark and not any(cell[:1].isdigit() for cell in cells):
        return False
    if is_remark or any(cell.lower().rstrip(":") in _SUMMARY_WORDS for cell in row[:2]):
        first = next(cell for cell in row if cell)
        raise InputError(f"{where} starts with {first!r}, so it may not be data. Correct or delete it.")
    is_too_long = any(row[len(header.cells) :])
    # Where spaces part the cells, an empty one would shift those after it.
    is_too_short = header.separator == " " and len(row) < len(header.cells)
    if is_too_long or is_too_short:
        raise InputError(f"{where} has {len(row)} cells, but the header has {len(header.cells)}")
    return True


def _split(lines: Sequence[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's last line number and its cells."""
    if separator == " ":
        lines = [line.strip() for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return ((reader.line_num, [cell.strip() for cell in row]) for row in reader)


def cell_numbers(rows: Sequence[tuple[int, Sequence[str]]], name: str, keys: Sequence[str]) -> NDArray[np.float64]:
    """The cells of `rows`, each a line number and a cell for each of `keys`, as finite numbers."""
    _refuse_unclear_commas(rows, name)
    values = np.full((len(rows), len(keys)), np.nan)
    for index, (_, cells) in enumerate(rows):
        for column, cell in enumerate(cells):
            with suppress(ValueError):
                values[index, column] = float(cell.replace(",", "."))
    if not np.isfinite(values).all():
        index, column = np.argwhere(~np.isfinite(values))[0]
        line, cells = rows[index]
        raise InputError(
            f"{name}, line {line}: {keys[column]} is {cells[column]!r}, but must be a number. Correct or delete it."
        )
    return values


def _refuse_unclear_commas(rows: Sequence[tuple[int, Sequence[str]]], name: str) -> None:
    """A comma marks decimals, unless all of them could mark thousands or the table has decimal points too."""
    with_comma = [(line, cell) for line, cells in rows for cell in cells if "," in cell]
    if not with_comma:
        return
    has_points = any("." in cell for _, cells in rows for cell in cells)
    if has_points or all(_THOUSANDS.fullmatch(cell) for _, cell in with_comma):
        line, cell = with_comma[0]
        raise InputError(
            f"{name}, line {line}: the comma in {cell!r} could mark decimals or thousands. "
            "Write numbers with a decimal point and no other marks."
        )
