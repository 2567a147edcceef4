"""Runs tasks on a Dask client, a bounded number at a time."""

from __future__ import annotations

import functools
import io
import itertools
import pickle
import queue
import threading
import time
import uuid
from asyncio import CancelledError
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

import cloudpickle
import dask
from distributed import Client, Future, KilledWorker
from distributed.comm.core import CommClosedError

from cascade_dask.errors import CascadeError, ClusterError, RunError, cause, wrap_errors
from cascade_dask.executor.base import Executor, Packing, RunOnHosts, Task
from cascade_dask.executor.broadcast import NOT_SENT, Broadcasts
from cascade_dask.executor.on_worker import BroadcastPlugin, broadcast_value, execute
from cascade_dask.executor.window import Place, Window
from cascade_dask.executor.worker_checks import run_on
from cascade_dask.executor.workers import Workers

_POLL_S = 0.5
_TASKS_PER_SLOT = 2
"""One runs, and the next waits on its worker, so that no slot is idle while a result travels."""

_Inbox = queue.SimpleQueue[tuple[Future[bytes], bytes | BaseException] | None]
"""A stream's ended tasks with their outcomes. None only wakes it."""


class _Shared:
    """What an executor has in common with those made from it. `lock` guards the calls that change its workers."""

    def __init__(self, workers: Workers) -> None:
        self.lock = threading.RLock()
        self.stopped = threading.Event()
        self.polled_at = time.monotonic()
        self.checked_hosts: set[str] = set()
        self.window = Window(lambda: _TASKS_PER_SLOT * max(workers.slots(False), 1))
        self.gpu_window = Window(lambda: _TASKS_PER_SLOT * max(workers.slots(True), 1))
        self.name = uuid.uuid4().hex[:20]
        self.numbers = itertools.count()

    def new_name(self, prefix: str) -> str:
        """A name that no other task or plugin on the scheduler has."""
        return f"{prefix}-{self.name}{next(self.numbers):012x}"


