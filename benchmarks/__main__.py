"""Runs the benchmarks: `python -m benchmarks [NAME ...]`. Each is a module of this folder with a `main`."""

import importlib
import sys
import traceback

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
    failed = []
    for name in chosen:
        print(f"\n## {name}", flush=True)
        try:
            importlib.import_module(f"benchmarks.{name}").main()
        except Exception:  # The others take most of an hour, and should still run.
            traceback.print_exc()
            failed.append(name)
    importlib.import_module("benchmarks.plots").draw()
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
