"""Runs the benchmarks: `python -m benchmarks [NAME ...]`. Each is a module of this folder with a `main`."""

import subprocess
import sys

from benchmarks.common import results
from benchmarks.plots import draw

NAMES = [
    "startup",
    "commands",
    "labelling",
    "scheduling",
    "memory",
    "petavoxel",
    "scale",
    "faults",
    "network",
    "dense_peers",
    "real_data",
    "headline",
    "recall",
    "gating",
    "forest",
    "trained",
    "paper",
    "boxes",
    "formats",
    "chunking",
    "storage",
    "pyramid",
]
ON_REQUEST = ["cells", "gpu_ssd", "gpu"]

if __name__ == "__main__":
    chosen = sys.argv[1:] or NAMES
    if unknown := set(chosen) - {*NAMES, *ON_REQUEST}:
        sys.exit(f"unknown: {', '.join(unknown)}; the benchmarks are {', '.join(NAMES + ON_REQUEST)}")
    results()  # So that all of them use one folder.
    failed = []
    for name in chosen:
        print(f"\n## {name}", flush=True)
        # A process each, since a Dask cluster leaves settings in the environment that slow later peers down.
        if subprocess.run([sys.executable, "-c", f"from benchmarks.{name} import main; main()"]).returncode:
            failed.append(name)
    draw()
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
