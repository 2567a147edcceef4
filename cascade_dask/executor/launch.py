"""Opens an executor: on the user's cluster, on a local one that is sized for the work, or in this process."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from cascade_dask import forks
from cascade_dask.errors import ClusterError, InputError, wrap_errors
from cascade_dask.executor import devices, logs
from cascade_dask.executor.base import Executor, Packing
from cascade_dask.executor.clusters import start_cluster
from cascade_dask.executor.local import local_cluster
from cascade_dask.executor.options import ExecutorOptions, Workload
from cascade_dask.executor.serial import SerialExecutor
from cascade_dask.executor.workers import RemoteWorkers, Workers

if TYPE_CHECKING:
    from distributed import Client

logger = logging.getLogger(__name__)

_VOXELS_PER_WORKER = 2**22
"""Starting a worker costs about as much as a cheap filter on so many voxels."""
_FEWEST_WORKERS = 2
_MODEL_COST = 16
"""A network takes at least so many times as long as a cheap filter."""
_BYTES_PER_WORKER = 2**30
_BYTES_PER_MODEL_WORKER = 2**31


@contextmanager
def open_executor(options: ExecutorOptions, workload: Workload) -> Iterator[Executor]:
    """An executor for `workload`. A cluster that this starts ends with the context."""
    forks.require_threads()
    with ExitStack() as stack:
        if options.client is not None or options.cluster is not None:
            client, workers = stack.enter_context(_remote_cluster(options, workload))
        else:
            gpus = _local_gpus(options.device, workload)
            count = _useful_workers(workload, len(gpus)) if options.workers is None else options.workers
            if not count:
                logger.info("the tasks run in this process")
                yield SerialExecutor(options.device)
                return
            client, workers = stack.enter_context(
                local_cluster(count, _cores(), gpus, workload.modules, workload.needs_torch)
            )
        # Imported only now, since it loads Dask.
        from cascade_dask.executor.dask_executor import DaskExecutor

        executor = DaskExecutor(client, workers, options.device, workload.keeps_gpus)
        if workers.gpu_ranks.by_address:
            stack.enter_context(executor.broadcast(workers.gpu_ranks, Packing()))
        yield executor


@contextmanager
def _remote_cluster(options: ExecutorOptions, workload: Workload) -> Iterator[tuple[Client, Workers]]:
    """The user's client, or a new one: for a scheduler's address, or for the cluster that a file describes."""
    from distributed import Client

    wants_gpus = workload.wants_gpus(options.device)
    with ExitStack() as stack:
        client = options.client
        cluster = None
        if not isinstance(client, Client):
            stack.enter_context(logs.quiet_dask())
        if options.cluster is not None:
            cluster = stack.enter_context(start_cluster(options.cluster, wants_gpus))
            client = cluster.client
        elif not isinstance(client, Client):
            with wrap_errors(f"the scheduler {client} cannot be reached"):
                client = stack.enter_context(Client(client, set_as_default=False))
        workers = RemoteWorkers(client, cluster, workload.needs_torch)
        with wrap_errors("the cluster failed", ClusterError):
            workers.start()
            if wants_gpus:
                workers.find_gpus(options.device)
        yield client, workers


def _local_gpus(device: str, workload: Workload) -> list[str]:
    """This machine's GPUs, if the work has a use for them."""
    if not workload.wants_gpus(device):
        return []
    gpus = devices.visible_gpus()
    if device == "cuda" and not gpus:
        raise InputError('device is "cuda", but this machine shows no GPU. Use "auto" or "cpu".')
    return gpus


def _useful_workers(workload: Workload, gpus: int) -> int:
    """How many local workers to start unasked. None, for light work that ends sooner than they would repay."""
    if workload.is_light and workload.voxels <= _FEWEST_WORKERS * _VOXELS_PER_WORKER:
        return 0
    import psutil

    useful = max(workload.voxels // _VOXELS_PER_WORKER, _FEWEST_WORKERS)
    bytes_each = _BYTES_PER_WORKER
    if workload.has_gpu_tasks:
        useful *= _MODEL_COST
        bytes_each = _BYTES_PER_MODEL_WORKER
    fitting = psutil.virtual_memory().available // bytes_each
    return max(min(_cores(), useful, fitting), gpus, 1)


def _cores() -> int:
    """The cores that this process may use, which a container or a batch job may limit."""
    from dask.system import CPU_COUNT

    return int(CPU_COUNT)
