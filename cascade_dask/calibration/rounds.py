"""Finds a sample of the last stage's objects, in rounds that each look where the ones before suggest."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cascade_dask.calibration.candidates import Candidates
from cascade_dask.calibration.fit import FEWEST_OBJECTS, SampledObjects
from cascade_dask.calibration.sampling import GrowingSample, ranks_of
from cascade_dask.calibration.selection import MOST_WORK_SHARE, FittedGate, best_ranking_gates
from cascade_dask.engine.journal import Journal
from cascade_dask.engine.sample import run_sample
from cascade_dask.engine.stage_scan import StageScan
from cascade_dask.image import Array
from cascade_dask.progress import Progress
from cascade_dask.results.claim import Claim

# All of these are guesses. They set what the sample costs and how much it holds; the weights allow for any values.
_ROUNDS = 4

# The first round draws evenly, and takes the top of the blocks that stand out.
_FIRST_EVEN_SHARE = 0.01
_FIRST_MOST_EVEN_BLOCKS = 1000
_FIRST_TOP_PART = 400
_FIRST_LEAST_TOP = 8
_FIRST_MOST_TOP = 200
"""The top is one block in `_FIRST_TOP_PART`, within these limits."""

# Later rounds.
_EVEN_OBJECTS = 100
_MOST_EVEN_SHARE = 0.03
"""The even draw grows until it should hold `_EVEN_OBJECTS`, or up to this share of the blocks."""
_OBJECTS_PER_MISS = 4
"""The sample aims at so many objects that this number of them would be missed at the recall asked."""
_TOP_GROWTH = 3
"""While there are too few objects to fit a gate, the top grows by this factor in each round."""
_TOP_QUANTILE = 0.95
_TOP_FACTOR = 1.5
_TOP_EXTRA = 4
"""After that, it reaches past the rank within which this quantile of the objects lies, by the factor and the extra."""
_MOST_TOP_PART = 16
_SMALL_TOP = 200
"""The top is at most one block in `_MOST_TOP_PART`. In a fitted gate's ranking it may always hold `_SMALL_TOP`."""
_UNUSUAL_TOP_SHARE = 0.75
"""The top of the blocks that stand out in any way, as a share of a fitted gate's."""


class Sampled(NamedTuple):
    """The objects of the last round, and whether they lie in too many blocks for any gate to pay."""

    objects: SampledObjects
    is_crowded: bool


def sample_table(claim: Claim) -> str:
    """Where the rounds leave the table of the objects that they met."""
    return Journal.of(claim).path("sampled.parquet")


def sample_in_rounds(
    scan: StageScan, claim: Claim, candidates: Candidates, recall: float, seed: int, progress: Progress
) -> Sampled:
    """Run the blocks that stand out in any way, and then those that the best gates so far rank highest."""
    total = len(candidates.blocks)
    unusual = _ranks_by_any_score(candidates)
    top = min(max(total / _FIRST_TOP_PART, _FIRST_LEAST_TOP), _FIRST_MOST_TOP)
    sample = GrowingSample.empty(candidates.blocks, seed)
    sample = sample.with_even_share(min(_FIRST_EVEN_SHARE, _FIRST_MOST_EVEN_BLOCKS / total))
    sample = sample.with_top_ranks(unusual, top, chance=1)

    def run_round(sample: GrowingSample, number: int) -> Sampled:
        objects = sample.weighted(run_sample(scan, sample.drawn, claim, sample_table(claim), progress, number))
        return Sampled(objects, is_crowded=sample.occupied_share(objects) > MOST_WORK_SHARE)

    sampled = run_round(sample, 0)
    for number in range(1, _ROUNDS):
        if sampled.is_crowded:
            break
        objects = sampled.objects
        estimated_count = max(float(objects.weights.sum()), 1.0)
        sample = sample.with_even_share(min(_MOST_EVEN_SHARE, _EVEN_OBJECTS / estimated_count))
        if objects.size < FEWEST_OBJECTS:
            top *= _TOP_GROWTH
            sample = sample.with_top_ranks(unusual, min(top, total / _MOST_TOP_PART), chance=1)
        else:
            chance = _OBJECTS_PER_MISS / (1 - recall) / estimated_count
            for gate in best_ranking_gates(candidates, objects, recall):
                sample, top = _with_top_of_gate(sample, gate, objects, unusual, chance)
        sampled = run_round(sample, number)
    return sampled


def _ranks_by_any_score(candidates: Candidates) -> Array:
    """A ranking of the blocks by the best rank that any row of any candidate gives them."""
    total = len(candidates.blocks)
    best = np.full(total, total)
    for for_one_gate in candidates.by_gate:
        for candidate in for_one_gate:
            for row in candidate.scaled.scores:
                np.minimum(best, ranks_of(row), out=best)
    return ranks_of(-best)


def _with_top_of_gate(
    sample: GrowingSample, gate: FittedGate, objects: SampledObjects, unusual: Array, chance: float
) -> tuple[GrowingSample, float]:
    """`sample` with `chance` for the blocks that `gate` ranks as high as objects; and how many blocks those are.

    A sample drawn by one gate alone would only confirm it. So it also goes by the gate's widest margin, and goes on
    among the blocks that are `unusual` in other ways.
    """
    if not gate.candidate.combines_rows:
        by_widest_margin = ranks_of(gate.candidate.scaled.scores[-1])
        sample = sample.with_top_ranks(by_widest_margin, _top_with_objects(by_widest_margin, objects), chance)
    by_gate = ranks_of(gate.scores)
    top = _top_with_objects(by_gate, objects)
    sample = sample.with_top_ranks(by_gate, top, chance)
    return sample.with_top_ranks(unusual, _UNUSUAL_TOP_SHARE * top, chance), top


def _top_with_objects(ranks: Array, objects: SampledObjects) -> float:
    """How many of a ranking's first blocks hold nearly all objects, with some room for fainter ones."""
    best_ranks = -objects.best(-ranks)
    rank = float(np.quantile(best_ranks, _TOP_QUANTILE, weights=objects.weights, method="inverted_cdf"))
    return min(_TOP_FACTOR * rank + _TOP_EXTRA, max(len(ranks) / _MOST_TOP_PART, _SMALL_TOP))
