"""The audit of skipped blocks, and confident interiors."""

import functools

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, reference, state
from scenes import audit_trial
from skimage.measure import regionprops

import cascade_dask as cd
from cascade_dask.detectors import Intensity
from cascade_dask.errors import InputError
from cascade_dask.formatting import share_text


@pytest.fixture
def run(run):
    """Serial, which is much quicker than Dask and gives the same results."""
    return functools.partial(run, workers=0)


def half_blind(side=320, every=2):
    """Squares of 4×4 across block borders, and a coarse level that shows every other row of them."""
    fine = np.zeros((side, side), np.uint8)
    for y in range(6, side - 8, 32):
        for x in range(6, side - 8, 32):
            fine[y : y + 4, x : x + 4] = 200 if y // 32 % every == 0 else 90
    return [fine, fine[1::2, 1::2]]


def cascade(threshold=100, **options):
    return cd.Cascade([cd.Stage(Intensity(), 1, threshold, margin=0), cd.Stage(Intensity(), block=8)], **options)


def test_the_audit_saves_its_objects_apart_and_changes_nothing(run):
    levels = half_blind()
    audited, plain = run(cascade(audit=1), levels), run(cascade(audit=0), levels)
    pd.testing.assert_frame_equal(audited.objects, plain.objects)
    np.testing.assert_array_equal(audited.labels, plain.labels)
    np.testing.assert_array_equal(audited.masks[1], plain.masks[1])
    audit = audited.summary["audit"]
    assert plain.summary["audit"] is None
    assert audit["blocks"] == audited.summary["stages"][1]["blocks_run"] == 200
    assert audit["recall_low"] < 0.5 < audit["recall_high"] < 0.7
    assert len(audited.missed) == audit["missed_objects"] > 10
    assert audited.missed[["voxels", "score"]].drop_duplicates().values.tolist() == [[16, 90]]
    assert (audited.reasons[1] == 5).sum().compute() == audit["blocks"] + audit["blocks_followed"]


def test_an_audit_of_every_skipped_block_is_exact(run):
    audit = run(cascade(audit=100), half_blind()).summary["audit"]
    assert [audit[key] for key in ("missed_objects", "recall_low", "recall", "recall_high")] == [50, 0.5, 0.5, 0.5]
    assert audit["notes"] == []


def test_a_small_audit_is_seeded_finds_near_misses_and_says_that_it_is_wide(run):
    first, again, other = (run(cascade(seed=seed), half_blind()) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first.reasons[1], again.reasons[1])
    assert (first.reasons[1] != other.reasons[1]).any().compute()
    audit = first.summary["audit"]
    assert audit["blocks"] == 10
    assert audit["missed_objects"] >= 2  # An even draw of 10 would expect 1.4.
    needed = float(audit["notes"][0].split("audit = ")[1].split(")")[0])
    assert "wide" in audit["notes"][0]
    wider = run(cascade(audit=needed), half_blind()).summary["audit"]
    assert wider["recall_high"] - wider["recall_low"] < 0.1 < audit["recall_high"] - audit["recall_low"]


def tallied(block):
    state.calls += block.shape == (8, 8)
    return block


@pytest.mark.parametrize("dies_in", [None, "run_sample", "RunStore.write_mask"])
def test_a_finished_run_gets_a_larger_audit_and_nothing_else_runs(run, monkeypatch, dies_in):
    state.calls, levels = 0, half_blind()
    stages = [cascade().stages[0], cd.Stage(tallied, block=8, halo=0)]
    fresh, first = run(stages, levels, audit=2), run(stages, levels)
    if dies_in:
        with monkeypatch.context() as patch, pytest.raises(cd.CascadeError, match="division"):
            patch.setattr(f"cascade_dask.audit.run.{dies_in}", lambda *_: 1 / 0)
            run(stages, levels, first.path, audit=2)
        assert cd.open_result(first.path, unfinished=True).finished == (dies_in != "RunStore.write_mask")
    state.calls = 0
    # One that was stopped while it replaced files is completed, whatever is asked then.
    larger = run(stages, levels, first.path, audit=None if dies_in == "RunStore.write_mask" else 2)
    audit = larger.summary["audit"]
    still_to_run = 0 if dies_in == "RunStore.write_mask" else audit["blocks"] + audit["blocks_followed"]
    assert state.calls <= 6 + still_to_run
    assert audit | {"seconds": 0} == fresh.summary["audit"] | {"seconds": 0}
    assert (larger.summary["recipe"], larger.folder.names()) == (fresh.summary["recipe"], fresh.folder.names())
    np.testing.assert_array_equal(larger.reasons[1], fresh.reasons[1])
    pd.testing.assert_frame_equal(larger.missed, fresh.missed)
    assert run(stages, levels, first.path).summary == larger.summary


def test_a_run_without_an_audit_can_get_one(run):
    first = run(cascade(audit=0), half_blind())
    assert run(cascade(audit=100), half_blind(), first.path).summary["audit"]["recall_high"] == 0.5


def test_a_gate_that_flags_nothing_is_not_certified(run):
    audit = run(cascade(threshold=255), half_blind()).summary["audit"]
    assert (audit["blocks"], audit["recall_low"]) == (3, 0)


def test_the_audit_of_a_region_counts_that_region(run):
    audit = run(cascade(audit=100), half_blind(), region="y=0:96").summary["audit"]
    assert (audit["objects"], audit["missed_objects"], audit["blocks_skipped"]) == (20, 10, 12 * 40 - 80)


