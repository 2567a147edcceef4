"""Code that a recipe names as "module:name"."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import importlib
import os
import re
import sys
import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from cascade_dask import validation
from cascade_dask.detectors.recipe_modules import RecipeModules
from cascade_dask.errors import InputError, wrap_errors

_FORM = re.compile(r"(.+):([^\W\d][\w.]*)")

_source_lock = threading.RLock()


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
        """The target that "module:name" or "file.py:name" means in a recipe in `folder`."""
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
        """The module's name, as `import` takes it."""
        if self.file is None or not self.module.endswith(".py"):
            return self.module
        return self.file.stem if self.travels else self.file.parent.name

    @property
    def private_name(self) -> str:
        """The name under which `source` runs. It differs from that of any module that the process has imported."""
        return f"{self.import_name}_{hashlib.sha256(os.fsencode(self.file or '') + self.source).hexdigest()[:12]}"

    @property
    def root(self) -> Path | None:
        """The folder from which `import_name` leads to the file."""
        if self.file is None:
            return None
        place = self.file if self.travels else self.file.parent
        if self.module.endswith(".py"):
            return place.parent
        return place.parents[self.import_name.count(".")]

    def __str__(self) -> str:
        return f"{self.module}:{self.name}"

    def load(self, modules: AbstractContextManager[None] | None = None) -> Any:
        """The function or class. It is imported within `modules`, or else with modules that nothing shares."""
        if modules is None:
            modules = nullcontext() if self.root is None else self._unshared_modules(self.root)
        with modules:
            with wrap_errors(f"target {str(self)!r} cannot be imported"):
                module = self._run_source() if self.travels else importlib.import_module(self.import_name)
            return self._callable_in(module)

    def _unshared_modules(self, root: Path) -> RecipeModules:
        modules = RecipeModules(root)
        modules.claim({self.private_name}, go_first=False)
        return modules

    def _run_source(self) -> ModuleType:
        name = self.private_name
        with _source_lock:
            if name not in sys.modules:
                module = ModuleType(name)
                module.__file__ = str(self.file)
                module.__package__ = name.rpartition(".")[0]
                sys.modules[name] = module
                try:
                    exec(compile(self.source, str(self.file), "exec", dont_inherit=True), module.__dict__)
                except BaseException:
                    del sys.modules[name]
                    raise
            return sys.modules[name]

    def _callable_in(self, module: ModuleType) -> Any:
        found: Any = module
        for part in self.name.split("."):
            if not hasattr(found, part):
                names = [name for name in dir(found) if name[0] != "_" and callable(getattr(found, name))]
                raise InputError(f"target {str(self)!r}: there is no {part!r}. {validation.nearest(part, names)}")
            found = getattr(found, part)
        if not callable(found):
            raise InputError(f"target {str(self)!r} is a {type(found).__name__}, which cannot be called")
        return found


def as_target(value: Any) -> Any:
    """`value`, with "module:name" looked up from the current folder."""
    return Target.find(value, Path.cwd()) if isinstance(value, str) else value


def code_name(code: Any) -> str:
    """The "module:name" of a target, function or class, or of an object's class."""
    if isinstance(code, Target):
        return str(code)
    while isinstance(code, functools.partial):
        code = code.func
    if not (hasattr(code, "__qualname__") and hasattr(code, "__module__")):
        code = type(code)
    return f"{code.__module__}:{code.__qualname__}"
