"""Sends large values to each Dask worker once, and lets tasks refer to them by name."""

from __future__ import annotations

import io
import os
import pickle
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
from distributed import Client, Worker, WorkerPlugin

from cascade_dask.errors import ClusterError, wrap_errors
from cascade_dask.executor.base import Arrival, Packing

_LATE_S = 2.0
"""How long a task waits for a value. When another worker dies during the handing out, the task can arrive first."""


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
        with self.lock, wrap_errors("a worker cannot load the detectors and the image"):
            if self.value is None:
                packing, packed = pickle.loads(self.content)
                self.value = packing.unpack(packed, self.arrival)
            return self.value


@dataclass
class _Entry:
    """A broadcast value. It has a `name` once it has been sent. `cleanup` deletes what was written for that."""

    value: Any
    packing: Packing
    contexts: int = 0
    name: str | None = None
    cleanup: ExitStack = field(default_factory=ExitStack)


class Broadcasts:
    """The driver's record of the broadcast values. Each is sent when a task first holds it.

    There is a `shared_folder` if all workers run on this machine. Workers that `end_soon` are not asked to drop a
    value whose context has ended, which would mean waiting for any that a detector keeps busy.
    """

    def __init__(self, client: Client, shared_folder: str | None, end_soon: bool) -> None:
        self._end_soon = end_soon
        self._client = client
        self._shared_folder = shared_folder
        self._entries: dict[int, _Entry] = {}
        self._lock = threading.RLock()

    @contextmanager
    def holding(self, value: Any, packing: Packing) -> Iterator[None]:
        with self._lock:
            entry = self._entries.setdefault(id(value), _Entry(value, packing))
            entry.contexts += 1
        try:
            yield
        finally:
            with self._lock:
                entry.contexts -= 1
                if not entry.contexts:
                    if not self._end_soon:
                        self.withdraw(value)
                    entry.cleanup.close()
                    del self._entries[id(value)]

    def withdraw(self, value: Any) -> None:
        """Have the workers drop `value`."""
        with self._lock:
            entry = self._entries[id(value)]
            if entry.name is not None and self._client.status == "running":
                with suppress(Exception):  # A cluster that has failed holds nothing.
                    self._client.unregister_worker_plugin(entry.name)
            entry.name = None
            entry.cleanup.close()

    def dumps(self, call: Any) -> bytes:
        """`call` as bytes, with a name in the place of each broadcast value."""
        buffer = io.BytesIO()
        _Pickler(buffer, self).dump(call)
        return buffer.getvalue()

    def name_of(self, value: Any) -> str | None:
        """The name under which the workers hold `value`, or None if it is not broadcast."""
        entry = self._entries.get(id(value))
        if entry is None:
            return None
        with self._lock:
            if entry.name is None:
                entry.name = self._send(entry)
            return entry.name

    def _send(self, entry: _Entry) -> str:
        name = f"cascade-{uuid.uuid4().hex}"
        with wrap_errors("the detectors and the image cannot be sent to the workers"):
            packed = entry.packing.pack(entry.value, self._shared_folder, entry.cleanup)
            content = cloudpickle.dumps((entry.packing, packed), protocol=5)
        # A worker that dies just now cannot take it, and the scheduler gives it to the one that comes instead.
        with wrap_errors("the workers cannot start the run", ClusterError), suppress(OSError):
            self._client.register_plugin(BroadcastPlugin(name, content))
        return name


def loads(call: bytes, worker: Worker) -> Any:
    """What `Broadcasts.dumps` was given, with this worker's copies of the broadcast values."""
    return _Unpickler(io.BytesIO(call), worker).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, broadcasts: Broadcasts) -> None:
        super().__init__(file, protocol=5)
        self.broadcasts = broadcasts

    def persistent_id(self, item: Any) -> str | None:
        return self.broadcasts.name_of(item)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, worker: Worker) -> None:
        super().__init__(file)
        self.worker = worker

    def persistent_load(self, name: str) -> Any:
        deadline = time.monotonic() + _LATE_S
        while name not in self.worker.plugins and time.monotonic() < deadline:
            time.sleep(0.01)
        plugin = self.worker.plugins[name]
        assert isinstance(plugin, BroadcastPlugin)
        return plugin.unpacked()
