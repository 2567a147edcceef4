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
from typing import TYPE_CHECKING

from cascade_dask.errors import ClusterError
from cascade_dask.executor.allocator import ALLOCATOR

if TYPE_CHECKING:
    from distributed import Client

_SETTINGS = {
    "distributed.admin.event-loop": "asyncio",
    "distributed.admin.tick.limit": "1h",
    "distributed.scheduler.dashboard.status.task-stream-length": 0,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    # A worker that is alive is seen through its socket; a slow detector holding the GIL is no reason to drop it.
    "distributed.scheduler.worker-ttl": None,
}
_WORKER_SETTINGS = {
    "DASK_LOGGING__DISTRIBUTED": "critical",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__WORKER__HTTP__ROUTES": "[]",
    "DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False",
}
_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")
_DEATHS_PER_WORKER = 8


@dataclass
class _Worker:
    environment: dict[str, str]
    resources: dict[str, int]
    imports: Sequence[str]

    def start(self) -> None:
        command = [sys.executable, "-P", "-m", "cascade_dask.executor.local_worker", *self.imports]
        # What a detector prints must not mix with results on standard output. Ctrl-C is for the driver alone.
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=2, env=self.environment, start_new_session=True, bufsize=0
        )

    def connect(self, scheduler: str, scratch: str) -> None:
        assert self.process.stdin is not None
        settings = {"scheduler": scheduler, "resources": self.resources, "scratch": scratch}
        with suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(settings).encode() + b"\n")

    def stop(self) -> None:
        self.process.kill()
        self.process.communicate()


class LocalWorkers:
    """`count` workers, of which the first each hold one of `gpus`. They import `imports` as they start."""

    def __init__(self, count: int, cores: int, gpus: Sequence[str], imports: Sequence[str], scratch: str) -> None:
        self.scratch, self.scheduler = scratch, ""
        self.deaths, self.last_exit = 0, ""
        threads = dict.fromkeys(_THREAD_LIMITS, str(max(cores // count, 1)))
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        shared = {**ALLOCATOR, **threads, **os.environ, **_WORKER_SETTINGS, "PYTHONPATH": path}
        self.workers = []
        for index in range(count):
            gpu = gpus[index : index + 1]
            environment = shared | ({"CUDA_VISIBLE_DEVICES": "".join(gpu)} if gpus else {})
            wanted = [name for name in imports if name != "torch" or gpu or not gpus]
            self.workers.append(_Worker(environment, {"GPU": 1} if gpu else {}, wanted))

    def replace_dead(self) -> None:
        """`deaths` counts since the pool last saw a task finish."""
        for worker in self.workers:
            if (status := worker.process.poll()) is not None:
                self.deaths += 1
                self.last_exit = f"by signal {-status}" if status < 0 else f"with status {status}"
                if self.deaths > _DEATHS_PER_WORKER * len(self.workers):
                    raise ClusterError(f"the local workers keep ending, the last {self.last_exit}")
                worker.stop()
                worker.start()
                worker.connect(self.scheduler, self.scratch)


@contextmanager
def local_cluster(
    count: int, cores: int, gpus: Sequence[str], imports: Sequence[str]
) -> Iterator[tuple[Client, LocalWorkers]]:
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="cascade-dask-", ignore_cleanup_errors=True))
        local = LocalWorkers(count, cores, gpus, imports, scratch)
        workers = stack.enter_context(ExitStack())
        for worker in local.workers:
            worker.start()
            workers.callback(worker.stop)

        # Imported only now, while the workers start.
        import dask
        from distributed import Client, LocalCluster
        from distributed.utils import silence_logging_cmgr

        stack.enter_context(dask.config.set(_SETTINGS))
        # The cluster's own silence ends a moment before it does, which can let a closed socket's traceback out.
        stack.enter_context(silence_logging_cmgr(logging.CRITICAL))
        cluster = LocalCluster(
            n_workers=0,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            silence_logs=logging.CRITICAL,
            scheduler_kwargs={"dashboard": False},
        )
        stack.enter_context(cluster)
        client = stack.enter_context(Client(cluster, set_as_default=False))
        stack.callback(workers.close)
        local.scheduler = cluster.scheduler_address
        for worker in local.workers:
            worker.connect(local.scheduler, scratch)
        yield client, local
