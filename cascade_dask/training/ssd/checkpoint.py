"""A training's state between two steps: safetensors, with what it belongs to and how far it has come."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.image import Array
from cascade_dask.training.output import CHECKPOINT_KEY
from cascade_dask.training.ssd.frames import Frame


def digest(frames: list[Frame]) -> str:
    total = hashlib.sha256()
    for frame in frames:
        for values in (frame.pixels, frame.points, frame.vague):
            total.update(np.ascontiguousarray(values).data)
    return total.hexdigest()


def write(path: Path, scratch: Path, identity: dict[str, Any], notes: dict[str, Any], state: dict[str, Array]) -> None:
    """The last checkpoint stays whole until the new one is."""
    save_file(state, scratch / path.name, {CHECKPOINT_KEY: json.dumps({"identity": identity, "notes": notes})})
    path.parent.mkdir(exist_ok=True)
    os.replace(scratch / path.name, path)


def read(path: Path, identity: dict[str, Any], overwrite: bool) -> tuple[dict[str, Any], dict[str, Array]] | None:
    """The notes and the state, if this training left some. Those of another are refused, unless `overwrite`."""
    if not path.exists():
        return None
    remedy = "Choose another folder, or start again with --overwrite."
    try:
        with wrap_errors(f"{path} is damaged"), safe_open(path, "numpy") as file:
            saved = json.loads(file.metadata()[CHECKPOINT_KEY])
            for key in (key for key in identity if saved["identity"].get(key) != identity[key]):
                change = "" if key == "frames and labels" else f": {saved['identity'].get(key)}, not {identity[key]}"
                raise InputError(f"{path.parent} holds an unfinished training that differs in its {key}{change}")
            return saved["notes"], {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except InputError as error:
        if overwrite:
            return None
        raise InputError(f"{error}. {remedy}") from None
