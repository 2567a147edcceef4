"""Patterns of file names, as in "slides/*.tif"."""

import glob
import os
from pathlib import Path


def matches(pattern: str | os.PathLike[str]) -> list[str]:
    """The paths that fit a shell's pattern, sorted.

    Square brackets are part of a name where a file or folder has them, as in "x [2024]/*.tif". Elsewhere they are a
    choice of characters.
    """
    resolved = ""
    for part in Path(os.path.expanduser(pattern)).parts:
        literal = os.path.join(resolved, part.replace("[", "[[]"))
        is_name = "[" in part and any(glob.iglob(literal, recursive=True))
        resolved = literal if is_name else os.path.join(resolved, part)
    if os.fspath(pattern).endswith(("/", os.sep)):  # It then fits folders only.
        resolved += os.sep
    return sorted(glob.glob(resolved, recursive=True))
