"""The state that a function keeps as it is called, such as counters and caches, as told from its source."""

from __future__ import annotations

import ast
import functools
import linecache
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

from cascade_dask.detectors.fingerprint.syntax import syntax_tree

_ADDING_METHODS = {"append", "add", "extend"}
_CHANGING_METHODS = {*_ADDING_METHODS, "update", "setdefault", "pop", "popitem", "insert", "remove", "clear", "put"}
_FILES_HELD = 64


def function_tree(code: CodeType) -> ast.Module | None:
    """The source of a function, if Python still has it. Lambdas that share a line come together."""
    linecache.checkcache(code.co_filename)
    nodes = _functions("".join(linecache.getlines(code.co_filename))).get((code.co_name, code.co_firstlineno))
    return ast.Module(nodes, []) if nodes else None


@functools.lru_cache(_FILES_HELD)
def _functions(text: str) -> dict[tuple[str, int], list[Any]]:
    """The functions in a file's text, by their name and first line."""
    found: dict[tuple[str, int], list[Any]] = {}
    with suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(syntax_tree(text)):
            if isinstance(node, ast.Lambda):
                found.setdefault(("<lambda>", node.lineno), []).append(node)
            elif isinstance(node, ast.FunctionDef):
                first = node.decorator_list[0] if node.decorator_list else node
                found[node.name, first.lineno] = [node]
    return found


def name_of(node: ast.AST) -> str | None:
    """The last name in an expression: "a" of `a`, `x.a` and `x["a"]`."""
    match node:
        case ast.Name(name) | ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(str(name))):
            return name
    return None


def _chain(node: ast.AST) -> list[ast.AST]:
    """An expression and those that it is taken from: for `a.b[c]`, also `a.b` and `a`."""
    return [node, *_chain(node.value)] if isinstance(node, ast.Attribute | ast.Subscript) else [node]


def changed_names(tree: ast.AST, roots: set[str]) -> set[str]:
    """The variables among `roots` that the code assigns or changes in place, and the names on the way into them."""
    changed: set[str] = set()
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(value, method)) if method in _CHANGING_METHODS:
                chain = _chain(value)
            case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                chain = _chain(node)
            case _:
                continue
        if name_of(chain[-1]) in roots:
            changed.update(filter(None, map(name_of, chain)))
    return changed


def tallies_and_reads(tree: ast.AST) -> tuple[set[str], set[str]]:
    """The names that the code adds to, as in `calls += 1` and `seen.append(x)`, and the names that it reads."""
    tallies = set(_tallies(tree))
    reads = {name_of(node) for node in ast.walk(tree) if _is_load(node) and node not in tallies}
    keys = {node.slice for node in tallies if isinstance(node, ast.Subscript)}
    # Text may name an attribute, as in getattr.
    texts = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in keys}
    return set(filter(None, map(name_of, tallies))), {name for name in reads | texts if isinstance(name, str)}


def _is_load(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Load)


def _tallies(tree: ast.AST) -> Iterator[ast.AST]:
    for node in ast.walk(tree):
        match node:
            case ast.AugAssign(target):
                yield target if name_of(target) else _chain(target)[1]
            case ast.Expr(ast.Call(ast.Attribute(value, method))) if method in _ADDING_METHODS:
                yield value


def constants(tree: ast.Module) -> dict[str, Any]:
    """The variables that a module sets once, to a literal, as it is imported."""
    statements = [node for node in tree.body if not isinstance(node, ast.FunctionDef | ast.ClassDef)]
    literals = {}
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), value=ast.expr() as value):
                with suppress(ValueError, TypeError):
                    literals[name] = ast.literal_eval(value)
    changes = Counter(name for statement in statements for name in changed_names(statement, set(literals)))
    return {name: value for name, value in literals.items() if changes[name] == 1}
