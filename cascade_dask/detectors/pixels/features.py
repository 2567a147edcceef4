"""Which features a classifier uses, and their values in a block. They are ilastik's, step for step."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cascade_dask import validation
from cascade_dask.detectors.pixels import families
from cascade_dask.detectors.pixels.families import HESSIAN, TENSOR
from cascade_dask.detectors.pixels.gaussian import as_volume, even_tiles, mirrored, radius, smooth, taps
from cascade_dask.detectors.pixels.lanes import WIDTH
from cascade_dask.detectors.pixels.scratch import scratch, whole_vectors
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box, Ints, Shape
from cascade_dask.image import Array

FAMILIES = (
    "GaussianSmoothing",
    "LaplacianOfGaussian",
    "GaussianGradientMagnitude",
    "DifferenceOfGaussians",
    "StructureTensorEigenvalues",
    "HessianOfGaussianEigenvalues",
)
MAX_SCALE = 64

_WINDOW, _PRESMOOTH_WINDOW = 2.0, 3.5
_MARGIN = 3
_STACK_VALUES = 2**24
_TILE = {True: (32, 64, 154), False: (1, 128, 282)}


class Feature(NamedTuple):
    """One family at one scale (a sigma, in voxels) of one channel. Unless `solid`, it filters y and x only."""

    family: int
    scale: float
    solid: bool
    channel: int

    @property
    def columns(self) -> int:
        return 2 + self.solid if self.family in (TENSOR, HESSIAN) else 1


class Stack(NamedTuple):
    """The features of a tile. Each row of `values` is flat (z, y, pitch), and is valid until the next tile."""

    box: Box
    values: Array
    pitch: int

    def shaped(self) -> Array:
        """With shape (columns, z, y, x)."""
        depth, height, width = self.box.shape
        return self.values[:, : depth * height * self.pitch].reshape(-1, depth, height, self.pitch)[..., :width]


@dataclass(frozen=True)
class Features:
    """Features in the order of their columns. Eigenvalues take a column each, largest first."""

    items: tuple[Feature, ...]

    @classmethod
    def of(cls, selection: Sequence[tuple[str, float, bool]], channels: int) -> Features:
        """From (family, scale, solid) triples, each taken on every channel."""
        items = []
        for name, scale, solid in selection:
            if name not in FAMILIES:
                raise InputError(f"the feature {name!r} is unknown. {validation.nearest(name, FAMILIES)}")
            sigma = validation.number("a feature's scale", scale, 0.1, MAX_SCALE)
            items += [Feature(FAMILIES.index(name), sigma, bool(solid), channel) for channel in range(channels)]
        return cls(tuple(items))

    @cached_property
    def columns(self) -> int:
        return sum(item.columns for item in self.items)

    @cached_property
    def halo(self) -> Shape:
        """Along z, y and x."""
        reach = [(radius(_presmoothing(i.scale), _PRESMOOTH_WINDOW) + _MARGIN, i.solid) for i in self.items]
        side = max((n for n, _ in reach), default=0)
        return max((n for n, solid in reach if solid), default=0), side, side

    def only(self, columns: Array) -> tuple[Features, Array]:
        """The features that some columns need, and each old column's number among theirs."""
        owner = np.repeat(np.arange(len(self.items)), [item.columns for item in self.items])
        kept = np.unique(owner[columns])
        return Features(tuple(self.items[i] for i in kept)), np.cumsum(np.isin(owner, kept)) - 1

    @cached_property
    def _groups(self) -> dict[tuple[float, bool, int, int], Array]:
        """For each scale of each channel, the first column of each family, or -1. A repeat gets its own group."""
        groups: dict[tuple[float, bool, int, int], Array] = {}
        column = 0
        for index, item in enumerate(self.items):
            key = (item.scale, item.solid, item.channel, self.items[:index].count(item))
            groups.setdefault(key, np.full(len(FAMILIES), -1))[item.family] = column
            column += item.columns
        return groups

    def stacks(self, voxels: Array, keep: Box) -> Iterator[Stack]:
        """The features in `keep` of a patch (channels, *axes), tile by tile. Boxes have axes z, y, x."""
        values, box = as_volume(voxels, keep)
        largest = list(_TILE[box.shape[0] > 1])
        while math.prod(largest) * self.columns > _STACK_VALUES and max(largest[:2]) > 4:
            largest[largest[1] > largest[0]] //= 2
        for tile in even_tiles(box, largest):
            pitch = whole_vectors(tile.shape[2] + 2 * _MARGIN)
            # An odd number of vectors, so that the columns of one voxel fall in different cache sets.
            size = math.prod(tile.shape[:2]) * pitch | WIDTH
            out = scratch("features", self.columns * size).reshape(-1, size)
            for (scale, solid, channel, _), rows in self._groups.items():
                _fill(out, rows, values[channel], tile, scale, solid)
            yield Stack(tile, out, pitch)

    def at(self, voxels: Array, points: Ints) -> Array:
        """The features of a patch at some voxels, a row each."""
        found = np.empty((len(points), self.columns), np.float32)
        keep = Box.between(points.min(0), points.max(0) + 1)
        points = np.pad(points, [(0, 0), (3 - points.shape[1], 0)])
        for stack in self.stacks(voxels, keep):
            inside = stack.box.holds(points)
            found[inside] = stack.shaped()[:, *(points[inside] - stack.box.lo).T].T
        return found


def _presmoothing(scale: float) -> float:
    """ilastik smooths most of the way first, then takes each feature at a sigma of 1 at most."""
    return math.sqrt(scale**2 - 1) if scale > 1 else scale


def _derivatives(sigma: float) -> tuple[Array, ...]:
    return tuple(taps(sigma, _WINDOW, order) for order in range(3))


def _fill(out: Array, rows: Array, values: Array, tile: Box, scale: float, solid: bool) -> None:
    first, sigma = _presmoothing(scale), min(scale, 1.0)
    # One more row on each side, because passes start a vector early and end one late.
    margins = (_MARGIN * solid, _MARGIN + 1, _MARGIN)
    smoothed = smooth(values, tile.grow(margins), (first * solid, first, first), _PRESMOOTH_WINDOW, "smoothed")
    _, height, pitch = smoothed.shape
    plane, volume = height * pitch, smoothed.reshape(-1)
    start = margins[0] * plane + margins[1] * pitch + margins[2]
    layout = (start, tile.shape[0], tile.shape[1] * pitch, plane, pitch, solid)
    size = plane + 2 * WIDTH | WIDTH
    work = scratch("work", families.PLANES * size).reshape(-1, size)
    families.pointwise(out, rows, volume, layout, _derivatives(sigma), _derivatives(0.66 * sigma), work)
    if rows[TENSOR] >= 0:
        # ilastik's source names these two scales the other way round, but its filter library swaps them.
        inner, outer = _derivatives(0.5 * sigma), taps(sigma, _WINDOW)
        reach = len(outer) - 1
        spans = zip(tile.lo, (*tile.hi[:2], tile.lo[2] + pitch), values.shape, strict=True)
        signs = tuple(mirrored(lo - reach, hi + reach, extent)[1] for lo, hi, extent in spans)
        families.structure_tensor(out[rows[TENSOR] :], volume, layout, inner, outer, signs, work)
