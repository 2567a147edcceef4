"""What a network's recorded layers say of its cost and its reach, without running it."""

from __future__ import annotations

import itertools
import math
from fractions import Fraction
from typing import NamedTuple

from torch import Tensor

from cascade_dask.detectors.cost import CALL_NS, MULTIPLICATION_NS, CallCost
from cascade_dask.detectors.torch.graph.graph import windows_for
from cascade_dask.detectors.torch.graph.layers import Convolution, Resampled, Whole
from cascade_dask.detectors.torch.graph.record import Node, Recording, needed_for
from cascade_dask.geometry import Box, Shape

_VOXEL_NS = 3.0
"""Scaling, the activation and the threshold."""
_LAYER_NS = 30_000.0
_EARLY_LAYER_WEIGHT = 1.3
"""The halo costs this much more than its multiplications, as measured: the first layers have few channels."""


class Reach(NamedTuple):
    """The `halo` and the `stride` with which a network gives the same scores in blocks as on the whole."""

    halo: Shape
    stride: Shape


def call_cost(recording: Recording, core: Box) -> CallCost | None:
    """The cost that fits the layers' multiplications, in `core` of the output and in halves of that."""
    nodes = needed_for(recording.output, recording.nodes)
    whole = _multiplications(nodes, recording.extents, core)
    paid_halo = []
    for axis, side in enumerate(core.shape):
        half = _multiplications(nodes, recording.extents, core.along(axis, core.lo[axis], core.lo[axis] + side // 2))
        if half == whole:
            return None  # Nothing is saved by keeping less, or nothing was counted.
        # The cost grows in proportion to the side, plus twice the paid halo.
        per_step = (whole - half) / (side - side // 2)
        paid_halo.append(_EARLY_LAYER_WEIGHT * max((whole / per_step - side) / 2, 0.0))
    voxels = math.prod(side + 2 * paid for side, paid in zip(core.shape, paid_halo, strict=True))
    return CallCost(tuple(paid_halo), _VOXEL_NS + MULTIPLICATION_NS * whole / voxels, CALL_NS + _LAYER_NS * len(nodes))


def _multiplications(nodes: list[Node], extents: tuple[Shape, ...], keep: Box) -> int:
    total = 0
    for node, (box, needs) in windows_for(nodes, extents, keep).items():
        if isinstance(node.layer, Convolution):
            total += node.layer.weight.numel() * box.size
        elif isinstance(node.layer, Resampled | Whole):
            weights = (value for value in node.layer.call.args if isinstance(value, Tensor))
            total += sum(weight.numel() for weight in weights) * needs[0].size
    return total


def reach(recording: Recording) -> Reach | None:
    """The least halo and stride that the layers allow. None unless all are local, and the recorded input shows it."""
    nodes = needed_for(recording.output, recording.nodes)
    extent = recording.extents[0]
    if any(isinstance(node.layer, Whole) for node in nodes) or recording.extents[recording.output.tensor] != extent:
        return None
    stride = _stride(nodes, recording.extents)
    if stride is None:
        return None
    # One stride in the middle holds every phase.
    core = Box(
        *(tuple((n // 2 // step + more) * step for n, step in zip(extent, stride, strict=True)) for more in (0, 1))
    )
    read = core
    for node, (box, needs) in windows_for(nodes, recording.extents, core).items():
        # Padding makes a layer's edge differ from the whole image's, so no window may meet it.
        if any(0 in part.lo for part in (box, *needs)) or _meets_far_edge(node, needs, recording.extents):
            return None
        for source, needed in zip(node.inputs, needs, strict=True):
            if source is nodes[0]:
                read = read.union(needed)
    lengths = (max(a - lo, hi - b) for a, b, lo, hi in zip(*core, *read, strict=True))
    # Whole strides, so that it also holds for a block that begins or ends within one.
    return Reach(tuple(math.ceil(length / step) * step for length, step in zip(lengths, stride, strict=True)), stride)


def _meets_far_edge(node: Node, needs: list[Box], extents: tuple[Shape, ...]) -> bool:
    pairs = (zip(box.hi, extents[source.tensor], strict=True) for source, box in zip(node.inputs, needs, strict=True))
    return any(stop >= length for stop, length in itertools.chain.from_iterable(pairs))


def _stride(nodes: list[Node], extents: tuple[Shape, ...]) -> Shape | None:
    """The least shift of the input that shifts every layer's output by whole voxels. None if branches disagree."""
    voxel_sides = {nodes[0]: (Fraction(1),) * len(extents[0])}
    for node in nodes[1:]:
        sides, *others = {voxel_sides[source] for source in node.inputs}
        if others:
            return None
        if isinstance(node.layer, Convolution):
            sides = tuple(side * step for side, step in zip(sides, node.layer.stride, strict=True))
        elif isinstance(node.layer, Resampled):
            sides = tuple(side * axis.down / axis.up for side, axis in zip(sides, node.layer.axes, strict=True))
        voxel_sides[node] = sides
    return tuple(math.lcm(*(side.numerator for side in along)) for along in zip(*voxel_sides.values(), strict=True))
