"""Tells the files that a command writes in its folder from those that a user put there."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from cascade_dask.storage.atomic import is_temporary

ZARR = r"(zarr\.json|\d+/(zarr\.json|c/[\d/]*)?)?"
"""A pattern for what lies in a Zarr 3 group whose arrays are numbered."""


class Entry(NamedTuple):
    """A file or folder, and whether the command wrote it. Its `name` is relative, and a folder's ends in a slash."""

    name: str
    is_own: bool
    is_link: bool


class Contents:
    """The names that a command writes in its folder, as regular expressions. A folder's name ends in a slash."""

    def __init__(self, *patterns: str) -> None:
        self.pattern = "|".join(f"({pattern})" for pattern in patterns)
        self._matches = re.compile(self.pattern, re.DOTALL).fullmatch

    def holds(self, name: str) -> bool:
        """Whether the command writes a file or folder of this relative name, if only for a while."""
        return bool(self._matches(name)) or is_temporary(name.rpartition("/")[2])

    def walk(self, root: str | os.PathLike[str], name: str = "") -> Iterator[Entry]:
        """What lies in a local folder, or at `name` in it, each folder after its content.

        Links and other people's folders are listed, but not entered.
        """
        path = os.path.join(root, name)
        if not name:
            yield from self._walk_folder(path, "")
        elif os.path.lexists(path):
            yield from self._walk_entry(path, name, os.path.isdir(path), os.path.islink(path))

    def _walk_entry(self, path: str, name: str, is_folder: bool, is_link: bool) -> Iterator[Entry]:
        entry_name = f"{name}/" if is_folder else name
        is_own = self.holds(entry_name)
        if is_folder and is_own and not is_link:
            yield from self._walk_folder(path, entry_name)
        yield Entry(entry_name, is_own, is_link)

    def _walk_folder(self, path: str, prefix: str) -> Iterator[Entry]:
        items = []
        with suppress(FileNotFoundError), os.scandir(path) as listing:
            items = sorted(listing, key=lambda item: item.name)
        for item in items:
            yield from self._walk_entry(item.path, prefix + item.name, os.path.isdir(item), item.is_symlink())


NOTHING = Contents()
"""For a user's folder, in which a command replaces nothing by its name."""

ANYTHING = Contents(".+")
"""For a scratch folder with a unique name, where nobody else has put a file."""
