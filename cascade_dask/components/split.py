"""Divides a component into the round objects that touch in it. The answer depends on its voxels alone."""

import functools

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree
from skimage.segmentation import watershed

from cascade_dask.components.peaks import lone_peaks
from cascade_dask.components.pieces import Pieces
from cascade_dask.components.raster import Raster
from cascade_dask.geometry import Ints, by_value
from cascade_dask.image import Array

MAX_SPLIT_VOXELS = 2**26
"""A component whose bounding box holds more is left whole."""

# Lengths are in diameters.
_BLUR = 0.06
_LEAST_DEPTH = 0.12
_LEAST_APART = 0.5
_NECK = 0.92


def divided(
    voxels: Pieces,
    label: Ints,
    components: Pieces,
    unclosed: Ints,
    diameter: tuple[float, ...],
    min_size: int,
    connectivity: int,
) -> tuple[Ints, Array, int]:
    """New labels for `voxels`, whose `label` is their row in `components`; which stay loose; and a count.

    A closed component that is marked and large enough is divided. One among `unclosed` stays loose, with a label for
    each voxel, until it is closed. One past the limit is neither, and is counted once it is closed: a component only
    grows, so this does not depend on how it was put together. `diameter` is in voxels on each axis, and 0 on those
    that objects do not extend along.
    """
    fits = (components.hi - components.lo).prod(axis=1, dtype=np.float64) <= MAX_SPLIT_VOXELS
    is_open = np.isin(np.arange(len(fits)), unclosed)
    wanted = ~is_open & components.marked & (components.voxels >= min_size)
    loose, axes = (is_open & fits)[label], np.flatnonzero(diameter)
    part, rows = np.cumsum(loose) * loose, np.flatnonzero((wanted & fits)[label])
    for _, members in by_value(label[rows]):
        part[rows[members]] = _parts(voxels.lo[rows[members]][:, axes], np.array(diameter)[axes], connectivity)
    return np.unique(label * (len(label) + 1) + part, return_inverse=True)[1], loose, int((wanted & ~fits).sum())


def _parts(points: Ints, diameter: Array, connectivity: int) -> Ints | int:
    points = points - points.min(axis=0) + 1
    shape = points.max(axis=0) + 2
    if np.linalg.norm(np.maximum((shape - 1) / diameter - 2 * _LEAST_DEPTH, 0)) < _LEAST_APART:
        return 0
    mask = np.zeros(shape, bool)
    mask[*points.T] = True
    # A dark nucleus or a speck of noise leaves a hole, around which the distance would have several peaks.
    outside = ndimage.label(~mask)[0]
    depth = ndimage.distance_transform_edt(outside != outside.flat[0], 1 / diameter)
    for axis, size in enumerate(diameter.tolist()):
        depth = ndimage.correlate1d(depth, _blur(size), axis, mode="constant")
    seeds = _seeds(depth, diameter)
    if len(seeds) < 2:
        return 0
    markers = np.zeros(shape, np.int32)
    markers[*seeds.T] = np.arange(1, len(seeds) + 1)
    basins = watershed(-depth, markers, min(connectivity, mask.ndim), mask=outside != outside.flat[0])
    return np.asarray(basins[*points.T] - 1)


def _seeds(depth: Array, diameter: Array) -> Ints:
    """The peaks that are deep enough, have a neck between them and any deeper one, and lie far enough from it."""
    rimmed = np.zeros(np.add(depth.shape, 2))
    rimmed[(slice(1, -1),) * depth.ndim] = depth
    found = lone_peaks(rimmed.ravel(), _around(depth.ndim) @ rimmed.strides // rimmed.itemsize, _LEAST_DEPTH, _NECK)
    if len(found) < 2:
        return found
    peaks = np.column_stack(np.unravel_index(found, rimmed.shape)) - 1
    kept = np.ones(len(peaks), bool)
    for deeper, other in sorted(KDTree(peaks / diameter).query_pairs(_LEAST_APART)):
        kept[other] &= ~kept[deeper]
    return np.asarray(peaks[kept])


@functools.cache
def _around(ndim: int) -> Ints:
    return Raster((1,) * ndim, ndim, ndim).steps


@functools.cache
def _blur(diameter: float) -> Array:
    """Kept, since making the weights takes longer than applying them to a cell."""
    sigma = max(_BLUR * diameter, 0.5)
    radius = int(2.5 * sigma + 0.5)
    weights = np.exp(-0.5 / sigma**2 * np.arange(-radius, radius + 1) ** 2)
    return np.asarray(weights / weights.sum())
