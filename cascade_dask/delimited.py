"""Tables as people save them: any separator, with title rows, empty rows and remarks."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from cascade_dask import validation
from cascade_dask.errors import InputError

_SEPARATORS = ",;\t| "
_HEADER_WITHIN_LINES = 100
_SUMMARIES = {"total", "totals", "sum", "mean", "average", "median", "sd", "min", "max", "count"}
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")


def heading_words(heading: str) -> list[str]:
    """The words of a column's heading in lower case, however they are joined: "voxel_size (µm)", "PhysicalSizeX"."""
    return re.findall(r"[^\W_]+", validation.folded(re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", heading)))


def text_cells(
    text: str, name: str, columns_in: Callable[[list[str]], dict[str, int] | None]
) -> tuple[list[str], list[tuple[int, list[str]]]] | None:
    """The columns that `columns_in` finds in the header, and each row's line number and cells in those columns."""
    lines = text.split("\n")
    # The last header above the data wins, since a title such as "x y z of cells" can pass for one.
    found = None
    for number, line in enumerate(lines[:_HEADER_WITHIN_LINES], 1):
        for separator in _SEPARATORS:
            header = next(_rows([line], separator))[1]
            # Spaces part the cells only of a line with no other separator; "Centroid X µm" is one name.
            if (separator != " " or not re.search(r"[,;\t|]", line)) and (places := columns_in(header)):
                found = number, separator, header, places
                break
        else:
            if found and any(character.isdigit() for character in line):
                break
    if found is None:
        return None
    start, separator, header, places = found
    kept = []
    for number, row in _rows(lines[start:], separator):
        cells, where = [row[p] if p < len(row) else "" for p in places.values()], f"{name}, line {start + number}"
        # In a column that is not read, "#1" numbers its row.
        is_numbered = any(row) and re.fullmatch(r"#\s?\d+", row[0]) and 0 not in places.values() and any(cells)
        is_remark = any(row) and row[0].startswith("#") and not is_numbered
        if not any(row) or row == header or (is_remark and not any(cell[:1].isdigit() for cell in cells)):
            continue
        if is_remark or _SUMMARIES.intersection(cell.lower().rstrip(":") for cell in row[:2]):
            raise InputError(f"{where} starts with {row[0] or row[1]!r}, so it may not be data. Correct or delete it.")
        if any(row[len(header) :]) or (separator == " " and len(row) < len(header)):
            raise InputError(f"{where} has {len(row)} cells, but the header has {len(header)}")
        kept.append((start + number, cells))
    return list(places), kept


def cell_numbers(rows: list[tuple[int, list[str]]], name: str, axes: list[str]) -> NDArray[np.float64]:
    commas = [(line, cell) for line, cells in rows for cell in cells if "," in cell]
    if commas and (
        all(_THOUSANDS.fullmatch(cell) for _, cell in commas) or any("." in "".join(cells) for _, cells in rows)
    ):
        raise InputError(
            f"{name}, line {commas[0][0]}: the comma in {commas[0][1]!r} could mark decimals or thousands. "
            "Write numbers with a decimal point and no other marks."
        )
    values = np.full((len(rows), len(axes)), np.nan)
    for index, (_, cells) in enumerate(rows):
        for column, cell in enumerate(cells):
            with suppress(ValueError):
                values[index, column] = float(cell.replace(",", "."))
    for index, column in np.argwhere(~np.isfinite(values)):
        line, cells = rows[index]
        raise InputError(
            f"{name}, line {line}: {axes[column]} is {cells[column]!r}, but must be a number. Correct or delete it."
        )
    return values


def _rows(lines: Sequence[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's last line number and its cells."""
    if separator == " ":
        lines = [line.strip() for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