class DaskExecutor(Executor):
    """Runs tasks on a Dask client. If it `keeps_gpus`, they are given back only after lying idle."""

    def __init__(self, client: Client, workers: Workers, device: str, keeps_gpus: bool) -> None:
        self.client = client
        self.workers = workers
        self.device = device
        self.keeps_gpus = keeps_gpus
        self.gpus_on_request = workers.gpus_on_request
        self._shared = _Shared(workers)
        self._broadcasts = Broadcasts(self._send)
        self._host_check: Callable[[RunOnHosts], None] | None = None

    def slots(self, gpu: bool = False) -> int:
        return self.workers.slots(gpu and self.device != "cpu")

    def has_room(self) -> bool:
        return self._shared.window.has_room() and self._shared.gpu_window.has_room()

    def stop(self) -> None:
        self._shared.stopped.set()

    def broadcast(self, value: Any, packing: Packing) -> AbstractContextManager[None]:
        return self._broadcasts.holding(value, packing)

    def send_again(self, value: Any) -> None:
        self._broadcasts.withdraw(value)

    def on_each_host(self, check: Callable[[RunOnHosts], None]) -> None:
        self._host_check = check
        with self._shared.lock:
            self._check_new_hosts()

    def release_gpus(self) -> None:
        if not self.keeps_gpus:
            with self._shared.lock:
                self.workers.release_gpus()

    def stream(self, take: Callable[[], Task | None], gpu: bool = False) -> Iterator[tuple[Task, Any]]:
        gpu = gpu and self.device != "cpu"
        window = self._shared.gpu_window if gpu and self.workers.has_gpu_slots else self._shared.window
        inbox = _Inbox()
        place = Place(self._rank, lambda: inbox.put(None))
        running: dict[Future[bytes], Task] = {}
        had_worker_at = time.monotonic()
        with wrap_errors("the scheduler cannot be reached", ClusterError):
            loop = self.client.loop
        assert loop is not None
        try:
            while not self._shared.stopped.is_set():
                while window.reserve(place):
                    task = take()
                    if task is None:
                        window.leave(place)
                        if not running:
                            return
                        break
                    future = self._submit(task, gpu)
                    running[future] = task
                    window.fill(place)
                    loop.add_callback(_collect, future, inbox, window)
                self._poll_if_due()
                had_worker_at = self._require_worker(gpu, had_worker_at)
                for future, outcome in _ended(inbox):
                    task = running.pop(future)
                    future.release()
                    yield task, self._result(task, outcome)
            raise ClusterError("it was stopped")
        finally:
            window.leave(place)
            for future in running:
                future.release()

    def _submit(self, task: Task, gpu: bool) -> Future[bytes]:
        call = io.BytesIO()
        _Pickler(call, self._broadcasts).dump((task.function, task.args, self.device, self.workers.gpu_ranks))
        key = self._shared.new_name(task.function.__name__)
        with self._shared.lock:
            where = self.workers.assign(gpu)
        with wrap_errors("the scheduler cannot be reached", ClusterError):
            future: Future[bytes] = self.client.submit(execute, call.getvalue(), key=key, **where)
        return future

    def _result(self, task: Task, outcome: bytes | BaseException) -> Any:
        """What `task` returned. Its error, or the cluster's, is raised."""
        if isinstance(outcome, KilledWorker):
            raise self._killed(task, outcome)
        if isinstance(outcome, BaseException):
            # A broken connection can show here before the client has changed its status.
            if self.client.status != "running" or isinstance(outcome, CommClosedError):
                raise ClusterError("the cluster failed: the connection to the scheduler is lost")
            raise ClusterError(f"the cluster failed: {cause(outcome)}")
        self.workers.task_ended()
        with wrap_errors("the cluster failed", ClusterError):
            result = pickle.loads(outcome)
        if isinstance(result, CascadeError):
            raise result
        return result

    def _killed(self, task: Task, error: KilledWorker) -> RunError:
        self._poll()  # To learn how the last worker ended.
        self.workers.task_ended()
        about = task.about() if task.about else f"in the step {task.function.__name__!r}"
        how = f", the last {self.workers.last_exit}" if self.workers.last_exit else ""
        return RunError(
            f"{error.allowed_failures + 1} workers were killed {about}{how}. "
            "The detector crashes its process, or the workers run out of memory."
        )

    def _poll_if_due(self) -> None:
        if time.monotonic() - self._shared.polled_at > _POLL_S:
            self._poll()

    def _poll(self) -> None:
        shared = self._shared
        shared.polled_at = time.monotonic()  # So that other streams do not queue up to do the same.
        with shared.lock, wrap_errors("the cluster failed", ClusterError):
            self.workers.poll(needs_gpus=not shared.gpu_window.is_empty())
            self._check_new_hosts()
        shared.polled_at = time.monotonic()

    def _check_new_hosts(self) -> None:
        checked = self._shared.checked_hosts
        new = {host: address for host, address in self.workers.hosts().items() if host not in checked}
        if new and self._host_check is not None:
            self._host_check(functools.partial(run_on, self.client, list(new.values())))
            checked.update(new)

    def _require_worker(self, gpu: bool, had_worker_at: float) -> float:
        """When there last was a worker for such a task. Dask itself would wait for ever for one that does not come."""
        now = time.monotonic()
        if self.slots(gpu):
            return now
        wanted = "a worker with a GPU" if gpu and self.slots() else "a worker"
        self.note(f"waiting for {wanted}")
        timeout = dask.config.get("cascade-dask.worker-wait", self.workers.timeout)
        if now - had_worker_at > dask.utils.parse_timedelta(timeout):
            raise ClusterError(
                f"the cluster has lacked {wanted} for {timeout}. Start one and resume, or raise Dask's "
                "setting cascade-dask.worker-wait."
            )
        return had_worker_at

    def _send(self, value: Any, packing: Packing, cleanup: ExitStack) -> str:
        """Broadcast `value`, and give the name under which the workers hold it."""
        name = self._shared.new_name("cascade")
        with wrap_errors(NOT_SENT):
            packed = packing.pack(value, self.workers.shared_folder, cleanup)
            content = cloudpickle.dumps((packing, packed), protocol=5)
        # Local workers that are about to end need not drop it, which could mean waiting for a busy detector.
        if self.workers.shared_folder is None or self.keeps_gpus:
            cleanup.callback(self._unregister, name)  # First, since the scheduler keeps it even if a worker fails.
        # A worker that dies just now cannot take it, and the scheduler gives it to the one that comes instead.
        with wrap_errors("the workers cannot start the run", ClusterError), suppress(OSError):
            self.client.register_plugin(BroadcastPlugin(name, content))
        return name

    def _unregister(self, name: str) -> None:
        if self.client.status == "running":
            with suppress(Exception):  # A cluster that has failed holds nothing.
                self.client.unregister_worker_plugin(name)


async def _collect(future: Future[bytes], inbox: _Inbox, window: Window) -> None:
    """Fetch a task's outcome, on the client's event loop. It ends early if the future is released.

    The stream does not wait here itself: a result that died with its worker is computed again, and meanwhile the
    stream must go on replacing workers.
    """
    outcome: bytes | BaseException
    try:
        outcome = await future
    except (Exception, CancelledError) as error:
        outcome = error
    window.release()
    inbox.put((future, outcome))


def _ended(inbox: _Inbox) -> list[tuple[Future[bytes], bytes | BaseException]]:
    """The tasks that have ended. There are none if the stream was only woken, or if it is time to poll."""
    try:
        messages = [inbox.get(timeout=_POLL_S)]
    except queue.Empty:
        return []
    messages += [inbox.get() for _ in range(inbox.qsize())]
    return [message for message in messages if message is not None]


class _Pickler(pickle.Pickler):
    """Pickles each broadcast value as its name."""

    def __init__(self, file: io.BytesIO, broadcasts: Broadcasts) -> None:
        super().__init__(file, protocol=5)
        self.broadcasts = broadcasts

    # Unlike `persistent_id`, this is not called for numbers, strings and tuples, which are most of a task.
    def reducer_override(self, part: Any) -> Any:
        name = self.broadcasts.stand_in(part)
        return NotImplemented if name is None else (broadcast_value, (name,))
