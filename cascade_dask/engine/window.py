"""The box that a detector is given for a block."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from cascade_dask.detectors.base import InputSpec
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box, Ints, Shape
from cascade_dask.image import Array


@dataclass(frozen=True)
class ReadWindow:
    """What is read around a block: an `InputSpec` with nothing left open, and an entry for every axis.

    `tile` is 0 where any size will do.
    """

    ndim: int
    halo: Shape
    align: Shape
    trim: Shape
    tile: Shape

    @classmethod
    def of(cls, input_spec: InputSpec, axes: int) -> ReadWindow:
        def filled(values: Shape | None, default: int) -> Shape:
            return ((default,) * axes + tuple(values or ()))[-axes:]

        trim = filled(input_spec.trim, 0)
        halo = tuple(map(max, filled(input_spec.halo, 0), trim))
        return cls(input_spec.ndim, halo, filled(input_spec.align, 1), trim, filled(input_spec.tile, 0))

    def scored(self, lo: Ints, hi: Ints, extent: Shape) -> tuple[Ints, Ints]:
        """The boxes that the detector scores for blocks. They pass the image's far edge only to fill a stride."""
        align = np.array(self.align)
        more = np.subtract(self.halo, self.trim)  # The part of the halo that the detector returns scores for.
        first = np.maximum(lo - more, 0) // align * align
        stop = -(-np.minimum(hi + more, extent) // align) * align
        if not any(self.tile):
            return first, stop
        fixed = np.array(self.tile) > 0
        size = np.subtract(self.tile, np.multiply(self.trim, 2))
        # A fixed tile slides back inside the image rather than being padded.
        first = np.where(fixed, np.minimum(first, -(-np.maximum(extent - size, 0) // align) * align), first)
        return first, np.where(fixed, first + size, stop)

    def largest_block(self, axis: int) -> int:
        """The longest block that fits in the tile with its halo."""
        align, trim = self.align[axis], self.trim[axis]
        strides_scored = (self.tile[axis] - 2 * trim) // align
        strides_of_halo = math.ceil((self.halo[axis] - trim) / align)
        return (strides_scored - 2 * strides_of_halo) * align


def padded(voxels: Array, held: Box, wanted: Box) -> Array:
    """`wanted` from an array of (channels, *axes) that holds `held`. What is missing repeats the edge."""
    part = wanted.intersect(held)
    voxels = voxels[:, *part.within(held)]
    if part == wanted:
        return voxels
    widths = zip(np.subtract(part.lo, wanted.lo), np.subtract(wanted.hi, part.hi), strict=True)
    return np.pad(voxels, [(0, 0), *widths], mode="edge")


def checked(scores: Array, shape: Shape, trim: Shape) -> Array:
    """`scores`, if they are real numbers and fit an input of spatial `shape`."""
    if any(trim):
        shape = tuple(n - 2 * cut for n, cut in zip(shape, trim[-len(shape) :], strict=True))
    if scores.shape != shape:
        raise InputError(f"the detector returned shape {scores.shape}, but must return one score a voxel: {shape}")
    if scores.dtype.kind not in "biuf":
        raise InputError(f"the detector returned {scores.dtype}, but must return real numbers")
    return scores
