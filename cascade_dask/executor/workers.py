"""The workers behind a Dask executor: how many tasks they take, and which of them a task should go to."""

from __future__ import annotations

import logging
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from cascade_dask.errors import ClusterError, SetupError
from cascade_dask.executor import devices
from cascade_dask.executor.allocator import release_memory
from cascade_dask.executor.clusters.managed import ManagedCluster
from cascade_dask.executor.worker_checks import check_packages

if TYPE_CHECKING:
    from distributed import Client

logger = logging.getLogger(__name__)

GPU_IDLE_S = 60.0
"""A GPU group that has had no task for this long is given back."""
PAUSED_S = 60.0
"""How long a worker that Dask has paused for its memory may hold up tasks, while it runs none that could free any."""


class Workers(ABC):
    """A set of Dask workers.

    Attributes:
        gpu_ranks: How those that share a host divide its GPUs.
        gpus_on_request: Whether a GPU has to be queued for.
        has_gpu_slots: Whether GPU tasks have slots of their own.
        shared_folder: For temporary files, if all of them run on this machine.
        last_exit: How the last one that died did, if that is known.
        timeout: How long to wait while there is no worker for a task.
    """

    gpu_ranks = devices.GpuRanks({})
    gpus_on_request = False
    has_gpu_slots = False
    shared_folder: str | None = None
    last_exit = ""
    timeout = "30 minutes"

    @abstractmethod
    def slots(self, gpu: bool) -> int:
        """How many tasks can run at once."""

    @abstractmethod
    def assign(self, gpu: bool) -> dict[str, Any]:
        """The options of `Client.submit` for a task. Any workers that it needs are asked for."""

    @abstractmethod
    def poll(self, needs_gpus: bool) -> None:
        """Notice the workers that have come or gone, and replace lost ones. Called often while tasks run."""

    def hosts(self) -> dict[str, str]:
        """The address of one worker on each machine, unless this process has started them here."""
        return {}

    def task_ended(self) -> None:  # noqa: B027
        """Note that a task has come back."""

    def release_gpus(self) -> None:  # noqa: B027
        """Give back the GPUs that were queued for."""


