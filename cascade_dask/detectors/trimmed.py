"""Scorers that spend no work on their halo."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from cascade_dask.detectors.base import InputSpec, Patch, Scorer
from cascade_dask.detectors.cost import CallCost
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array

# For a forest, which smooths its halo one axis at a time, and has its trees vote only on the core.
_PAID_SHARE = 0.3
_CALL_NS = 10**6


class TrimmedScorer(Scorer):
    """A scorer that returns each patch without its halo. `function(voxels, keep, threshold)` scores the box `keep`."""

    def __init__(self, halo: Shape, function: Callable[[Array, Box, float | None], Array]) -> None:
        self.input_spec = InputSpec(len(halo), halo, (1,) * len(halo), trim=halo)
        self.halo = halo
        self.function = function

    def call_cost(self, halo: Shape, align: Shape) -> CallCost:
        return CallCost(tuple(_PAID_SHARE * length for length in halo), call_ns=_CALL_NS)

    def scores(self, patches: Iterable[Patch], threshold: float | None) -> Iterator[Array]:
        return (self.function(*unpadded(patch, self.halo), threshold) for patch in patches)


def unpadded(patch: Patch, halo: Shape, stride: int = 1) -> tuple[Array, Box]:
    """A patch's voxels inside the image, and their box without the halo.

    The padding is left out since each model has its own way with edges. The image's edge is rounded up to `stride`.
    """
    cell = (stride,) * len(halo)
    extent = Box.of(patch.extent[-len(halo) :]).cells(cell).scale(cell)
    box = Box(*(corner[-len(halo) :] for corner in patch.box))
    held = box.intersect(extent)
    keep = box.grow([-n for n in halo])
    return patch.voxels[:, *held.within(box)], relative(keep, held)


def relative(box: Box, outer: Box) -> Box:
    """`box` in an array that holds `outer`."""
    return Box.between(np.subtract(box.lo, outer.lo), np.subtract(box.hi, outer.lo))
