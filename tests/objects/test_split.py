"""`split` divides touching objects, and gives one answer wherever the blocks' borders fall."""

import numpy as np
import pandas as pd
import pytest
import tifffile
from helpers import blobs, pyramid, reference, subset
from scipy import ndimage
from skimage.filters import threshold_otsu
from skimage.morphology import local_maxima, reconstruction

import cascade_dask as cd
from cascade_dask.detectors import Blob, Boxes, Intensity
from cascade_dask.engine.merge import splitting, tree
from cascade_dask.errors import InputError
from cascade_dask.objects import Raster
from cascade_dask.objects.watershed import splitter
from cascade_dask.objects.watershed.peaks import lone_peaks
from cascade_dask.objects.watershed.solid import Solid, distance


def somas(shape, centres, radii):
    """The number of the nearest centre, within `radii` of it."""
    grid = np.moveaxis(np.indices(shape), 0, -1)
    distance = np.linalg.norm((grid[..., None, :] - np.array(centres)) / radii, axis=-1)
    return np.where(distance.min(-1) <= 1, distance.argmin(-1) + 1, 0).astype(np.uint8)


def stage(diameter, threshold=0, **options):
    return cd.Stage(Intensity(), 0, threshold, split=diameter, **options)


@pytest.mark.parametrize("block", [None, 16, (7, 13, 24)])
def test_touching_somas_count_apart(run, deep_tree, block):
    truth = somas((32, 48, 48), [(16, 12, 11), (16, 16, 20), (15, 24, 25), (10, 38, 38), (19, 38, 38), (26, 8, 40)], 6)
    assert reference(truth, 0).max() == 3
    result = run([stage(12, block=block)], truth)
    labels, table = result.labels.compute(), result.objects
    np.testing.assert_array_equal(labels > 0, truth > 0)
    assert sorted(table["mean_intensity"].round()) == [1, 2, 3, 4, 5, 6]
    assert (table["mean_intensity"].round().to_numpy()[labels[truth > 0] - 1] == truth[truth > 0]).mean() > 0.97
    np.testing.assert_allclose(table["mean_intensity"], ndimage.mean(truth, labels, table["id"]))
    np.testing.assert_allclose(table[["z", "y", "x"]], ndimage.center_of_mass(labels > 0, labels, table["id"]))


def test_single_somas_stay_whole_whatever_their_size_holes_or_processes(run, deep_tree):
    scene = np.zeros((40, 40, 160), bool)
    for x, radii in [(20, 12), (50, (5, 5, 10)), (75, 3), (100, 6), (130, 6)]:
        scene |= somas(scene.shape, [(20, 20, x)], radii) > 0
    scene[18:22, 18:22, 98:102], scene[19:21, 19:21, 130:158] = False, True
    np.testing.assert_array_equal(run([stage(12, block=32)], scene.astype(np.uint8)).labels, reference(scene))


def test_a_diameter_in_microns_allows_for_thick_planes(run, deep_tree):
    truth = somas((16, 24, 40), [(5, 12, 10), (9, 12, 10), (8, 12, 30)], (2.4, 6, 6))
    result = run([stage("24 um", block=8)], cd.open_image(truth, voxel_size=(5, 2, 2)))
    assert reference(truth, 0).max() == 2 and sorted(result.objects["mean_intensity"].round()) == [1, 2, 3]


@pytest.mark.parametrize(("shape", "axes"), [((24, 40, 48), "zyx"), ((2, 90, 90), "tyx"), ((1, 90, 90), "zyx")])
def test_blocks_gates_and_regions_change_no_object(run, deep_tree, monkeypatch, shape, axes):
    voxels = blobs(shape, sigma=(2.5 * (shape[0] > 2), 2.5, 2.5), share=0.22)
    image, options = cd.open_image(pyramid(voxels, [(1, 2, 2)]), axes=axes), {"threshold": 1000, "min_size": 9}
    whole = run([stage(7, **options)], image)
    labels = whole.labels.compute()
    assert len(whole.objects) > reference(voxels, 1000, 9).max() and whole.objects["voxels"].min() >= 9
    assert (np.diff(np.unique(labels, return_index=True)[1][1:]) > 0).all()
    monkeypatch.setattr(tree, "LEAF_ROWS", 1500)
    monkeypatch.setattr(tree, "BATCH_VOXELS", 1000)
    fine = stage(7, block=(1 if axes == "tyx" else 11, 17, 20), **options)
    tiled = run([cd.Stage(Intensity(), 1, 1000), fine], image)
    np.testing.assert_array_equal(tiled.labels, labels)
    pd.testing.assert_frame_equal(tiled.objects, whole.objects)
    part = run([fine], image, region="y=10:20,x=20:30")
    np.testing.assert_array_equal(part.labels, subset(labels, np.unique(labels[:, 10:20, 20:30])))


def test_somas_on_a_fibre_count_apart_however_large_their_bounding_box(run):
    scene, places = np.zeros((8300, 8300), np.uint8), np.arange(30) * 280 + 90
    scene[np.arange(90, 8210), np.arange(90, 8210)] = 1
    for place in places:
        scene[place - 10 : place + 11, place - 10 : place + 11] |= somas((21, 21), [(10, 10)], 10)
    table = run([stage(20, block=1024)], scene).objects
    assert table["voxels"].sum() == scene.sum()
    np.testing.assert_allclose(table["y"][1:-1], places[1:-1], atol=2)


