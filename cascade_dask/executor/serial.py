"""An executor that runs each task in the calling thread, where a debugger or a profiler sees it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from cascade_dask.executor.base import Executor, Packing, Task
from cascade_dask.executor.devices import Placement, placed


class SerialExecutor(Executor):
    """Runs one task at a time. Nothing is pickled, and no process starts."""

    def __init__(self, device: str = "auto") -> None:
        self.device = device

    def slots(self, gpu: bool = False) -> int:
        return 1

    def stream(self, take: Callable[[], Task | None], gpu: bool = False) -> Iterator[tuple[Task, Any]]:
        while (task := take()) is not None:
            with placed(Placement(self.device)):
                result = task.run()
            yield task, result

    def broadcast(self, value: Any, packing: Packing) -> AbstractContextManager[None]:
        return nullcontext()
