"""Estimates the memory of a worker from how far this process grows while it does a worker's work."""

import sys
from typing import NamedTuple


class _Memory(NamedTuple):
    """A process's resident bytes: now, and at their peak so far."""

    now: int
    peak: int


class MemoryGrowth:
    """How far this process has grown since this was made."""

    def __init__(self) -> None:
        self._before = _memory()

    def grown(self) -> int:
        after = _memory()
        # A peak from before says nothing about the work since.
        largest = after.peak if after.peak > self._before.peak else after.now
        return max(largest - self._before.now, 0)


def _memory() -> _Memory:
    import psutil

    info = psutil.Process().memory_info()
    if sys.platform == "win32":
        return _Memory(info.rss, info.peak_wset)
    import resource

    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return _Memory(info.rss, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit)
