"""Code that a recipe names as "module:name"."""

from __future__ import annotations

import functools
import hashlib
import importlib
import inspect
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from cascade_dask import checks
from cascade_dask.errors import InputError, blame

_FORM = re.compile(r"(.+):([^\W\d][\w.]*)")


@dataclass(frozen=True)
class Target:
    """A function or class, imported only where it runs.

    A module that lies beside the recipe travels as `source`, so workers need not see that folder.
    """

    module: str
    name: str
    file: Path | None = None
    source: bytes = b""

    @classmethod
    def find(cls, text: str, folder: Path) -> Target:
        match = _FORM.fullmatch(text.strip())
        if not match:
            raise InputError(f'target is {text!r}, but must be "module:name", such as "my_models:score"')
        module, name = match.groups()
        file = (folder / (module if module.endswith(".py") else module.replace(".", "/") + ".py")).resolve()
        if file.is_file():
            return cls(module, name, file, file.read_bytes())
        if module.endswith(".py"):
            raise InputError(f"target {text!r} names {file}, but there is no such file")
        package = file.with_suffix("") / "__init__.py"
        return cls(module, name, package, package.read_bytes()) if package.is_file() else cls(module, name)

    def __str__(self) -> str:
        return f"{self.module}:{self.name}"

    def load(self) -> Any:
        with blame(f"target {str(self)!r} cannot be imported"):
            found: Any = self._import()
        for part in self.name.split("."):
            if not hasattr(found, part):
                names = [name for name in dir(found) if name[0] != "_" and callable(getattr(found, name))]
                raise InputError(f"target {str(self)!r}: there is no {part!r}. {checks.nearest(part, names)}")
            found = getattr(found, part)
        if not callable(found):
            raise InputError(f"target {str(self)!r} is a {type(found).__name__}, which cannot be called")
        return found

    def _import(self) -> ModuleType:
        if self.file is None:
            return importlib.import_module(self.module)
        is_package = self.file.name == "__init__.py"
        by_path = self.file.parent.name if is_package else self.file.stem
        parts = [by_path] if self.module.endswith(".py") else self.module.split(".")
        root = str(self.file.parents[len(parts) - 1 + is_package])
        if root not in sys.path:
            sys.path.append(root)
        if is_package:
            return importlib.import_module(".".join(parts))
        # Workers outlive runs, and two recipes may each have a `my_models`: the name must tell them apart.
        name = f"{'.'.join(parts)}_{hashlib.sha256(bytes(self.file) + self.source).hexdigest()[:12]}"
        if name not in sys.modules:
            module = sys.modules[name] = ModuleType(name)
            module.__file__, module.__package__ = str(self.file), name.rpartition(".")[0]
            try:
                exec(compile(self.source, self.file, "exec", dont_inherit=True), module.__dict__)
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]


def as_target(value: Any) -> Any:
    """`value`, with "module:name" looked up from the current folder."""
    return Target.find(value, Path.cwd()) if isinstance(value, str) else value


def code_name(code: Any) -> str:
    if isinstance(code, Target):
        return str(code)
    code = _unwrapped(code)
    return f"{code.__module__}:{code.__qualname__}"


def code_files(code: Any, args: Mapping[str, Any] | None) -> list[str]:
    """The module file of a target, and the files that its arguments name."""
    named = [value for value in (args or {}).values() if isinstance(value, str | os.PathLike)]
    if isinstance(code, Target) and code.file:
        named.append(code.file)
    return [os.path.abspath(name) for name in named if os.path.isfile(name)]


def code_digest(code: Any) -> str:
    """A digest of the source of a target, function, class or callable object."""
    if isinstance(code, Target):
        return hashlib.sha256(code.source).hexdigest()
    code = _unwrapped(code)
    # Compiled code, where there is some: a lambda's source text is the whole line that it stands on.
    members = vars(code).values() if inspect.isclass(code) else [code]
    text = [_instructions(member.__code__) for member in members if hasattr(member, "__code__")]
    return hashlib.sha256(repr(text).encode()).hexdigest()


def _unwrapped(code: Any) -> Any:
    while isinstance(code, functools.partial):
        code = code.func
    return code if hasattr(code, "__qualname__") and hasattr(code, "__module__") else type(code)


def _instructions(item: Any) -> Any:
    if isinstance(item, CodeType):
        return item.co_code, item.co_names, [_instructions(constant) for constant in item.co_consts]
    return sorted(map(repr, item)) if isinstance(item, frozenset) else item
