"""Building a torch module from a class, weights or an exported program."""

from __future__ import annotations

import copy
import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from cascade_dask.detectors.fingerprint import survey
from cascade_dask.detectors.target import Target, code_name
from cascade_dask.errors import InputError, wrap_errors

FixedShape = tuple[int | None, ...]
"""An exported program's input shape, with None for the sizes that may vary. Empty for a plain module."""


@dataclass(frozen=True)
class Exported:
    """An exported program as bytes, since it does not pickle. It is known by `digest`: the bytes hold line numbers."""

    content: bytes = field(compare=False)
    digest: str

    @classmethod
    def of(cls, program: torch.export.ExportedProgram) -> Exported:
        buffer = io.BytesIO()
        torch.export.save(program, buffer)
        code = [part.code for part in program.graph_module.modules() if isinstance(part, torch.fx.GraphModule)]
        return cls(buffer.getvalue(), survey((code, program.state_dict, program.constants)).digest())


def read_weights(path: str | Path) -> dict[str, torch.Tensor]:
    """The tensors of a safetensors file or a torch checkpoint. No code in the file runs."""
    if Path(path).suffix.lower() == ".safetensors":
        from safetensors.torch import load_file

        with wrap_errors(f"{path} cannot be read"):
            return load_file(path)
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:
        saved = None
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(saved, Mapping) and isinstance(saved.get(key), Mapping):
            saved = saved[key]
    if not isinstance(saved, Mapping):
        raise InputError(
            f"{path} is damaged, or holds more than weights; pickled objects are never loaded. "
            "Save the weights alone, with torch.save(model.state_dict(), path) or safetensors."
        )
    return dict(saved)


def load_weights(module: torch.nn.Module, weights: dict[str, torch.Tensor], path: str | Path) -> None:
    """Load every tensor, past the prefix that DataParallel, torch.compile or Lightning adds."""
    for prefix in ("module.", "_orig_mod.", "model."):
        if weights.keys() != module.state_dict().keys() and all(key.startswith(prefix) for key in weights):
            weights = {key.removeprefix(prefix): value for key, value in weights.items()}
    with wrap_errors(f"the weights in {path} do not fit {type(module).__name__}"):
        module.load_state_dict(weights)


def build(target: Any, args: dict[str, Any], path: str | Path | None) -> tuple[torch.nn.Module, FixedShape]:
    """A private module in eval mode."""
    if target is None or isinstance(target, Exported):
        return _exported(io.BytesIO(target.content) if target else Path(path or ""))
    made = target.load() if isinstance(target, Target) else target
    if isinstance(made, torch.nn.Module):
        module = copy.deepcopy(made)
    else:
        with wrap_errors(f"{code_name(target)} cannot be built with args {args}"):
            module = _seeded(made, args, 0)
        if not isinstance(module, torch.nn.Module):
            raise InputError(f"{code_name(target)} gives a {type(module).__name__}, but must give a torch module")
        if path is None and _weights_digest(module) != _weights_digest(_seeded(made, args, 1)):
            raise InputError(f"{code_name(target)} starts with random weights. Give the path of trained ones.")
    if path is not None:
        load_weights(module, read_weights(path), path)
    return module.eval(), ()


def on_cpu(module: torch.nn.Module) -> torch.nn.Module:
    """The module, or a copy if it lies on a GPU: workers that have none must be able to unpickle it."""
    is_elsewhere = any(tensor.device.type != "cpu" for tensor in (*module.parameters(), *module.buffers()))
    return copy.deepcopy(module).cpu() if is_elsewhere else module


def _weights_digest(module: torch.nn.Module) -> str:
    return survey(dict(module.state_dict())).digest()


def _seeded(make: Any, args: dict[str, Any], seed: int) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return make(**args)


def _exported(file: Path | io.BytesIO) -> tuple[torch.nn.Module, FixedShape]:
    if isinstance(file, Path) and file.suffix.lower() != ".pt2":
        raise InputError(
            f"{file} is not an exported program (.pt2). If it holds weights, name their class as the target."
        )
    with wrap_errors(f"{file} cannot be loaded as an exported program"):
        program = torch.export.load(file)
    for node in program.graph.nodes:
        names = [argument.name for argument in getattr(getattr(node.target, "_schema", None), "arguments", [])]
        given = dict(zip(names, node.args, strict=False))
        if given.get("train") is True or ("batch_norm" in str(node.target) and given.get("training") is True):
            raise InputError("the program was exported in training mode. Call .eval() on the model, then export it.")
    inputs = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    if len(inputs) != 1:
        raise InputError(f"the exported program takes {len(inputs)} inputs, but must take one")
    return program.module(), tuple(n if isinstance(n, int) else None for n in inputs[0].meta["val"].shape)
