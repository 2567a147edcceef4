"""A whole comparison that needs no download: a made-up volume, a small U-Net, a dense run and a cascade."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from cascade_dask.api import run
from cascade_dask.demo.volume import NAME, write_volume
from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.geometry import Ints, Shape
from cascade_dask.recipe import load_cascade
from cascade_dask.results.result import Result
from cascade_dask.storage.atomic import atomic_output
from cascade_dask.storage.contents import ZARR, Contents
from cascade_dask.storage.guard import OutputKind, check_entries, check_output, file_contains

RECIPE = """\
# Made by cascade-dask demo.

[[stage]]
level = 2
threshold = 330
detector = { kind = "intensity" }

[[stage]]
level = 0
threshold = 0.5
min_size = 100
block = 64
halo = 8

[stage.detector]
kind = "torch"
target = "cascade_dask.demo.unet:UNet"
path = "unet.safetensors"
normalize = { mean = 200, std = 200 }
activation = "sigmoid"
"""

_RECIPE = "recipe.toml"
_VOLUME = "volume.ome.zarr"
_WEIGHTS = "unet.safetensors"
_FILES = Contents(re.escape(_RECIPE), re.escape(_WEIGHTS), f"{re.escape(_VOLUME)}/{ZARR}")


def _is_demo(folder: Path) -> bool:
    """Whether a folder holds an earlier demo. A user's file that would go with that is refused."""
    if not (folder / _RECIPE).is_file() or (folder / _RECIPE).read_bytes() != RECIPE.encode():
        return False
    check_entries(folder, _FILES)
    others = [entry.name for entry in _FILES.walk(folder, _VOLUME) if not entry.is_own]
    for name, described_in in ((_VOLUME, f"{_VOLUME}/zarr.json"), (_WEIGHTS, _WEIGHTS)):
        file = folder / described_in
        if (folder / name).exists() and not (file.is_file() and file_contains(NAME.encode())(file)):
            others.append(name)
    if others:
        raise InputError(f"{folder} holds {others[0]}, which the demo did not write. Give a new or empty folder.")
    return True


_DEMO = OutputKind("an earlier demo", _is_demo, _FILES)


def compare(
    folder: Path, workers: int | None, say: Callable[[str], None], shape: Shape = (128, 768, 768), somas: int = 12
) -> dict[str, dict[str, Any]]:
    """Run the demo in `folder`. Returns the time and the `figures` of the "dense" run and of the "cascade"."""
    folder = check_output(folder, _DEMO, (), overwrite=True)
    with wrap_errors(f"{folder} cannot be written to"):
        with atomic_output(folder / _RECIPE) as recipe:
            recipe.write_bytes(RECIPE.encode())
        say(f"Making a volume of {'×'.join(map(str, shape))} voxels with {somas} somas")
        with atomic_output(folder / _VOLUME) as volume:
            centres = write_volume(volume, shape, somas)
        say("Training a small 3D U-Net on other made-up somas")
        from cascade_dask.demo.unet import train

        with atomic_output(folder / _WEIGHTS) as weights:
            train(weights)
    cascade = load_cascade(folder / _RECIPE)
    runs = {}
    for name, chosen in (("dense", cascade.dense()), ("cascade", cascade)):
        say(f"Running {name}")
        started = time.perf_counter()
        result = run(chosen, folder / _VOLUME, folder / name, workers=workers, overwrite=True)
        runs[name] = {"seconds": time.perf_counter() - started, **figures(result, centres)}
    return runs


def figures(result: Result, centres: Ints) -> dict[str, Any]:
    """A run's calls, objects, recall and precision, given the `centres` of the true somas.

    A soma is found if its centre lies in an object, and each object finds one soma at most.
    """
    *gates, fine = result.summary["stages"]
    audit = result.summary["audit"]
    audit_calls = audit["blocks"] + audit["blocks_followed"] if audit else 0
    found = np.count_nonzero(np.unique([result.labels[tuple(centre)].compute() for centre in centres.tolist()]))
    return {
        "gate_calls": sum(gate["blocks_run"] for gate in gates),
        "fine_calls": fine["blocks_run"] + audit_calls,
        "objects": fine["objects"],
        "recall": float(found / len(centres)),
        "precision": float(found / max(fine["objects"], 1)),
    }