def test_a_huge_missed_object_is_followed_to_its_end_within_max_blocks(run):
    levels = [np.ones((120, 120), np.uint8), np.zeros((60, 60), np.uint8)]
    result = run(cascade(), levels)
    assert (result.missed["voxels"].tolist(), result.summary["audit"]["recall_high"]) == ([120**2], 0)
    with pytest.raises(cd.CascadeError, match="max_blocks"):
        run(cascade(), levels, max_blocks=20)


def test_the_audit_of_a_crowded_image_follows_only_the_objects_in_its_sample(run):
    fine = blobs((200, 200), sigma=1, share=0.3) > 1000
    result = run(cascade(), [fine.astype(np.uint8), np.zeros((100, 100), np.uint8)])
    labels = reference(fine)
    first = result.missed[["y_min", "x_min", "y_max", "x_max", "voxels"]].values.tolist()
    whole = [[*part.bbox, part.area] for part in regionprops(labels)]
    assert len(first) >= 3 and all(row in whole for row in first)
    assert result.summary["audit"]["blocks_followed"] < 100  # Of 625, nearly all of which objects join.


@pytest.mark.parametrize("limit", ["region", "mask"])
def test_missed_objects_that_leave_what_is_asked_about_are_whole(run, limit):
    fine = np.zeros((96, 160), np.uint8)
    fine[8:16, np.arange(160) % 16 < 8] = 200
    fine[30:60, np.arange(160) % 16 < 4] = 90  # Only 8 of their 120 voxels lie above y=32.
    # A found object leads the run into one of their blocks beyond that line.
    fine[8, 8:10] = fine[8:50, 10] = fine[50, 6:11] = 200
    stages = [cascade().stages[0], cd.Stage(Intensity(), min_size=50, block=8)]
    if limit == "mask":
        stages.insert(0, cd.Stage(cd.detectors.Mask(np.indices(fine.shape)[0] < 32)))
    result = run(stages, [fine, fine[::2, 1::2]], audit=1e9, region="y=0:32" if limit == "region" else None)
    assert (result.count, result.missed["voxels"].tolist()) == (10, [120] * 10)
    assert result.missed["id"].tolist() == list(range(1, 11))
    assert [result.summary["audit"][key] for key in ("recall_low", "recall", "recall_high")] == [0.5] * 3


def test_a_complete_audit_runs_every_block_though_the_gate_flagged_none(run):
    first = run(cascade(threshold=255), half_blind())
    audit = run(cascade(threshold=255), half_blind(), first.path, audit=1e9).summary["audit"]
    assert (audit["blocks"], audit["missed_objects"], audit["recall_high"]) == (1600, 100, 0)


@pytest.mark.parametrize("kind", ["even", "clustered", "near", "wrong gate", "rare"])
def test_the_interval_holds_the_true_recall(kind):
    trials = [audit_trial(kind, seed) for seed in range(200)]
    assert sum(bounds.low <= true <= bounds.high for true, bounds in trials) >= 184
    assert np.mean([bounds.estimate - true for true, bounds in trials]) == pytest.approx(0, abs=0.05)


def counted(block):
    state.calls += block.shape == (10, 10)
    return block > 100


@pytest.mark.parametrize("gate_block", [7, 64])
def test_accept_fills_interiors_without_calling_the_detector(run, gate_block):
    fine = (np.hypot(*np.ogrid[-100:100, -100:100]) < 80).astype(np.uint8) * 200
    fine[101, 101] = 0  # A hole that the coarse level does not show.
    gate = cd.Stage(Intensity(), 1, 100, accept=150, block=gate_block)
    state.calls = 0
    result = run(cd.Cascade([gate, cd.Stage(counted, block=10, halo=0)], audit=0), [fine, fine[::2, ::2]])
    inside = [
        [fine[max(y - 2, 0) : y + 12 : 2, max(x - 2, 0) : x + 12 : 2].all() for x in range(0, 200, 10)]
        for y in range(0, 200, 10)
    ]
    np.testing.assert_array_equal(result.reasons[1] == 4, inside)
    stage = result.summary["stages"][1]
    assert state.calls == stage["blocks_run"] < stage["blocks_accepted"] == np.sum(inside)
    assert np.argwhere((result.labels.compute() > 0) != (fine > 0)).tolist() == [[101, 101]]
    assert result.objects["mean_intensity"].item() == pytest.approx(fine.sum() / (np.count_nonzero(fine) + 1))


def test_accepted_blocks_are_audited(run):
    fine = blobs((100, 100), sigma=0, share=0.5)
    stages = [cd.Stage(Intensity(), 1, accept=0.9), cd.Stage(Intensity(), 0, 1000, block=10)]
    audit = run(cd.Cascade(stages, audit=1), [fine, np.ones((50, 50), np.uint16)]).summary["audit"]
    assert audit["accepted_agreement"] == pytest.approx(reference(fine, 1000).astype(bool).mean(), abs=0.1)


def test_misplaced_options():
    gate, fine = cd.Stage(Intensity(), 1, accept=0.9), cd.Stage(Intensity())
    for make in (
        lambda: cd.Cascade([gate]),
        lambda: cd.Cascade([gate, fine, fine]),
        lambda: cd.Stage(Intensity(), accept=0.1),
        lambda: cd.Cascade([gate, fine], rule="chunk", audit=0.1),
    ):
        with pytest.raises(InputError):
            make()


def test_a_recall_below_one_never_reads_as_one():
    assert [share_text(share) for share in (0.5, 0.9994, 0.99996, 1)] == ["0.500", "0.9994", "0.99996", "1.000"]
