"""Shows this package's log in the processes that are ours, and keeps the clusters that a run starts quiet."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from cascade_dask.errors import redact

_PACKAGE = "cascade_dask"
_is_our_cluster = ContextVar("is_our_cluster", default=False)


class _StandardError(logging.Handler):
    """Prints records without credentials. It looks up `sys.stderr` each time, since progress bars replace that."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(redact(self.format(record)), file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


def show_logs() -> None:
    """Print this package's log, and Dask's, for the rest of the process. Only for the command line and its workers.

    Call it before `distributed` is imported, which then adds no handler of its own.
    """
    line = "%(asctime)s %(name)s: %(message)s"
    logging.basicConfig(format=line, datefmt="%H:%M:%S", handlers=[_StandardError()])
    logging.getLogger(_PACKAGE).setLevel(logging.DEBUG)


def is_verbose() -> bool:
    """Whether the user has asked for all of this package's log, and so for Dask's too."""
    return logging.getLogger(_PACKAGE).isEnabledFor(logging.DEBUG)


@contextmanager
def quiet_dask() -> Iterator[None]:
    """Keep the log of the schedulers and clients that are made in this context off standard error, unless verbose.

    A failure is told in one message, to which Dask would add its tracebacks. The user's own schedulers and clients
    log as before: an event loop runs each callback in the context that scheduled it, by which ours are known.
    """

    def is_shown(_: logging.LogRecord) -> bool:
        return not _is_our_cluster.get()

    with ExitStack() as stack:
        if not is_verbose():
            stack.callback(_is_our_cluster.reset, _is_our_cluster.set(True))
            for handler in logging.getLogger("distributed").handlers:
                if isinstance(handler, logging.StreamHandler):
                    handler.addFilter(is_shown)
                    stack.callback(handler.removeFilter, is_shown)
        yield
