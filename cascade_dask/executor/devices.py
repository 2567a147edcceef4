"""Finding GPUs without loading torch, and sharing them among workers."""

import os
import shutil
import subprocess
from functools import cache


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
    return len(visible_gpus())


def share(gpus: int, rank: int, workers: int) -> list[int]:
    """The GPUs of one of the `workers` on a host. Every GPU has a worker, and every worker a GPU."""
    return list(range(rank, gpus, workers)) if workers <= gpus else [rank % gpus]
