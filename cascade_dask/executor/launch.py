"""Opens an executor: on the user's cluster, or on a local one that is sized for the work."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from cascade_dask import forks, validation
from cascade_dask.errors import ClusterError, InputError, wrap_errors
from cascade_dask.executor import devices
from cascade_dask.executor.base import Executor, Packing
from cascade_dask.executor.clusters import start_cluster
from cascade_dask.executor.local import local_cluster
from cascade_dask.executor.options import ExecutorOptions, Workload
from cascade_dask.executor.serial import SerialExecutor
from cascade_dask.executor.workers import Local, Remote, Workforce

_VOXELS_PER_WORKER = 2**22
_BYTES_PER_WORKER = 2**30
_MAX_WORKERS = 1024


@contextmanager
def open_executor(options: ExecutorOptions, workload: Workload) -> Iterator[Executor]:
    """An executor for `workload`. A cluster that this starts ends with the context."""
    forks.require_threads()
    if options.workers == 0:
        yield SerialExecutor(options.device)
        return
    client, cluster = options.client, options.cluster
    with ExitStack() as stack:
        workforce: Workforce
        if client is None and cluster is None:
            client, local = stack.enter_context(local_cluster(*_local_size(options, workload)))
            workforce = Local(local)
        else:
            from distributed import Client
            from distributed.utils import silence_logging_cmgr

            if not isinstance(client, Client):
                # A lost scheduler is told in one message; Dask would add its tracebacks.
                stack.enter_context(silence_logging_cmgr(logging.CRITICAL))
            fleet = (
                None
                if cluster is None
                else stack.enter_context(start_cluster(cluster, workload.wants_gpus(options.device)))
            )
            client = client if fleet is None else fleet.client
            if not isinstance(client, Client):
                with wrap_errors(f"the scheduler {client} cannot be reached"):
                    client = stack.enter_context(Client(client, set_as_default=False))
            with wrap_errors("the cluster failed", ClusterError):
                workforce = Remote(client, workload, options.device, fleet)
        from cascade_dask.executor.dask_executor import DaskExecutor

        executor = DaskExecutor(client, workforce, options.device, workload.keeps_gpus)
        if workforce.places:
            stack.enter_context(executor.broadcast(workforce.places, Packing()))
        yield executor


def _local_size(options: ExecutorOptions, workload: Workload) -> tuple[int, int, list[str], list[str]]:
    import psutil
    from dask.system import CPU_COUNT

    models, workers = workload.has_gpu_tasks, options.workers
    gpus = devices.visible_gpus() if workload.wants_gpus(options.device) else []
    if models and options.device == "cuda" and not gpus:
        raise InputError('device is "cuda", but this machine shows no GPU. Use "auto" or "cpu".')
    if workers is None:
        # Starting a worker costs about as much as a cheap filter on a few million voxels.
        useful = max(workload.voxels // _VOXELS_PER_WORKER, 2) * (16 if models else 1)
        room = psutil.virtual_memory().available // (_BYTES_PER_WORKER * (2 if models else 1))
        workers = max(min(CPU_COUNT, useful, room), len(gpus), 1)
    imports = ["distributed", *workload.modules]
    if workload.needs_torch:
        imports.append("torch")
    return validation.whole("workers", workers, 1, _MAX_WORKERS), CPU_COUNT, gpus, imports
