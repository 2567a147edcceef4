"""Runs the benchmarks: `python -m benchmarks [NAME ...]`. Each is a module of this folder with a `main`."""

import importlib
import sys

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
    "recall",
    "gating",
    "forest",
    "trained",
    "paper",
    "boxes",
    "formats",
    "storage",
    "pyramid",
]
ON_REQUEST = ["cells", "gpu_ssd", "gpu"]

if __name__ == "__main__":
    chosen = sys.argv[1:] or NAMES
    if unknown := set(chosen) - {*NAMES, *ON_REQUEST}:
        sys.exit(f"unknown: {', '.join(unknown)}; the benchmarks are {', '.join(NAMES + ON_REQUEST)}")
    for name in chosen:
        print(f"\n## {name}", flush=True)
        importlib.import_module(f"benchmarks.{name}").main()
    importlib.import_module("benchmarks.plots").draw()
