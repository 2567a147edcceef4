"""A walk over all that a function or object can reach, in an order that is the same in every process."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from cascade_dask.detectors.fingerprint import objects, state
from cascade_dask.detectors.fingerprint.modules import Modules, imported, is_library, parsed
from cascade_dask.detectors.fingerprint.objects import (
    ATOMS,
    Buffer,
    NamedValue,
    attributes,
    is_a,
    is_own_class,
    is_own_module,
    named,
)
from cascade_dask.detectors.target import Target
from cascade_dask.errors import redact

_CREDENTIAL = re.compile(r"(^|_)(secret|token|password|credentials?|api_?key|access_key)(_key)?$", re.IGNORECASE)
_SIGNED_URL = re.compile(r"://([^/\s]+@|\S*\?\S*(sig|token|key|credential))", re.IGNORECASE)
_CODE_HELD = 4096


class Code(NamedTuple):
    """A function's compiled code, with that of the functions inside it."""

    text: str
    global_names: list[str]
    names: set[str]
    literals: set[str]
    imports: list[tuple[str, list[str], int]]


class _Seen(NamedTuple):
    """An object that the walk has met, and its number. It is held, since a freed object's id would be used again."""

    number: int
    value: Any


@functools.lru_cache(_CODE_HELD)
def _read(code: CodeType) -> Code:
    """What a code object does. Instructions are taken with their values, so line numbers and docstrings drop out."""
    starred = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    text: list[Any] = [code.co_argcount, code.co_kwonlyargcount, starred, code.co_varnames, code.co_exceptiontable]
    found = Code("", [], {*code.co_names, *code.co_varnames, *code.co_freevars}, set(), [])
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        value = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
        if isinstance(value, CodeType):
            inner = _read(value)
            found.global_names.extend(inner.global_names)
            found.names.update(inner.names)
            found.literals.update(inner.literals)
            found.imports.extend(inner.imports)
            value = inner.text
        elif isinstance(value, frozenset):
            value = sorted(map(repr, value))
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"):
            found.global_names.append(value)
        elif step.opname == "LOAD_CONST" and isinstance(value, str):
            found.literals.add(value)
        elif step.opname == "IMPORT_NAME":
            level, names = (earlier.argval for earlier in steps[index - 2 : index])
            found.imports.append((value, list(names or ()), level))
        text.append((step.opname, value))
    return found._replace(text=repr(text))


def _is_imported(definition: Any) -> bool:
    """Whether workers get a function or class by importing it. Others travel by value, with their globals."""
    module = definition.__module__
    return module not in ("__main__", "builtins") and module in sys.modules and "<" not in definition.__qualname__


