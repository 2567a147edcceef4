"""Writes a JSON list that is never in memory whole."""

import json
from collections.abc import Iterable
from typing import Any, TextIO


def write_json_list(file: TextIO, items: Iterable[dict[str, Any]]) -> None:
    """Write `items` as a list, each on a line of its own."""
    encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
    file.write("[")
    separator = "\n"
    for item in items:
        file.write(separator + encode(item))
        separator = ",\n"
    file.write("\n]")
