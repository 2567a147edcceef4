"""Which features a classifier uses, and their values in a block. They are ilastik's, step for step."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cascade_dask import validation
from cascade_dask.detectors.forest import feature_kernels
from cascade_dask.detectors.forest.feature_kernels import HESSIAN, TENSOR
from cascade_dask.detectors.forest.gaussian import as_volume, even_tiles, mirrored, radius, smooth, taps
from cascade_dask.detectors.forest.scratch import scratch, whole_vectors
from cascade_dask.detectors.forest.simd import WIDTH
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

# The radii of ilastik's filters, in sigmas.
_WINDOW = 2.0
_PRESMOOTH_WINDOW = 3.5
_SECOND_GAUSSIAN = 0.66
"""The ratio of the sigmas in ilastik's difference of Gaussians."""
_MARGIN = 3
"""The farthest that a feature reaches beyond its presmoothing."""
_TILE_VALUES = 2**24
# With its margins, a tile's row is a whole number of vectors.
_VOLUME_TILE = (32, 64, 154)
_PLANE_TILE = (1, 128, 282)


class Feature(NamedTuple):
    """One family at one scale (a sigma, in voxels) of one channel. Unless `is_3d`, it filters y and x only."""

    family: int
    scale: float
    is_3d: bool
    channel: int

    @property
    def columns(self) -> int:
        if self.family not in (TENSOR, HESSIAN):
            return 1
        return 3 if self.is_3d else 2

    @property
    def reach(self) -> int:
        """How many voxels on each side its value depends on."""
        return radius(_presmoothing(self.scale), _PRESMOOTH_WINDOW) + _MARGIN


class FeatureTile(NamedTuple):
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
        """The features in (family, scale, is_3d) triples, each taken on every channel."""
        items = []
        for name, scale, is_3d in selection:
            if name not in FAMILIES:
                raise InputError(f"the feature {name!r} is unknown. {validation.nearest(name, FAMILIES)}")
            sigma = validation.number("a feature's scale", scale, 0.1, MAX_SCALE)
            items += [Feature(FAMILIES.index(name), sigma, bool(is_3d), channel) for channel in range(channels)]
        return cls(tuple(items))

    @cached_property
    def columns(self) -> int:
        return sum(item.columns for item in self.items)

    @cached_property
    def halo(self) -> Shape:
        """The halo along z, y and x."""
        side = max((item.reach for item in self.items), default=0)
        depth = max((item.reach for item in self.items if item.is_3d), default=0)
        return depth, side, side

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
            key = (item.scale, item.is_3d, item.channel, self.items[:index].count(item))
            groups.setdefault(key, np.full(len(FAMILIES), -1))[item.family] = column
            column += item.columns
        return groups

    def stacks(self, voxels: Array, keep: Box) -> Iterator[FeatureTile]:
        """The features in `keep` of a patch (channels, *axes), tile by tile. Boxes have axes z, y, x."""
        values, box = as_volume(voxels, keep)
        depth, height, width = _VOLUME_TILE if box.shape[0] > 1 else _PLANE_TILE
        while depth * height * width * self.columns > _TILE_VALUES and max(depth, height) > 4:
            if height > depth:
                height //= 2
            else:
                depth //= 2
        for tile in even_tiles(box, (depth, height, width)):
            pitch = whole_vectors(tile.shape[2] + 2 * _MARGIN)
            # An odd number of vectors, so that the columns of one voxel fall in different cache sets.
            size = math.prod(tile.shape[:2]) * pitch | WIDTH
            out = scratch("features", self.columns * size).reshape(-1, size)
            for (scale, is_3d, channel, _), rows in self._groups.items():
                _fill(out, rows, values[channel], tile, scale, is_3d)
            yield FeatureTile(tile, out, pitch)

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
    """The sigma by which ilastik smooths first. It then takes each feature at a sigma of 1 at most."""
    return math.sqrt(scale**2 - 1) if scale > 1 else scale


def _derivatives(sigma: float) -> tuple[Array, ...]:
    return tuple(taps(sigma, _WINDOW, order) for order in range(3))


def _fill(out: Array, rows: Array, values: Array, tile: Box, scale: float, is_3d: bool) -> None:
    """Write the features of one scale and channel in `tile` to `out`. `rows` has each family's first row."""
    first = _presmoothing(scale)
    sigma = min(scale, 1.0)
    # One more row on each side, because passes start a vector early and end one late.
    margins = (_MARGIN if is_3d else 0, _MARGIN + 1, _MARGIN)
    sigmas = (first if is_3d else 0.0, first, first)
    smoothed = smooth(values, tile.grow(margins), sigmas, _PRESMOOTH_WINDOW, "smoothed")
    _, height, pitch = smoothed.shape
    plane = height * pitch
    volume = smoothed.reshape(-1)
    start = margins[0] * plane + margins[1] * pitch + margins[2]
    layout = (start, tile.shape[0], tile.shape[1] * pitch, plane, pitch, is_3d)
    size = plane + 2 * WIDTH | WIDTH
    work = scratch("work", feature_kernels.PLANES * size).reshape(-1, size)
    feature_kernels.pointwise(
        out, rows, volume, layout, _derivatives(sigma), _derivatives(_SECOND_GAUSSIAN * sigma), work
    )
    if rows[TENSOR] >= 0:
        # ilastik's source names these two scales the other way round, but its filter library swaps them.
        inner = _derivatives(0.5 * sigma)
        outer = taps(sigma, _WINDOW)
        reach = len(outer) - 1
        spans = zip(tile.lo, (*tile.hi[:2], tile.lo[2] + pitch), values.shape, strict=True)
        signs = tuple(mirrored(lo - reach, hi + reach, extent)[1] for lo, hi, extent in spans)
        feature_kernels.structure_tensor(out[rows[TENSOR] :], volume, layout, inner, outer, signs, work)
