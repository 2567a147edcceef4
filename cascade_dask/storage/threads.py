"""Threads for requests, which mostly wait, and for decoders, which release the GIL."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")

REQUESTS = 64
"""How many requests a process has under way at once."""
_DECODERS = min(os.cpu_count() or 1, 4)
_NAME = "cascade-dask-read"


@functools.cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """The pool of one process. A forked child inherits the pool, but not its threads."""
    return ThreadPoolExecutor(REQUESTS, _NAME)


def map_in_threads(function: Callable[[A], B], items: Sequence[A], remote: bool) -> list[B]:
    """`function` of every item, in order, from many threads if it waits for a `remote` server and else from a few.

    After a failure no further item is begun.
    """
    count = min(REQUESTS if remote else _DECODERS, len(items))
    if threading.current_thread().name.startswith(_NAME):
        count = 1  # A thread of the pool must not wait for the pool.
    results: dict[int, B] = {}
    waiting = list(enumerate(items))[::-1]

    def work() -> None:
        while True:
            try:
                index, item = waiting.pop()
            except IndexError:
                return
            try:
                results[index] = function(item)
            except BaseException:
                waiting.clear()
                raise

    helpers = [_pool(os.getpid()).submit(work) for _ in range(count - 1)]
    work()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return [results[index] for index in range(len(items))]
