"""Parsing a detector's source outlasts Python 3.11's fault with threads."""

import ast
from unittest import mock

from cascade_dask.detectors.fingerprint.syntax import syntax_tree


def test_a_parse_that_another_thread_upset_is_repeated():
    tree = ast.parse("x = 1")
    with mock.patch.object(ast, "parse", side_effect=[SystemError("AST constructor recursion depth mismatch"), tree]):
        assert syntax_tree("x = 1") is tree
