"""Calibration's statistics and its decision, without an image."""

import math

import numpy as np
import pytest

import cascade_dask as cd
from cascade_dask.calibration.candidates import RecipeCandidate
from cascade_dask.calibration.decision import with_gates, without_first_gate
from cascade_dask.calibration.fit import Fit, SampledObjects, ScaledScores, fits, logit_threshold_for, threshold_for
from cascade_dask.calibration.sampling import GrowingSample, ranks_of
from cascade_dask.detectors import Intensity
from cascade_dask.engine.sample import ObjectBlocks


def one_in_each(blocks):
    return SampledObjects(np.asarray(blocks), np.arange(len(blocks)), np.ones(len(blocks)))


def test_a_sample_keeps_its_blocks_as_it_grows_and_its_even_share_is_exact():
    even = GrowingSample.empty(np.arange(1000) * 7, np.arange(1000), seed=0).with_even_share(0.05)
    grown = even.with_top_ranks(ranks_of(-np.arange(1000)), top=20, chance=1)
    assert len(even.drawn) == 50
    assert set(even.drawn) | set(np.arange(20) * 7) <= set(grown.drawn)


@pytest.mark.parametrize("patch", [1, 5])
def test_weighted_objects_estimate_the_count_though_the_sample_favours_some_blocks(patch):
    blocks = np.arange(2000)
    objects = ObjectBlocks(id=np.arange(600) // 2, block=np.arange(600) * 3)
    estimates = []
    for seed in range(100):
        sample = GrowingSample.empty(blocks, blocks // patch, seed).with_even_share(0.03)
        sample = sample.with_top_ranks(blocks, top=100, chance=1)
        touching = objects.id[np.isin(objects.block, sample.drawn)]
        estimates.append(sample.weighted(objects.where(np.isin(objects.id, touching))).weights.sum())
    assert np.mean(estimates) == pytest.approx(300, rel=0.06)


def test_a_logit_threshold_misses_about_as_many_as_it_aims_to():
    missed = []
    for seed in range(200):
        logits = 20 - np.random.default_rng(seed).exponential(1, 100)
        missed.append(np.exp(logit_threshold_for(logits, one_in_each(np.arange(100)), misses=0.01) - 20))
    assert 0.001 < np.median(missed) < 0.006


def test_blocks_that_tie_all_rank_last():
    assert ranks_of(np.array([0, 5, 0, 3, 0])).tolist() == [4, 0, 4, 1, 4]


def test_a_threshold_from_few_objects_keeps_the_recall_of_all():
    random = np.random.default_rng(0)
    kept = 0
    for _ in range(100):
        scores = random.lognormal(3, 0.5, 2000)
        threshold = threshold_for(scores, one_in_each(np.arange(100)), misses=0.01)
        assert threshold > 0
        kept += np.mean(scores > threshold) >= 0.99
    assert kept >= 95


@pytest.mark.parametrize("object_scores", [[9, 9], [9, 9, 9, 0]])
def test_too_few_objects_or_one_like_the_background_give_no_threshold(object_scores):
    scores = np.r_[object_scores, np.zeros(50)]
    assert threshold_for(scores, one_in_each(np.arange(len(object_scores))), misses=0.01) == -math.inf


def test_objects_of_two_looks_get_two_rules():
    scaled = np.random.default_rng(0).standard_normal((3, 2000))
    scaled[0, :20] = 30
    scaled[2, 20:40] = 30
    best = min(
        fits(scaled, one_in_each(np.arange(40)), 0.01, combine=True, rule=threshold_for), key=lambda fit: fit.share
    )
    assert set(best.rows) == {0, 2}
    assert best.share < 0.03


@pytest.mark.parametrize("accept", [0, 2])
def test_a_tuned_threshold_is_never_above_accept(accept):
    gate = cd.Stage(Intensity(), 1, threshold=-1, accept=accept)
    scaled = ScaledScores(np.zeros((1, 1)), base=np.zeros(1), spread=np.ones(1))
    choice = RecipeCandidate(1, scaled, 0.0, 0, gate, 1, [(1, 1)]).choice(Fit((0,), 5.0, 0.1, 0.0))
    assert with_gates(cd.Cascade([gate, cd.Stage(Intensity())]), [choice]).stages[0].threshold == accept


def test_a_decision_without_its_first_gate_points_at_the_others():
    decision = {"gates": [{"source": 0}, {"source": 1, "threshold": 3.0}]}
    assert without_first_gate(decision) == {"gates": [{"source": 0, "threshold": 3.0}]}
    assert decision["gates"][1]["source"] == 1
