"""Refuses work in a forked process that has lost the threads that the work needs.

Dask and tensorstore keep their threads for the life of a process, and a fork has none of them. Dask then waits for
ever, and tensorstore aborts the process, for which a `multiprocessing.Pool` waits for ever.
"""

import os
import sys
import threading

from cascade_dask.errors import SetupError

_in_use: set[str] = set()
_lost: set[str] = set()


def _note_libraries() -> None:
    if any(thread.name.startswith("Dask-") for thread in threading.enumerate()):
        _in_use.add("Dask")
    if "tensorstore" in sys.modules:  # Python does not see its threads.
        _in_use.add("tensorstore")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_note_libraries, after_in_child=lambda: _lost.update(_in_use))


def require_threads(*libraries: str) -> None:
    """Refuse if this process was forked from one that used any of `libraries`; by default, Dask or tensorstore."""
    if lost := sorted(_lost.intersection(libraries or _lost)):
        raise SetupError(
            f"this process was forked from one that had already used {' and '.join(lost)}, whose threads do not "
            'survive a fork. Start processes with multiprocessing.get_context("spawn"), or give all the images to '
            "run_cohort, which shares one cluster among them."
        )