def test_somas_on_a_loop_count_apart(run):
    scene = somas((100, 100), [(20, 20), (20, 80), (80, 20), (80, 80)], 6)
    scene[20:81:60, 20:81] = scene[20:81, 20:81:60] = 1
    assert len(run([stage(12)], scene).objects) == 4


@pytest.mark.parametrize(("limit", "size"), [(399, "400 voxels"), (719, "400 voxels in 40 runs")])
def test_a_component_past_the_limit_fails_the_run(run, deep_tree, monkeypatch, limit, size):
    monkeypatch.setattr(splitting, "MAX_VOXELS", limit)
    with pytest.raises(InputError, match=f"has {size}.* at most {limit} voxels.* threshold"):
        run([stage(12, block=8)], np.ones((40, 10), np.uint8))


def waisted():
    """A shape with a slight neck, and the distances from the middles of its halves."""
    y, x = np.indices((30, 40))
    return somas((30, 40), [(15, 15), (15, 25)], 6) > 0, np.hypot(y - 15, x - 15), np.hypot(y - 15, x - 25)


@pytest.mark.parametrize(
    ("scores", "count"),
    [
        (lambda left, right: np.ones_like(left), 2),
        (lambda left, right: 1 / (1 + np.exp(2 * np.minimum(left, right) - 13)), 2),
        (lambda left, right: np.where(left < right, 9.0, 3.0), 2),
        (lambda left, right: np.exp(-(left**2) / 18) + np.exp(-(right**2) / 18), 2),
        (lambda left, right: np.exp(-(left + right) / 4 - left / 9), 1),
    ],
    ids=["yes or no", "saturated", "two flat levels", "two peaks", "one peak"],
)
def test_scores_undo_a_cut_only_if_they_show_one_object(run, scores, count):
    inside, left, right = waisted()
    assert len(run([stage(12)], scores(left, right) * inside).objects) == count


def test_real_somas_with_one_peak_stay_whole_and_pairs_part(run, shared):
    voxels = tifffile.imread(shared / "data/somas/crop_planes_ch0.tif")
    cascade = [cd.Stage(Blob("14 um"), 0, 80, split="14 um")]
    parts = run(cascade, cd.open_image(voxels, voxel_size=(5, 2, 2))).labels.compute()
    whole = ndimage.label(parts > 0, np.ones((3, 3, 3)))[0]
    smooth = ndimage.gaussian_filter(voxels.astype(np.float32), (0.5, 1.2, 1.2))
    peaks = np.argwhere((smooth == ndimage.maximum_filter(smooth, 3)) & (whole > 0))
    cut, parted = [], []
    for number, box in enumerate(ndimage.find_objects(whole), 1):
        own, sizes = peaks[whole[*peaks.T] == number], np.bincount(parts[box][whole[box] == number])
        if len(own) == 1 and sizes.sum() >= 15:
            cut.append((sizes >= 15).sum() > 1)
        elif len(own) == 2 and np.hypot(*(own[0] - own[1])[1:]) >= 7:
            parted.append(parts[*own[0]] != parts[*own[1]])
    assert len(cut) > 200 and sum(cut) <= 4
    assert parted and all(parted)


def test_real_nuclei_part(run, shared):
    voxels, truth = (tifffile.imread(shared / f"data/nuclei/{name}2d.tif") for name in ("img", "mask"))
    parts = run([stage(23, threshold_otsu(voxels), min_size=15)], voxels).labels.compute()
    matched = {np.bincount(truth[parts == part]).argmax() for part in range(1, parts.max() + 1)} - {0}
    assert len(matched) >= 97 and parts.max() <= len(matched) + 5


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


def solid_of(mask):
    raster = Raster(mask.shape, mask.ndim, mask.ndim)
    keys = raster.keys(np.argwhere(mask))
    is_apart = np.diff(keys) > 1
    return Solid.of(keys[np.append(True, is_apart)], keys[np.append(is_apart, True)] + 1), raster


@pytest.mark.parametrize("shape", [(200,), (40, 50), (12, 14, 16)])
def test_lone_peaks_are_those_that_survive_a_reconstruction(shape):
    depth = np.pad(blobs(shape, sigma=1.2) // 20, 1).astype(np.uint16)
    solid, raster = solid_of(depth > 0)
    tops = ndimage.label(local_maxima(reconstruction(0.92 * depth, depth)), np.ones((3,) * depth.ndim))
    found = lone_peaks(solid, depth[depth > 0], splitter._neighbour_rows(raster), 0.5, 0.92)
    assert sorted(tops[0][depth > 0][found]) == list(range(1, tops[1] + 1))


@pytest.mark.parametrize("shape", [(60, 70), (14, 16, 18)])
@pytest.mark.parametrize("share", [0.5, 0.85])
def test_distances_and_holes_on_runs_are_those_of_scipy(shape, share):
    mask = np.pad(np.random.default_rng(0).random(shape) < share, 1)
    solid, raster = solid_of(mask)
    across, spacings = raster.strides[:-1], np.array([2.5, 1, 0.7])[: mask.ndim]
    filled, wanted = solid.filled(int(across[-1]), np.append(across, -across), np.inf), ndimage.binary_fill_holes(mask)
    np.testing.assert_array_equal(np.hstack(filled), np.hstack(solid_of(wanted)[0]))
    found = distance(filled, raster.strides, spacings)
    np.testing.assert_allclose(found, ndimage.distance_transform_edt(wanted, spacings)[wanted], rtol=1e-5)
