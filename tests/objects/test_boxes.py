"""Boxes in the pipeline: each object once and whole, wherever the blocks' borders fall."""

import imagecodecs
import numpy as np
import pandas as pd
import pytest
from cells import boxes_of, corners, ellipses, same_rows, value_boxes
from helpers import cli, pyramid, reference, state
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.segmentation import clear_border

import cascade_dask as cd
from cascade_dask.detectors import Boxes, Intensity
from cascade_dask.engine import detect_boxes
from cascade_dask.errors import InputError, RunError

CELLS = ellipses((100, 130), 70)


def positions(shape):
    """An image whose values tell a detector where its block lies."""
    return np.arange(np.prod(shape), dtype=np.uint32).reshape(shape)


def seeing(boxes, shape, jitter=0.0):
    """A detector of known rows of boxes. Each block sees them a little differently, and cut to itself."""

    def detect(block):
        corner = np.tile(np.unravel_index(block.flat[0], shape), 2)
        noise = np.random.default_rng(block.flat[0]).uniform(-jitter, jitter, np.shape(boxes))
        return np.c_[
            np.clip(boxes[:, :-1] + noise[:, :-1] - corner, 0, block.shape * 2), boxes[:, -1] + noise[:, -1] / 99
        ]

    return Boxes(detect)


def painted(result, shape):
    """The table's boxes, the smaller over the larger."""
    canvas, table = np.zeros(shape, int), result.objects
    for row in np.lexsort((table["id"], -table["voxels"])):
        canvas[*map(slice, *np.split(corners(result)[row], 2))] = table["id"][row]
    return canvas


@pytest.mark.parametrize(
    ("shape", "block", "halo"),
    [((100, 130), 32, 20), ((100, 130), (23, 37), 0), ((60, 70), None, None), ((24, 40, 40), 16, 2), ((400,), 50, 3)],
)
def test_tiles_give_the_whole_images_table_and_labels(run, deep_tree, shape, block, halo):
    mask = ellipses(shape, 70)
    result = run([cd.Stage(Boxes(value_boxes), block=block, halo=halo)], mask)
    wanted = value_boxes(mask)
    wanted = wanted[np.lexsort(wanted.T[: len(shape)][::-1])]
    table, (lo, hi) = result.objects, np.split(wanted[:, :-1].astype(int), 2, axis=1)
    np.testing.assert_array_equal(corners(result), wanted[:, :-1])
    np.testing.assert_allclose(table["score"], wanted[:, -1])
    np.testing.assert_allclose(table[list(result.axes)], (lo + hi - 1) / 2)
    np.testing.assert_allclose(
        table["mean_intensity"], [mask[*map(slice, *box)].mean() for box in zip(lo, hi, strict=True)]
    )
    assert table["id"].tolist() == list(range(1, len(wanted) + 1)) and result.summary["warnings"] == []
    assert table["voxels"].tolist() == (hi - lo).prod(1).tolist()
    assert table["touches_edge"].tolist() == ((lo == 0) | (hi == shape)).any(1).tolist()
    np.testing.assert_array_equal(result.labels, painted(result, shape))


@settings(max_examples=5)
@given(st.integers(0, 999), st.integers(12, 50), st.integers(0, 12))
def test_crowded_nested_and_huge_boxes_are_each_reported_once(run, deep_tree, seed, block, halo):
    rng = np.random.default_rng(seed)
    lo = rng.integers(0, 12, (150, 2)) * 4
    boxes = np.unique(np.c_[lo, np.minimum(lo + rng.choice([1, 9, 10, 11, 40], (150, 2)), 60)], axis=0)
    scores = rng.choice([0.6, 0.9], len(boxes))
    result = run([cd.Stage(seeing(np.c_[boxes, scores], (60, 60)), block=block, halo=halo)], positions((60, 60)))
    np.testing.assert_array_equal(corners(result), boxes)
    np.testing.assert_array_equal(result.labels, painted(result, (60, 60)))


