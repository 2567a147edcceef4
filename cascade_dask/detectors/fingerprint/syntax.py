"""Parses Python source."""

import ast
from contextlib import suppress

_TRIES = 3


def syntax_tree(source: str | bytes) -> ast.Module:
    """`ast.parse`, which in Python 3.11 can raise SystemError if another thread parses at the same moment."""
    for _ in range(_TRIES - 1):
        with suppress(SystemError):
            return ast.parse(source)
    return ast.parse(source)
