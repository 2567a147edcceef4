"""Building a torch module from a class, weights or an exported program."""

from __future__ import annotations

import copy
import io
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from cascade_dask.detectors.fingerprint import dependencies_of
from cascade_dask.detectors.torch.process_state import seeded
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
        return cls(buffer.getvalue(), dependencies_of((code, program.state_dict, program.constants)).digest())


def read_weights(path: str | Path) -> dict[str, torch.Tensor]:
    """The tensors of a safetensors file or a torch checkpoint. No code in the file runs."""
    if Path(path).suffix.lower() == ".safetensors":
        from safetensors.torch import load_file

        with wrap_errors(f"{path} cannot be read"):
            return load_file(path)
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # torch's message advises loading the file as code.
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


def build(target: Any, name: str, args: dict[str, Any], path: str | Path | None) -> tuple[torch.nn.Module, FixedShape]:
    """A module in eval mode that the user does not hold, and its fixed shape. `name` is the target's, for messages."""
    if isinstance(target, Exported):
        return _exported(io.BytesIO(target.content))
    if target is None:
        assert path is not None
        return _exported(Path(path))
    if isinstance(target, torch.nn.Module):
        module = copy.deepcopy(target)
    else:
        module = _constructed(target, name, args, has_weights=path is not None)
    if path is not None:
        load_weights(module, read_weights(path), path)
    return module.eval(), ()


def _constructed(make: Any, name: str, args: dict[str, Any], has_weights: bool) -> torch.nn.Module:
    with wrap_errors(f"{name} cannot be built with args {args}"), seeded(0):
        module = make(**args)
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"{name} gives a {type(module).__name__}, but must give a torch module")
    if not has_weights:
        with seeded(1):
            other = make(**args)
        if _weights_digest(module) != _weights_digest(other):
            raise InputError(f"{name} starts with random weights. Give the path of trained ones.")
    # It may be, or hold, a network of the user's. Some cannot be copied, such as those with `weight_norm` or a lock.
    with suppress(RuntimeError, TypeError):
        module = copy.deepcopy(module)
    return module


def on_cpu(module: torch.nn.Module) -> torch.nn.Module:
    """The module, or a copy if it lies on a GPU: workers that have none must be able to unpickle it."""
    is_elsewhere = any(tensor.device.type != "cpu" for tensor in (*module.parameters(), *module.buffers()))
    return copy.deepcopy(module).cpu() if is_elsewhere else module


def _weights_digest(module: torch.nn.Module) -> str:
    return dependencies_of(dict(module.state_dict())).digest()


def _exported(file: Path | io.BytesIO) -> tuple[torch.nn.Module, FixedShape]:
    if isinstance(file, Path) and file.suffix.lower() != ".pt2":
        raise InputError(
            f"{file} is not an exported program (.pt2). If it holds weights, name their class as the target."
        )
    with wrap_errors(f"{file} cannot be loaded as an exported program"):
        program = torch.export.load(file)
    if any(map(_is_in_training_mode, program.graph.nodes)):
        raise InputError("the program was exported in training mode. Call .eval() on the model, then export it.")
    inputs = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    if len(inputs) != 1:
        raise InputError(f"the exported program takes {len(inputs)} inputs, but must take one")
    return program.module(), tuple(n if isinstance(n, int) else None for n in inputs[0].meta["val"].shape)


def _is_in_training_mode(node: torch.fx.Node) -> bool:
    """Whether an operation of an exported program is a dropout or a batch norm that behaves as in training."""
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return False
    given = dict(zip((argument.name for argument in schema.arguments), node.args, strict=False))
    return given.get("train") is True or ("batch_norm" in str(node.target) and given.get("training") is True)
