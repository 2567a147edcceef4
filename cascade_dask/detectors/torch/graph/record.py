"""Records the calls that a module makes for one shape of input.

The module runs on a batch of no samples. That costs no arithmetic, and its Python code sees the real sizes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from cascade_dask.detectors.torch.graph.layers import Call, Layer, Slot, replaced
from cascade_dask.detectors.torch.graph.parse import function_name, parse
from cascade_dask.geometry import Shape

_QUESTIONS = {"shape", "size", "sym_size", "dim", "ndim", "ndimension", "dtype", "device", "is_cuda", "is_cpu"}
_QUESTIONS |= {"is_floating_point", "is_nested", "requires_grad", "assert_tensor_metadata"}
"""What a module may ask about a tensor, since the answers do not depend on its values."""


class NotRecordable(Exception):
    """The module does something that its recorded calls would not repeat."""


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A layer and the nodes that feed it. The input has no layer. `tensor` is its output's index among the extents."""

    layer: Layer | None
    inputs: tuple[Node, ...]
    tensor: int


class Recording(NamedTuple):
    """Nodes in the order that they ran, the one that gave the output, and the extent of each node's tensor."""

    nodes: list[Node]
    output: Node
    extents: tuple[Shape, ...]

    def is_like(self, other: Recording) -> bool:
        """Whether the two differ only in their extents."""
        return _are_equal(self._structure(), other._structure())

    def _structure(self) -> list[Any]:
        steps = [(node.layer, [source.tensor for source in node.inputs]) for node in self.nodes]
        return [self.output.tensor, steps]


def record(forward: Callable[[Tensor], Any], example: Tensor) -> Recording:
    """What `forward` does with `example`, which has the axes (batch, channels, *spatial)."""
    with _Recorder(example) as recorder:
        output = forward(example)
    if output not in recorder.node_of:
        raise NotRecordable("its output does not come from calls of torch's functions, as TorchScript's does not")
    # The module may have caught the error.
    if recorder.problem is not None:
        raise recorder.problem
    return Recording(recorder.nodes, recorder.node_of[output], tuple(recorder.extents))


def needed_for(output: Node, nodes: list[Node]) -> list[Node]:
    """Those of `nodes` that `output` depends on, in order."""
    needed = {output}
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.inputs)
    return [node for node in nodes if node in needed]


class _Recorder(torch.overrides.TorchFunctionMode):
    """Sees this thread's calls of torch's functions, and keeps those that the input affects."""

    def __init__(self, example: Tensor) -> None:
        super().__init__()
        self.ndim = example.ndim - 2
        self.nodes: list[Node] = []
        self.extents: list[Shape] = []
        # Weak, since a program with a fixed batch runs on real tensors, which would not all fit in memory.
        self.node_of = WeakIdKeyDictionary()
        self.problem: NotRecordable | None = None
        self._add(None, [], example)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs: list[Tensor] = []

        def as_slot(value: Any) -> Any:
            if not isinstance(value, Tensor) or value not in self.node_of:
                return value
            inputs.append(value)
            return Slot(len(inputs) - 1)

        slotted_args, slotted_kwargs = replaced((tuple(args), kwargs or {}), as_slot)
        output = func(*args, **(kwargs or {}))
        if not inputs or function_name(func) in _QUESTIONS:
            return output
        if not isinstance(output, Tensor) or "out" in slotted_kwargs:
            self.problem = NotRecordable(f"it calls {function_name(func)}, which does not return one new tensor")
            raise self.problem
        call = Call(func, slotted_args, slotted_kwargs, writes_input=output is inputs[0])
        if layer := parse(call, inputs, output, self.ndim):
            self._add(layer, inputs, output)
        else:
            self.node_of[output] = self.node_of[inputs[0]]
        return output

    def _add(self, layer: Layer | None, inputs: list[Tensor], output: Tensor) -> None:
        node = Node(layer, tuple(self.node_of[tensor] for tensor in inputs), len(self.nodes))
        self.nodes.append(node)
        self.extents.append(tuple(output.shape[-self.ndim :]) if output.ndim > self.ndim else ())
        self.node_of[output] = node


def _are_equal(a: Any, b: Any) -> bool:
    """Equality for layers and their arguments. Tensors count by value, as a module may compute its weights anew."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, Tensor):
        return a.dtype == b.dtype and torch.equal(a, b)
    if isinstance(a, Layer | Call):
        return _are_equal(vars(a), vars(b))
    if isinstance(a, dict):
        return _are_equal(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_are_equal, a, b))
    return bool(a == b)
