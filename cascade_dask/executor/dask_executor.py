"""Runs tasks on a Dask client, a bounded number at a time."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import pickle
import queue
import tempfile
import threading
import time
import uuid
from asyncio import CancelledError
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, TypeVar

import dask
from distributed import Client, Future, KilledWorker
from distributed.comm.core import CommClosedError

from cascade_dask.cascade import Cascade
from cascade_dask.detectors import Detector, Mask
from cascade_dask.engine.session import Session, Task
from cascade_dask.engine.stages import ResolvedStage
from cascade_dask.errors import CascadeError, ClusterError, RunError, cause, wrap_errors
from cascade_dask.executor.broadcast import pack
from cascade_dask.executor.remote import execute
from cascade_dask.executor.worker_checks import check_reach
from cascade_dask.executor.workers import Local, Workforce
from cascade_dask.geometry import Box, map_box
from cascade_dask.image import Image
from cascade_dask.image.formats import on_disk
from cascade_dask.image.formats.arrays import IN_MEMORY
from cascade_dask.image.scratch.levels import scratch_limit
from cascade_dask.storage.folder import Folder

T = TypeVar("T")

_LOOK_S = 0.5
_TASKS_PER_SLOT = 2


class _Sent(NamedTuple):
    """A value that the workers hold under `name`. Closing `files` deletes what this process wrote for them."""

    value: Any
    name: str
    files: ExitStack


def _outlives_image(value: Any) -> bool:
    """A model is loaded once for a whole cohort. A mask may be as large as its image, and goes with it."""
    return isinstance(value, Detector) and not isinstance(value, Mask)


class Pool:
    """A context manager whose tasks get its `session`. Those marked `gpu` go to workers that have one.

    While it `keeps_gpus`, they are given back only after lying idle. Each machine may keep `scratch_bytes` of an
    image's decoded chunks on its disk.
    """

    def __init__(self, client: Client, session: Session, workforce: Workforce) -> None:
        self.client, self._session, self.workforce = client, session, workforce
        self.name = f"cascade-{uuid.uuid4().hex}"
        self.on_note: Callable[[str], None] = lambda _: None
        self.keeps_gpus = False
        self.scratch_bytes = scratch_limit()
        self._parcels: dict[int, _Sent] = {}
        self._numbers = itertools.count()
        self._looked = self._served = time.monotonic()
        self._root, self._lock, self._stopped = self, threading.RLock(), threading.Event()

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        if self._root is not self or not isinstance(self.workforce, Local):
            self._recall(list(self._parcels))
        # Local workers end with the pool, so they need not be told.
        for sent in self._parcels.values():
            sent.files.close()

    def branch(self) -> Pool:
        """A pool on the same workers, for another thread and image. Detectors are sent once for all branches."""
        branch = copy.copy(self)
        branch._parcels = {}
        return branch

    def stop(self) -> None:
        """Make every branch fail at its next step."""
        self._stopped.set()

    @property
    def session(self) -> Session:
        return self._session

    @property
    def gpus_on_request(self) -> bool:
        return self.workforce.gpus_on_request

    def use(self, image: Image, cascade: Cascade) -> None:
        """Turn to another image or cascade. Detectors stay loaded on the workers."""
        if image is not self._session.image:
            self.reopen()
        if image is not self._session.image or cascade is not self._session.cascade:
            self._session = dataclasses.replace(self._session, image=image, cascade=cascade)

    def reopen(self) -> None:
        """Have the workers drop the image and all that they have kept of it, so that later tasks read it anew."""
        self._recall([key for key, sent in self._parcels.items() if not _outlives_image(sent.value)])

    def require_reach(self, folder: Folder, first: ResolvedStage, region: Box | None) -> None:
        """Every machine must be able to use `folder`, and to read a voxel that the `first` stage will."""
        image = self.session.image
        source = None if IN_MEMORY in image.location else self.session.source(first)
        corner = map_box(region or Box.of(image.levels[0].shape), image.levels[0], first.level).lo
        voxel = Box(corner, tuple(n + 1 for n in corner))
        with self._lock:
            self.workforce.on_each_host(lambda workers: check_reach(self.client, workers, folder, source, voxel))

    def release_gpus(self) -> None:
        """Say that no model task is coming soon."""
        if not self.keeps_gpus:
            self.workforce.release_gpus()

    def slots(self, gpu: bool = False) -> int:
        """How many tasks can run at once."""
        return self.workforce.slots(gpu and self.session.device != "cpu")

    def call(self, function: Callable[..., T], *args: Any, gpu: bool = False) -> T:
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
                self.on_note(f"{doing}, {len(results):,} of {len(tasks):,} parts")
        return [results[id(task)] for task in tasks]

    def stream(self, take: Callable[[], Task | None], gpu: bool = False) -> Iterator[tuple[Task, Any]]:
        """Tasks and their results as they finish. It ends when none is running and `take` has none."""
        gpu = gpu and self.session.device != "cpu"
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

    def _share(self, value: Any) -> str:
        """The name under which the workers hold `value`, which is sent on first use."""
        if _outlives_image(value):
            with self._lock:
                return self._root._sent(value)
        return self._sent(value)

    def _sent(self, value: Any) -> str:
        if id(value) in self._parcels:
            return self._parcels[id(value)].name
        workforce, sent = self.workforce, value
        with ExitStack() as files:
            if isinstance(value, Session):
                sent = dataclasses.replace(value, places=workforce.places)
            elif isinstance(value, Image) and isinstance(workforce, Local):
                # Workers map an array in memory from one file, rather than each holding a copy.
                folder = tempfile.TemporaryDirectory(dir=workforce.local.scratch, ignore_cleanup_errors=True)
                sent = on_disk(value, files.enter_context(folder))
            name = f"{self.name}-{next(self._numbers)}"
            parcel = pack(name, sent, self._share, not isinstance(workforce, Local), self.scratch_bytes)
            # A worker that dies just now cannot take it, and the scheduler gives it to the one that comes instead.
            with wrap_errors("the workers cannot start the run", ClusterError), suppress(OSError):
                self.client.register_plugin(parcel)
            self._parcels[id(value)] = _Sent(value, name, files.pop_all())
        return name

    def _recall(self, keys: list[int]) -> None:
        for key in keys:
            sent = self._parcels.pop(key)
            if self.client.status == "running":
                with suppress(Exception):
                    self.client.unregister_worker_plugin(sent.name)
            sent.files.close()

    def _submit(self, task: Task, gpu: bool) -> Future[bytes]:
        key = f"{task.function.__name__}-{self.name[-12:]}{next(self._numbers):08x}"
        session, call = self._share(self.session), pickle.dumps((task.function, task.args), protocol=5)
        with self._lock:
            where = self.workforce.assign(gpu)
        with wrap_errors("the scheduler cannot be reached", ClusterError):
            future: Future[bytes] = self.client.submit(execute, session, call, key=key, **where)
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
        self.on_note(f"waiting for {wanted}")
        patience = dask.config.get("cascade-dask.worker-wait", self.workforce.patience)
        if self._looked - self._served > dask.utils.parse_timedelta(patience):
            raise ClusterError(
                f"the cluster has lacked {wanted} for {patience}. Start one and resume, or raise Dask's "
                "setting cascade-dask.worker-wait."
            )
