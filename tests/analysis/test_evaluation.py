"""`evaluate` against plain NumPy on whole arrays."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import blobs, cli, pyramid, reference, write_ome
from scipy.ndimage import maximum_filter
from scipy.optimize import linear_sum_assignment
from skimage.measure import regionprops

import cascade_dask as cd
from cascade_dask.analysis.evaluation.scores import Score
from cascade_dask.detectors import Intensity, Mask
from cascade_dask.errors import InputError

IMAGE = blobs((12, 50, 60), sigma=1.5)
TRUTH = np.roll(IMAGE, 2, -1) > 1040


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr("cascade_dask.image.tiles._TILE_VOXELS", 2**7)


@pytest.fixture(scope="module")
def result(client, tmp_path_factory):
    cascade = cd.Cascade([cd.Stage(Intensity(), 0, 1000, block=16)])
    out = tmp_path_factory.mktemp("run") / "out"
    return cd.run(cascade, cd.open_image(IMAGE, voxel_size=(4, 1, 1)), out, client=client, progress=False)


def expected(found, true, iou=0.0):
    found, true = (np.unique(labels, return_inverse=True)[1] for labels in (found, true))
    table = np.zeros((found.max() + 1, true.max() + 1))
    np.add.at(table, (found, true), 1)
    shares = (table / (table.sum(0) + table.sum(1)[:, None] - table))[1:, 1:]
    close = (shares > 0) & (shares >= iou)
    objects = Score(close[linear_sum_assignment(close, maximize=True)].sum(), true.max(), found.max())
    return objects, Score(table[1:, 1:].sum(), table[:, 1:].sum(), table[1:].sum())


def scores(*args, **options):
    found = cd.evaluate(*args, **options)
    return found.objects, found.voxels


@pytest.mark.parametrize("iou", [0, 0.3])
def test_a_mask_is_split_into_components_across_tiles(result, tmp_path, iou):
    stored = write_ome(tmp_path / "truth.zarr", [TRUTH.astype(np.uint8)], chunks=(5, 11, 13))
    wanted = expected(reference(IMAGE, 1000), reference(TRUTH), iou)
    assert scores(result.path, stored, iou=iou) == wanted
    assert 0 < wanted[0].matched < wanted[0].found


def test_a_mask_with_planes_of_one_and_of_eight_bits_and_grey_specks_is_still_a_mask(result):
    painted = TRUTH * np.resize([1, 255], (12, 1, 1))
    painted.flat[np.flatnonzero(TRUTH)[::200]] = 159
    assert scores(result, painted) == scores(result, TRUTH)


def test_values_are_objects_however_large_and_a_region_cuts_both(result):
    true = reference(TRUTH).astype(np.uint64) % 7 * 2**60
    found = reference(IMAGE, 1000)
    assert scores(result, true) == expected(found, true)
    assert scores(result, true, region="y=7:31,x=20:") == expected(found[:, 7:31, 20:], true[:, 7:31, 20:])


@pytest.mark.parametrize("options", [{"connectivity": 1}, {"per_plane": True}])
def test_components_join_as_the_run_joined_its_own(run, options):
    result = run(cd.Cascade([cd.Stage(Intensity(), 0, 1000)], **options), IMAGE)
    objects, voxels = scores(result, IMAGE > 1000, iou=1)
    assert (objects.f1, voxels.f1, objects.true) == (1, 1, result.summary["objects"])


def test_runs_at_other_levels(run, result):
    levels = pyramid(IMAGE, [(1, 2, 4)])
    coarse = run([cd.Stage(Intensity(), 1, 1100)], levels)
    spread, fine = np.kron(reference(levels[1], 1100), np.ones((1, 2, 4), int)), reference(IMAGE, 1000)
    assert scores(coarse, result.path) == expected(spread, fine)
    assert scores(result, coarse) == expected(fine, spread)
    assert scores(coarse, TRUTH) == expected(spread, reference(TRUTH))
    assert scores(coarse, levels[1] > 1100)[1].f1 == 1


def test_points_pair_one_to_one_within_their_tolerance(run):
    image = np.zeros((3, 40, 40), np.uint8)
    image[1, 2:6, 2:6] = image[1, 20:24, 20:24] = image[1, 30:34, 2:6] = 1
    result = run([cd.Stage(Intensity())], cd.open_image(image, voxel_size=(4, 1, 1)))
    points = pd.DataFrame([[1, 3, 3], [1, 4.4, 5.4], [1, 21, 26], [0, 31, 3]], columns=list("zyx"))
    found = cd.evaluate(result, points)
    assert (found.objects, found.merged, found.voxels) == (Score(1, 4, 3), 1, None)
    assert [cd.evaluate(result, points, tolerance=t).objects.matched for t in (1, 3, "3 um", "4 um")] == [2, 3, 2, 3]
    assert cd.evaluate(result, points, region="y=0:10").objects == Score(1, 2, 1)
    partial = cd.evaluate(result, points, partial=True).objects
    assert (partial.recall, partial.precision, partial.f1) == (0.25, None, None)


def test_nothing_found_and_nothing_true(run, result):
    empty = run([cd.Stage(Intensity(), 0, 60000)], IMAGE)
    assert [(s.recall, s.precision, s.f1) for s in scores(empty, TRUTH)] == [(0, None, 0)] * 2
    assert [(s.recall, s.precision, s.f1) for s in scores(result, empty)] == [(None, 0, 0)] * 2
    assert [s.f1 for s in scores(empty, TRUTH & False)] == [None] * 2


def test_a_teravoxel_costs_only_its_stored_chunks(run, tmp_path, monkeypatch):
    monkeypatch.undo()
    for name, shift in (("image", 0), ("truth", 2)):
        path = write_ome(tmp_path / name, [(4096, 16384, 16384)], chunks=64)
        zarr.open_array(path / "0")[2044:2052, 8188 + shift : 8196 + shift, 100:108] = 1
    result = run([cd.Stage(Intensity())], tmp_path / "image", region="z=2040:2056,y=8180:8200,x=90:120")
    # As if it had been asked about all of the image, which would take too long.
    summary = Path(result.path, "summary.json")
    summary.write_text(json.dumps(result.summary | {"region": None}))
    assert scores(result.path, tmp_path / "truth") == (Score(1, 1, 1), Score(384, 512, 512))


@pytest.mark.parametrize(
    ("truth", "options", "message"),
    [
        (TRUTH[:, :40], {}, r"shape \(12, 40, 60\), but must have the image's, \(12, 50, 60\)"),
        (TRUTH * 0.7, {}, "hold 0.7, but must be whole numbers"),
        (TRUTH + 1, {}, r"hold 1 .*, 2 .*, but no 0"),
        (TRUTH * 3, {"label": 2}, r"label is 2, but .* only 0 .*, 3 "),
        (TRUTH * (1 + reference(TRUTH) % 2), {}, "values 1, 2 for .* classes and not objects"),
        (TRUTH, {"tolerance": 2}, "points only"),
        (TRUTH, {"iou": 50}, "from 0 to 1"),
        ("absent.csv", {}, "absent.csv cannot be read"),
        ("absent.csv", {"tolerance": 10**4}, "Give a smaller one"),
    ],
)
def test_bad_input(result, truth, options, message):
    with pytest.raises(InputError, match=message):
        cd.evaluate(result, truth, **options)


def test_a_run_of_a_region_is_no_truth_for_the_rest(run, result):
    part = run([cd.Stage(Intensity(), 0, 1000)], IMAGE, region="x=0:30")
    assert cd.evaluate(part, result).objects.f1 == 1
    for found in (cd.evaluate(result, part), cd.evaluate(part, IMAGE > 1000, region="x=0:50")):
        assert (found.region, found.voxels.f1) == ("z=0:12,y=0:50,x=0:30", 1)
    with pytest.raises(InputError, match="covers only"):
        cd.evaluate(result, part, region="x=40:")


def test_the_command(result, tmp_path):
    np.save(tmp_path / "truth.npy", TRUTH)
    done = cli("evaluate", result.path, "--truth", tmp_path / "truth.npy", "--json")
    objects, voxels = expected(reference(IMAGE, 1000), reference(TRUTH))
    assert [json.loads(done.stdout)[unit] for unit in ("objects", "voxels")] == [objects.to_dict(), voxels.to_dict()]


def test_classes_in_an_indexed_picture_and_points_in_an_array(run, tmp_path):
    from PIL import Image

    image = blobs((60, 80))
    result = run([cd.Stage(Intensity(), 0, 1000)], image)
    classes = Image.fromarray(np.digitize(image, [500, 1000], right=True).astype(np.uint8))
    classes.save(tmp_path / "classes.jpg")
    classes.putpalette([0, 0, 0, 255, 0, 0, 0, 255, 0])
    classes.save(tmp_path / "classes.png")
    assert cd.evaluate(result, tmp_path / "classes.png", label=2).objects.f1 == 1
    with pytest.raises(InputError, match="JPEG"):
        cd.evaluate(result, tmp_path / "classes.jpg")
    labels = reference(image, 1000)
    points = np.array([np.argwhere(labels == number + 1)[0] for number in range(labels.max())])
    assert cd.evaluate(result, points).objects.f1 == 1


def test_a_white_mask_with_soft_edges_is_a_mask(result):
    soft = np.where(np.random.default_rng(0).random(TRUTH.shape) < 0.5, 255, np.arange(60) + 1) * TRUTH
    assert scores(result, soft) == scores(result, TRUTH)


def test_a_run_under_a_mask_is_scored_under_it(run, tmp_path):
    image, mask = blobs((90, 120), share=0.15), np.hypot(*np.ogrid[-40:50, -50:70]) < 30
    np.save(tmp_path / "mask.npy", mask)
    under, last = cd.Stage(Mask(tmp_path / "mask.npy"), 1, margin=2), cd.Stage(Intensity(), 0, 1000, block=4)
    cascade = cd.Cascade([under, cd.Stage(Intensity(), 1, 1250, margin=0), last], audit=0)
    gated, dense, whole = (run(stages, image) for stages in (cascade, cascade.dense(), [last]))
    labels = reference(image, 1000)
    wanted = np.setdiff1d(labels[maximum_filter(mask, 9)], 0)
    assert gated.count < len(wanted) < labels.max()
    score = Score(gated.count, len(wanted), gated.count)
    for truth in (dense, whole, labels, labels > 0):
        assert cd.evaluate(gated, truth).objects == score
    boxes = pd.DataFrame([part.bbox for part in regionprops(labels)], columns=["y0", "x0", "y1", "x1"])
    assert cd.evaluate(dense, boxes, iou=1).objects.matched == len(wanted)
    assert cd.evaluate(dense, boxes, iou=1).objects.true < labels.max()
    points = np.array([np.argwhere(labels == number + 1)[0] for number in range(labels.max())])
    assert cd.evaluate(dense, points).objects == Score(*[len(wanted)] * 3)
    assert cd.evaluate(gated, dense).rates == cd.evaluate(gated, dense, dense=dense.path).rates is not None
    assert cd.evaluate(gated, whole).rates is None
    with pytest.raises(InputError, match="counts only under a mask"):
        cd.evaluate(whole, dense)
    np.save(tmp_path / "mask.npy", ~mask)
    assert cd.evaluate(gated, dense).objects == score
    with pytest.raises(InputError, match="has changed"):
        cd.evaluate(gated, whole)
