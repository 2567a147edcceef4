"""Finds GPUs without loading torch, and shares them among workers."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from cascade_dask.errors import InputError


class DeviceChoice(NamedTuple):
    """Where a task runs: the `device` that the user asked for, and its worker's rank among its host's GPU workers."""

    device: str = "auto"
    rank: int = 0
    workers: int = 1


@dataclass(frozen=True)
class GpuRanks:
    """By each GPU worker's address: its rank among the GPU workers of its host, and their number."""

    by_address: dict[str, tuple[int, int]]

    def placement(self, device: str, address: str) -> DeviceChoice:
        """Where a worker's tasks run. One that came later takes one of its host's GPUs, by its process number."""
        return DeviceChoice(device, *self.by_address.get(address, (os.getpid(), sys.maxsize)))


_ANYWHERE = DeviceChoice()
_placement = ContextVar("placement", default=_ANYWHERE)


@contextmanager
def placed(placement: DeviceChoice) -> Iterator[None]:
    """The context in which an executor runs a task."""
    token = _placement.set(placement)
    try:
        yield
    finally:
        _placement.reset(token)


def torch_devices() -> list[str]:
    """The devices on which the running task may load a network."""
    device, rank, workers = _placement.get()
    if device == "cpu":
        return ["cpu"]
    import torch

    if torch.cuda.is_available():
        return [f"cuda:{index}" for index in share(torch.cuda.device_count(), rank, workers)]
    if device == "cuda":
        raise InputError('device is "cuda", but torch sees no GPU on the worker. Use "auto" or "cpu".')
    return ["cpu"]


@cache
def visible_gpus() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    if shutil.which("nvidia-smi") is None:
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    count = sum(line.startswith("GPU ") for line in listing.splitlines())
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not count:
        return [str(index) for index in range(count)]
    return [name.strip() for name in chosen.split(",") if name.strip() not in ("", "-1", "NoDevFiles")]


def count_gpus() -> int:
    """How many GPUs this process may use."""
    return len(visible_gpus())


def share(gpus: int, rank: int, workers: int) -> list[int]:
    """The GPUs of one of the `workers` on a host. Every GPU has a worker, and every worker a GPU."""
    if workers <= gpus:
        return list(range(rank, gpus, workers))
    return [rank % gpus]
