"""glibc would give each block's large arrays back to the system, and fault them in again for the next."""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**28), "MALLOC_ARENA_MAX": "2"}
"""The environment of the workers that a run starts."""

# For each variable, its number in mallopt, and the most that glibc's own tuning reaches.
_OPTIONS = {"MALLOC_MMAP_THRESHOLD_": (-3, 2**25), "MALLOC_TRIM_THRESHOLD_": (-1, 2**26)}
_lock, _users = threading.Lock(), 0


@contextmanager
def keeping_memory() -> Iterator[None]:
    """The same for a while, in a worker that was started by someone else."""
    _count(1)
    try:
        yield
    finally:
        _count(-1)


def release_memory() -> None:
    """Give the freed memory that glibc keeps back to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _count(change: int) -> None:
    global _users
    with _lock:
        _users += change
        _apply(ALLOCATOR if _users else os.environ)


def _apply(values: Mapping[str, str]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for name, (option, default) in _OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, int(values.get(name, default)))
