"""Gates that are distilled from the last stage's answers."""

import dataclasses
import functools

import numpy as np
import pandas as pd
import pytest
from helpers import interrupted, reference
from scenes import scene

import cascade_dask as cd
from cascade_dask.calibration.distil import design
from cascade_dask.detectors import Distilled, Function
from cascade_dask.errors import InputError
from cascade_dask.image import reduce

SIDE, COUNT = 1024, 80


def marked_in_first(block):
    return block[0] & 1


FINE = cd.Stage(marked_in_first, block=16, halo=0, channel=["signal", "background"])


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    monkeypatch.setattr(design, "_FEWEST_STEPS", 150)
    monkeypatch.setattr(design, "_MOST_STEPS", {2: 150})


@functools.cache
def two_channels(seed):
    """Cells are bright in the signal alone. Ten times as much debris looks the same there, and is bright in both."""
    random = np.random.default_rng(seed)
    y, x = np.ogrid[-5:6, -5:6]
    disc = np.hypot(y, x) < 4.5
    voxels = random.normal(1000, 60, (2, SIDE, SIDE))
    truth = np.zeros((SIDE, SIDE), bool)
    places = np.stack(np.divmod(random.choice(42**2, 11 * COUNT, replace=False), 42), axis=1) * 24
    for number, (top, left) in enumerate(places + random.integers(0, 8, places.shape)):
        window = np.s_[top : top + 11, left : left + 11]
        voxels[: 1 if number < COUNT else 2, *window] += random.uniform(500, 900) * disc
        truth[window] = disc * (number < COUNT)
    fine = voxels.astype(np.uint16) & 0xFFFE
    fine[0] |= truth
    return [fine, reduce(fine, (1, 2, 2), "mean"), reduce(fine, (1, 4, 4), "mean")]


def opened(seed, names=("signal", "background")):
    order = [("signal", "background").index(name) for name in names]
    image = cd.open_image([level[order] for level in two_channels(seed)], axes="cyx")
    return dataclasses.replace(image, channel_names=names)


def test_one_channel_is_told_from_another_and_the_saved_gate_serves_other_images(run, tmp_path):
    tuned = cd.calibrate(cd.Cascade([FINE]), opened(0), workers=0, progress=False)
    assert tuned.stages[0].detector.kind == "distilled"
    last = cd.Stage(cd.detectors.Intensity(), channel=0)
    cd.save_cascade(dataclasses.replace(tuned, stages=[tuned.stages[0], last]), tmp_path / "tuned.toml")
    gate = cd.load_cascade(tmp_path / "tuned.toml").stages[0]
    result = run([gate, FINE], opened(1, ("background", "signal")))
    np.testing.assert_array_equal(result.labels, reference(two_channels(1)[0][0] & 1))
    # The cells lie in about 190 blocks, and the debris in about 1,600.
    assert result.summary["stages"][1]["blocks_run"] < 400
    assert gate.detector.weights[:200] not in (tmp_path / "out-0/report.html").read_text()


def test_a_run_distils_for_a_costly_model_and_resumes_to_the_same_gate(run, tmp_path, monkeypatch):
    monkeypatch.setattr(Function, "voxel_ns", 2e5)
    assert interrupted(lambda: run([FINE], opened(0), tmp_path / "out", recall=0.99), records=4)
    resumed = run([FINE], opened(0), tmp_path / "out", recall=0.99)
    serial = run([FINE], opened(0), recall=0.99, workers=0)
    assert resumed.summary["recipe"] == serial.summary["recipe"]
    assert serial.summary["recipe"]["stage"][0]["detector"]["kind"] == "distilled"
    pd.testing.assert_frame_equal(resumed.objects, serial.objects)
    assert serial.count == COUNT


def test_no_network_is_trained_where_filters_do_well():
    stage = cd.Stage(lambda block: block & 1, block=16, halo=0)
    tuned = cd.calibrate(cd.Cascade([stage]), scene("bright", SIDE, 40, 0), workers=0, progress=False)
    assert tuned.stages[0].detector.kind == "screen"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": "bm90IHdlaWdodHM="}, "weights are damaged"),
        ({"weights": 3}, "must be the text"),
        ({"stride": [2, 3]}, "stride is 3"),
        ({"normalize": {"mean": [0, 0], "std": [1, 1]}}, "trained on 2 channel"),
    ],
)
def test_a_damaged_gate_is_refused(run, changes, message):
    with pytest.raises(InputError, match=message):
        gate = Distilled(**{"stride": [2, 2], "normalize": {"mean": [0], "std": [1]}, "weights": ""} | changes)
        run([cd.Stage(gate)], np.zeros((64, 64), np.uint8), workers=0)
