"""`split` divides touching objects, and gives one answer wherever the blocks' borders fall."""

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, pyramid, reference, subset
from scipy import ndimage
from skimage.morphology import local_maxima, reconstruction
from skimage.segmentation import relabel_sequential

import cascade_dask as cd
from cascade_dask.components import split
from cascade_dask.components.peaks import lone_peaks
from cascade_dask.detectors import Boxes, Intensity
from cascade_dask.errors import InputError

pytestmark = pytest.mark.usefixtures("deep_tree")


def somas(shape, centres, radii):
    """The number of the nearest centre, within `radii` of it."""
    grid = np.moveaxis(np.indices(shape), 0, -1)
    distance = np.linalg.norm((grid[..., None, :] - np.array(centres)) / radii, axis=-1)
    return np.where(distance.min(-1) <= 1, distance.argmin(-1) + 1, 0).astype(np.uint8)


def stage(diameter, threshold=0, **options):
    return cd.Stage(Intensity(), 0, threshold, split=diameter, **options)


@pytest.mark.parametrize("block", [None, 16, (7, 13, 24)])
def test_touching_somas_count_apart(run, block):
    truth = somas((32, 48, 48), [(16, 12, 11), (16, 16, 20), (15, 24, 25), (10, 38, 38), (19, 38, 38), (26, 8, 40)], 6)
    assert reference(truth, 0).max() == 3
    result = run([stage(12, block=block)], truth)
    labels, table = result.labels.compute(), result.objects
    np.testing.assert_array_equal(labels > 0, truth > 0)
    assert sorted(table["mean_intensity"].round()) == [1, 2, 3, 4, 5, 6]
    assert (table["mean_intensity"].round().to_numpy()[labels[truth > 0] - 1] == truth[truth > 0]).mean() > 0.97
    np.testing.assert_allclose(table["mean_intensity"], ndimage.mean(truth, labels, table["id"]))
    np.testing.assert_allclose(table[["z", "y", "x"]], ndimage.center_of_mass(labels > 0, labels, table["id"]))


def test_single_somas_stay_whole_whatever_their_size_holes_or_processes(run):
    scene = np.zeros((40, 40, 160), bool)
    for x, radii in [(20, 12), (50, (5, 5, 10)), (75, 3), (100, 6), (130, 6)]:
        scene |= somas(scene.shape, [(20, 20, x)], radii) > 0
    scene[18:22, 18:22, 98:102], scene[19:21, 19:21, 130:158] = False, True
    np.testing.assert_array_equal(run([stage(12, block=32)], scene.astype(np.uint8)).labels, reference(scene))


def test_a_diameter_in_microns_allows_for_thick_planes(run):
    truth = somas((16, 24, 40), [(5, 12, 10), (9, 12, 10), (8, 12, 30)], (2.4, 6, 6))
    result = run([stage("24 um", block=8)], cd.open_image(truth, voxel_size=(5, 2, 2)))
    assert reference(truth, 0).max() == 2 and sorted(result.objects["mean_intensity"].round()) == [1, 2, 3]


@pytest.mark.parametrize(("shape", "axes"), [((24, 40, 48), "zyx"), ((2, 90, 90), "tyx"), ((1, 90, 90), "zyx")])
def test_blocks_gates_and_regions_change_no_object(run, shape, axes):
    voxels = blobs(shape, sigma=(2.5 * (shape[0] > 2), 2.5, 2.5), share=0.22)
    image, options = cd.open_image(pyramid(voxels, [(1, 2, 2)]), axes=axes), {"threshold": 1000, "min_size": 9}
    whole = run([stage(7, **options)], image)
    labels = whole.labels.compute()
    assert len(whole.objects) > reference(voxels, 1000, 9).max() and whole.objects["voxels"].min() >= 9
    assert (np.diff(np.unique(labels, return_index=True)[1][1:]) > 0).all()
    fine = stage(7, block=(1 if axes == "tyx" else 11, 17, 20), **options)
    tiled = run([cd.Stage(Intensity(), 1, 1000), fine], image)
    np.testing.assert_array_equal(tiled.labels, labels)
    pd.testing.assert_frame_equal(tiled.objects, whole.objects)
    part = run([fine], image, region="y=10:20,x=20:30")
    np.testing.assert_array_equal(part.labels, subset(labels, np.unique(labels[:, 10:20, 20:30])))


def test_a_component_past_the_limit_stays_whole_and_is_told(run, monkeypatch):
    monkeypatch.setattr(split, "MAX_SPLIT_VOXELS", 600)
    truth = somas((40, 120), [*((8, x) for x in range(8, 110, 10)), (30, 27), (30, 37)], 6)
    with pytest.warns(cd.CascadeWarning, match="1 component.* too large to split"):
        result = run([stage(12, block=8)], truth)
    wanted = relabel_sequential(np.where(truth > 11, truth, truth > 0))[0]
    assert len(result.objects) == 3 and (result.labels.compute() != wanted).sum() < 8


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [stage(True)], "a diameter, is True"),
        (lambda: [stage(0)], "above 0"),
        (lambda: [stage(1)], "at least 2"),
        (lambda: [stage("9 um")], "does not state its voxel size"),
        (lambda: [stage((4, 4, 4))], "has 3 entries"),
        (lambda: [stage(9), stage(9)], "only the last stage"),
        (lambda: [cd.Stage(Boxes(abs), split=9)], "gives boxes"),
    ],
)
def test_a_wrong_split_is_refused(run, make, message):
    with pytest.raises(InputError, match=message):
        run(make(), np.zeros((9, 9), np.uint8))


@pytest.mark.parametrize("shape", [(200,), (40, 50), (12, 14, 16)])
def test_lone_peaks_are_those_that_survive_a_reconstruction(shape):
    depth = np.pad(blobs(shape, sigma=1.2) // 20 / 50, 1)
    steps = (np.argwhere(np.ones((3,) * depth.ndim)) - 1) @ depth.strides // depth.itemsize
    tops = ndimage.label(local_maxima(reconstruction(0.92 * depth, depth)), np.ones((3,) * depth.ndim))
    found = lone_peaks(depth.ravel(), steps[steps != 0], 0.01, 0.92)
    assert sorted(tops[0].ravel()[found]) == list(range(1, tops[1] + 1))
