"""Where the user wants tasks to run, and what the tasks need of their workers."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from cascade_dask import validation
from cascade_dask.errors import InputError

_MOST_WORKERS = 1024


@dataclass(frozen=True)
class ExecutorOptions:
    """The options of `run` with these names."""

    client: Any = None
    cluster: str | os.PathLike[str] | None = None
    workers: int | None = None
    device: str = "auto"

    @classmethod
    def checked(
        cls, client: Any, cluster: str | os.PathLike[str] | None, workers: int | None, device: str
    ) -> ExecutorOptions:
        """The options as a user gave them. Raises InputError if one is wrong."""
        if validation.folded(device) == "gpu":
            device = "cuda"
        device = validation.choice("device", device, ("auto", "cpu", "cuda"))
        if sum(option is not None for option in (client, workers, cluster)) > 1:
            raise InputError("give only one of workers, a client (--scheduler) and a cluster file")
        if workers is not None:
            workers = validation.whole("workers", workers, 0, _MOST_WORKERS)
        return cls(client, cluster, workers, device)


@dataclass(frozen=True)
class Workload:
    """The work that is coming.

    Attributes:
        voxels: How many it could read at most, which sizes a local cluster.
        has_gpu_tasks: Whether any of its tasks go to GPU workers, where there are some.
        needs_torch: Whether the workers that run those must have torch.
        modules: What local workers import while they start.
        keeps_gpus: Whether GPUs are given back only after lying idle, since more work may follow.
        is_light: Whether it is a few cheap filters on local files, with none of the user's code, so that it is safe
            in the user's own process.
    """

    voxels: int
    has_gpu_tasks: bool = False
    needs_torch: bool = False
    modules: tuple[str, ...] = ()
    keeps_gpus: bool = False
    is_light: bool = False

    def wants_gpus(self, device: str) -> bool:
        """Whether it would use GPUs, given the user's `device`."""
        return self.has_gpu_tasks and device != "cpu"
