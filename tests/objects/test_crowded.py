"""Foreground too crowded for one task goes in pages and cut groups, and still labels as scikit-image does."""

import numpy as np
import pytest
from helpers import subset
from skimage.measure import label

import cascade_dask as cd
from cascade_dask.detectors import Intensity
from cascade_dask.engine import fragment_pages
from cascade_dask.engine.merge import files, tree
from cascade_dask.objects import runs

SHAPE = (13, 22, 27)
SCENES = {
    "noise": np.random.default_rng(0).random(SHAPE) < 0.3,
    "checkerboard": np.indices(SHAPE).sum(axis=0) % 2 == 0,
    "rods": np.broadcast_to(np.indices(SHAPE[1:]).sum(axis=0) % 2 == 0, SHAPE),
}


@pytest.fixture
def little_memory(monkeypatch):
    """Every bound on a task's memory so low that these scenes pass it."""
    monkeypatch.setattr(runs, "PART_VALUES", 2**9)
    monkeypatch.setattr(fragment_pages, "PAGE_BYTES", 2**13)
    monkeypatch.setattr(tree, "LEAF_ROWS", 700)
    monkeypatch.setattr(tree, "FAN_IN", 3)
    monkeypatch.setattr(tree, "PART_ROWS", 2**9)
    monkeypatch.setattr(files, "SAMPLE_EVERY", 2**5)
    monkeypatch.setattr(files, "PAGE_ROWS", 50)


@pytest.mark.parametrize(
    ("scene", "connectivity", "block", "border_runs"),
    [
        ("noise", 1, (5, 7, 9), 2**19),
        ("noise", 1, SHAPE, 0),
        ("noise", 2, (5, 7, 9), 0),
        ("checkerboard", 1, (4, 8, 8), 0),
        ("checkerboard", 3, (13, 11, 3), 0),
        ("rods", 1, (4, 8, 8), 0),
    ],
)
def test_crowded_foreground_labels_as_scikit_image_does(
    run, little_memory, monkeypatch, scene, connectivity, block, border_runs
):
    monkeypatch.setattr(tree, "BORDER_ROWS", border_runs)
    voxels = np.random.default_rng(1).integers(1, 200, (3, *SHAPE), np.uint8) * SCENES[scene]
    cascade = cd.Cascade([cd.Stage(Intensity(), channel=0, block=block)], connectivity=connectivity)
    result = run(cascade, cd.open_image(voxels, axes="czyx"))
    truth = label(SCENES[scene], connectivity=connectivity)
    np.testing.assert_array_equal(result.labels, truth)
    ids, table = truth[truth > 0], result.objects
    np.testing.assert_array_equal(table["id"], np.arange(1, truth.max() + 1))
    np.testing.assert_array_equal(table["voxels"], np.bincount(ids)[1:])
    for column, values in (("mean_intensity_2", voxels[2]), ("x", np.indices(SHAPE)[2])):
        np.testing.assert_allclose(table[column], np.bincount(ids, values[truth > 0])[1:] / table["voxels"])


def test_a_crowded_gate_and_region_lose_no_object(run, little_memory):
    voxels = SCENES["noise"].astype(np.uint8)
    stages = [cd.Stage(Intensity(), block=8, min_size=3), cd.Stage(Intensity(), block=(4, 8, 8), min_size=3)]
    result = run(cd.Cascade(stages, connectivity=1), voxels, region="y=0:16")
    truth = label(voxels, connectivity=1)
    large = np.flatnonzero(np.bincount(truth.ravel()) >= 3)
    np.testing.assert_array_equal(result.labels, subset(truth, np.intersect1d(large, truth[:, :16])))
