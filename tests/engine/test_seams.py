"""A function that no halo satisfies gives the whole image's objects, or is refused."""

import functools

import numpy as np
import pytest
import tifffile
from helpers import blobs, pyramid, reference
from scipy import ndimage
from skimage import exposure, filters, morphology, segmentation

import cascade_dask as cd
from cascade_dask.detectors import Function, Intensity
from cascade_dask.engine.probe.result import ProbeResult
from cascade_dask.errors import InputError

IMAGE = blobs((150, 170), sigma=3, share=0.45)
HUGE = np.broadcast_to(np.uint16(900), (5000, 5000))


@pytest.fixture
def run(run):
    """Serial, which is much quicker than Dask and gives the same results."""
    return functools.partial(run, workers=0)


def smoothed(block):
    return ndimage.gaussian_filter(block.astype(np.float32), 2)


def largest(block):
    labels, count = ndimage.label(block > 1000)
    return labels == 1 + np.argmax(np.bincount(labels.ravel(), minlength=2)[1:]) if count else labels > 0


def otsu(block):
    return block > filters.threshold_otsu(block)


def filled_in_a_band(block):
    """Answers only to one value, so made-up patches show nothing."""
    return ndimage.binary_fill_holes(block == 1234)


NOT_LOCAL = {
    "filled holes": lambda block: ndimage.binary_fill_holes(block > 1000),
    "filled holes of dark objects": lambda block: ndimage.binary_fill_holes(block < 1000),
    "filled, then smoothed": lambda block: smoothed(ndimage.binary_fill_holes(block > 1000)),
    "smoothed, then filled": lambda block: ndimage.binary_fill_holes(smoothed(block) > 1000),
    "cleared border": lambda block: segmentation.clear_border(block > 1000),
    "small objects": lambda block: reference(block, 1000, min_size=3000) > 0,
    "hysteresis": lambda block: filters.apply_hysteresis_threshold(block, 1000, 1400),
    "largest": largest,
    "domes": lambda block: block - morphology.reconstruction(block - 300.0, block) > 100,
    "share of the maximum": lambda block: block > 0.7 * block.max(),
    "above the minimum": lambda block: (block - block.min()) / 2000,
    "percentile": lambda block: block / (2 * np.percentile(block, 90) + 1),
    "otsu": otsu,
    "clahe": exposure.equalize_adapthist,
}


@pytest.mark.parametrize("name", NOT_LOCAL)
def test_it_runs_as_one_block(run, name):
    function = NOT_LOCAL[name]
    result = run([cd.Stage(function, block=32)], IMAGE)
    np.testing.assert_array_equal(result.labels, reference(function(IMAGE)))
    assert result.summary["stages"][0]["block"] == list(IMAGE.shape)
    assert not result.summary["warnings"]


@pytest.mark.parametrize("name", ["filled holes", "hysteresis", "otsu"])
@pytest.mark.parametrize("half_a_grid", [{"block": 512}, {"halo": 100}])
def test_too_large_an_image_is_refused(name, half_a_grid):
    with pytest.raises(InputError, match=r"\[5000, 5000\], past the limit of 16,777,216 voxels.*both block and halo"):
        cd.plan(cd.Cascade([cd.Stage(NOT_LOCAL[name], **half_a_grid)]), HUGE)


def test_a_stated_grid_is_the_function_on_each_block(run):
    image = IMAGE[:128, :128]
    with pytest.warns(cd.CascadeWarning, match="belongs to the block and halo"):
        result = run([cd.Stage(otsu, block=64, halo=0)], image)
    tiles = [[otsu(tile) for tile in np.hsplit(row, 2)] for row in np.vsplit(image, 2)]
    np.testing.assert_array_equal(result.labels, reference(np.block(tiles)))
    assert (result.summary["stages"][0]["stated_grid"], result.summary["stages"][0]["seam_error"]) == (True, None)


