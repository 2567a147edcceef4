"""What every executor offers."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from cascade_dask.retry import retried

T = TypeVar("T")

RunOnHosts = Callable[..., dict[str, Any]]
"""Calls a function with arguments on one worker of each machine, and gives the results by worker."""


@dataclass(frozen=True)
class Task:
    """A call of `function` with `args`. `about` says what it was doing, should it kill its worker."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    about: Callable[[], str] | None = None

    def run(self) -> Any:
        """The call's result. An error that is not one of this package's gets several tries."""
        return retried(lambda: self.function(*self.args), lambda: f"the step {self.function.__name__!r} failed")


@dataclass(frozen=True)
class Arrival:
    """Where a broadcast value is unpacked.

    Attributes:
        name: The same on all workers, and never used for another broadcast.
        worker_folder: For this worker's temporary files.
        machine_folder: For temporary files that the workers of this machine share.
        cleanup: Closed when the broadcast ends.
    """

    name: str
    worker_folder: str
    machine_folder: str
    cleanup: ExitStack


class Packing:
    """How a broadcast value travels to the workers. This base class sends it as it is."""

    def pack(self, value: Any, shared_folder: str | None, cleanup: ExitStack) -> Any:
        """What to send for `value`. There is a `shared_folder` if all workers run on this machine."""
        return value

    def unpack(self, packed: Any, arrival: Arrival) -> Any:
        """The value that tasks on this worker get."""
        return packed


class Executor(ABC):
    """Runs tasks. Those marked `gpu` go to workers that have one, unless `device` is "cpu".

    A task is given copies of its arguments. Several threads may stream at once, and then share the slots.
    """

    device = "auto"
    gpus_on_request = False
    """Whether a GPU has to be queued for."""
    is_serial = False
    """Whether tasks run in the thread that streams them, so that more threads would gain nothing."""
    _rank = 0
    _on_note: Callable[[str], None] | None = None

    @abstractmethod
    def slots(self, gpu: bool = False) -> int:
        """How many tasks can run at once."""

    @abstractmethod
    def stream(self, take: Callable[[], Task | None], gpu: bool = False) -> Iterator[tuple[Task, Any]]:
        """Tasks and their results as they finish. It ends when none is running and `take` has none."""

    @abstractmethod
    def broadcast(self, value: Any, packing: Packing) -> AbstractContextManager[None]:
        """Within this context, `value` travels to each worker once, however many tasks' arguments hold it.

        It must be an instance of a class, and not a plain list or dict. Contexts for one value may overlap, and the
        workers drop it when the last one ends.
        """

    @abstractmethod
    def send_again(self, value: Any) -> None:
        """Have the workers drop their copies of a broadcast value, so that later tasks get new ones."""

    @abstractmethod
    def stop(self) -> None:
        """Make every stream, in any thread, fail at its next step."""

    def has_room(self) -> bool:
        """Whether a stream in another thread would get a task started now."""
        return False

    def on_each_host(self, check: Callable[[RunOnHosts], None]) -> None:  # noqa: B027
        """Have `check` called for the machines whose workers have passed no check, now and as more come.

        It is called only while this executor, or one made from it, has tasks running.
        """

    def release_gpus(self) -> None:  # noqa: B027
        """Say that no model task is coming soon."""

    def with_rank(self, rank: int) -> Self:
        """An executor on the same workers, whose streams get only the room that those of a lower rank leave."""
        other = copy.copy(self)
        other._rank = rank
        return other

    def reporting_to(self, on_note: Callable[[str], None]) -> Self:
        """An executor on the same workers, which tells `on_note` what it is doing or waiting for."""
        other = copy.copy(self)
        other._on_note = on_note
        return other

    def note(self, text: str) -> None:
        """Tell the user what is going on, if anyone listens."""
        if self._on_note is not None:
            self._on_note(text)

    def call(self, function: Callable[..., T], *args: Any, gpu: bool = False) -> T:
        """The result of one task."""
        return self.map(function, [args], gpu)[0]

    def map(
        self, function: Callable[..., T], calls: Iterable[tuple[Any, ...]], gpu: bool = False, doing: str = ""
    ) -> list[T]:
        """The results of independent calls, in order. `doing` tells the user what they are for."""
        tasks = [Task(function, args) for args in calls]
        waiting = iter(tasks)
        results: dict[int, T] = {}
        for task, result in self.stream(lambda: next(waiting, None), gpu):
            results[id(task)] = result
            if doing:
                self.note(f"{doing}, {len(results):,} of {len(tasks):,} parts")
        return [results[id(task)] for task in tasks]
