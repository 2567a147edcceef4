"""`evaluate` sets Proposition 1 beside runs whose detectors have known rates."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import cli

import cascade_dask as cd
from cascade_dask import theory
from cascade_dask.detectors import Intensity
from cascade_dask.errors import InputError

SIDE = 160


def dots(flags):
    """A voxel in the corner of each flagged block of 2×2."""
    return np.kron(flags, [[1, 0], [0, 0]]).astype(np.uint8)


def runs(run, shared_difficulty):
    """The paper's setting. With `shared_difficulty`, both detectors miss the same objects."""
    random = np.random.default_rng(0)
    true = random.random((SIDE, SIDE)) < 0.1
    parent = true.reshape(SIDE // 2, 2, -1, 2).any(axis=(1, 3))
    coarse_luck = random.random(parent.shape)
    fine_luck = np.kron(coarse_luck, np.ones((2, 2))) if shared_difficulty else random.random(true.shape)
    levels = [dots(fine_luck < np.where(true, 0.85, 0.05)), dots(coarse_luck < np.where(parent, 0.8, 0.1))]
    cascade = cd.Cascade([cd.Stage(Intensity(), 1), cd.Stage(Intensity(), block=2)], rule="chunk")
    return run(cascade, levels), run(cascade.dense(), levels), true


def test_independent_detectors_do_as_predicted(run):
    cascade, dense, true = runs(run, False)
    found = cd.evaluate(cascade, dots(true), dense=dense).rates
    expected = theory.predict(0.1, [0.8, 0.85], [0.1, 0.05], 2)
    assert (found.blocks, found.children) == (SIDE**2, 4)
    assert (*found.gate, *found.fine) == pytest.approx((0.8, 0.1, 0.85, 0.05), rel=0.1)
    for rate in (found.predicted, found.observed):
        assert rate == pytest.approx((expected.tpr, expected.fpr), rel=0.1)
    assert found.observed_fine_calls == pytest.approx(found.predicted_fine_calls, rel=0.02)
    assert found.correlation == pytest.approx((0, 0), abs=0.05)
    points = pd.DataFrame(np.argwhere(true) * 2, columns=["y", "x"])
    assert cd.evaluate(cascade, points, dense=dense).rates == found


def test_correlated_errors_are_measured_and_corrected_for(run):
    cascade, dense, true = runs(run, True)
    found = cd.evaluate(cascade, dots(true), dense=dense).rates
    assert found.correlation.tpr == pytest.approx(0.12 / np.sqrt(0.8 * 0.2 * 0.85 * 0.15), abs=0.05)
    assert found.observed.tpr - found.predicted.tpr == pytest.approx(0.12, abs=0.02)
    assert found.corrected == pytest.approx(found.observed, rel=0.03)
    alone = json.loads(cli("evaluate", cascade.path, "--truth", dense.path, "--json").stdout)["rates"]
    assert (alone["fine"], alone["correlation"]) == ({"tpr": 1, "fpr": 0}, {"tpr": None, "fpr": None})
    assert "correlation of errors" in cli("evaluate", cascade.path, "--truth", dense.path).stdout
    with pytest.raises(InputError, match="rates need a cascade"):
        cd.evaluate(dense, dots(true), dense=cascade)
