"""Code that a recipe names as "module:name"."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import importlib
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from cascade_dask import validation
from cascade_dask.errors import InputError, wrap_errors

_FORM = re.compile(r"(.+):([^\W\d][\w.]*)")

added_folders: set[str] = set()
"""The entries of `sys.path` that are there only for targets."""


@dataclass(frozen=True)
class Target:
    """A function or class, imported only where it runs.

    A module that lies beside the recipe travels as `source`, so workers need not see that folder. `folder` is
    the recipe's.
    """

    module: str
    name: str
    file: Path | None = None
    source: bytes = b""
    folder: Path | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def find(cls, text: str, folder: Path) -> Target:
        match = _FORM.fullmatch(text.strip())
        if not match:
            raise InputError(f'target is {text!r}, but must be "module:name", such as "my_models:score"')
        module, name = match.groups()
        is_path = module.endswith(".py")
        relative = module if is_path else module.replace(".", "/") + ".py"
        file = validation.path("target", relative, folder).resolve()
        if is_path and not file.is_file():
            raise InputError(f"target {text!r} names {file}, but there is no such file")
        with wrap_errors(f"target {text!r} cannot be read"):
            for found in (file, file.with_suffix("") / "__init__.py"):
                if found.is_file():
                    return cls(module, name, found, found.read_bytes(), folder)
        return cls(module, name, folder=folder)

    @property
    def travels(self) -> bool:
        """Whether workers run `source`. A package, or a module from elsewhere, is imported from their own disk."""
        return self.file is not None and self.file.name != "__init__.py"

    @property
    def import_name(self) -> str:
        if self.file is None or not self.module.endswith(".py"):
            return self.module
        return self.file.stem if self.travels else self.file.parent.name

    @property
    def private_name(self) -> str:
        """Workers outlive runs, and two recipes may each have a `my_models`: this name tells them apart."""
        return f"{self.import_name}_{hashlib.sha256(os.fsencode(self.file or '') + self.source).hexdigest()[:12]}"

    @property
    def root(self) -> Path | None:
        """The folder from which `import_name` leads to the file."""
        if self.file is None:
            return None
        place = self.file if self.travels else self.file.parent
        return place.parents[self.import_name.count(".") if not self.module.endswith(".py") else 0]

    def __str__(self) -> str:
        return f"{self.module}:{self.name}"

    def load(self) -> Any:
        with wrap_errors(f"target {str(self)!r} cannot be imported"):
            found: Any = self._import()
        for part in self.name.split("."):
            if not hasattr(found, part):
                names = [name for name in dir(found) if name[0] != "_" and callable(getattr(found, name))]
                raise InputError(f"target {str(self)!r}: there is no {part!r}. {validation.nearest(part, names)}")
            found = getattr(found, part)
        if not callable(found):
            raise InputError(f"target {str(self)!r} is a {type(found).__name__}, which cannot be called")
        return found

    def _import(self) -> ModuleType:
        if self.root is not None:
            _add_to_path(str(self.root))
        if not self.travels:
            return importlib.import_module(self.import_name)
        name = self.private_name
        if name not in sys.modules:
            module = sys.modules[name] = ModuleType(name)
            module.__file__, module.__package__ = str(self.file), name.rpartition(".")[0]
            try:
                exec(compile(self.source, str(self.file), "exec", dont_inherit=True), module.__dict__)
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]


def _add_to_path(folder: str) -> None:
    """After what is installed, but before the folders of earlier recipes, whose modules may have the same names."""
    if folder in sys.path and folder not in added_folders:
        return
    added_folders.add(folder)
    earlier = [entry for entry in sys.path if entry in added_folders and entry != folder]
    sys.path[:] = [*(entry for entry in sys.path if entry not in added_folders), folder, *earlier]


def as_target(value: Any) -> Any:
    """`value`, with "module:name" looked up from the current folder."""
    return Target.find(value, Path.cwd()) if isinstance(value, str) else value


def code_name(code: Any) -> str:
    if isinstance(code, Target):
        return str(code)
    code = _unwrapped(code)
    return f"{code.__module__}:{code.__qualname__}"


def _unwrapped(code: Any) -> Any:
    while isinstance(code, functools.partial):
        code = code.func
    return code if hasattr(code, "__qualname__") and hasattr(code, "__module__") else type(code)
