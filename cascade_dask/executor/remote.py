"""The workers' side of a pool."""

import os
import pickle
import sys
from typing import Any

from distributed import get_worker

from cascade_dask.errors import CascadeError
from cascade_dask.executor.broadcast import unpack
from cascade_dask.retry import retried


def execute(name: str, call: bytes) -> bytes:
    """Calls travel as bytes and errors as values, so Dask neither walks nor logs what may hold credentials."""
    result: Any
    try:
        worker = get_worker()
        session, (function, args) = unpack(worker, name), pickle.loads(call)
        session.place = session.places.get(worker.address, (os.getpid(), sys.maxsize))
        result = retried(lambda: function(session, *args), lambda: f"the step {function.__name__!r} failed")
    except CascadeError as error:
        result = type(error)(str(error))  # Without its causes, which may not pickle and may hold a signed URL.
    return pickle.dumps(result, protocol=5)
