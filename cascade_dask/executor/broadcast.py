"""An executor's record of the values that travel to each worker only once."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from cascade_dask.executor.base import Packing

NOT_SENT = "the detectors and the image cannot be sent to the workers"
NOT_LOADED = "a worker cannot load the detectors and the image"

Send = Callable[[Any, Packing, ExitStack], Any]
"""Sends a value, and gives what stands for it in tasks. It leaves the undoing of that on the stack."""


@dataclass
class _Broadcast:
    """A value, the number of open contexts that hold it, and what stands for it once it has been sent."""

    value: Any
    packing: Packing
    contexts: int = 0
    stand_in: Any = None
    cleanup: ExitStack = field(default_factory=ExitStack)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def withdraw(self) -> None:
        with self.lock:
            self.stand_in = None
            self.cleanup.close()


class Broadcasts:
    """The broadcast values, by identity. Each is given to `send` when a task first holds it."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._by_id: dict[int, _Broadcast] = {}
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._by_id)

    @contextmanager
    def holding(self, value: Any, packing: Packing) -> Iterator[None]:
        """The context of `Executor.broadcast`."""
        with self._lock:
            broadcast = self._by_id.setdefault(id(value), _Broadcast(value, packing))
            broadcast.contexts += 1
        try:
            yield
        finally:
            with self._lock:
                broadcast.contexts -= 1
                is_last = not broadcast.contexts
                if is_last:
                    del self._by_id[id(value)]
            if is_last:
                broadcast.withdraw()

    def withdraw(self, value: Any) -> None:
        """Have the workers drop `value`. The next task that holds it sends it again."""
        self._by_id[id(value)].withdraw()

    def stand_in(self, value: Any) -> Any:
        """What stands for `value` in tasks, or None if it is not broadcast."""
        broadcast = self._by_id.get(id(value))
        if broadcast is None:
            return None
        with broadcast.lock:
            if broadcast.stand_in is None:
                broadcast.stand_in = self._send(value, broadcast.packing, broadcast.cleanup)
            return broadcast.stand_in
