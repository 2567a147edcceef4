"""A pool on the user's cluster, or on a local one that is sized for the job."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from cascade_dask import forks, validation
from cascade_dask.engine.session import Session
from cascade_dask.errors import ClusterError, InputError, wrap_errors
from cascade_dask.executor import devices
from cascade_dask.executor.clusters import start_cluster
from cascade_dask.executor.local import local_cluster
from cascade_dask.executor.workers import Local, Remote, Workforce

if TYPE_CHECKING:
    from cascade_dask.executor.dask_executor import Pool

_VOXELS_PER_WORKER = 2**22
_BYTES_PER_WORKER = 2**30
_MAX_WORKERS = 1024


@contextmanager
def open_pool(
    session: Session, client: Any, workers: int | None, cluster: Any = None, images: int = 1
) -> Iterator[Pool]:
    """`client` is a Dask client, a cluster or a scheduler's address, and `cluster` a cluster file.

    With neither, a local cluster is sized for as many `images` like the session's.
    """
    forks.require_threads()
    if sum(option is not None for option in (client, workers, cluster)) > 1:
        raise InputError("give only one of workers, a client (--scheduler) and a cluster file")
    with ExitStack() as stack:
        workforce: Workforce
        if client is None and cluster is None:
            client, local = stack.enter_context(local_cluster(*_local_size(session, workers, images)))
            workforce = Local(local)
        else:
            from distributed import Client
            from distributed.utils import silence_logging_cmgr

            if not isinstance(client, Client):
                # A lost scheduler is told in one message; Dask would add its tracebacks.
                stack.enter_context(silence_logging_cmgr(logging.CRITICAL))
            fleet = None if cluster is None else stack.enter_context(start_cluster(cluster, session.wants_gpus))
            client = client if fleet is None else fleet.client
            if not isinstance(client, Client):
                with wrap_errors(f"the scheduler {client} cannot be reached"):
                    client = stack.enter_context(Client(client, set_as_default=False))
            with wrap_errors("the cluster failed", ClusterError):
                workforce = Remote(client, session, fleet)
        from cascade_dask.executor.dask_executor import Pool

        yield stack.enter_context(Pool(client, session, workforce))


def _local_size(session: Session, workers: int | None, images: int) -> tuple[int, int, list[str], list[str]]:
    import psutil
    from dask.system import CPU_COUNT

    models = session.has_models
    gpus = devices.visible_gpus() if session.wants_gpus else []
    if models and session.device == "cuda" and not gpus:
        raise InputError('device is "cuda", but this machine shows no GPU. Use "auto" or "cpu".')
    if workers is None:
        voxels = images * math.prod(session.image.levels[0].shape)
        # Starting a worker costs about as much as a cheap filter on a few million voxels.
        useful = max(voxels // _VOXELS_PER_WORKER, 2) * (16 if models else 1)
        room = psutil.virtual_memory().available // (_BYTES_PER_WORKER * (2 if models else 1))
        workers = max(min(CPU_COUNT, useful, room), len(gpus), 1)
    imports = ["distributed", "cascade_dask.engine.scan_task"]
    imports += ["torch"] * session.needs_torch
    return validation.whole("workers", workers, 1, _MAX_WORKERS), CPU_COUNT, gpus, imports