def test_a_bounded_reach_gets_its_halo_on_a_large_image():
    stage = cd.Stage(lambda block: reference(block, 1000, min_size=100) > 0)
    assert 100 <= min(cd.plan(cd.Cascade([stage]), HUGE).stages[0].halo) <= 200


def test_planes_are_whole_one_by_one(run):
    stack = np.stack([IMAGE, IMAGE // 2])
    result = run([cd.Stage(Function(otsu, ndim=2), block=(2, 32, 32))], stack)
    np.testing.assert_array_equal(result.labels, reference(np.stack([otsu(plane) for plane in stack])))


def ring():
    y, x = np.ogrid[:160, :160]
    return (np.abs(np.hypot(y - 80, x - 80) - 60) < 3) * np.uint16(1234)


@pytest.mark.parametrize("options", [{}, {"region": "y=10:40,x=70:90"}])
def test_what_only_real_objects_show_starts_a_cascade_again(run, tmp_path, options):
    stages = [cd.Stage(Intensity(), 1, 0, margin=40), cd.Stage(filled_in_a_band, block=32)]
    for _ in ("first", "again"):
        result = run(stages, pyramid(ring(), [2]), tmp_path / "out", **options)
        np.testing.assert_array_equal(result.labels, filled_in_a_band(ring()))


def test_an_object_larger_than_any_block_is_not_dropped_as_small(run):
    image = np.zeros((200, 200), np.uint16)
    image[20:180, 20:180] = 2000
    assert run([cd.Stage(lambda block: reference(block, 1000, min_size=20000) > 0, block=64)], image).count == 1


@pytest.mark.parametrize("fits", [True, False])
def test_a_seam_far_from_the_fullest_block_is_found(run, monkeypatch, fits):
    def function(block):
        """Of the objects that hold a marked voxel, the halo must reach that voxel."""
        marked = ndimage.binary_propagation(block == 7, mask=(block == 7) | (block == 5))
        return marked | ndimage.binary_dilation(block > 1000)

    image = np.zeros((128, 256), np.uint16)
    image[4:28, 4:28] = 2000
    image[100:103, 180:200], image[101, 180] = 5, 7
    monkeypatch.setattr(ProbeResult, "fits_whole", lambda *_: fits)
    result = run([cd.Stage(function, block=32)], image)
    np.testing.assert_array_equal(result.labels, reference(function(image)))
    assert (result.summary["stages"][0]["blocks_total"] == 1) == fits


def test_each_image_of_a_cohort_is_whole(client, tmp_path):
    images = {"small": IMAGE[:40, :40], "large": IMAGE}
    cascade = cd.Cascade([cd.Stage(otsu, block=32)])
    cd.run_cohort(cascade, images, tmp_path / "out", client=client, progress=False)
    for name, image in images.items():
        np.testing.assert_array_equal(cd.open_result(tmp_path / "out/images" / name).labels, reference(otsu(image)))


@pytest.mark.parametrize(("function", "halo"), [(otsu, 8), (smoothed, 2)])
def test_calibration_states_no_grid(function, halo):
    cascade = cd.Cascade([cd.Stage(function, 0, 1000 if function is smoothed else 0.5, halo=halo)])
    with pytest.warns(cd.CascadeWarning, match="No gate"):
        assert cd.calibrate(cascade, IMAGE, workers=0, progress=False).stages[-1].block is None


@pytest.mark.parametrize(
    ("slide", "function"),
    [
        ("slide-tcga/tcga-cr-7395-01a-01-ts1.svs", lambda block: ndimage.binary_fill_holes(block[1] < 190)),
        ("slide-cmu/cmu-1-small-region.svs", lambda block: reference(block[1] < 190, min_size=500) > 0),
    ],
)
def test_real_slides(run, shared, slide, function):
    path = shared / "data" / slide
    assert run([cd.Stage(function)], path).count == reference(function(tifffile.imread(path).transpose(2, 0, 1))).max()
