"""Replaces layers by cheaper ones that give the same values, up to rounding."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from cascade_dask.detectors.torch.graph.layers import (
    BatchNorm,
    Call,
    Concatenation,
    Convolution,
    Interleaved,
    Pointwise,
    Repeated,
    Slot,
    fastest_layout,
    laid_out,
    last_axes,
)
from cascade_dask.detectors.torch.graph.record import Node, Recording, needed_for
from cascade_dask.geometry import Box, Shape

_ADD = Pointwise(Call(Tensor.add_, (Slot(0), Slot(1)), {}, writes_input=True))
_WIDEST_CELL = 4
"""Past this, a wider cell saves little, and its longer kernel reads more."""

Rule = Callable[[Node], list[Node]]
"""Gives the nodes that replace one, in order. The last has its output."""


def rewritten(recording: Recording, dtype: torch.dtype, device: torch.device) -> list[Node]:
    """The nodes that the output needs, in order, with convolutions that compute in `dtype`."""
    rules: list[Rule] = [_fold_batch_norm]
    if device.type == "cpu":  # These have not been timed on a GPU.
        rules += [_skip_repeated_voxels, _fill_vectors]
    rules.append(functools.partial(_cast, dtype))
    nodes = needed_for(recording.output, recording.nodes)
    for rule in rules:
        nodes = _apply(rule, nodes)
    return nodes


def _apply(rule: Rule, nodes: list[Node]) -> list[Node]:
    new_nodes: list[Node] = []
    new_of: dict[Node, Node] = {}
    for node in nodes:
        new_nodes += rule(dataclasses.replace(node, inputs=tuple(new_of[source] for source in node.inputs)))
        new_of[node] = new_nodes[-1]
    return needed_for(new_nodes[-1], new_nodes)


def _fold_batch_norm(node: Node) -> list[Node]:
    """A convolution and then a batch norm are one convolution."""
    if not (isinstance(node.layer, BatchNorm) and isinstance(convolution := node.inputs[0].layer, Convolution)):
        return [node]
    weight, bias = torch.nn.utils.fuse_conv_bn_weights(convolution.weight, convolution.bias, *node.layer.settings)
    return [Node(dataclasses.replace(convolution, weight=weight, bias=bias), node.inputs[0].inputs, node.tensor)]


def _skip_repeated_voxels(node: Node) -> list[Node]:
    """A convolution of repeated voxels is a smaller convolution of the voxels themselves, for each of the copies.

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
            repeats = tuple(axis.up for axis in part.layer.axes)
            term = Node(_interleaved(share, repeats, repeats), part.inputs, node.tensor)
        else:
            term = Node(share, (part,), node.tensor)
        nodes += [term, Node(_ADD, (nodes[-1], term), node.tensor)] if nodes else [term]
    return nodes


def _fill_vectors(node: Node) -> list[Node]:
    """A processor computes a vector of output channels at once. With few channels, neighbours can share one."""
    convolution = node.layer
    if not isinstance(convolution, Convolution) or not _is_plain(convolution):
        return [node]
    lanes = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
    width = min(lanes // len(convolution.weight), _WIDEST_CELL)
    if width < 2 or convolution.weight.shape[-1] == 1:
        return [node]
    ones = (1,) * len(convolution.stride)
    return [dataclasses.replace(node, layer=_interleaved(convolution, (*ones[1:], width), ones))]


def _is_plain(convolution: Convolution) -> bool:
    """Whether it has a kernel of several voxels, and no stride, dilation or groups."""
    has_no_gaps = max(*convolution.stride, *convolution.dilation, convolution.groups) == 1
    return has_no_gaps and math.prod(convolution.weight.shape[2:]) > 1


def _interleaved(convolution: Convolution, cell: Shape, repeats: Shape) -> Interleaved:
    """`convolution`, of voxels that are each repeated `repeats` times, computed a `cell` of outputs at a time."""
    outputs, inputs, *kernel = convolution.weight.shape
    taps = [(side + size - 2) // times + 1 for side, size, times in zip(cell, kernel, repeats, strict=True)]
    weight = convolution.weight.new_zeros((*cell, *taps, outputs, inputs))
    for place, tap in itertools.product(Box.of(cell).points(), Box.of(kernel).points()):
        source = [(offset + step) // times for offset, step, times in zip(place, tap, repeats, strict=True)]
        weight[(*place, *source)] += convolution.weight[last_axes(tap)]
    weight = weight.movedim((-2, -1), (len(cell), len(cell) + 1)).flatten(0, len(cell))
    bias = None if convolution.bias is None else convolution.bias.repeat(math.prod(cell))
    stride = tuple(side // times for side, times in zip(cell, repeats, strict=True))
    for_cells = dataclasses.replace(convolution, weight=weight, bias=bias, stride=stride)
    return Interleaved(for_cells, cell, repeats, convolution.padding)


def _cast(dtype: torch.dtype, node: Node) -> list[Node]:
    """A convolution's weights are converted once, and not in every call."""

    def cast(convolution: Convolution) -> Convolution:
        bias = None if convolution.bias is None else convolution.bias.to(dtype)
        weight = laid_out(convolution.weight.to(dtype), fastest_layout(len(convolution.stride)))
        return dataclasses.replace(convolution, weight=weight, bias=bias)

    layer = node.layer
    if isinstance(layer, Convolution):
        layer = cast(layer)
    elif isinstance(layer, Interleaved):
        layer = dataclasses.replace(layer, convolution=cast(layer.convolution))
    return [dataclasses.replace(node, layer=layer)]
