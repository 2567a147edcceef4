"""Tuned and learned gates."""

import collections
import functools
import json

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, cli, reference, state, subset, write_ome
from scenes import disc, marked, scene
from scipy import ndimage

import cascade_dask as cd
from cascade_dask import retry
from cascade_dask.detectors import Blob, Intensity, Mask, Screen
from cascade_dask.detectors.screen import FILTERS
from cascade_dask.errors import InputError, RunError

FINE = cd.Stage(marked, block=16, halo=0)
SIDE, COUNT, BLOCKS = 1600, 60, 10_000


def noted(block):
    if block.shape == (16, 16):
        state.seen[block.tobytes()] += 1
        if len(state.seen) > state.allowed:
            raise OSError("out of time")
    return block & 1


@pytest.fixture
def run(run):
    """Serial, which is much quicker than Dask and gives the same results."""
    return functools.partial(run, workers=0)


def calibrate(stages, image, recall=0.99):
    return cd.calibrate(cd.Cascade(stages), image, recall, workers=0, progress=False)


@pytest.mark.parametrize("look", ["bright", "dim", "dark", "textured", "mixed"])
def test_a_learned_gate_keeps_the_objects_and_runs_no_block_twice(run, look):
    state.seen, state.allowed = collections.Counter(), BLOCKS
    levels = scene(look, SIDE, COUNT, 0)
    result = run([cd.Stage(noted, block=16, halo=0)], levels, recall=0.99)
    np.testing.assert_array_equal(result.labels, reference(marked(levels[0])))
    assert set(state.seen.values()) == {1}
    audit, figures = result.summary["audit"], result.summary["calibration"]
    assert len(state.seen) == result.summary["stages"][1]["blocks_run"] + audit["blocks"] < BLOCKS / 8
    assert 40 < figures["objects"] <= COUNT
    assert "certifying 0.99 takes about 299" in figures["notes"][0]


def test_dask_and_the_serial_executor_calibrate_and_audit_alike(client, tmp_path):
    levels = scene("dim", 800, 150, 0)
    on_dask, serial = (
        cd.run(cd.Cascade([FINE], audit=0.5), levels, tmp_path / name, recall=0.6, progress=False, **where)
        for name, where in (("dask", {"client": client}), ("serial", {"workers": 0}))
    )
    assert on_dask.summary["audit"]["missed_objects"] > 0
    assert on_dask.summary["recipe"] == serial.summary["recipe"]
    assert on_dask.summary["calibration"] | {"speed_up": 0} == serial.summary["calibration"] | {"speed_up": 0}
    assert on_dask.summary["audit"] | {"seconds": 0} == serial.summary["audit"] | {"seconds": 0}
    np.testing.assert_array_equal(on_dask.reasons[1], serial.reasons[1])


@pytest.mark.parametrize(
    ("look", "count", "why"),
    [("invisible", 300, "no coarse level shows"), ("bright", 0, "too few"), ("bright", 1089, "lie in most blocks")],
)
def test_an_image_that_cannot_be_gated_runs_dense_and_says_so(run, look, count, why):
    levels = scene(look, 800, count, 0)
    with pytest.warns(cd.CascadeWarning, match=why):
        result = run([cd.Stage(marked, block=32 if count > 1000 else 16, halo=0)], levels, recall=0.99)
    np.testing.assert_array_equal(result.labels, reference(marked(levels[0])))
    assert len(result.summary["stages"]) == 1


def test_a_share_of_objects_that_no_gate_sees_is_not_traded_away(run):
    levels = scene(lambda random: disc(random.choice(["bright", "invisible"], p=[0.7, 0.3]), random), SIDE, 200, 0)
    with pytest.warns(cd.CascadeWarning):
        assert run([FINE], levels, recall=0.99).summary["objects"] == 200
    assert run([FINE], levels, recall=0.05).summary["objects"] >= 10


@pytest.mark.parametrize("allowed", [60, 350, 470])
def test_a_calibrated_run_resumes_from_any_point_to_the_same_result(run, tmp_path, monkeypatch, allowed):
    monkeypatch.setattr(retry, "_PAUSES_S", (0, 0, 0))
    stages, levels = [cd.Stage(noted, block=16, halo=0)], scene("dim", SIDE, COUNT, 1)
    state.seen, state.allowed = collections.Counter(), allowed
    with pytest.raises(RunError):
        run(stages, levels, tmp_path / "out", recall=0.99)
    state.allowed = BLOCKS
    resumed, undisturbed = run(stages, levels, tmp_path / "out", recall=0.99), run(stages, levels, recall=0.99)
    pd.testing.assert_frame_equal(resumed.objects, undisturbed.objects)
    np.testing.assert_array_equal(resumed.reasons[1], undisturbed.reasons[1])
    assert run(stages, levels, tmp_path / "out", recall=0.99).summary == resumed.summary
    with pytest.raises(InputError, match=r"its recall is 0\.99, not 0\.9"):
        run(stages, levels, tmp_path / "out", recall=0.9)


