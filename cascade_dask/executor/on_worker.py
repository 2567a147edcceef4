"""What runs on a Dask worker: the function of every task, and the plugins that hold broadcast values."""

import os
import pickle
import threading
import time
from contextlib import ExitStack
from typing import Any

from distributed import Worker, WorkerPlugin, get_worker

from cascade_dask.errors import CascadeError, ClusterError, wrap_errors
from cascade_dask.executor.base import Arrival, Task
from cascade_dask.executor.broadcast import NOT_LOADED
from cascade_dask.executor.devices import placed

_LATE_S = 2.0
"""How long a task waits for a value. When another worker dies during the handing out, the task can arrive first."""


def execute(call: bytes) -> bytes:
    """Run one task. Calls travel as bytes and errors as values, so Dask neither walks nor logs any credentials."""
    try:
        with wrap_errors("the cluster failed", ClusterError):
            function, args, device, gpu_ranks = pickle.loads(call)
            with placed(gpu_ranks.placement(device, get_worker().address)):
                return pickle.dumps(Task(function, args).run(), protocol=5)
    except CascadeError as error:
        # Without its causes, which may not pickle and may hold a signed URL.
        return pickle.dumps(type(error)(str(error)))


def broadcast_value(name: str) -> Any:
    """This worker's copy of the value that was broadcast under `name`."""
    plugins = get_worker().plugins
    deadline = time.monotonic() + _LATE_S
    while name not in plugins and time.monotonic() < deadline:
        time.sleep(0.01)
    plugin = plugins[name]
    assert isinstance(plugin, BroadcastPlugin)
    return plugin.unpacked()


class BroadcastPlugin(WorkerPlugin):
    """One pickled value, which the scheduler hands to every worker, late ones too. It is unpacked on first use."""

    def __init__(self, name: str, content: bytes) -> None:
        self.name = name
        self.content = content

    def setup(self, worker: Worker) -> None:
        self.lock = threading.Lock()
        self.value: Any = None
        folder = worker.local_directory
        self.arrival = Arrival(self.name, folder, os.path.dirname(folder), ExitStack())

    def teardown(self, worker: Worker) -> None:
        self.value = None
        self.arrival.cleanup.close()

    def unpacked(self) -> Any:
        with self.lock, wrap_errors(NOT_LOADED):
            if self.value is None:
                packing, packed = pickle.loads(self.content)
                self.value = packing.unpack(packed, self.arrival)
            return self.value
