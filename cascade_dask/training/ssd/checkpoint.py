"""A training's state between two steps: safetensors, with what it belongs to and how far it has come."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.image import Array
from cascade_dask.training.output import CHECKPOINT_KEY
from cascade_dask.training.ssd.frames import Frame


class Checkpoint(NamedTuple):
    """The `history` of a training's report so far, and the `tensors` of its network and optimiser."""

    history: list[dict[str, Any]]
    tensors: dict[str, Array]


def digest(frames: list[Frame]) -> str:
    """A digest of the frames' pixels and labels."""
    total = hashlib.sha256()
    for frame in frames:
        for values in (frame.pixels, frame.points, frame.vague):
            total.update(np.ascontiguousarray(values).data)
    return total.hexdigest()


def write(path: Path, scratch: Path, identity: dict[str, Any], checkpoint: Checkpoint) -> None:
    """Write a checkpoint by way of the folder `scratch`, so that the last one stays whole until the new one is."""
    about = {"identity": identity, "notes": {"history": checkpoint.history}}
    save_file(checkpoint.tensors, scratch / path.name, {CHECKPOINT_KEY: json.dumps(about)})
    path.parent.mkdir(exist_ok=True)
    os.replace(scratch / path.name, path)


def read(path: Path, identity: dict[str, Any], overwrite: bool) -> Checkpoint | None:
    """The checkpoint that this training left, if any. That of another is refused, unless `overwrite`."""
    if not path.exists():
        return None
    remedy = "Choose another folder, or start again with --overwrite."
    try:
        with wrap_errors(f"{path} is damaged"), safe_open(path, "numpy") as file:
            saved = json.loads(file.metadata()[CHECKPOINT_KEY])
            if differing := [key for key in identity if saved["identity"].get(key) != identity[key]]:
                key = differing[0]
                change = "" if key == "frames and labels" else f": {saved['identity'].get(key)}, not {identity[key]}"
                raise InputError(f"{path.parent} holds an unfinished training that differs in its {key}{change}")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return Checkpoint(saved["notes"]["history"], tensors)
    except InputError as error:
        if overwrite:
            return None
        raise InputError(f"{error}. {remedy}") from None
