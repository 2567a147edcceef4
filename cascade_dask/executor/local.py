"""A Dask cluster on this machine's loopback.

Workers are plain subprocesses. Those of `multiprocessing` would import the user's script again, which breaks
one without a `__main__` guard.
"""

from __future__ import annotations

import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cascade_dask.errors import ClusterError
from cascade_dask.executor import logs
from cascade_dask.executor.allocator import ALLOCATOR
from cascade_dask.executor.transfers import TRANSFERS
from cascade_dask.executor.workers import Workers

if TYPE_CHECKING:
    from distributed import Client

logger = logging.getLogger(__name__)

_SCHEDULER_OPTIONS = {
    "host": "127.0.0.1",
    "dashboard": False,
    "dashboard_address": "127.0.0.1:0",
    # A worker that is alive is seen through its socket; a slow detector holding the GIL is no reason to drop it.
    # None would mean Dask's default.
    "worker_ttl": "3650 days",
}
_WORKER_SETTINGS = {
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__WORKER__HTTP__ROUTES": "[]",
    "DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False",
}
_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")
_DEATHS_PER_WORKER = 8
"""Twice the four workers that one task may kill before Dask gives it up."""


@dataclass
class _WorkerProcess:
    """One worker's process, which can be started again. `args` are those of the program in `local_worker`."""

    environment: dict[str, str]
    resources: dict[str, int]
    args: Sequence[str]

    def start(self) -> None:
        command = [sys.executable, "-P", "-m", "cascade_dask.executor.local_worker", *self.args]
        # What a detector prints must not mix with results on standard output. Ctrl-C is for the driver alone.
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=2, env=self.environment, start_new_session=True, bufsize=0
        )
        logger.info("started a worker%s as process %d", " with a GPU" if self.resources else "", self.process.pid)

    def connect(self, scheduler: str, scratch: str) -> None:
        assert self.process.stdin is not None
        settings = {"scheduler": scheduler, "resources": self.resources, "scratch": scratch}
        with suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(settings).encode() + b"\n")

    def stop(self) -> None:
        self.process.kill()
        self.process.communicate()


class LocalWorkers(Workers):
    """Worker processes on this machine, which are replaced when they die."""

    shared_folder: str

    def __init__(self, processes: list[_WorkerProcess], scheduler: str, scratch: str) -> None:
        self.shared_folder = scratch
        self._processes = processes
        self._scheduler = scheduler
        self._gpus = sum(1 for worker in processes if worker.resources)
        self.has_gpu_slots = self._gpus > 0
        self._deaths_in_a_row = 0

    def slots(self, gpu: bool) -> int:
        return self._gpus if gpu and self.has_gpu_slots else len(self._processes)

    def assign(self, gpu: bool) -> dict[str, Any]:
        return {"resources": {"GPU": 1}} if gpu and self.has_gpu_slots else {}

    def poll(self, needs_gpus: bool) -> None:
        for worker in self._processes:
            status = worker.process.poll()
            if status is None:
                continue
            self._deaths_in_a_row += 1
            self.last_exit = f"by signal {-status}" if status < 0 else f"with status {status}"
            if self._deaths_in_a_row > _DEATHS_PER_WORKER * len(self._processes):
                raise ClusterError(f"the local workers keep ending, the last {self.last_exit}")
            logger.info("the worker in process %d ended %s, and is replaced", worker.process.pid, self.last_exit)
            worker.stop()
            worker.start()
            worker.connect(self._scheduler, self.shared_folder)

    def task_ended(self) -> None:
        self._deaths_in_a_row = 0


@contextmanager
def local_cluster(
    count: int, cores: int, gpus: Sequence[str], modules: Sequence[str], needs_torch: bool
) -> Iterator[tuple[Client, LocalWorkers]]:
    """`count` workers that share `cores`, of which the first each hold one of `gpus`. They import `modules` at once."""
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="cascade-dask-", ignore_cleanup_errors=True))
        processes = _worker_processes(count, cores, gpus, modules, needs_torch)
        running = stack.enter_context(ExitStack())
        for worker in processes:
            worker.start()
            running.callback(worker.stop)

        # Imported only now, while the workers start.
        from distributed import Client, SpecCluster

        from cascade_dask.executor.scheduler import InProcessScheduler

        stack.enter_context(logs.quiet_dask())
        options = {**_SCHEDULER_OPTIONS, "local_directory": scratch}
        cluster = stack.enter_context(SpecCluster(scheduler={"cls": InProcessScheduler, "options": options}))
        client = stack.enter_context(Client(cluster, set_as_default=False))
        stack.callback(running.close)  # Before the scheduler closes, which would wait for them.
        for worker in processes:
            worker.connect(cluster.scheduler_address, scratch)
        yield client, LocalWorkers(processes, cluster.scheduler_address, scratch)


def _worker_processes(
    count: int, cores: int, gpus: Sequence[str], modules: Sequence[str], needs_torch: bool
) -> list[_WorkerProcess]:
    threads = dict.fromkeys(_THREAD_LIMITS, str(max(cores // count, 1)))
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    environment = {**ALLOCATOR, **TRANSFERS, **threads, **os.environ, **_WORKER_SETTINGS, "PYTHONPATH": path}
    args = ["distributed", *modules]
    if logs.is_verbose():
        args.insert(0, "--verbose")
    else:
        environment["DASK_LOGGING__DISTRIBUTED"] = "critical"
    model_args = [*args, "torch"] if needs_torch else args
    if not gpus:
        return [_WorkerProcess(environment, {}, model_args) for _ in range(count)]
    with_gpu = [_WorkerProcess(environment | {"CUDA_VISIBLE_DEVICES": gpu}, {"GPU": 1}, model_args) for gpu in gpus]
    without = [_WorkerProcess(environment | {"CUDA_VISIBLE_DEVICES": ""}, {}, args) for _ in range(count - len(gpus))]
    return [*with_gpu[:count], *without]
