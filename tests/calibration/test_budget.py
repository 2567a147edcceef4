"""Calibration pays for itself, or steps aside."""

import time

import numpy as np
import pytest
import torch
from helpers import interrupted, reference, state
from scenes import disc, scene
from scipy import ndimage

import cascade_dask as cd
from cascade_dask.calibration import budget
from cascade_dask.detectors import Blob, Function, Intensity, Mask, Tissue, Torch
from cascade_dask.detectors.torch.graph import analysis
from cascade_dask.engine.plan import make_plan
from cascade_dask.executor.serial import SerialExecutor

SIDE = 2048


def smoothed_marks(block):
    """A stand-in for a model with graded scores and a halo, whose objects only the lowest bit shows."""
    state.voxels += block.size
    return (block & 1) + 1e-9 * ndimage.uniform_filter(block.astype(float), 9)


@pytest.fixture(autouse=True)
def no_image_is_a_trial(monkeypatch):
    monkeypatch.setattr(budget, "TRIAL_VOXELS", 0)
    state.voxels = 0


@pytest.mark.parametrize("detector", [Intensity(), Blob(6), lambda block: block], ids=["intensity", "blob", "function"])
@pytest.mark.parametrize("masked", [False, True])
def test_a_cheap_last_stage_runs_dense_with_no_sample(run, detector, masked):
    levels = scene("bright", SIDE, 50, 0)
    masks = [cd.Stage(Mask(np.array([[1, 0]])), 2)] * masked
    stages = [*masks, cd.Stage(detector, threshold=100 if isinstance(detector, Blob) else 4000)]
    with pytest.warns(cd.CascadeWarning, match="would cost more than it could save"):
        result = run(stages, levels, recall=0.99, workers=0)
    assert result.summary["calibration"]["blocks_sampled"] == 0
    np.testing.assert_array_equal(result.labels, run(stages, levels, workers=0).labels)


@pytest.mark.parametrize("detector", [Intensity(), Blob(6), Tissue()])
def test_a_built_in_filter_is_not_costed_as_a_model(detector):
    image = cd.open_image(np.zeros((3, 512, 512), np.uint8), axes="cyx")
    cascade = cd.Cascade([cd.Stage(detector, threshold=0.6, channel=None if isinstance(detector, Tissue) else 0)])
    assert make_plan(cascade, image, None, SerialExecutor(), for_calibration=True).last.cost.voxel_ns <= 10


def test_a_recipe_for_other_images_is_calibrated_however_cheap_this_one_is():
    stage = cd.Stage(lambda block: block & 1, block=16, halo=0)
    assert not cd.calibrate(cd.Cascade([stage]), scene("bright", SIDE, 20, 0), progress=False, workers=0).calibration[
        "dense"
    ]


@pytest.mark.parametrize(("look", "most_work"), [("bright", 0.3), ("invisible", 1.15)])
def test_a_model_gains_by_a_gate_or_loses_little_without_one(run, monkeypatch, look, most_work, recwarn):
    monkeypatch.setattr(Function, "voxel_ns", 5000.0)
    monkeypatch.setattr("cascade_dask.calibration.calibrate.time_stage", lambda stage_plan: 60.0)
    levels = scene(look, SIDE, 100, 0)
    run([cd.Stage(smoothed_marks)], levels, workers=0)
    dense, state.voxels = state.voxels, 0
    result = run([cd.Stage(smoothed_marks)], levels, recall=0.99, workers=0)
    np.testing.assert_array_equal(result.labels, reference(levels[0] & 1))
    assert result.summary["stages"][-1]["block"] == [32, 32]
    assert state.voxels < most_work * dense


def test_the_speed_up_counts_the_time_of_starting_and_calibrating(run, monkeypatch):
    monkeypatch.setattr(budget, "TRIAL_VOXELS", SIDE**2)
    clock = time.monotonic

    def slow_to_load(block):
        monkeypatch.setattr(time, "monotonic", lambda: clock() + 1000)
        return block & 1

    result = run([cd.Stage(slow_to_load, block=16, halo=0)], scene("bright", 1024, 30, 0), recall=0.99, workers=0)
    figures = result.summary["calibration"]
    assert figures["fine_share"] < 0.1
    assert figures["speed_up"] == pytest.approx(1, abs=0.02)


@pytest.fixture
def small_image_and_costly_layers(monkeypatch):
    monkeypatch.setattr(budget, "TRIAL_VOXELS", SIDE**2)
    monkeypatch.setattr(analysis, "MULTIPLICATION_NS", 30)


def very_bright(random):
    _, mask = disc("bright", random)
    return 4000 * mask, mask


def bright_spots(precision="float32"):
    """A network that passes where a 3×3 mean is above 3,800."""
    layer = torch.nn.Conv2d(1, 1, 3, padding=1)
    torch.nn.init.constant_(layer.weight, 1 / 9)
    torch.nn.init.zeros_(layer.bias)
    return Torch(layer, normalize={"mean": 3800, "std": 100}, activation="sigmoid", precision=precision)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_small_blocks_are_calibrated_under_a_mask_in_a_region_and_resume(
    run, tmp_path, small_image_and_costly_layers, precision
):
    levels = scene(very_bright, 1024, 60, 0)
    stages = [cd.Stage(Mask(np.array([[1, 0]])), 2), cd.Stage(bright_spots(precision), min_size=20)]
    options = {"region": "y=0:700", "recall": 0.99}
    assert interrupted(lambda: run(stages, levels, tmp_path / "out", **options), records=2)
    result = run(stages, levels, tmp_path / "out", **options)
    assert (len(result.summary["stages"]), result.summary["stages"][-1]["block"]) == (3, [32, 32])
    np.testing.assert_array_equal(result.labels, run(stages, levels, region="y=0:700").labels)
    assert run(stages, levels, tmp_path / "out", audit=1e9, **options).summary["audit"]["recall_low"] == 1


def test_a_cohort_shares_its_small_blocks_and_its_gate(client, run, tmp_path, small_image_and_costly_layers):
    images = {name: cd.open_image(scene(very_bright, side, 20, 0)) for name, side in (("first", 1024), ("second", 700))}
    cascade = cd.Cascade([cd.Stage(bright_spots(), min_size=20)])
    cohort = cd.run_cohort(cascade, images, tmp_path / "cohort", recall=0.99, client=client, progress=False)
    for name, image in images.items():
        assert cohort[name].summary["stages"][1]["block"] == [32, 32]
        np.testing.assert_array_equal(cohort[name].labels, run(cascade, image).labels)
