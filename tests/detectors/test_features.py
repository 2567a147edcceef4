"""The compiled filters against SciPy and LAPACK, and against themselves in other tilings."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from cascade_dask.detectors.forest.gaussian import difference
from cascade_dask.detectors.pixels.features import FAMILIES, Features
from cascade_dask.detectors.trimmed import relative
from cascade_dask.geometry import Box


def filtered(values, sigma, window, axes, *along):
    """A Gaussian over `axes`, differentiated once for each entry of `along`."""
    x = np.arange(-int(window * sigma + 0.5), int(window * sigma + 0.5) + 1)
    bell = np.exp(-(x**2) / (2 * sigma**2))
    for axis in axes:
        order = along.count(axis)
        weights = [bell, x * bell, (x**2 / sigma**2 - 1) * bell][order]
        weights = weights - weights.mean() * (order == 2)
        values = ndimage.correlate1d(values, weights / (weights @ x**order) * max(order, 1), axis, mode="mirror")
    return values


def expected(values, family, scale, solid):
    axes, s = range(values.ndim)[-2 - solid :], min(scale, 1)
    values = filtered(values.astype(float), np.sqrt(scale**2 - 1) if scale > 1 else scale, 3.5, axes)

    def at(sigma, *along, of=values):
        return filtered(of, sigma, 2, axes, *along)

    def eigenvalues(entry):
        matrix = np.array([[entry(a, b) for a in axes] for b in axes])
        return np.moveaxis(np.linalg.eigvalsh(np.moveaxis(matrix, (0, 1), (-2, -1))), -1, 0)[::-1]

    return [
        lambda: [at(s)],
        lambda: [sum(at(s, a, a) for a in axes)],
        lambda: [np.sqrt(sum(at(s, a) ** 2 for a in axes))],
        lambda: [at(s) - at(0.66 * s)],
        lambda: eigenvalues(lambda a, b: at(s, of=at(s / 2, a) * at(s / 2, b))),
        lambda: eigenvalues(lambda a, b: at(s, a, b)),
    ][FAMILIES.index(family)]()


def computed(features, voxels, keep=None):
    keep = keep or Box.of(voxels.shape[1:])
    full = Box((0, 0, *keep.lo)[-3:], (1, 1, *keep.hi)[-3:])
    out = np.empty((features.columns, *full.shape), np.float32)
    for stack in features.stacks(voxels, keep):
        out[:, *stack.box.within(full)] = stack.shaped()
    return out.reshape(-1, *keep.shape)


@pytest.mark.parametrize(
    ("shape", "solid"),
    [((35, 66, 12), True), ((2, 3, 160), True), ((1, 1, 1), True), ((3, 9, 27), False), ((131, 290), False)],
)
def test_every_family_is_what_scipy_gives(shape, solid):
    voxels = np.random.default_rng(0).integers(0, 256, (2, *shape), np.uint8)
    selection = list(itertools.product(FAMILIES, (0.7, 1.0, 3.5), [solid]))
    found = iter(computed(Features.of(selection, 2), voxels))
    for feature, channel in itertools.product(selection, voxels):
        for column in (wanted := expected(channel, *feature)):
            np.testing.assert_allclose(next(found), column, atol=1e-4 + 1e-5 * np.abs(wanted).max(), rtol=0)
    assert next(found, None) is None


def test_a_family_alone_or_repeated_is_the_same_as_among_the_others():
    voxels = np.random.default_rng(0).random((1, 6, 9, 20))
    together = computed(Features.of([(family, 1.6, True) for family in FAMILIES], 1), voxels)
    twice = [computed(Features.of([(family, 1.6, True)] * 2, 1), voxels) for family in FAMILIES]
    for half in (0, 1):
        np.testing.assert_array_equal(np.concatenate([np.split(part, 2)[half] for part in twice]), together)


@settings(max_examples=40)
@given(st.data())
def test_any_block_with_its_halo_gives_the_same_bits(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 44), min_size=1, max_size=3)))
    spans = [sorted(data.draw(st.lists(st.integers(0, n), min_size=2, max_size=2, unique=True))) for n in shape]
    block, whole = Box(*zip(*spans, strict=True)), Box.of(shape)
    voxels = np.random.default_rng(0).normal(1000, 300, (1, *shape))
    selection = [(family, scale, len(shape) == 3 and scale < 2) for family in FAMILIES for scale in (0.3, 1.6, 2.5)]
    features = Features.of(selection, 1)
    read = block.grow(features.halo[-len(shape) :]).intersect(whole)
    part = computed(features, voxels[:, *read.slices], relative(block, read))
    np.testing.assert_array_equal(part, computed(features, voxels)[:, *block.slices])

    sigmas = [1.0] * len(shape), [2.0] * len(shape)
    read = block.grow([6] * len(shape)).intersect(whole)
    part, full = (
        difference(voxels[:, *read.slices], relative(block, read), *sigmas, 3),
        difference(voxels, whole, *sigmas, 3),
    )
    np.testing.assert_array_equal(part, full[block.slices])
    first, second = (ndimage.gaussian_filter(voxels[0], sigma, mode="mirror", truncate=3) for sigma in sigmas)
    np.testing.assert_allclose(full, first - second, atol=1e-3)
