"""A user's own torch module or exported program as a detector. Importing this file loads no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cascade_dask import validation
from cascade_dask.detectors.base import Scorer, View, existing_file
from cascade_dask.detectors.target import as_target, code_name
from cascade_dask.detectors.user_code import UserCode
from cascade_dask.errors import InputError

ACTIVATIONS = ("sigmoid", "softmax", "none")
PRECISIONS = ("auto", "float32", "float16", "bfloat16")


@dataclass(frozen=True, eq=False)
class Torch(UserCode):
    """A torch network from (batch, channels, *axes) to (batch, classes, *axes). A copy of it runs, in eval mode.

    Parameters
    ----------
    target : torch.nn.Module, ExportedProgram, callable or str, optional
        The network, or a class (or "module:Class") that builds it.
    args : mapping, optional
        The keyword arguments of the class.
    path : str or path, optional
        The network's weights, from a file in which no code runs. With no `target`, an exported program (.pt2),
        which is code.
    normalize : mapping or {"dtype", "imagenet"}, optional
        A table of `mean` and `std`, or of `min` and `max`, each one number or one for each channel. Left out, the
        network gets raw values.
    activation : {"sigmoid", "softmax", "none"}, optional
        What is applied to the output. Left out, scores must already lie from 0 to 1.
    label : int, optional
        The wanted output channel, where there are several.
    precision : {"auto", "float32", "float16", "bfloat16"}, default "auto"
        The type that it computes in. On a GPU, "auto" is float16 for normalised or 8-bit input, and else float32. A CPU
        uses float32, or "bfloat16" if that is asked for and it has it.
    ndim : int, optional
        The number of spatial axes that it takes: 2 runs it plane by plane. By default it is read from the layers.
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
            from cascade_dask.detectors.torch.loading import Exported

            clean["target"] = Exported.of(self.target)
        elif hasattr(self.target, "state_dict") and not isinstance(self.target, type):
            from cascade_dask.detectors.torch.loading import on_cpu

            clean["target"] = on_cpu(self.target)
        for key, value in clean.items():
            object.__setattr__(self, key, value)

    @property
    def uses_gpu(self) -> bool:
        return True

    def load(self, view: View, device: str) -> Scorer:
        from cascade_dask.detectors.torch.loading import build
        from cascade_dask.detectors.torch.network import Network
        from cascade_dask.detectors.torch.shapes import declared_input, measured_input

        target, modules = self.load_target()
        with modules:
            module, fixed = build(target, code_name(self.target), dict(self.args or {}), self.path)
            network = Network(
                module,
                declared_input(module, fixed, self.ndim, view),
                view,
                device,
                normalize=self.normalize,
                activation=self.activation,
                label=self.label,
                precision=self.precision,
                batch=fixed[0] if fixed else None,
                modules=modules,
            )
        network.input_spec = measured_input(network, view)
        return network
