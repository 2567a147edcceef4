"""The modules in a recipe's folder, which Python can see only while that recipe's code runs.

Workers outlive runs, and two recipes may each have a `helper.py`. So a recipe's folder is on `sys.path`, and its
modules are in `sys.modules`, only for the length of a call. They keep their own names, which pickles and
`importlib.import_module` rely on. Any number of threads may run one recipe's code, and other recipes wait their turn.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

_turn = threading.Condition()
_visible: RecipeModules | None = None


def process_path() -> list[str]:
    """`sys.path`, without the folder of a recipe whose code is running."""
    with _turn:
        return list(sys.path if _visible is None else _visible.process_path)


class RecipeModules:
    """A context in which the modules in `folder` can be imported. It keeps them from one use to the next."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.process_path: list[str] = []
        self._entries = [str(folder)]
        """What it adds to `sys.path`: the folder, and those within it that the recipe's code has added."""
        self._goes_first = False
        self._names: set[str] = set()
        """The names of its modules. A top-level name includes the modules under it."""
        self._claimed: set[str] = set()
        self._modules: dict[str, ModuleType] = {}
        self._displaced: dict[str, ModuleType] = {}
        """The process's own modules with those names, which are set aside during a call."""
        self._imported_earlier: set[str] | None = None
        """What the process itself had imported from the folder, and so keeps."""
        self._calls = 0
        self._path_on_entry: list[str] = []
        self._count_on_entry = 0

    def claim(self, names: Iterable[str], go_first: bool) -> None:
        """Take these modules from the folder, whatever the process has imported under their names.

        `go_first` puts the folder at the start of `sys.path`, for when another folder there has such a module.
        """
        with _turn:
            self._claimed.update(names)
            self._goes_first |= go_first
            if _visible is self:
                self._add_to_path()
                self._set_aside(self._claimed - self._names)

    def __enter__(self) -> None:
        global _visible
        with _turn:
            while _visible is not None and _visible is not self:
                _turn.wait()
            if _visible is None:
                self._show()
                _visible = self
            self._calls += 1

    def __exit__(self, *_: object) -> None:
        global _visible
        with _turn:
            self._calls -= 1
            if not self._calls:
                _visible = None
                _turn.notify_all()
                self._hide()

    def _show(self) -> None:
        self.process_path = sys.path
        self._add_to_path()
        if self._imported_earlier is None:
            self._imported_earlier = self._imported_from_folder()
        self._displaced = {}
        self._set_aside(self._claimed | self._names)
        sys.modules.update(self._modules)
        self._count_on_entry = len(sys.modules)

    def _add_to_path(self) -> None:
        # A new list, since another thread's import may be part-way through the process's own.
        if self._goes_first:
            sys.path = [*self._entries, *self.process_path]
        else:
            sys.path = [*self.process_path, *self._entries]
        self._path_on_entry = list(sys.path)

    def _set_aside(self, names: set[str]) -> None:
        self._names |= names
        if not sys.modules.keys().isdisjoint(names):
            self._displaced |= _remove_modules(names)

    def _hide(self) -> None:
        if sys.path != self._path_on_entry:
            self._sort_new_entries()
        sys.path = self.process_path
        if len(sys.modules) == self._count_on_entry:
            for name in self._modules:
                sys.modules.pop(name, None)
        else:
            self._names |= self._imported_from_folder() - (self._imported_earlier or set())
            self._modules = _remove_modules(self._names)
        sys.modules.update(self._displaced)

    def _sort_new_entries(self) -> None:
        """Keep what a call has added to `sys.path` within the folder, and pass any other entry on to the process."""
        for index, entry in enumerate(sys.path):
            if entry in self._path_on_entry:
                continue
            if Path(os.path.abspath(entry)).is_relative_to(self.folder):
                self._entries.append(entry)
            else:
                self.process_path.insert(index, entry)

    def _imported_from_folder(self) -> set[str]:
        """The top-level names of the imported modules that only this recipe's entries of `sys.path` lead to."""
        folders = set(map(os.path.abspath, self._entries)) - set(map(os.path.abspath, self.process_path))
        found = set()
        for name, module in sys.modules.copy().items():
            if _import_folder(name, module) in folders:
                found.add(name.partition(".")[0])
        return found


def _import_folder(name: str, module: object) -> str | None:
    """The entry of `sys.path` through which a module was imported, if it has a file."""
    # Not `getattr`, which would make a lazy module import itself.
    attributes = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
    place = attributes.get("__file__")
    if not isinstance(place, str):
        return None
    depth = name.count(".") + (2 if "__path__" in attributes else 1)
    return place.rsplit(os.sep, depth)[0]


def _remove_modules(names: set[str]) -> dict[str, ModuleType]:
    """Take these modules, and those under them, out of `sys.modules`."""
    chosen = [name for name in list(sys.modules) if name in names or name.partition(".")[0] in names]
    return {name: sys.modules.pop(name) for name in chosen}