@pytest.mark.parametrize("threshold", [-1e6, 1e6])
@pytest.mark.parametrize("gates", [1, 2])
def test_a_users_gates_are_tuned_and_serve_another_image(run, threshold, gates):
    stages = [cd.Stage(Blob(3), level, threshold, min_size=50) for level in (2, 1)[-gates:]]
    tuned = calibrate([*stages, FINE], scene("bright", SIDE, COUNT, 0))
    assert [type(stage.detector) for stage in tuned.stages[:-1]] == [Blob] * gates
    other = run(tuned, scene("bright", SIDE, COUNT, 1)).summary
    assert other["objects"] == COUNT
    assert other["stages"][-1]["blocks_run"] / BLOCKS == pytest.approx(tuned.calibration["fine_share"], rel=0.4)
    assert tuned.calibration["fine_share"] < 0.06


def test_a_margin_is_chosen_where_the_gate_sees_something_beside_the_objects(run):
    fine = scene("invisible", SIDE, COUNT, 0)[0]
    beside = np.zeros((SIDE // 4,) * 2, np.uint16)
    centres = ndimage.center_of_mass(fine & 1, reference(marked(fine)), range(1, COUNT + 1))
    beside[tuple((np.array(centres) // 4 + (0, 3)).astype(int).T)] = 9
    tuned = calibrate([cd.Stage(Intensity(), 1, margin=0), FINE], [fine, beside])
    assert tuned.stages[0].margin >= 2
    assert run(tuned, [fine, beside]).summary["objects"] == COUNT


def test_a_block_left_out_is_fitted_to_the_objects(run):
    levels = scene("dark", 3000, 40, 0)
    tuned = calibrate([cd.Stage(marked, halo=0)], levels, 0.9)
    assert tuned.stages[-1].block in ((64, 64), (128, 128))
    assert run(tuned, levels).summary["objects"] == 40


@pytest.mark.parametrize("margin", [0, 30])
def test_a_mask_and_a_region_still_say_where_to_look(run, margin):
    levels, mask = scene("bright", SIDE, 2 * COUNT, 0), np.array([[1, 0]])
    result = run([cd.Stage(Mask(mask), 2, margin=margin), FINE], levels, recall=0.99, region="y=0:1200")
    dense = reference(marked(levels[0]))
    np.testing.assert_array_equal(result.labels, subset(dense, np.unique(dense[:1200, : SIDE // 2 + 4 * margin])))
    assert [stage["detector"]["kind"] for stage in result.summary["recipe"]["stage"]] == ["mask", "screen", "function"]


def test_a_plain_stack_with_channels_is_gated_on_a_computed_level(run):
    image = np.random.default_rng(0).integers(100, 140, (2, 16, 320, 320), np.uint16) * 2
    for z, y, x in np.random.default_rng(1).integers(0, (12, 310, 310), (12, 3)):
        image[1, z : z + 3, y : y + 6, x : x + 6] = 901
    stage = cd.Stage(lambda block: block[1] & 1, block=(4, 16, 16), halo=0)
    result = run([stage], cd.open_image(image, axes="czyx", voxel_size=(5, 2, 2)), recall=0.99)
    np.testing.assert_array_equal(result.labels, reference(image[1] & 1))
    assert result.summary["stages"][1]["blocks_run"] < 200


@pytest.mark.parametrize("name", FILTERS)
def test_screens_leave_no_seams(run, name):
    image = cd.open_image(blobs((9, 40, 40), sigma=1), voxel_size=(2, 1, 1))
    screen = Screen([{"filter": name, "channel": 0, "base": 0, "spread": -1}])
    whole, tiled = (run([cd.Stage(screen, 0, -1e9, block=block)], image).objects["score"].item() for block in (99, 7))
    assert tiled == pytest.approx(whole, rel=1e-12)


def test_calibrate_and_run_by_command(tmp_path, client):
    write_ome(tmp_path / "a.zarr", scene("dark", SIDE, COUNT, 0), chunks=256)
    (tmp_path / "model.py").write_text("def score(block):\n    return block & 1\n")
    (tmp_path / "fine.toml").write_text(
        '[[stage]]\nblock = 16\ndetector = { kind = "function", target = "model:score" }'
    )
    (tmp_path / "out").mkdir()
    on = ["--scheduler", client.scheduler.address]
    done = cli("calibrate", "fine.toml", "a.zarr", "--recall", 0.99, "-o", "out/tuned.toml", *on, cwd=tmp_path)
    assert "times the dense speed" in done.stdout
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["tuned.toml"]
    assert (
        json.loads(cli("run", "out/tuned.toml", "a.zarr", "-o", "a", "--json", *on, cwd=tmp_path).stdout)["objects"]
        == COUNT
    )
    printed = cli("run", "fine.toml", "a.zarr", "-o", "b", "--recall", 0.99, *on, cwd=tmp_path).stdout
    assert all(text in printed for text in ("Calibration: recall about", "no missed object there", "95% interval"))
    for args in (["--recall", 99, "-o", "new.toml"], ["-o", "fine.toml", "--overwrite"], ["-o", "out/tuned.toml"]):
        assert cli("calibrate", "fine.toml", "a.zarr", *args, cwd=tmp_path).returncode == 2


def test_until_stops_even_where_calibration_picks_no_gate(run):
    stages, image = [cd.Stage(Intensity(), block=8)], np.ones((64, 64), np.uint8)
    with pytest.warns(cd.CascadeWarning, match="No gate is used"):
        stopped = run(stages, image, recall=0.99, until=0)
    assert not stopped.finished
    assert (stopped.stop["stage"], stopped.stop["blocks_flagged"]) == (0, 64)
    with pytest.warns(cd.CascadeWarning, match="No gate is used"):
        assert run(stages, image, stopped.path, recall=0.99).count == 1
