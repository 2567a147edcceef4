"""Which of a detector's texts name files that it reads, and what those files hold."""

from __future__ import annotations

import ast
import hashlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import xxhash

from cascade_dask.detectors.fingerprint.state import name_of

_CALLS_ON_A_PATH = {"write_text", "write_bytes", "touch", "unlink", "mkdir", "exists", "is_file", "is_dir"}
_CALLS_WITH_A_PATH = {
    *("exists", "isfile", "isdir", "makedirs", "mkdir", "remove", "unlink", "FileHandler"),
    *("save", "savez", "savez_compressed", "savetxt", "savefig", "imwrite", "imsave", "to_csv", "to_parquet"),
}
_JOINING_CALLS = {"join", "joinpath", "Path"}
_WRITING_MODE = re.compile(r"[wax][bt]?\+?")
_SUFFIX = re.compile(r"\.\w+")
_LONGEST_PATH = 4096  # PATH_MAX on Linux.
_DEEPEST_JOIN = 3
# The mark of a run's output folder.
_RUN_FILE = "run.json"
# Past these, a file or folder is data and no model. Sizes and times stand for it, as reading would take many seconds.
_MOST_BYTES = 2**33
_MOST_FILES = 10_000


class Mentions:
    """How some code uses its names and literals.

    A mention is passive if it cannot bring a file's content into the result: the file is only written, or looked
    for, or the path is only the start of a longer one.
    """

    def __init__(self, trees: Iterable[ast.AST]) -> None:
        self._nodes = [node for tree in trees for node in ast.walk(tree)]
        self._passive: set[ast.AST] = set()
        self.passive_names: set[str] = set()
        parts = [part for node in self._nodes for part in _passive_parts(node)]
        while parts:
            self._passive.update(inner for part in parts for inner in ast.walk(part))
            self.passive_names = self._names(is_passive=True) - self._names(is_passive=False)
            assigned = (pair for node in self._nodes for pair in _assignments(node))
            parts = [value for name, value in assigned if name in self.passive_names and value not in self._passive]

    def _names(self, is_passive: bool) -> set[str]:
        loads = (node for node in self._nodes if isinstance(getattr(node, "ctx", None), ast.Load))
        return {name for node in loads if (node in self._passive) == is_passive and (name := name_of(node))}

    def literals(self) -> Iterator[tuple[str, bool]]:
        """Each text that may be a path, and whether it is passive."""
        words = {word for node in self._nodes for word in _words(node)}
        for node in self._nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in words:
                yield node.value, node in self._passive


def _passive_parts(node: ast.AST) -> list[ast.expr]:
    """The expressions directly within `node` that it uses passively."""
    match node:
        case ast.BinOp(start, ast.Div(), ast.Constant(str())):
            return [start]
        case ast.BinOp(start, ast.Add(), ast.Constant(str(end))) if end.startswith("/"):
            return [start]
        case ast.JoinedStr([*starts, ast.Constant(str(end))]) if end.startswith("/"):
            return starts
        case ast.Call():
            return _passive_arguments(node)
    return []


def _passive_arguments(call: ast.Call) -> list[ast.expr]:
    name = name_of(call.func)
    owner = [call.func.value] if isinstance(call.func, ast.Attribute) else []
    if name == "open":
        options = [*call.args, *(keyword.value for keyword in call.keywords if keyword.arg == "mode")]
        for option in options:
            if isinstance(option, ast.Constant) and _WRITING_MODE.fullmatch(str(option.value)):
                return owner if option is options[0] else call.args[:1]
    elif name in _JOINING_CALLS and call.args and isinstance(call.args[-1], ast.Constant):
        return [*owner, *call.args[:-1]]
    elif name in _CALLS_WITH_A_PATH and call.args:
        is_torch = any(name_of(node) == "torch" for node in owner)  # torch.save takes the path second.
        return call.args[1:2] if is_torch else call.args[:1]
    elif name in _CALLS_ON_A_PATH:
        return owner
    return []


def _assignments(node: ast.AST) -> Iterator[tuple[str | None, ast.expr]]:
    """The names that `node` gives a value or a default, each with that expression."""
    match node:
        case ast.Assign([target], value) | ast.AnnAssign(target, value=ast.expr() as value):
            yield name_of(target), value
        case ast.arguments(args=positional, defaults=defaults):
            pairs = zip(reversed(positional), reversed(defaults), strict=False)
            yield from ((parameter.arg, default) for parameter, default in pairs)


