"""An executor that runs each task in the calling thread, where a debugger or a profiler sees it."""

import io
import pickle
import tempfile
import threading
import types
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import cloudpickle

from cascade_dask.errors import ClusterError, wrap_errors
from cascade_dask.executor.base import Arrival, Executor, Packing, Task
from cascade_dask.executor.broadcast import NOT_LOADED, NOT_SENT, Broadcasts
from cascade_dask.executor.devices import DeviceChoice, placed


class SerialExecutor(Executor):
    """Runs one task at a time, and starts no process or thread.

    As on a worker, tasks get a copy of each broadcast value. So no model or chunk that one run has loaded serves
    the next, and the user's own objects stay as they are. Functions are not copied.
    """

    is_serial = True

    def __init__(self, device: str = "auto") -> None:
        self.device = device
        self._broadcasts = Broadcasts(_unpacked_here)
        self._stopped = threading.Event()

    def slots(self, gpu: bool = False) -> int:
        return 1

    def stream(self, take: Callable[[], Task | None], gpu: bool = False) -> Iterator[tuple[Task, Any]]:
        while not self._stopped.is_set():
            task = take()
            if task is None:
                return
            # With nothing broadcast, a copy for each task would load its detector again each time.
            args = _copied(task.args, self._broadcasts.stand_in) if self._broadcasts else task.args
            with placed(DeviceChoice(self.device)):
                result = Task(task.function, args).run()
            yield task, result
        raise ClusterError("it was stopped")

    def broadcast(self, value: Any, packing: Packing) -> AbstractContextManager[None]:
        return self._broadcasts.holding(value, packing)

    def send_again(self, value: Any) -> None:
        self._broadcasts.withdraw(value)

    def stop(self) -> None:
        self._stopped.set()


def _unpacked_here(value: Any, packing: Packing, cleanup: ExitStack) -> Any:
    """What a worker on this machine would get for `value`."""
    folder = tempfile.gettempdir()
    with wrap_errors(NOT_SENT):
        packed = _copied(packing.pack(value, folder, cleanup), lambda _: None)
    with wrap_errors(NOT_LOADED):
        return packing.unpack(packed, Arrival(uuid.uuid4().hex, folder, folder, cleanup))


def _copied(value: Any, stand_in: Callable[[Any], Any]) -> Any:
    """A deep copy of `value` with the same functions and classes. Parts that have a `stand_in` are replaced."""
    kept: list[Any] = []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: Any) -> int | None:
            replacement = part if isinstance(part, types.FunctionType | type) else stand_in(part)
            if replacement is None:
                return None
            kept.append(replacement)
            return len(kept) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return kept[index]

    buffer = io.BytesIO()
    Pickler(buffer, protocol=5).dump(value)
    buffer.seek(0)
    copy = Unpickler(buffer).load()
    kept.clear()  # The classes above are freed only by the garbage collector, and must not keep a model until then.
    return copy
