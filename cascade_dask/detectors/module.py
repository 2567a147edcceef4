"""A user's own torch module or exported program as a detector. Importing this file loads no torch."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cascade_dask import validation
from cascade_dask.detectors.base import Scorer, View, existing_file
from cascade_dask.detectors.own_code import OwnCode
from cascade_dask.detectors.target import as_target
from cascade_dask.errors import InputError

ACTIVATIONS = ("sigmoid", "softmax", "none")
PRECISIONS = ("auto", "float32", "float16", "bfloat16")


@dataclass(frozen=True, eq=False)
class Torch(OwnCode):
    """Runs a network from (batch, channels, *axes) to (batch, classes, *axes), in eval mode.

    `target` is a module, an exported program, or a class (or "module:Class") built with `args`. `path` names its
    weights, which load as weights only; with no `target`, it names an exported program (.pt2), which is code.
    `normalize` is {mean, std}, {min, max}, "dtype" or "imagenet". `activation` is "sigmoid", "softmax" or "none";
    left out, scores must already lie from 0 to 1. `label` picks the output channel. `precision` applies on CUDA.
    `ndim`, 2 for plane by plane, is read from the network's layers if left out.
    """

    kind = "torch"
    runs_in_eval_mode = True
    target: Any = None
    args: Mapping[str, Any] | None = None
    path: str | Path | None = None
    normalize: Mapping[str, Any] | str | None = None
    activation: str | None = None
    label: int | None = None
    precision: str = "auto"
    ndim: int | None = None

    def __post_init__(self) -> None:
        clean = {
            "target": as_target(self.target),
            "precision": validation.choice("precision", self.precision, PRECISIONS),
        }
        if self.path is not None:
            clean["path"] = str(existing_file("path", self.path))
        elif self.target is None:
            raise InputError("a torch detector needs a target, or the path of an exported program")
        if self.activation is not None:
            clean["activation"] = validation.choice("activation", self.activation, ACTIVATIONS)
        if self.label is not None:
            clean["label"] = validation.whole("label", self.label)
        if self.ndim is not None:
            clean["ndim"] = validation.whole("ndim", self.ndim, 1, 3)
        validation.table("args", self.args)
        if type(self.target).__name__ == "ExportedProgram":
            from cascade_dask.detectors.torch_files import Exported

            clean["target"] = Exported.of(self.target)
        elif hasattr(self.target, "state_dict") and not isinstance(self.target, type):
            from cascade_dask.detectors.torch_files import on_cpu

            clean["target"] = on_cpu(self.target)
        for key, value in clean.items():
            object.__setattr__(self, key, value)

    @property
    def uses_gpu(self) -> bool:
        return True

    def load(self, view: View, device: str) -> Scorer:
        from cascade_dask.detectors import torch_files, torch_shapes
        from cascade_dask.detectors.network import Network

        module, fixed = torch_files.build(self.target_to_load(), dict(self.args or {}), self.path)
        input_spec = torch_shapes.outline(module, fixed, self.ndim, view)
        options = {key: getattr(self, key) for key in ("normalize", "activation", "label", "precision")}
        network = Network(module, input_spec, view, device, batch=fixed[0] if fixed else None, **options)
        network.input_spec = dataclasses.replace(input_spec, **torch_shapes.measure(network, view))
        return network