def test_one_cell_seen_differently_by_four_blocks_is_one_box_and_two_close_cells_are_two(run, deep_tree):
    cells = [[y - 10, x - 10, y + 10, x + 10, 0.9] for y in (32, 64, 96) for x in (32, 64, 96)]
    boxes = np.array([*cells, *(np.array(cells[::2]) + np.array([0, 5, 0, 5, 0]))])
    result = run([cd.Stage(seeing(boxes, (128, 128), 0.9), block=32, halo=24)], positions((128, 128)))
    distance = np.abs(corners(result)[:, None] - boxes[:, :4]).max(2)
    assert sorted(distance.argmin(1)) == list(range(14)) and distance.min(1).max() <= 1


def test_suppression_holds_across_seams(run):
    cells = np.array([[y, x, y + 14, x + 14, 0.9] for y in range(0, 80, 19) for x in range(0, 80, 19)])
    candidates = np.concatenate([cells + np.array([dy, dx, dy, dx, -(dy + dx) / 20]) for dy, dx in np.ndindex(3, 3)])
    detector = Boxes(seeing(candidates, (96, 96)).target, suppress=0.4)
    same_rows(corners(run([cd.Stage(detector, block=32, halo=20)], positions((96, 96)))), cells[:, :4])


def test_a_halo_that_loses_large_cells_is_raised(run):
    mask = np.zeros((520, 800), np.uint8)
    mask[20:190, 20:190], mask[300:470, 430:600] = 1, 2

    def whole_squares(block):
        rows = value_boxes(block)
        return rows[(rows[:, 2:4] - rows[:, :2] == 170).all(axis=1)]

    found = run([cd.Stage(Boxes(whole_squares), halo=4)], mask)
    same_rows(corners(found), boxes_of(mask))
    assert found.summary["stages"][0]["halo"] == [128, 128]


def test_boxes_from_a_relative_threshold_are_those_of_the_whole_image(run):
    image = np.zeros((400, 400), np.uint16)
    image[20:40, 20:40], image[350:370, 350:370] = 1000, 300
    relative = Boxes(lambda block: value_boxes(reference(block, block.max() / 2)))
    same_rows(corners(run([cd.Stage(relative)], image)), [[20, 20, 40, 40]])


def test_a_function_that_leaves_out_cut_cells_loses_none_but_on_a_stated_grid(run):
    mask = np.zeros((520, 800), np.uint8)
    mask[20:190, 20:190], mask[300:470, 430:600] = 1, 2
    shy = Boxes(lambda block: value_boxes(clear_border(block)))
    found = run([cd.Stage(shy)], mask)
    same_rows(corners(found), boxes_of(mask))
    same_rows(corners(run([cd.Stage(shy, halo=40)], mask)), boxes_of(mask))
    with pytest.warns(cd.CascadeWarning, match=r"halo of \[40, 40\] leaves seams"):
        run([cd.Stage(shy, halo=40, block=256)], mask)


def test_threshold_size_and_region(run):
    result = run([cd.Stage(Boxes(value_boxes), 0, 0.62, min_size=120, block=32, halo=4)], CELLS, region="y=30:50,x=60:")
    rows = value_boxes(CELLS)
    wanted = (rows[:, 4] > 0.62) & ((rows[:, 2:4] - rows[:, :2]).prod(1) >= 120)
    same_rows(corners(result), rows[wanted & (rows[:, 0] < 50) & (rows[:, 2] > 30) & (rows[:, 3] > 60), :4])
    assert len(result.objects) > 1 and result.summary["stages"][0]["blocks_run"] == 8


def test_boxes_last_and_as_a_gate(run, deep_tree):
    mask = ellipses((192, 192), 7, radii=(6, 14))
    image, boxes = pyramid(mask, [4]), Boxes(value_boxes)
    fine = {"block": 16, "halo": 0}
    last = run([cd.Stage(Intensity(), 1, 0), cd.Stage(boxes, **fine)], image)
    same_rows(corners(last), boxes_of(mask))
    gated = run([cd.Stage(boxes, 1, block=5, halo=0, min_size=4), cd.Stage(Intensity(), 0, 0, **fine)], image)
    np.testing.assert_array_equal(gated.labels, reference(mask, 0))
    assert max(result.summary["stages"][1]["blocks_run"] for result in (last, gated)) < 72
    assert run([cd.Stage(boxes, 1, min_size=200), cd.Stage(boxes, **fine)], image).summary["objects"] == 0
    same_rows(corners(run([cd.Stage(boxes, 1)], image)), 4 * boxes_of(image[1]))


