"""The layers of a distilled gate, without torch. Recipes hold weights for exactly these, so they must not change."""

import math
from typing import NamedTuple

from cascade_dask.geometry import Shape

KERNEL = 3


class Layer(NamedTuple):
    """A convolution with `width` output channels and a ReLU. Only a layer that `halves` has the gate's stride."""

    width: int
    dilation: int = 1
    halves: bool = False


LAYERS = {
    1: (Layer(16), Layer(16, halves=True), Layer(16), Layer(16, 2), Layer(16, 4)),
    2: (Layer(16), Layer(16, halves=True), Layer(16), Layer(16, 2), Layer(16, 4)),
    3: (Layer(16, halves=True), Layer(16), Layer(16)),
}
"""By number of axes. A last convolution of one voxel makes the score."""


def halo_of(stride: Shape) -> Shape:
    """How far the layers reach along each axis."""
    halo = []
    for step in stride:
        reach = 0
        voxel_side = 1
        for layer in LAYERS[len(stride)]:
            reach += voxel_side * layer.dilation
            voxel_side *= step if layer.halves else 1
        halo.append(reach)
    return tuple(halo)


def multiplications(stride: Shape, channels: int) -> float:
    """What the layers compute for each voxel of their input."""
    total = 0.0
    share_of_voxels = 1.0
    for layer in LAYERS[len(stride)]:
        share_of_voxels /= math.prod(stride) if layer.halves else 1
        total += share_of_voxels * KERNEL ** len(stride) * channels * layer.width
        channels = layer.width
    return total
