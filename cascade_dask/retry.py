"""Retries of a step of work, such as reading a block or calling a detector."""

import logging
import os
import sysconfig
import time
import traceback
from collections.abc import Callable
from typing import TypeVar

from cascade_dask.errors import CascadeError, RunError, cause, redact

logger = logging.getLogger(__name__)

T = TypeVar("T")

_PAUSES_S = (0.05, 0.4, 2.0)


def _users_line(error: BaseException) -> str:
    """Where in the user's own code an error arose, since its traceback stays on the worker."""
    ours = (os.path.dirname(__file__), *sysconfig.get_paths().values())
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    return f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})" if frames else ""


def retried(action: Callable[[], T], failure: Callable[[], str]) -> T:
    """The result of `action`, which gets several tries. A CascadeError is final."""
    for pause in (*_PAUSES_S, None):
        try:
            return action()
        except CascadeError:
            raise
        except (Exception, SystemExit) as error:
            if pause is None:
                # The error is not chained, since it may hold credentials.
                logger.debug("%s", redact(traceback.format_exc()))
                message = f"{failure()} after {len(_PAUSES_S) + 1} tries: {cause(error)}{_users_line(error)}"
                raise RunError(message) from None
            time.sleep(pause)
    raise AssertionError
