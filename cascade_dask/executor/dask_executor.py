"""Runs tasks on a Dask client, a bounded number at a time."""

from __future__ import annotations

import functools
import pickle
import queue
import threading
import time
import uuid
from asyncio import CancelledError
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import dask
from distributed import Client, Future, KilledWorker
from distributed.comm.core import CommClosedError

from cascade_dask.errors import CascadeError, ClusterError, RunError, cause, wrap_errors
from cascade_dask.executor.base import Executor, Packing, RunOnHosts, Task
from cascade_dask.executor.broadcast import Broadcasts
from cascade_dask.executor.remote import execute
from cascade_dask.executor.worker_checks import run_on
from cascade_dask.executor.workers import Local, Workforce

_LOOK_S = 0.5
_TASKS_PER_SLOT = 2


class DaskExecutor(Executor):
    """Runs tasks on a Dask client. If it `keeps_gpus`, they are given back only after lying idle."""

    def __init__(self, client: Client, workforce: Workforce, device: str, keeps_gpus: bool) -> None:
        self.client = client
        self.workforce = workforce
        self.device = device
        self.keeps_gpus = keeps_gpus
        self.gpus_on_request = workforce.gpus_on_request
        shared_folder = workforce.local.scratch if isinstance(workforce, Local) else None
        self._broadcasts = Broadcasts(client, shared_folder, end_soon=shared_folder is not None and not keeps_gpus)
        self._looked = self._served = time.monotonic()
        self._lock = threading.RLock()
        self._stopped = threading.Event()

    def stop(self) -> None:
        self._stopped.set()

    def broadcast(self, value: Any, packing: Packing) -> AbstractContextManager[None]:
        return self._broadcasts.holding(value, packing)

    def send_again(self, value: Any) -> None:
        self._broadcasts.withdraw(value)

    def on_each_host(self, check: Callable[[RunOnHosts], None]) -> None:
        with self._lock:
            self.workforce.on_each_host(lambda workers: check(functools.partial(run_on, self.client, workers)))

    def release_gpus(self) -> None:
        if not self.keeps_gpus:
            self.workforce.release_gpus()

    def slots(self, gpu: bool = False) -> int:
        return self.workforce.slots(gpu and self.device != "cpu")

    def stream(self, take: Callable[[], Task | None], gpu: bool = False) -> Iterator[tuple[Task, Any]]:
        gpu = gpu and self.device != "cpu"
        running: dict[Future[bytes], Task] = {}
        ended: queue.SimpleQueue[Future[bytes]] = queue.SimpleQueue()
        self._served = time.monotonic()
        try:
            while True:
                if self._stopped.is_set():
                    raise ClusterError("it was stopped")
                room = _TASKS_PER_SLOT * max(self.slots(gpu), 1)
                while len(running) < room and (task := take()) is not None:
                    future = self._submit(task, gpu)
                    running[future] = task
                    future.add_done_callback(ended.put)
                if not running:
                    return
                done = self._wait(ended, gpu)
                for future, result in zip(done, self._gather(done, running, gpu), strict=True):
                    future.release()
                    yield running.pop(future), result
        finally:
            for future in running:
                future.release()

    def _submit(self, task: Task, gpu: bool) -> Future[bytes]:
        key = f"{task.function.__name__}-{uuid.uuid4().hex}"
        call = self._broadcasts.dumps((task.function, task.args, self.device, self.workforce.places))
        with self._lock:
            where = self.workforce.assign(gpu)
        with wrap_errors("the scheduler cannot be reached", ClusterError):
            future: Future[bytes] = self.client.submit(execute, call, key=key, **where)
        return future

    def _wait(self, ended: queue.SimpleQueue[Future[bytes]], gpu: bool) -> list[Future[bytes]]:
        """The tasks that have ended; none if it is time to see whether more workers have come."""
        if time.monotonic() - self._looked > _LOOK_S:
            self._look(gpu)
        try:
            return [ended.get(timeout=_LOOK_S), *(ended.get() for _ in range(ended.qsize()))]
        except queue.Empty:
            return []

    def _fetch(self, done: list[Future[bytes]], gpu: bool) -> list[bytes] | BaseException:
        """Results that died with their worker are computed again, so workers must go on being replaced meanwhile."""
        answer: queue.SimpleQueue[list[bytes] | BaseException] = queue.SimpleQueue()

        def fetch() -> None:
            try:
                answer.put(self.client.gather(done))
            except BaseException as error:
                answer.put(error)

        threading.Thread(target=fetch, daemon=True).start()
        while True:
            try:
                return answer.get(timeout=_LOOK_S)
            except queue.Empty:
                self._look(gpu)

    def _gather(self, done: list[Future[bytes]], tasks: dict[Future[bytes], Task], gpu: bool) -> list[Any]:
        if not done:
            return []
        fetched = self._fetch(done, gpu)
        try:
            if isinstance(fetched, BaseException):
                raise fetched
            results = [pickle.loads(content) for content in fetched]
        except KilledWorker as error:
            task = next((task for future, task in tasks.items() if future.key == error.task), tasks[done[0]])
            with self._lock:
                self.workforce.look(False)
            about = task.about() if task.about else f"in the step {task.function.__name__!r}"
            how = f", the last {self.workforce.last_exit}" if self.workforce.last_exit else ""
            self.workforce.finished()
            raise RunError(
                f"{error.allowed_failures + 1} workers were killed {about}{how}. "
                "The detector crashes its process, or the workers run out of memory."
            ) from None
        except (Exception, CancelledError) as error:
            # A broken connection can show here before the client has changed its status.
            is_lost = self.client.status != "running" or isinstance(error, CommClosedError)
            lost = "the connection to the scheduler is lost" if is_lost else cause(error)
            raise ClusterError(f"the cluster failed: {lost}") from None
        for result in results:
            self.workforce.finished()
            if isinstance(result, CascadeError):
                raise result
        return results

    def _look(self, gpu: bool) -> None:
        """Dask itself would wait for ever for a worker that does not come."""
        with self._lock, wrap_errors("the cluster failed", ClusterError):
            self.workforce.look(gpu)
        self._looked = time.monotonic()
        if self.slots(gpu):
            self._served = self._looked
            return
        wanted = "a worker with a GPU" if gpu and self.slots() else "a worker"
        self.note(f"waiting for {wanted}")
        patience = dask.config.get("cascade-dask.worker-wait", self.workforce.patience)
        if self._looked - self._served > dask.utils.parse_timedelta(patience):
            raise ClusterError(
                f"the cluster has lacked {wanted} for {patience}. Start one and resume, or raise Dask's "
                "setting cascade-dask.worker-wait."
            )
