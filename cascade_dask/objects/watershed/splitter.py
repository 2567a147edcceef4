"""Divides a component into the round objects that touch in it. The answer depends on its voxels and scores alone."""

import math

import numpy as np
from scipy.spatial import KDTree

from cascade_dask.geometry import Ints
from cascade_dask.image import Array
from cascade_dask.objects.raster import Raster
from cascade_dask.objects.watershed import valleys
from cascade_dask.objects.watershed.peaks import lone_peaks, watershed
from cascade_dask.objects.watershed.solid import Solid, blur, distance

# Lengths are in diameters.
_BLUR = 0.06
_LEAST_DEPTH = 0.12
_LEAST_APART = 0.5
_NECK = 0.92
_WIDEST_SINGLE = 2.5  # Six objects that touch in a ring span 3.
_DEPTH_STEPS = 1024  # Depths are kept in 16 bits, as whole numbers of so many steps to a diameter.


class Splitter:
    """A watershed on the distance to the background, whose parts the scores may join again.

    `diameter` is in voxels on each axis, and 0 on those that objects do not extend along.
    """

    def __init__(self, raster: Raster, diameter: tuple[float, ...]) -> None:
        self.raster = raster
        self.axes = np.flatnonzero(diameter)
        self.diameter = np.array(diameter)[self.axes]
        self._strides = raster.strides[self.axes]
        self._weights = [_gaussian(max(_BLUR * size, 0.5)) for size in self.diameter]
        self._connected = _neighbour_rows(raster)
        self._around = _neighbour_rows(Raster(raster.shape, raster.joined, raster.joined))
        unit_ball = math.pi ** (len(self.axes) / 2) / math.gamma(len(self.axes) / 2 + 1)
        self._typical_voxels = unit_ball * float((self.diameter / 2).prod())

    def has_room(self, extents: Ints) -> Array:
        """Whether two objects' centres fit in each of the bounding boxes of these extents."""
        room = np.maximum((extents[:, self.axes] + 1) / self.diameter - 2 * _LEAST_DEPTH, 0)
        return np.asarray(np.linalg.norm(room, axis=1) >= _LEAST_APART)

    def parts(self, component: Solid, extent: Ints, scores: Array) -> tuple[Ints, Ints]:
        """The places in a component's map at which a part begins or goes on, and the number of that part.

        `extent` is that of its bounding box, and `scores` is its map of scores.
        """
        solid = self._filled(component, extent)
        depth = self._depth(solid)
        seeds = self._seeds(solid, depth)
        if len(seeds) < 2:
            return np.zeros(1, np.int64), np.zeros(1, np.int64)
        part = watershed(solid, depth, self._connected, seeds)
        if solid is not component:
            scores = solid.spread(component, scores, scores.min())
        whole = valleys.joined(solid, part, depth, scores, self._connected, _DEPTH_STEPS)
        begins = np.append(0, np.flatnonzero(part[1:] != part[:-1]) + 1)
        return component.places(solid.keys(begins)), whole[part[begins]]

    def _filled(self, component: Solid, extent: Ints) -> Solid:
        """A dark nucleus or a speck of noise leaves a hole, around which the distance would have several peaks.

        In a large component, a hole with room for a whole object is the space within a loop or a ring of objects.
        """
        if len(self.raster.shape) == 1:
            return component
        may_be_single = (extent[self.axes] <= _WIDEST_SINGLE * self.diameter).all()
        across = self._strides[self._strides > 1]
        largest = math.inf if may_be_single else self._typical_voxels
        return component.filled(int(self.raster.strides[-2]), np.append(across, -across), largest)

    def _depth(self, solid: Solid) -> Array:
        depth = distance(solid, self._strides, _DEPTH_STEPS / self.diameter)
        for stride, weights in zip(self._strides, self._weights, strict=True):
            blur(solid, depth, stride, weights)
        return np.asarray(np.minimum(depth, np.iinfo(np.uint16).max, out=depth).astype(np.uint16))

    def _seeds(self, solid: Solid, depth: Array) -> Ints:
        """The peaks that are deep enough, have a neck between them and any deeper one, and lie far enough from it."""
        peaks = lone_peaks(solid, depth, self._around, _LEAST_DEPTH * _DEPTH_STEPS, _NECK)
        if len(peaks) < 2:
            return peaks
        points = self.raster.points(solid.keys(peaks))[:, self.axes]
        # From the component's own corner, so that rounding does not depend on where it lies.
        pairs = KDTree((points - points.min(axis=0)) / self.diameter).query_pairs(_LEAST_APART, output_type="ndarray")
        kept = np.ones(len(peaks), bool)
        for deeper, other in pairs[np.argsort(pairs[:, 0])]:
            kept[other] &= ~kept[deeper]
        return np.asarray(peaks[kept])


def _neighbour_rows(raster: Raster) -> Ints:
    """A voxel's neighbours, in the form that `solid.neighbours` takes."""
    steps = raster.steps[raster.steps[:, -1] == 0]
    reach = np.count_nonzero(steps, axis=1) < raster.connectivity
    return np.vstack([(0, 1), np.column_stack([raster.keys(steps), reach])]).astype(np.int64)


def _gaussian(sigma: float) -> Array:
    radius = int(2.5 * sigma + 0.5)
    weights = np.exp(-0.5 / sigma**2 * np.arange(-radius, radius + 1) ** 2)
    return np.asarray(weights / weights.sum())
