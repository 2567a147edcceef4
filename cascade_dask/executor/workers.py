"""The workers behind a pool: how many tasks they take, and which of them a task should go to."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from cascade_dask.errors import ClusterError, SetupError
from cascade_dask.executor import devices
from cascade_dask.executor.allocator import release_memory
from cascade_dask.executor.clusters.fleet import Fleet
from cascade_dask.executor.local import LocalWorkers
from cascade_dask.executor.options import Workload
from cascade_dask.executor.worker_checks import check_packages

if TYPE_CHECKING:
    from distributed import Client

GPU_IDLE_S = 60.0
"""A GPU group that has had no task for this long is given back."""
PAUSED_S = 60.0
"""How long a worker that Dask has paused for its memory may hold up tasks, while it runs none that could free any."""


class Workforce(ABC):
    """`places` gives each GPU worker's rank on its host, and the number of them there."""

    places: dict[str, tuple[int, int]]
    gpus_on_request = False
    last_exit = ""
    patience = "30 minutes"
    """How long to wait while there is no worker for a task."""

    @abstractmethod
    def slots(self, gpu: bool) -> int:
        """How many tasks can run at once."""

    @abstractmethod
    def assign(self, gpu: bool) -> dict[str, Any]:
        """The options of `Client.submit` for a task."""

    @abstractmethod
    def look(self, gpu: bool) -> None:
        """Called often while tasks run, of the kind that `gpu` says."""

    def finished(self) -> None:  # noqa: B027
        """A task has come back."""

    def release_gpus(self) -> None:  # noqa: B027
        """No model task is coming soon."""

    def on_each_host(self, check: Callable[[list[str]], None]) -> None:  # noqa: B027
        """Have `check` called with one worker of each machine that has not been checked, now and as more come."""


class Local(Workforce):
    def __init__(self, local: LocalWorkers) -> None:
        self.local, self.places = local, {}
        self.gpus = sum(bool(worker.resources) for worker in local.workers)

    def slots(self, gpu: bool) -> int:
        return self.gpus if gpu and self.gpus else len(self.local.workers)

    def assign(self, gpu: bool) -> dict[str, Any]:
        return {"resources": {"GPU": 1}} if gpu and self.gpus else {}

    def look(self, gpu: bool) -> None:
        self.local.replace_dead()
        self.last_exit = self.local.last_exit

    def finished(self) -> None:
        self.local.deaths = 0


class Remote(Workforce):
    """The workers of the user's own scheduler, or of a `fleet` that this run has started."""

    def __init__(self, client: Client, workload: Workload, device: str, fleet: Fleet | None) -> None:
        self.client, self.fleet = client, fleet
        self.needs_torch = workload.needs_torch
        self.gpus_on_request = fleet is not None and fleet.is_mixed
        self.workers: dict[str, Any] = {}
        if fleet is not None:
            self.patience = "48 hours"  # Jobs that are known to be queued will come.
        self._share = 1.0 if self.gpus_on_request else 0.0
        self._with_gpus: list[str] = []
        self._check: Callable[[list[str]], None] | None = None
        self._checked: set[str] = set()
        self._gpu_used = time.monotonic()
        self._stuck_since: dict[str, float] = {}
        check_packages(client, None, False)
        if fleet is not None:
            fleet.start(next(iter(fleet.groups)))
        self.look(False)
        self.places = self._find_gpus(device) if workload.wants_gpus(device) else {}

    def slots(self, gpu: bool) -> int:
        resource, share = self._resource(gpu)
        if not share:
            return sum(worker["nthreads"] for worker in self.workers.values())
        return int(sum(min(w["nthreads"], w["resources"].get(resource, 0) // share) for w in self.workers.values()))

    def assign(self, gpu: bool) -> dict[str, Any]:
        if gpu and self.fleet is not None and self.gpus_on_request:
            self._gpu_used = time.monotonic()
            self.fleet.start("gpu")
        resource, share = self._resource(gpu)
        if share:
            return {"resources": {resource: share}}
        present = [address for address in self._with_gpus if gpu and address in self.workers]
        return {"workers": present, "allow_other_workers": True} if present else {}

    def look(self, gpu: bool) -> None:
        if self.client.status != "running":
            raise ClusterError("the connection to the scheduler is lost")
        known, self.workers = self.workers, self.client.scheduler_info(n_workers=-1).get("workers", {})
        if declared := [w["resources"]["GPU"] for w in self.workers.values() if w["resources"].get("GPU")]:
            self._share = min(1.0, *declared)
        if new := [address for address in self.workers if address not in known]:
            check_packages(self.client, new, self.needs_torch)
            self._check_hosts()
        self._check_paused()
        if self.fleet is not None:
            self.fleet.tend([str(worker["name"]) for worker in self.workers.values()])
        if gpu:
            self._gpu_used = time.monotonic()
        elif time.monotonic() - self._gpu_used > GPU_IDLE_S:
            self.release_gpus()

    def release_gpus(self) -> None:
        if self.fleet is not None and self.gpus_on_request:
            self.fleet.stop("gpu")

    def on_each_host(self, check: Callable[[list[str]], None]) -> None:
        self._check = check
        self._check_hosts()

    def _check_paused(self) -> None:
        """Dask leaves a paused worker's tasks with it, and would wait for ever for its memory to fall."""
        now, stuck = time.monotonic(), []
        for address, worker in self.workers.items():
            counts = worker["metrics"].get("task_counts", {})
            is_waiting = counts.get("ready") or counts.get("constrained")
            if worker["status"] == "paused" and is_waiting and not counts.get("executing"):
                stuck.append(address)
        if newly := [address for address in stuck if address not in self._stuck_since]:
            self.client.run(release_memory, workers=newly, on_error="ignore")
        self._stuck_since = {address: self._stuck_since.get(address, now) for address in stuck}
        for address, since in self._stuck_since.items():
            if now - since > PAUSED_S:
                worker = self.workers[address]
                raise ClusterError(
                    f"Dask has paused the worker {address}, which uses {worker['metrics']['memory'] / 1e9:.2g} GB of "
                    f"its limit of {worker['memory_limit'] / 1e9:.2g} GB. Give each of a worker's threads at least "
                    "1 GB and room for the model, and run again to resume."
                )

    def _check_hosts(self) -> None:
        new = {w["host"]: address for address, w in self.workers.items() if w["host"] not in self._checked}
        if new and self._check is not None:
            self._check(list(new.values()))
            self._checked |= new.keys()

    def _resource(self, gpu: bool) -> tuple[str, float]:
        return ("GPU", self._share) if gpu else ("CPU", float(self.gpus_on_request))

    def _find_gpus(self, device: str) -> dict[str, tuple[int, int]]:
        chosen = [address for address, worker in self.workers.items() if worker["resources"].get("GPU")]
        if not chosen and self.workers and self.fleet is None:
            counts = self.client.run(devices.count_gpus, on_error="ignore")
            chosen = self._with_gpus = [address for address in self.workers if counts.get(address)]
            if not chosen and device == "cuda":
                raise SetupError(
                    f'device is "cuda", but none of the {len(self.workers)} workers has a GPU or declares a GPU '
                    'resource. Start one with --resources GPU=1, or use "auto".'
                )
        hosts = defaultdict(list)
        for address in sorted(chosen):
            hosts[self.workers[address]["host"]].append(address)
        return {address: (rank, len(peers)) for peers in hosts.values() for rank, address in enumerate(peers)}
