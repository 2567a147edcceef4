"""A whole comparison that needs no download: a made-up volume, a small U-Net, a dense run and a cascade."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from cascade_dask.demo.volume import write_volume
from cascade_dask.errors import InputError, blame
from cascade_dask.geometry import Ints, Shape
from cascade_dask.jobs.single import run
from cascade_dask.recipe import load_cascade
from cascade_dask.results.result import Result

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


def compare(
    folder: Path, workers: int | None, say: Callable[[str], None], shape: Shape = (128, 768, 768), somas: int = 12
) -> dict[str, dict[str, Any]]:
    """Time, calls, recall and precision of the "dense" run and of the "cascade"."""
    recipe = folder / "recipe.toml"
    with blame(f"{folder} cannot be written to"):
        is_ours = recipe.is_file() and recipe.read_text() == RECIPE
        if folder.exists() and any(folder.iterdir()) and not is_ours:
            raise InputError(f"{folder} holds other files. Give a new or empty folder.")
        folder.mkdir(parents=True, exist_ok=True)
        recipe.write_text(RECIPE)
    say(f"Making a volume of {'×'.join(map(str, shape))} voxels with {somas} somas")
    centres = write_volume(folder / "volume.ome.zarr", shape, somas)
    say("Training a small 3D U-Net on other made-up somas")
    from cascade_dask.demo.unet import train

    train(folder / "unet.safetensors")
    cascade, runs = load_cascade(recipe), {}
    for name, chosen in (("dense", cascade.dense()), ("cascade", cascade)):
        say(f"Running {name}")
        started = time.perf_counter()
        result = run(chosen, folder / "volume.ome.zarr", folder / name, workers=workers, overwrite=True)
        runs[name] = {"seconds": time.perf_counter() - started, **figures(result, centres)}
    return runs


def figures(result: Result, centres: Ints) -> dict[str, Any]:
    """A soma is found if its centre lies in an object, and each object finds one soma at most."""
    *gates, fine = result.summary["stages"]
    audit = result.summary["audit"] or {}
    found = np.count_nonzero(np.unique([result.labels[tuple(centre)].compute() for centre in centres.tolist()]))
    return {
        "gate_calls": sum(gate["blocks_run"] for gate in gates),
        "fine_calls": fine["blocks_run"] + audit.get("blocks", 0) + audit.get("blocks_followed", 0),
        "objects": fine["objects"],
        "recall": float(found / len(centres)),
        "precision": float(found / max(fine["objects"], 1)),
    }
