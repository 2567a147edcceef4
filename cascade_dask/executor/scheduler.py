"""A Dask scheduler that can run in the user's process."""

import logging
import sys
from collections import deque
from importlib.util import find_spec
from typing import Any

from distributed import Scheduler
from tornado.ioloop import IOLoop


class InProcessScheduler(Scheduler):
    """A scheduler that starts no profiler, and leaves `sys.path`, Dask's settings and Dask's loggers as they are."""

    def __init__(self, **options: Any) -> None:
        # Dask starts its profiler on any event loop that has no such record. It calls sys._current_frames, which on
        # early Python 3.11 can deadlock with a thread that starts or ends.
        IOLoop.current().profile = deque()  # type: ignore[attr-defined]
        if find_spec("bokeh") is None:
            options["dashboard"] = False  # Dask would add a page that says so to its settings.
        super().__init__(**options)
        # It is there for uploaded modules. Dask takes it out at the end only if it is still the first entry.
        sys.path.remove(self.local_directory)

    def _setup_logging(self, logger: logging.Logger) -> None:
        """Keep the handler for the dashboard's page of logs off Dask's logger, where it would outlast the run."""
        super()._setup_logging(logging.Logger(logger.name))
