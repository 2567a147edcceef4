"""Proposition 1, against the paper's formulas and against simulation."""

import json

import imagecodecs
import numpy as np
import pytest
from helpers import cli

from cascade_dask import theory
from cascade_dask.errors import InputError


def test_the_papers_example_by_command(tmp_path):
    args = ["--prevalence", 0.1, "--tpr", "0.8,0.85", "--fpr", "0.1,0.05", "--ndim", 3, "--json"]
    found = json.loads(cli("theory", *args, "--plot", tmp_path / "curves.png").stdout)
    assert [found[key] for key in ("tpr", "fpr", "fine_calls")] == pytest.approx([0.68, 0.02326, 0.4987], abs=5e-5)
    assert found["fpr"] == pytest.approx(0.9**7 * 0.1 * 0.05 + (1 - 0.9**7) * 0.8 * 0.05)
    assert found["total_calls"] == pytest.approx(1 / 8 + 0.8 + 0.9**8 * (0.1 - 0.8))
    assert len(np.unique(imagecodecs.imread(tmp_path / "curves.png"))) > 100


@pytest.mark.parametrize(
    ("ndim", "factors", "children"),
    [
        (3, 2, []),
        (1, 2, [2]),
        (3, [(1, 2, 2)], [4]),
        (2, [3, 2], [9, 4]),
        (3, 2, [8, 8]),
        (2, [2, (1, 3), 2], [4, 3, 4]),
    ],
)
def test_against_simulation(ndim, factors, children):
    random, levels = np.random.default_rng(0), len(children) + 1
    tpr, fpr = random.uniform(0.7, 0.95, levels), random.uniform(0.1, 0.4, levels)
    truth = random.random((2_000_000 // int(np.prod(children)), *children)) < 0.03
    sent, calls = np.ones(len(truth), bool), []
    for level in range(levels):
        positive = truth.any(axis=tuple(range(level + 1, levels)))
        sent = np.broadcast_to(sent.reshape(sent.shape + (1,) * (level > 0)), positive.shape)
        calls.append(sent.sum() / truth.size)
        sent = sent & (random.random(positive.shape) < np.where(positive, tpr[level], fpr[level]))
    found = theory.predict(0.03, tpr, fpr, ndim, factors)
    assert found.calls == pytest.approx(calls, rel=0.02)
    simulated = sent[truth].mean(), sent[~truth].mean(), truth[sent].mean()
    assert (found.tpr, found.fpr, found.precision) == pytest.approx(simulated, rel=0.02)


@pytest.mark.parametrize(
    "args", [(1.5, [1], [0]), (0.1, [80, 85], [0, 0]), (0.1, [1, 1], [0]), (0.1, [1, 1], [0, 0], 3, [(2, 2)])]
)
def test_bad_rates(args):
    with pytest.raises(InputError):
        theory.predict(*args)