def _words(node: ast.AST) -> list[ast.expr | None]:
    """Texts that are no paths, whatever lies on the disk: keys, docstrings and what is compared."""
    match node:
        case ast.Subscript(slice=word) | ast.Expr(word):
            return [word]
        case ast.Dict(keys):
            return keys
        case ast.Compare(left, _, others):
            return [left, *others]
    return []


def reachable(modules: Iterable[ast.Module], names: set[str]) -> list[ast.stmt]:
    """The statements of modules that may run, less the functions and classes to which nothing leads from `names`."""
    names = set(names)
    waiting = [statement for module in modules for statement in module.body]
    reached: list[ast.stmt] = []
    while new := [statement for statement in waiting if not _is_unused(statement, names)]:
        reached += new
        waiting = [statement for statement in waiting if _is_unused(statement, names)]
        for node in (node for statement in new for node in ast.walk(statement)):
            match node:
                case ast.Name(name) | ast.Attribute(attr=name) | ast.Constant(str(name)) | ast.alias(name):
                    names.add(name)
    return reached


def _is_unused(statement: ast.stmt, names: set[str]) -> bool:
    # A decorator may enter a function in a registry.
    is_plain = isinstance(statement, ast.FunctionDef | ast.ClassDef) and not statement.decorator_list
    return is_plain and statement.name not in names  # type: ignore[attr-defined]


def named_paths(read: set[str], passive: set[str], folders: Iterable[Path]) -> list[tuple[str, Path]]:
    """The files and folders that the texts in `read` name, each with its text.

    A relative one may start from any of `folders`, or from a folder that another text names.
    """
    read = {text for text in read if _may_be_path(text)}
    suffixes = set(filter(_SUFFIX.fullmatch, read))
    read |= {text + suffix for text in read - suffixes for suffix in suffixes}
    starts = {Path(os.path.realpath(folder)) for folder in folders}
    # Where the program and its results lie. A text such as "." or "/tmp" does not make all of that a model.
    places = {*starts, Path(os.path.expanduser("~")), Path(tempfile.gettempdir())}
    too_wide = {folder for place in places for folder in (place, *place.parents)}
    texts = read | set(filter(_may_be_path, passive))
    found: set[tuple[str, Path]] = set()
    for _ in range(_DEEPEST_JOIN + 1):
        new = {(text, path) for text in texts for path in _existing(text, starts)} - found
        found |= new
        starts = {path for _, path in new if path.is_dir() and path != path.parent}
    return sorted((text, path) for text, path in found if text in read and path not in too_wide)


def _may_be_path(text: str) -> bool:
    return 0 < len(text) < _LONGEST_PATH and "\n" not in text


def _existing(text: str, starts: set[Path]) -> Iterator[Path]:
    if not text.isprintable():
        return
    # The end of f"{folder}/weights.pt" looks absolute.
    forms = {os.path.expanduser(text), text.removeprefix("/")}
    for path in {os.path.join(start, form) for start in starts for form in forms if form}:
        if os.path.exists(path):
            yield Path(os.path.realpath(path))


def is_run(folder: str | Path) -> bool:
    """Whether a folder is a run's output."""
    return os.path.exists(os.path.join(folder, _RUN_FILE))


def files_in(path: Path) -> list[Path]:
    """The files that hold something, at `path` or under it. Hidden folders, caches and runs are left out."""
    files = [path]
    visited: set[str] = set()
    for folder, inner, names in os.walk(path, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            inner.clear()
            continue
        visited.add(real)
        inner[:] = sorted(n for n in inner if not n.startswith((".", "__pycache__")) and not is_run(Path(folder, n)))
        files += [Path(folder, name) for name in sorted(names) if name != ".DS_Store"]
    return [file for file in files if os.path.isfile(file) and os.path.getsize(file)]


def content(path: Path) -> list[tuple[str, str]]:
    """The name and a digest of each file at `path` or under it."""
    files = {file: file.stat() for file in files_in(path)}
    is_data = len(files) > _MOST_FILES or sum(about.st_size for about in files.values()) > _MOST_BYTES
    digests = []
    for file, about in files.items():
        is_read = not is_data and os.access(file, os.R_OK)
        digest = file_digest(file) if is_read else f"{about.st_size} {about.st_mtime_ns}"
        digests.append((file.relative_to(path).as_posix(), digest))
    return digests


def file_digest(path: str | Path) -> str:
    """A digest of a file's bytes."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def path_digest(path: Path) -> str:
    """A digest of the names and contents of the files at `path` or under it."""
    return xxhash.xxh3_128_hexdigest(ascii(content(path)).encode())
