"""Results on standard output."""

import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from typing import Any, TextIO

from cascade_dask.formatting import cell_text


def prints_to_stderr() -> redirect_stdout[TextIO]:
    """A context for calls that may run a detector in this process, whose prints must not mix with the results."""
    return redirect_stdout(sys.stderr)


def rate_text(rate: float | None, decimals: int = 3) -> str | None:
    """A rate for a table's cell, or None if there is none."""
    return None if rate is None else f"{rate:.{decimals}f}"


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print plain columns that are never wrapped or cut, whatever the terminal's width."""
    cells = [list(header), *([cell_text(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