class RemoteWorkers(Workers):
    """The workers of the user's own scheduler, or of a `cluster` that this run has started."""

    def __init__(self, client: Client, cluster: ManagedCluster | None, needs_torch: bool) -> None:
        self.client = client
        self.cluster = cluster
        self.needs_torch = needs_torch
        if cluster is not None:
            self.timeout = "48 hours"  # Jobs that are known to be queued will come.
            self.gpus_on_request = cluster.is_mixed
            self.has_gpu_slots = cluster.is_mixed
        self._by_address: dict[str, Any] = {}
        self._gpu_per_task = 1.0
        self._slots = 0
        self._gpu_slots = 0
        self._with_undeclared_gpus: list[str] = []
        self._gpu_used_at = time.monotonic()
        self._stuck_since: dict[str, float] = {}

    def start(self) -> None:
        """Check the scheduler and the workers that are there, and ask a managed cluster for its first ones."""
        check_packages(self.client, None, needs_torch=False)
        if self.cluster is not None:
            self.cluster.start(next(iter(self.cluster.groups)))
        self.poll(needs_gpus=False)

    def find_gpus(self, device: str) -> None:
        """Share out each host's GPUs among its workers. Where none declares a GPU, all are asked if they see one."""
        chosen = [address for address, worker in self._by_address.items() if worker["resources"].get("GPU")]
        if not chosen and self._by_address and self.cluster is None:
            counts = self.client.run(devices.count_gpus, on_error="ignore")
            chosen = [address for address in self._by_address if counts.get(address)]
            self._with_undeclared_gpus = chosen
            if not chosen and device == "cuda":
                raise SetupError(
                    f'device is "cuda", but none of the {len(self._by_address)} workers has a GPU or declares a GPU '
                    'resource. Start one with --resources GPU=1, or use "auto".'
                )
        by_host = defaultdict(list)
        for address in sorted(chosen):
            by_host[self._by_address[address]["host"]].append(address)
        self.gpu_ranks = devices.GpuRanks(
            {address: (rank, len(peers)) for peers in by_host.values() for rank, address in enumerate(peers)}
        )

    def slots(self, gpu: bool) -> int:
        return self._gpu_slots if gpu else self._slots

    def assign(self, gpu: bool) -> dict[str, Any]:
        if gpu and self.cluster is not None and self.gpus_on_request:
            self._gpu_used_at = time.monotonic()
            self.cluster.start("gpu")
        if resources := self._resources(gpu):
            return {"resources": resources}
        if gpu and (present := [address for address in self._with_undeclared_gpus if address in self._by_address]):
            return {"workers": present, "allow_other_workers": True}
        return {}

    def poll(self, needs_gpus: bool) -> None:
        if self.client.status != "running":
            raise ClusterError("the connection to the scheduler is lost")
        self._update(self.client.scheduler_info(n_workers=-1).get("workers", {}))
        self._check_paused()
        if self.cluster is not None:
            self.cluster.replace_lost_jobs([str(worker["name"]) for worker in self._by_address.values()])
        if needs_gpus:
            self._gpu_used_at = time.monotonic()
        elif time.monotonic() - self._gpu_used_at > GPU_IDLE_S:
            self.release_gpus()

    def hosts(self) -> dict[str, str]:
        return {worker["host"]: address for address, worker in self._by_address.items()}

    def release_gpus(self) -> None:
        if self.cluster is not None and self.gpus_on_request:
            self.cluster.stop("gpu")

    def _update(self, present: dict[str, Any]) -> None:
        """Take in the scheduler's list of workers, and check the new ones."""
        for address in self._by_address.keys() - present.keys():
            logger.info("the worker %s has left", address)
        if new := [address for address in present if address not in self._by_address]:
            for address in new:
                logger.info("the worker %s has joined, with %d thread(s)", address, present[address]["nthreads"])
            check_packages(self.client, new, self.needs_torch)
        self._by_address = present
        if declared := [worker["resources"]["GPU"] for worker in present.values() if worker["resources"].get("GPU")]:
            self._gpu_per_task = min(1.0, *declared)
            self.has_gpu_slots = True
        self._slots = self._count_slots(gpu=False)
        self._gpu_slots = self._count_slots(gpu=True)

    def _resources(self, gpu: bool) -> dict[str, float]:
        """The Dask resources that one task takes."""
        if gpu and self.has_gpu_slots:
            return {"GPU": self._gpu_per_task}
        if not gpu and self.gpus_on_request:
            return {"CPU": 1.0}  # Keeps it off the GPU jobs, which may be cancelled at any time.
        return {}

    def _count_slots(self, gpu: bool) -> int:
        needed = self._resources(gpu)
        total = 0
        for worker in self._by_address.values():
            allowed = [int(worker["resources"].get(name, 0) // amount) for name, amount in needed.items()]
            total += min([worker["nthreads"], *allowed])
        return total

    def _check_paused(self) -> None:
        """Fail if a worker stays paused. Dask leaves its tasks with it, and would wait for ever."""
        now = time.monotonic()
        stuck = [address for address, worker in self._by_address.items() if _is_stuck(worker)]
        if newly := [address for address in stuck if address not in self._stuck_since]:
            logger.info("Dask has paused %s for lack of memory", ", ".join(newly))
            self.client.run(release_memory, workers=newly, on_error="ignore")
        self._stuck_since = {address: self._stuck_since.get(address, now) for address in stuck}
        for address, since in self._stuck_since.items():
            if now - since > PAUSED_S:
                worker = self._by_address[address]
                raise ClusterError(
                    f"Dask has paused the worker {address}, which uses {worker['metrics']['memory'] / 1e9:.2g} GB of "
                    f"its limit of {worker['memory_limit'] / 1e9:.2g} GB. Give each of a worker's threads at least "
                    "1 GB and room for the model, and run again to resume."
                )


def _is_stuck(worker: dict[str, Any]) -> bool:
    """Whether a worker is paused with tasks waiting, and runs none whose end could free memory."""
    counts = worker["metrics"].get("task_counts", {})
    waiting = counts.get("ready", 0) + counts.get("constrained", 0)
    return bool(worker["status"] == "paused" and waiting and not counts.get("executing"))
