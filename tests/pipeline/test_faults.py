"""A few of the faults that `python -m benchmarks faults` runs a hundred of."""

import math

import faults
import pytest


@pytest.fixture(scope="module")
def bench(tmp_path_factory, client):
    with faults.bench(tmp_path_factory.mktemp("faults"), client) as bench:
        yield bench


@pytest.mark.parametrize("recall", [None, faults.RECALL])
def test_the_undisturbed_run_gives_every_phase_work(bench, recall):
    summary = bench.undisturbed(recall).summary
    assert len(summary["stages"]) == 2 and summary["objects"] > 20 and summary["audit"]["blocks"] > 20
    assert recall or summary["audit"]["missed_objects"] > 0


@pytest.mark.parametrize(
    ("kind", "phase", "ending"),
    [
        ("worker", "audit scan", "finished"),
        ("worker", "calibration merge", "finished"),
        ("driver", "calibration scan", "resumed"),
        ("driver", "audit table", "resumed"),
        ("scheduler", "last scan", "resumed"),
        ("disk", "labels", "resumed"),
    ],
)
def test_a_run_finishes_or_resumes_to_the_undisturbed_result(bench, kind, phase, ending):
    if reason := faults.why_not(kind):
        pytest.skip(reason)
    assert bench.trial(kind, phase, seed=0) == ending


@pytest.mark.parametrize(
    ("kind", "phase", "requests", "ending"),
    [
        ("throttle", "calibration scan", 3, "finished"),
        ("timeout", "gate scan", 3, "finished"),
        ("truncate", "audit scan", math.inf, "resumed"),
    ],
)
def test_a_run_outlasts_a_brief_outage_and_resumes_after_a_long_one(bench, kind, phase, requests, ending):
    assert bench.trial(kind, phase, seed=0, outages=[requests]) == ending


@pytest.mark.parametrize("kind", ["worker", "throttle"])
def test_a_trial_whose_fault_never_comes_fails(bench, monkeypatch, kind):
    monkeypatch.setitem(faults.PHASES, "no phase", faults.Phase("journal/elsewhere/"))
    with pytest.raises(faults.FaultNeverCame):
        bench.trial(kind, "no phase", seed=0)
