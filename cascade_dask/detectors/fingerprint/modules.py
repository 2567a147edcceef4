"""Modules as files: where one lies, whether it is a library or the user's own, and what it imports."""

from __future__ import annotations

import ast
import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from cascade_dask.detectors.fingerprint.syntax import syntax_tree
from cascade_dask.detectors.recipe_modules import process_path

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
_OUR_PACKAGE = Path(__file__).parents[2]
_PARSED_HELD = 1024


@functools.cache
def is_library(file: str) -> bool:
    """Whether a module's file was installed. An editable install is not: it stays in the user's folder."""
    path = Path(file)
    if _INSTALL_FOLDERS.intersection(path.parts):
        return True
    return path.is_relative_to(_STANDARD_LIBRARY) or path.is_relative_to(_OUR_PACKAGE)


def library_version(package: str) -> str:
    """The version of what installed a top-level package, without the build: "+cpu" and "+cu128" are one version."""
    if package in sys.stdlib_module_names:
        return ""
    found = list(importlib.metadata.distributions(name=package))
    if not found:
        names = sorted(set(_installers().get(package, ())))
        found = [installed for name in names for installed in importlib.metadata.distributions(name=name)]
    # A folder that is on the path twice shows each of its packages twice.
    return " ".join(dict.fromkeys(_version(installed, package) for installed in found))


# It reads the file list of every installed package, which takes about 0.3 s.
_installers = functools.cache(importlib.metadata.packages_distributions)


def _version(installed: importlib.metadata.Distribution, package: str) -> str:
    version = (installed.version or "").partition("+")[0]
    if installed.read_text("direct_url.json") is None:
        return version
    # What was installed from a folder or a repository changes under one version. RECORD has its files' hashes.
    record = (installed.read_text("RECORD") or "").splitlines()
    return version + "".join(sorted(line for line in record if line.startswith(package) and ".py," in line))


def locate(name: str, folder: Path | None) -> Path | None:
    """The file that `import name` runs for a recipe in `folder`. For a library, that of its top-level module.

    Libraries come first, then the recipe's folder, and then the user's other folders.
    """
    top, *inner = name.split(".")
    if top in sys.stdlib_module_names:
        return None
    spec = importlib.machinery.PathFinder.find_spec(top, process_path())
    if spec is None or spec.origin is None:
        spec = _editable(top) or spec
    if folder is not None:
        if spec is None or spec.origin is None:
            # The parts of a namespace package may lie both on the path and in the folder.
            spec = importlib.machinery.PathFinder.find_spec(top, [*process_path(), str(folder)])
        elif not is_library(spec.origin):
            beside = importlib.machinery.PathFinder.find_spec(top, [str(folder)])
            if beside is not None and beside.origin is not None:
                spec = beside
    for part in inner:
        if spec is None or (spec.origin and is_library(spec.origin)):
            break
        spec = importlib.machinery.PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return Path(spec.origin) if spec and spec.origin else None


def _editable(top: str) -> importlib.machinery.ModuleSpec | None:
    """A package that a finder of its own serves, as in setuptools' editable installs."""
    for finder in sys.meta_path:
        if finder is not importlib.machinery.PathFinder:
            with suppress(Exception):
                if (spec := finder.find_spec(top, None)) and spec.has_location:
                    return spec
    return None


@dataclass(frozen=True)
class ParsedModule:
    """A module's text as a tree, without comments, docstrings or what it does only as a script."""

    tree: ast.Module
    digest: str

    def imports(self, package: str) -> Iterator[str]:
        """The modules that it may import, at any depth of its functions. `package` is the one that it lies in."""
        for node in ast.walk(self.tree):
            match node:
                case ast.Import(names):
                    yield from (alias.name for alias in names)
                case ast.ImportFrom(module, names, level):
                    yield from imported(module or "", [alias.name for alias in names], level, package)
                case ast.Call(
                    ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"),
                    [ast.Constant(str(name)), *_],
                ):
                    yield from imported(name, [], 0, package)


def imported(module: str, names: list[str], level: int, package: str) -> list[str]:
    """The modules that `from module import names` may load. `level` counts its leading dots."""
    try:
        base = importlib.util.resolve_name("." * level + module, package)
    except ImportError:
        return []
    return [base, *(f"{base}.{name}" for name in names)]


@functools.lru_cache(_PARSED_HELD)
def parsed(text: bytes) -> ParsedModule:
    """A module's source. What is not Python, such as a compiled module, has an empty tree and its bytes' digest."""
    try:
        tree = syntax_tree(text)
        tree.body = [statement for statement in tree.body if not _is_main_guard(statement)]
        for node in ast.walk(tree):
            is_documented = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
            if is_documented and ast.get_docstring(node) is not None:  # type: ignore[arg-type]
                del node.body[0]  # type: ignore[attr-defined]
        return ParsedModule(tree, xxhash.xxh3_128_hexdigest(ast.dump(tree).encode()))
    except (SyntaxError, ValueError, RecursionError):
        return ParsedModule(ast.Module([], []), xxhash.xxh3_128_hexdigest(text))


def _is_main_guard(statement: ast.stmt) -> bool:
    match statement:
        case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]), orelse=[]):
            return True
    return False


@dataclass(frozen=True)
class UserModule:
    """One of the user's own modules."""

    file: Path
    source: ParsedModule


class Modules:
    """The user's `own` modules that some code imports, directly or not, and the `libraries` that those do."""

    def __init__(self) -> None:
        self.own: dict[str, UserModule] = {}
        self.libraries: set[str] = set()
        self._tried: set[str] = set()

    def add(self, name: str, folder: Path | None = None) -> None:
        """Add a module by its name, with the packages that it lies in."""
        waiting = [name]
        while waiting:
            name = waiting.pop()
            if not name or name in self._tried:
                continue
            self._tried.add(name)
            waiting.append(name.rpartition(".")[0])
            file = locate(name, folder)
            if file is not None and is_library(str(file)):
                self.libraries.add(name.partition(".")[0])
            elif file is not None and file.is_file():
                module = UserModule(file, parsed(file.read_bytes()))
                self.own[name] = module
                waiting += module.source.imports(name if file.stem == "__init__" else name.rpartition(".")[0])
