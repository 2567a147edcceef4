"""A user's own function must not go wrong silently."""

import functools

import numpy as np
import pytest
from helpers import blobs, reference
from scipy import ndimage
from skimage.measure import block_reduce
from skimage.segmentation import watershed

import cascade_dask as cd
from cascade_dask.detectors import Function
from cascade_dask.errors import InputError


@pytest.fixture
def run(run):
    """Serial, which is much quicker than Dask and gives the same results."""
    return functools.partial(run, workers=0)


def gaussian(block):
    return ndimage.gaussian_filter(block.astype(np.float32), 2)


def strided(block):
    return np.kron(ndimage.uniform_filter(block_reduce(block / 1, 4, np.mean), 3), np.ones((4,) * block.ndim))


def narrow_band(block):
    """Answers only to one value, which no test patch is likely to hold."""
    return ndimage.binary_dilation(block == 1234, iterations=5) * 2000.0


FILTERS = {
    "gaussian": gaussian,
    "yes or no": lambda block: (gaussian(block) > 900) * 2000,
    "one-sided": lambda block: ndimage.shift(block, [3] + [0] * (block.ndim - 1), order=0),
    "maximum": lambda block: ndimage.maximum_filter(block, 5),
    "strided": strided,
}


@pytest.mark.parametrize("shape", [(600,), (72, 100), (24, 40, 36)])
@pytest.mark.parametrize("name", FILTERS)
def test_a_halo_left_out_is_found(run, name, shape):
    image, function = blobs(shape, sigma=3, share=0.3), FILTERS[name]
    result = run([cd.Stage(function, 0, 1000, block=14)], image)
    np.testing.assert_array_equal(result.labels, reference(function(image), 1000))
    stage = result.summary["stages"][0]
    assert stage["align"] == [4 if name == "strided" else 1] * len(shape)
    assert 0 < max(stage["halo"]) <= 18
    assert not result.summary["warnings"]


def test_a_reach_that_only_real_objects_show_is_found_too(run):
    image = np.zeros((64, 64), np.uint16)
    image[15, 17] = image[40, 30] = 1234
    result = run([cd.Stage(narrow_band, 0, 1000, block=16)], image)
    np.testing.assert_array_equal(result.labels, reference(narrow_band(image), 1000))


def test_holes_are_filled_across_blocks(run):
    y, x = np.ogrid[:90, :90]
    image = (np.abs(np.hypot(y - 44, x - 30) - 11) < 1.5).astype(np.uint8)
    result = run([cd.Stage(ndimage.binary_fill_holes, block=30)], image)
    np.testing.assert_array_equal(result.labels, ndimage.binary_fill_holes(image))


def test_a_stated_grid_is_used_and_its_seams_are_recorded(run):
    with pytest.warns(cd.CascadeWarning, match=r"a halo of \[2, 2\] leaves seams"):
        short = run([cd.Stage(gaussian, 0, 1000, block=16, halo=2)], blobs((64, 64))).summary
    enough = run([cd.Stage(gaussian, 0, 1000, block=16, halo=8)], blobs((64, 64))).summary
    assert short["stages"][0]["halo"] == [2, 2]
    assert short["stages"][0]["seam_error"] > 1
    assert short["stages"][0]["stated_grid"]
    assert len(short["warnings"]) == 1
    assert (enough["stages"][0]["seam_error"], enough["warnings"]) == (0, [])


def test_a_halo_that_is_too_short_is_raised(run):
    image = blobs((400, 400), share=0.3)
    result = run([cd.Stage(gaussian, 0, 1000, halo=2)], image)
    np.testing.assert_array_equal(result.labels, reference(gaussian(image), 1000))
    assert not result.summary["stages"][0]["stated_grid"]


def test_a_2d_function_runs_plane_by_plane_and_objects_still_join(run):
    def flat(plane):
        assert plane.ndim == 3
        return gaussian(plane[1])

    image = np.stack([blobs((9, 40, 40), seed, share=0.3) for seed in (0, 1)])
    result = run([cd.Stage(Function(flat, ndim=2), 0, 1000, block=(4, 16, 16))], cd.open_image(image, axes="czyx"))
    np.testing.assert_array_equal(result.labels, reference(np.stack([gaussian(plane) for plane in image[1]]), 1000))
    assert result.summary["stages"][0]["halo"][0] == 0


def test_a_reach_that_depends_on_the_objects_is_found_between_real_blocks(run):
    image = blobs((300, 300), sigma=4, share=0.5)

    def filled(block):
        return ndimage.binary_fill_holes(block > 1000)

    np.testing.assert_array_equal(run([cd.Stage(filled, block=64)], image).labels, reference(filled(image)))


def watershed_labels(block):
    depth = ndimage.distance_transform_edt(block > 0)
    return watershed(-depth, ndimage.label(depth > 4.5)[0], mask=block > 0)


@pytest.mark.filterwarnings("ignore:.*belongs to the block and halo")
@pytest.mark.parametrize("ndim", [2, 3])
def test_instances_that_touch_stay_apart(run, ndim):
    places = np.indices((40,) * ndim).T
    image = np.any([np.linalg.norm(places - [x, *[20] * (ndim - 1)], axis=-1) <= 6 for x in (9, 20, 31)], 0).T * 9
    result = run([cd.Stage(Function(watershed_labels, instances=True), block=20, halo=14, align=1)], image)
    assert result.count == 3
    assert result.objects["voxels"].sum() > 0.95 * np.count_nonzero(image)


def test_labels_that_touch_are_refused_until_instances_is_set(run):
    image = np.zeros((40, 40), np.uint8)
    image[10:30, 5:20], image[10:30, 20:35] = 1, 2
    for threshold in (0, 0.5):
        with pytest.raises(InputError, match="Set instances = true"):
            run([cd.Stage(np.copy, 0, threshold)], image)
    assert [run([cd.Stage(Function(np.copy, instances=given))], image).count for given in (True, False)] == [2, 1]


def test_labels_that_do_not_touch_and_masked_intensities_need_no_setting(run):
    image = np.minimum(blobs((90, 90), sigma=4, share=0.3), 1100)
    for function in (lambda block: reference(block, 1000), lambda block: block * (block > 1000)):
        np.testing.assert_array_equal(run([cd.Stage(function)], image).labels, reference(image, 1000))


@pytest.mark.parametrize("detector", [cd.detectors.Intensity(), gaussian])
def test_a_forgotten_threshold_is_refused(run, tmp_path, detector):
    image = blobs((40, 40), share=0.5) + 2
    with pytest.raises(InputError, match="Set the threshold"):
        run([cd.Stage(detector)], image, tmp_path / "out")
    assert run([cd.Stage(detector, 0, 0)], image, tmp_path / "out").count == 1


@pytest.mark.parametrize("key", ["align", "halo", "block", "margin"])
@pytest.mark.parametrize("size", [10**9, 1e12, 1e30])
def test_a_huge_size_is_used_or_refused(key, size):
    image = blobs((64, 64))
    try:
        stages = [cd.Stage(gaussian, 1, 1000, **{key: size}), cd.Stage(gaussian, 0, 1000)]
        forecast = cd.plan(cd.Cascade(stages), image)
    except InputError as error:
        assert key in str(error)
    else:
        assert key != "align" and forecast.stages[0].blocks == 1
