"""Compiled loops over the voxels of many boxes. Importing this loads Numba."""

import numpy as np
from numba import njit

from cascade_dask.geometry import Ints, Shape
from cascade_dask.image import Array


def mean_within(voxels: Array, lo: Ints, hi: Ints) -> Array:
    """For each box, the mean of each channel of `voxels`, which has shape (channels, *axes) with up to three axes."""
    if voxels.dtype == np.float16 or not voxels.dtype.isnative:
        voxels = voxels.astype(np.float64)
    voxels = np.ascontiguousarray(voxels).reshape(len(voxels), *_padded_shape(voxels.shape[1:], 3))
    voxels.flags.writeable = False  # Numba would compile once for writable arrays and once for the others.
    return np.asarray(_means(voxels, *_padded_corners(lo, hi, 3)))


def painted(shape: Shape, lo: Ints, hi: Ints, values: Array) -> Array:
    """An array of zeros, with `values` on boxes that lie inside `shape`. Later boxes cover earlier ones."""
    canvas = np.zeros(_padded_shape(shape, 4), values.dtype)
    _paint(canvas, *_padded_corners(lo, hi, 4), values)
    return canvas.reshape(shape)


def _padded_shape(shape: Shape, ndim: int) -> Shape:
    return (1,) * (ndim - len(shape)) + shape


def _padded_corners(lo: Ints, hi: Ints, ndim: int) -> tuple[Ints, Ints]:
    """Boxes with leading axes of one voxel added, so that one compiled loop serves every dimension."""
    first = np.zeros((len(lo), ndim), np.int64)
    first[:, -lo.shape[1] :] = lo
    stop = np.ones((len(hi), ndim), np.int64)
    stop[:, -hi.shape[1] :] = hi
    return first, stop


@njit(cache=True, nogil=True)
def _means(voxels: Array, lo: Ints, hi: Ints) -> Array:
    means = np.empty((len(lo), len(voxels)))
    for row in range(len(lo)):
        size = (hi[row, 0] - lo[row, 0]) * (hi[row, 1] - lo[row, 1]) * (hi[row, 2] - lo[row, 2])
        for channel in range(len(voxels)):
            total = 0.0
            for z in range(lo[row, 0], hi[row, 0]):
                for y in range(lo[row, 1], hi[row, 1]):
                    for x in range(lo[row, 2], hi[row, 2]):
                        total += voxels[channel, z, y, x]
            means[row, channel] = total / size
    return means


@njit(cache=True, nogil=True)
def _paint(canvas: Array, lo: Ints, hi: Ints, values: Array) -> None:
    for row in range(len(lo)):
        for t in range(lo[row, 0], hi[row, 0]):
            for z in range(lo[row, 1], hi[row, 1]):
                for y in range(lo[row, 2], hi[row, 2]):
                    canvas[t, z, y, lo[row, 3] : hi[row, 3]] = values[row]
