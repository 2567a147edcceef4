"""Replaces layers by cheaper ones that give the same values, up to rounding."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cascade_dask.detectors.torch.graph.layers import (
    LAYOUTS,
    BatchNorm,
    Call,
    Concatenation,
    Convolution,
    Pointwise,
    Repeated,
    Resampled,
    Slot,
    last_axes,
    transposed_convolution_axis,
)
from cascade_dask.detectors.torch.graph.record import Node, Recording
from cascade_dask.geometry import Box

_TRANSPOSED = {1: functional.conv_transpose1d, 2: functional.conv_transpose2d, 3: functional.conv_transpose3d}
_ADD = Pointwise(Call(Tensor.add_, (Slot(0), Slot(1)), {}, writes_input=True))

Rule = Callable[[Node], list[Node]]
"""Gives the nodes that replace one, in order. The last has its output."""


def rewritten(recording: Recording, dtype: torch.dtype, device: torch.device) -> list[Node]:
    """The nodes that the output needs, in order, with convolutions that compute in `dtype`."""
    rules: list[Rule] = [_fold_batch_norm]
    if device.type == "cpu":  # It has not been timed on a GPU.
        rules.append(_skip_repeated_voxels)
    rules.append(functools.partial(_cast, dtype))
    nodes = _needed_for(recording.output, recording.nodes)
    for rule in rules:
        nodes = _apply(rule, nodes)
    return nodes


def _apply(rule: Rule, nodes: list[Node]) -> list[Node]:
    new_nodes: list[Node] = []
    new_of: dict[Node, Node] = {}
    for node in nodes:
        new_nodes += rule(dataclasses.replace(node, inputs=tuple(new_of[source] for source in node.inputs)))
        new_of[node] = new_nodes[-1]
    return _needed_for(new_nodes[-1], new_nodes)


def _needed_for(output: Node, nodes: list[Node]) -> list[Node]:
    needed = {output}
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.inputs)
    return [node for node in nodes if node in needed]


def _fold_batch_norm(node: Node) -> list[Node]:
    """A convolution and then a batch norm are one convolution."""
    if not (isinstance(node.layer, BatchNorm) and isinstance(convolution := node.inputs[0].layer, Convolution)):
        return [node]
    weight, bias = torch.nn.utils.fuse_conv_bn_weights(convolution.weight, convolution.bias, *node.layer.settings)
    return [Node(dataclasses.replace(convolution, weight=weight, bias=bias), node.inputs[0].inputs, node.tensor)]


def _skip_repeated_voxels(node: Node) -> list[Node]:
    """A convolution of repeated voxels is a transposed convolution of the voxels themselves.

    In a U-Net's decoder that takes 4/9 of the multiplications in 2D, and 8/27 in 3D. Channels that were joined to the
    repeated ones get a convolution of their own, and the results are added.
    """
    convolution = node.layer
    if not isinstance(convolution, Convolution) or not _is_plain(convolution):
        return [node]
    (source,) = node.inputs
    parts, weights = [source], [convolution.weight]
    if isinstance(source.layer, Concatenation):
        parts, weights = list(source.inputs), list(convolution.weight.split(list(source.layer.channels), 1))
    if not any(isinstance(part.layer, Repeated) for part in parts):
        return [node]
    nodes: list[Node] = []
    # A plain convolution comes first, since the sum is made in its output, which has no rim.
    for part, weight in sorted(zip(parts, weights, strict=True), key=lambda pair: isinstance(pair[0].layer, Repeated)):
        share = dataclasses.replace(convolution, weight=weight, bias=None if nodes else convolution.bias)
        if isinstance(part.layer, Repeated):
            term = Node(_transposed(share, part.layer), part.inputs, node.tensor)
        else:
            term = Node(share, (part,), node.tensor)
        nodes += [term, Node(_ADD, (nodes[-1], term), node.tensor)] if nodes else [term]
    return nodes


def _is_plain(convolution: Convolution) -> bool:
    """Whether it has no stride, dilation or groups, and an odd kernel that is longer than 1 and than its padding."""
    kernel = convolution.weight.shape[2:]
    fits = all(size % 2 and width < size for size, width in zip(kernel, convolution.padding, strict=True))
    return fits and math.prod(kernel) > 1 and max(*convolution.stride, *convolution.dilation, convolution.groups) == 1


def _transposed(convolution: Convolution, repeated: Repeated) -> Resampled:
    """The transposed convolution that equals `repeated` and then `convolution`."""
    kernel = convolution.weight.shape[2:]
    factors = tuple(axis.up for axis in repeated.axes)
    spans = [size + factor - 1 for size, factor in zip(kernel, factors, strict=True)]
    mirrored = convolution.weight.transpose(0, 1).flip(list(range(2, 2 + len(kernel))))
    weight = mirrored.new_zeros((*mirrored.shape[:2], *spans))
    for shift in itertools.product(*map(range, factors)):
        weight[last_axes(Box.between(shift, np.add(shift, kernel)).slices)] += mirrored
    padding = tuple(size - 1 - width for size, width in zip(kernel, convolution.padding, strict=True))
    call = Call(_TRANSPOSED[len(kernel)], (Slot(0), _laid_out(weight), convolution.bias, factors, padding), {})
    return Resampled(call, tuple(map(transposed_convolution_axis, spans, factors, padding)))


def _cast(dtype: torch.dtype, node: Node) -> list[Node]:
    """A convolution's weights are converted once, and not in every call."""
    if not isinstance(node.layer, Convolution):
        return [node]
    weight = _laid_out(node.layer.weight.to(dtype))
    bias = None if node.layer.bias is None else node.layer.bias.to(dtype)
    return [dataclasses.replace(node, layer=dataclasses.replace(node.layer, weight=weight, bias=bias))]


def _laid_out(weight: Tensor) -> Tensor:
    layout = LAYOUTS.get(weight.ndim - 2, torch.contiguous_format)
    # With one input channel both layouts look contiguous, and only a copy gets the strides by which torch tells them.
    if weight.is_contiguous(memory_format=layout) and weight.shape[1] > 1:
        return weight
    return weight.to(memory_format=layout, copy=True)