def test_planes_channels_and_units(run):
    stack = np.stack([ellipses((40, 50), 6, seed) for seed in range(3)])
    image = cd.open_image(np.stack([0 * stack + 7, stack]), axes="czyx", voxel_size=(5, 2, 2))
    result = run([cd.Stage(Boxes(value_boxes, ndim=2), channel=1, block=(2, 16, 16), halo=1, min_size="4 um2")], image)
    same_rows(corners(result), [[z, *b[:2], z + 1, *b[2:]] for z, plane in enumerate(stack) for b in boxes_of(plane)])
    assert (result.objects["mean_intensity_0"] == 7).all()
    assert (result.objects["area_um2"] == 4 * result.objects["voxels"]).all()
    assert cd.evaluate(result, stack).average_precision == 1


@pytest.mark.parametrize("detector", [Boxes(value_boxes), Intensity()])
def test_a_folder_of_frames_is_one_job_with_a_t_column(run, tmp_path, detector):
    frames = [ellipses((40, 50), count, seed) for seed, count in [(1, 6), (1, 6), (2, 0), (3, 5)]]
    (tmp_path / "frames").mkdir()
    for number, frame in enumerate(frames, 8):
        imagecodecs.imwrite(tmp_path / f"frames/t{number}.png", frame)
    result = run([cd.Stage(detector, block=16)], cd.open_image(tmp_path / "frames", axes="tyx"))
    wanted = [[t, *box[:2], t + 1, *box[2:]] for t, frame in enumerate(frames) for box in boxes_of(frame)]
    same_rows(corners(result), wanted)
    assert result.objects["t"].tolist() == sorted(row[0] for row in wanted)
    truth = pd.DataFrame([[f"t{t + 8}.png", y0, x0, y1, x1] for t, y0, x0, _, y1, x1 in wanted[1:]])
    scored = cd.evaluate(result, truth.set_axis(["file", "y0", "x0", "y1", "x1"], axis=1), iou=0.5).objects
    assert (scored.matched, scored.true, scored.found) == (len(wanted) - 1, len(wanted) - 1, len(wanted))


@pytest.mark.parametrize("nothing", [[], np.empty((0, 5)), [[3, 3, 3, 9, 1]], [[-9, -9, -1, -1, 1]]])
def test_no_boxes_give_an_empty_table_with_the_usual_columns(run, nothing):
    result = run([cd.Stage(Boxes(lambda block: nothing))], CELLS)
    assert result.objects.empty and not result.labels.any()
    assert list(result.objects) == list(run([cd.Stage(Intensity())], CELLS).objects)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (None, "returned NoneType, but must return a row of 5"),
        ([[1, 2, 3, 4]], r"shape \(1, 4\)"),
        ([[1, 2, 3, 4, np.nan]], "NaN"),
        ([[9, 9, 3, 4, 1]], "upper corner lies before its lower"),
    ],
)
def test_a_wrong_answer_is_refused_before_anything_is_written(run, tmp_path, returned, message):
    with pytest.raises(InputError, match=message):
        run([cd.Stage(Boxes(lambda block: returned))], CELLS, tmp_path / "out")
    assert not list(tmp_path.glob("out/*.json"))


def test_a_box_past_the_limit_fails_rather_than_being_cut(run, monkeypatch):
    monkeypatch.setattr(detect_boxes, "MAX_WINDOW_VOXELS", 2000)
    with pytest.raises(InputError, match="still cut"):
        run([cd.Stage(Boxes(lambda block: [[0, 0, *block.shape, 1]]), block=16, halo=0)], CELLS)


def counted(block):
    state.calls += 1
    if state.calls > state.limit:
        raise RunError("stopped")
    return value_boxes(block) * state.scale