class Walk:
    """A walk from some root, whose `tokens` describe all that it reached but the content of modules and files.

    Values called by a name in `tallies` are left out, and so are the globals of imported modules in `working_state`.
    """

    def __init__(self, tallies: set[str], working_state: set[str], in_eval_mode: bool) -> None:
        self._tallies = tallies
        self._working_state = working_state
        self._in_eval_mode = in_eval_mode
        self.tokens: list[str | Buffer] = []
        self.modules = Modules()
        self.targets: list[Target] = []
        self.folders: set[Path] = set()
        self.texts: set[tuple[str, str | None]] = set()
        """Each text or path, with the name that it goes by."""
        self.trees: list[ast.Module] = []
        self.entry_names: set[str] = set()
        """The names by which the code may call into its modules."""
        self.module_globals: dict[tuple[str, str], Any] = {}
        """The globals of imported modules that the code uses, by module and name."""
        self.added_to: set[str] = set()
        self.read: set[str] = set()
        self.read_unseen: set[str] = set()
        """The names in code whose source is not known."""
        self.changed: set[str] = set()
        self._seen: dict[int, _Seen] = {}

    def visit(self, root: Any) -> None:
        """Note `root` and all that it reaches, depth first."""
        waiting = [NamedValue(root)]
        while waiting:
            value, name = waiting.pop()
            parts = [part for part in self._open(value, name) if part.name not in self._tallies]
            if parts:
                self.tokens.append(repr([part.name for part in parts]))
                waiting += [NamedValue(part.value, part.name or name) for part in reversed(parts)]

    def _open(self, value: Any, name: str | None) -> list[NamedValue]:
        """Note a value, and give the values within it."""
        kind = type(value)
        if kind is str or is_a(value, PurePath):
            self._text(os.fspath(value), name)
        elif kind is Buffer:
            self.tokens.append(value)
        elif kind is bytes or kind is bytearray:
            # A copy of a bytearray, since its owner could not resize it for as long as a view is held.
            self.tokens.append(Buffer(memoryview(bytes(value))))
        elif kind in ATOMS:
            self.tokens.append(hex(value) if kind is int else repr(value))
        elif id(value) in self._seen:
            self.tokens.append(f"as {self._seen[id(value)].number}")
        else:
            if kind is not tuple:  # Whether two equal tuples are one object is up to the compiler.
                self._seen[id(value)] = _Seen(len(self._seen), value)
            self.tokens.append("object")
            return self._parts(value)
        return []

    def _text(self, text: str, name: str | None) -> None:
        """Note a text, unless it is a credential: that may be renewed, and even its digest helps to guess it."""
        if name and _CREDENTIAL.search(name) and not os.path.exists(text):
            text = ""
        elif _SIGNED_URL.search(text):
            text = redact(text)
        self.tokens.append(repr(text))
        self.texts.add((text, name))

    def _parts(self, value: Any) -> list[NamedValue]:
        if is_a(value, Target):
            return self._target(value)
        if is_a(value, ModuleType):
            return self._module(str(attributes(value).get("__name__")))
        if is_a(value, FunctionType):
            return self._function(value)
        if is_a(value, type):
            return self._class(value)
        try:
            return [NamedValue(type(value)), *objects.parts(value, self._in_eval_mode)]
        except Exception:
            # A lock, an open file or a session of some library shows no more than this.
            return [NamedValue(type(value)), *named(attributes(value) if is_own_class(type(value)) else {})]

    def _target(self, target: Target) -> list[NamedValue]:
        self.targets.append(target)
        self.entry_names.update(target.name.split("."))
        self.folders.update(filter(None, [target.folder, target.root]))
        names = [target.import_name]
        if target.travels:
            source = parsed(target.source)
            self.tokens.append(source.digest)
            names = list(source.imports(target.import_name.rpartition(".")[0]))
        for name in names:
            self.modules.add(name, target.root)
        self.tokens.append(target.name)
        return []

    def _module(self, name: Any) -> list[NamedValue]:
        self.tokens.append(str(name))
        if not is_own_module(name):
            self.modules.libraries.add(str(name).partition(".")[0])
        elif name != "__main__":
            self.modules.add(str(name))
        return []

    def _class(self, kind: type) -> list[NamedValue]:
        self.tokens.append(kind.__qualname__)
        if not is_own_class(kind):
            return self._module(kind.__module__)
        if _is_imported(kind):
            self._module(kind.__module__)
            self.entry_names.add(kind.__qualname__.partition(".")[0])
        members = {name: member for name, member in vars(kind).items() if callable(member) or name[:2] != "__"}
        return [NamedValue(kind.__bases__), *named(members)]

    def _function(self, function: FunctionType) -> list[NamedValue]:
        code = function.__code__
        space = function.__globals__
        closure = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It is not assigned yet.
                closure[name] = cell.cell_contents
        file = space.get("__file__")
        if file and space.get("__name__") != "__main__" and is_library(file):
            self.tokens += [code.co_qualname, function.__qualname__]
            self._module(space.get("__name__"))
            is_as_installed = _is_imported(function) and not is_own_module(function.__module__)
            return [] if is_as_installed else [*named(closure), *self._defaults(function)]
        read = _read(code)
        self.tokens.append(read.text)
        if file:
            self.folders.add(Path(file).parent)
        if _is_imported(function):
            self._module(function.__module__)
            self.entry_names.add(function.__qualname__.partition(".")[0])
        self._note_source(code, read)
        for module, names, level in read.imports:
            for name in imported(module, names, level, space.get("__package__") or ""):
                self.modules.add(name)
        names = [name for name in dict.fromkeys(read.global_names) if name in space and name != "__file__"]
        if _is_imported(function):
            used = list(self._globals_of(space, names))
        else:
            used = [NamedValue(space[name], name) for name in names]
        held = [*used, *named(closure), *self._defaults(function)]
        return [*held, *self._within_modules(held, read.names), *named(vars(function))]

    def _defaults(self, function: FunctionType) -> list[NamedValue]:
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
        positional = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
        return named({**dict(positional), **(function.__kwdefaults__ or {})})

    def _note_source(self, code: CodeType, read: Code) -> None:
        self.entry_names |= read.names
        tree = state.function_tree(code)
        if tree is None:
            self.read |= read.names | read.literals
            self.read_unseen |= read.names | read.literals
            self.texts.update((text, None) for text in read.literals)
            return
        self.trees.append(tree)
        added_to, reads = state.tallies_and_reads(tree)
        self.read |= reads
        if code.co_name != "__init__":  # What that adds to is being set up.
            self.added_to |= added_to
        self.changed |= state.changed_names(tree, set(read.global_names))

    def _globals_of(self, space: dict[str, Any], names: list[str]) -> Iterator[NamedValue]:
        """The globals of a module that workers import for themselves, so that they start with none of its state."""
        for name in names:
            if name not in self._working_state or is_a(space[name], ModuleType):
                self.module_globals[space.get("__name__", ""), name] = space[name]
                yield NamedValue(space[name], name)

    def _within_modules(self, parts: list[NamedValue], names: set[str]) -> Iterator[NamedValue]:
        """What a function may take from the user's modules among `parts`, as in `settings.THRESHOLD`."""
        modules = [part.value for part in parts if is_a(part.value, ModuleType)]
        for module in modules:
            space = attributes(module)
            file = space.get("__file__")
            is_built_in = space.get("__name__") in sys.builtin_module_names
            if not is_built_in and not (file and is_library(file)):
                for part in self._globals_of(space, sorted(name for name in names & space.keys() if name[:2] != "__")):
                    if not is_a(part.value, ModuleType):
                        yield part
                    elif part.value not in modules:
                        modules.append(part.value)
