"""Runs, their labelling and their measures, without an engine around them."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from skimage.measure import label

from cascade_dask.geometry import Grid
from cascade_dask.objects import MAX, MEASURES, Foreground, Measure, Raster, Runs, components, paint
from cascade_dask.objects.runs import encode

MEASURED = (*MEASURES, Measure("peak", "score", MAX))


@st.composite
def scenes(draw):
    """Classes from 0 to 2, scores, a raster, and the runs of the classes when they are cut into blocks."""
    shape = tuple(draw(st.lists(st.integers(1, 7), min_size=2, max_size=3)))
    blocks = Grid(shape, tuple(draw(st.integers(1, side)) for side in shape))
    raster = Raster(shape, len(shape), draw(st.integers(1, len(shape))))
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    classes = random.integers(0, draw(st.integers(2, 3)), shape)
    classes.flat[0] = 1
    scores = random.integers(1, 100, shape)
    parts = []
    for block in random.permutation(blocks.count):
        box = blocks.box(int(block))
        own = classes[box.slices]
        parts += encode(Foreground(own > 0, {"score": scores[box.slices]}, own), box.lo, raster, MEASURED, True)
    return classes, scores, raster, Runs.join(parts)


def painted(raster, runs, values):
    offsets = np.ravel_multi_index(tuple(raster.points(runs.start).T), raster.shape)
    return paint(offsets, runs.lengths, values, np.prod(raster.shape), int).reshape(raster.shape)


@settings(max_examples=60)
@given(scenes())
def test_runs_paint_back_to_their_image_and_keep_their_voxels(scene):
    classes, scores, raster, runs = scene
    np.testing.assert_array_equal(painted(raster, runs, runs.label), classes)
    np.testing.assert_array_equal(runs.voxel_values["score"], scores[classes > 0])
    np.testing.assert_array_equal(runs.take(runs.label == 1).voxel_values["score"], scores[classes == 1])


@settings(max_examples=60)
@given(scenes(), st.sampled_from([Raster.touching, Raster.links]))
def test_linked_runs_are_the_components_of_scikit_image(scene, pairs):
    classes, scores, raster, runs = scene
    # scikit-image numbers in another order where an axis has length 1, so the image gets a spare voxel on each.
    truth = label(np.pad(classes, (0, 1)), connectivity=raster.connectivity)[*map(slice, classes.shape)]
    owners = components(len(runs), *pairs(raster, runs.start, runs.stop, runs.label))
    objects = runs.pieces(raster, MEASURED).combine(owners, MEASURED)
    order = objects.raster_order()
    np.testing.assert_array_equal(painted(raster, runs, np.argsort(order)[owners] + 1), truth)

    objects = objects.take(order)
    ids = np.arange(1, truth.max() + 1)
    np.testing.assert_array_equal(objects.voxels, np.bincount(truth.ravel())[1:])
    np.testing.assert_array_equal(objects["score"], ndimage.sum_labels(scores, truth, ids))
    np.testing.assert_array_equal(objects["peak"], ndimage.maximum(scores, truth, ids))
    np.testing.assert_allclose(objects.moments / objects.voxels[:, None], ndimage.center_of_mass(truth, truth, ids))
    assert [tuple(map(slice, lo, hi)) for lo, hi in zip(objects.lo, objects.hi, strict=True)] == ndimage.find_objects(
        truth
    )