def test_resuming_runs_only_what_is_left_and_notices_a_changed_detector(run, tmp_path):
    stages = [cd.Stage(Boxes(counted), block=10, halo=20)]
    state.calls, state.limit, state.scale = 0, 120, 1
    with pytest.raises(RunError):
        run(stages, CELLS, tmp_path / "out")
    state.calls, state.limit = 0, 10**6
    resumed = run(stages, CELLS, tmp_path / "out")
    assert state.calls < 130
    pd.testing.assert_frame_equal(resumed.objects, run(stages, CELLS).objects)
    state.scale = [1, 1, 1, 1, 1.1]
    with pytest.raises(InputError, match="output has changed"):
        run(stages, CELLS, tmp_path / "out")


def squares(brightness, gap=32):
    """A square of 6×6 across a corner of the blocks of 8, every `gap` voxels, and a level that shows its first part."""
    fine = np.kron(brightness, np.pad(np.ones((6, 6)), (5, gap - 11))).astype(np.uint8)
    coarse = np.kron(brightness, np.pad(np.ones((1, 1)), (3, gap // 2 - 4))).astype(np.uint8)
    return [fine, coarse]


def bright_boxes(block):
    boxes = boxes_of(reference(block, 0))
    return np.c_[boxes, [block[y0:y1, x0:x1].max() / 255 for y0, x0, y1, x1 in boxes]]


def test_the_audit_counts_missed_boxes_and_not_those_that_the_run_has(run):
    image = squares(np.resize([200, 90, 200], (4, 6)))
    fine = cd.Stage(Boxes(bright_boxes), 0, 0.1, block=8, halo=8)
    result = run(cd.Cascade([cd.Stage(Intensity(), 1, 100, margin=0), fine], audit=100), image)
    assert result.summary["stages"][1]["blocks_run"] == 16
    same_rows(corners(result), boxes_of(reference(image[0], 100)))
    same_rows(result.missed[["y_min", "x_min", "y_max", "x_max"]], boxes_of(reference(image[0] == 90)))
    audit = result.summary["audit"]
    assert [audit[key] for key in ("recall_low", "recall", "recall_high")] == pytest.approx([2 / 3] * 3)
    # A gate of boxes tells the audit of those that just failed its threshold.
    gated = run(cd.Cascade([cd.Stage(Boxes(bright_boxes), 1, 0.5, margin=0), fine], audit=1), image)
    assert len(gated.objects) == 16 and len(gated.missed) >= 2
    with pytest.raises(InputError, match="Leave accept out"):
        cd.Cascade([cd.Stage(Intensity(), 1, 100, accept=150), fine])


@pytest.mark.parametrize("gates", [[], [cd.Stage(Boxes(bright_boxes), 1, 0.9)]])
def test_calibration_learns_a_gate_for_boxes_or_tunes_a_gate_of_boxes(run, client, gates):
    fine = squares(np.random.default_rng(0).integers(100, 200, (6, 6)), 64)[0]
    cascade = cd.Cascade([*gates, cd.Stage(Boxes(bright_boxes), 0, 0.1, block=16, halo=8)])
    tuned = cd.calibrate(cascade, pyramid(fine, [2]), recall=0.95, client=client, progress=False)
    result = run(tuned, pyramid(fine, [2]))
    same_rows(corners(result), boxes_of(reference(fine, 0)))
    assert result.summary["stages"][1]["blocks_run"] < 576 / 4
    assert tuned.stages[0].detector.kind == ("boxes" if gates else "screen")


def test_a_recipe_names_a_function_of_boxes(tmp_path):
    imagecodecs.imwrite(tmp_path / "cells.png", CELLS)
    (tmp_path / "mine.py").write_text("def find(block, side):\n    return [(2, 3, 2 + side, 3 + side, 0.8)]\n")
    recipe = '[[stage]]\ndetector = { kind = "boxes", target = "mine:find", args = { side = 10 } }\n'
    (tmp_path / "recipe.toml").write_text(recipe)
    (tmp_path / "truth.csv").write_text("x,y,width,height\n3,2,10,12\n50,50,9,9\n")
    assert cli("run", "recipe.toml", "cells.png", "-o", "out", "--workers", 1, cwd=tmp_path).returncode == 0
    told = cli("evaluate", "out", "--truth", "truth.csv", cwd=tmp_path).stdout
    assert "objects  0.500   1.000" in told and "Average precision: 0.505" in told
