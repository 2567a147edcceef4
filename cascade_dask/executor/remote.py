"""The function that every Dask task runs."""

import os
import pickle
import sys
from typing import Any

from distributed import get_worker

from cascade_dask.errors import CascadeError
from cascade_dask.executor.base import Task
from cascade_dask.executor.broadcast import loads
from cascade_dask.executor.devices import Placement, placed


def execute(call: bytes) -> bytes:
    """Run one task. Calls travel as bytes and errors as values, so Dask neither walks nor logs any credentials."""
    result: Any
    try:
        worker = get_worker()
        function, args, device, places = loads(call, worker)
        rank, workers = places.get(worker.address, (os.getpid(), sys.maxsize))
        with placed(Placement(device, rank, workers)):
            result = Task(function, args).run()
    except CascadeError as error:
        result = type(error)(str(error))  # Without its causes, which may not pickle and may hold a signed URL.
    return pickle.dumps(result, protocol=5)
