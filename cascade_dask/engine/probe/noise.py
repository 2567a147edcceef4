"""Test patches of noise, on which a detector's reach is first measured."""

from typing import Any

import numpy as np

from cascade_dask.geometry import Box
from cascade_dask.image import Array

_SPECKS = ((11, 0.08), (5, 0.1), (2, 0.02))
"""The side of each kind of speck, and the share of the patch that it covers."""
_MEAN_HALVINGS = 3
"""How often a speck's brightness is halved, on average, from the brightest."""
_LEAST_NOISE_SHARE = 1 / 4096
"""Even a blank sample is taken to vary by this share of the brightest value."""


def speckled(voxels: Array, seed: int) -> Array:
    """`voxels` with noise, and with specks of every brightness, so that most detectors respond somewhere.

    An odd `seed` gives only the largest specks, on black, for detectors that the image's own background saturates.
    """
    random = np.random.default_rng(seed)
    brightest = _brightest(voxels)
    values = voxels.astype(np.float64)
    values += random.normal(0, max(float(values.std()), brightest * _LEAST_NOISE_SHARE) / 2, values.shape)
    specks = list(_SPECKS)
    if seed % 2:
        values[...] = 0
        specks = specks[:1]
    for side, share in specks:
        values = _with_specks(values, side, share, brightest, random)
    values = np.clip(values, min(float(voxels.min()), 0), brightest)
    return (values if voxels.dtype.kind == "f" else values.round()).astype(voxels.dtype)


def _brightest(voxels: Array) -> float:
    """A value as bright as an object of this image is likely to be. Wide types seldom use all their range."""
    largest = float(np.abs(voxels).max())
    limit = float(np.iinfo(voxels.dtype).max) if voxels.dtype.kind in "iu" else max(1.0, 2 * largest)
    return min(limit, max(2.0**16, 4 * largest))


def _with_specks(values: Array, side: int, share: float, brightest: float, random: np.random.Generator) -> Array:
    """`values`, with `share` of the cells of a grid of `side` painted over, each with its own brightness."""
    channels, *shape = values.shape
    cells = Box.of(shape).cells((side,) * len(shape)).hi
    cell_of_voxel: tuple[Any, ...] = np.ix_(*(np.arange(length) // side for length in shape))
    is_speck = (random.random(cells) < share)[cell_of_voxel]
    brightness = brightest * 2 ** -random.exponential(_MEAN_HALVINGS, (channels, *cells))[:, *cell_of_voxel]
    return np.where(is_speck, brightness * random.uniform(0.8, 1, values.shape), values)
