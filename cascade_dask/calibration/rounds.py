"""Finds a sample of the last stage's objects, in rounds that each look where the ones before suggest."""

from __future__ import annotations

import numpy as np

from cascade_dask.calibration.budget import Budget
from cascade_dask.calibration.candidates import Candidates
from cascade_dask.calibration.fit import FEWEST_OBJECTS, SampledObjects
from cascade_dask.calibration.sampling import GrowingSample, patches_of, ranks_of
from cascade_dask.calibration.selection import MOST_WORK_SHARE, FittedGate, best_ranking_gates, least_work
from cascade_dask.engine.journal import Journal
from cascade_dask.engine.sample import run_sample
from cascade_dask.engine.stage_scan import StageScan
from cascade_dask.geometry import Ints
from cascade_dask.image import Array
from cascade_dask.progress import Progress
from cascade_dask.results.claim import Claim
from cascade_dask.results.table_reading import read_table

# All of these are guesses. They set what the sample costs and how much it holds; the weights allow for any values.
_LATER_ROUNDS = 3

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

_FEWEST_RANKED = 2**14
"""Of each row of scores only the top is ranked, and at least so many blocks."""

_ROUND_SHARE = 0.3
"""A round draws blocks for this share of what is left of the budget, and follows objects for as much again."""
_LEAST_GROWTH = 1.15
"""Where a sample is costly, the rounds end once one brings fewer than this many times the objects."""
_OBJECTS_TO_JUDGE_CROWDING = 10


class Rounds:
    """A growing sample of `candidates.blocks`, which `scan` runs.

    Attributes:
        objects: Those that touch the sample so far.
        unusual: Each block's rank by how much it stands out, in any way.
    """

    def __init__(
        self,
        scan: StageScan,
        claim: Claim,
        budget: Budget,
        candidates: Candidates,
        recall: float,
        seed: int,
        progress: Progress,
    ) -> None:
        self.scan = scan
        self.claim = claim
        self.budget = budget
        self.recall = recall
        self.progress = progress
        self.blocks = candidates.blocks
        self.objects = SampledObjects.none()
        self._sample = GrowingSample.empty(self.blocks, patches_of(budget.cover, self.blocks), seed)
        self.unusual = _ranks_by_any_score(candidates)
        self._top = min(max(len(self.blocks) / _FIRST_TOP_PART, _FIRST_LEAST_TOP), _FIRST_MOST_TOP)
        self._number = 0

    def crowding(self) -> str | None:
        """Why not even a perfect gate would pay, if that is so."""
        if self._sample.occupied_share(self.objects) > MOST_WORK_SHARE:
            return "objects lie in most blocks"
        is_judged = self.budget.charges_for_samples and self.objects.size >= _OBJECTS_TO_JUDGE_CROWDING
        if is_judged and self.budget.of_objects(self.blocks, self.objects) > MOST_WORK_SHARE:
            return "the objects with their halos would cost most of a dense run"
        return None

    def object_size(self) -> Array:
        """The median extent of the sampled objects along each axis, in voxels of the last stage."""
        last = self.scan.stage_plan
        table = read_table(self.claim.folder, self._table)
        extents = [(table[f"{axis}_max"] - table[f"{axis}_min"]).median() for axis in last.image.axes]
        return np.divide(extents, last.stage.level.factors)

    def explore(self, candidates: Candidates) -> None:
        """Run the blocks that stand out in any way, and then those that the best gates so far rank highest."""
        if self.budget.affords_all:
            self._run(self._sample.with_even_share(1), is_limited=False)
            return
        # This even draw tells whether to go on, so the budget does not cut it.
        self._sample = self._sample.with_even_share(min(_FIRST_EVEN_SHARE, _FIRST_MOST_EVEN_BLOCKS / len(self.blocks)))
        self._run(self._sample.with_top_ranks(self.unusual, self._top, chance=1))
        for _ in range(_LATER_ROUNDS):
            if self.crowding():
                return
            before = self.objects.size
            self.follow_up(candidates)
            is_exhausted = FEWEST_OBJECTS <= self.objects.size < _LEAST_GROWTH * before
            if is_exhausted and self.budget.charges_for_samples:
                return

    def follow_up(self, candidates: Candidates) -> None:
        """One more round, by the ranking of the best of `candidates`."""
        sample = self._sample.with_even_share(min(_MOST_EVEN_SHARE, _EVEN_OBJECTS / self.estimated_count))
        if self.objects.size < FEWEST_OBJECTS:
            self._top *= _TOP_GROWTH
            sample = sample.with_top_ranks(self.unusual, min(self._top, len(self.blocks) / _MOST_TOP_PART), chance=1)
        else:
            chance = _OBJECTS_PER_MISS / (1 - self.recall) / self.estimated_count
            gates = best_ranking_gates(candidates, self.objects, self.recall, self.budget)
            self.budget.best_work = least_work(gates)
            for gate in gates:
                sample, self._top = _with_top_of_gate(sample, gate, self.objects, self.unusual, chance)
        self._run(sample)

    def draw_evenly(self, objects: int, cost: float) -> None:
        """One more round, whose even draw should hold so many `objects`, if it can for `cost`."""
        share = min(objects / self.estimated_count, self._sample.even_chance + cost)
        self._run(self._sample.with_even_share(share), is_limited=False)

    @property
    def estimated_count(self) -> float:
        return max(float(self.objects.weights.sum()), 1.0)

    @property
    def _table(self) -> str:
        return Journal.of(self.claim).path("sampled.parquet")

    def _run(self, wanted: GrowingSample, is_limited: bool = True) -> None:
        """Grow the sample toward `wanted`, as far as the budget allows, and find its objects."""
        allowed = _ROUND_SHARE * max(self.budget.left, 0)
        cost = self.budget.of_sample(self._not_run(wanted.drawn))
        if is_limited and cost > allowed:
            wanted = self._sample.toward(wanted, allowed / cost)
        if self._number and np.array_equal(wanted.drawn, self._sample.drawn):
            return
        self._sample = wanted
        self.budget.spent += self.budget.of_sample(self._not_run(wanted.drawn))
        limit = self.budget.spent + allowed

        def pay_for(ring: Ints) -> bool:
            spent = self.budget.spent + self.budget.of_sample(ring)
            if spent <= limit:
                self.budget.spent = spent
            return spent <= limit

        found = run_sample(self.scan, wanted.drawn, self.claim, self._table, self.progress, self._number, pay_for)
        self.objects = wanted.weighted(found)
        self._number += 1

    def _not_run(self, blocks: Ints) -> Ints:
        return blocks[~self.scan.examined.holds(blocks)]


def _ranks_by_any_score(candidates: Candidates) -> Array:
    """A ranking of the blocks by the best rank that any row of any candidate gives them."""
    total = len(candidates.blocks)
    count = max(total // _MOST_TOP_PART, _FEWEST_RANKED)
    best = np.full(total, total)
    for for_one_gate in candidates.by_gate:
        for candidate in for_one_gate:
            for row in candidate.scaled.scores:
                top = np.flatnonzero(row > np.partition(row, -count - 1)[-count - 1]) if count < total else slice(None)
                best[top] = np.minimum(best[top], ranks_of(row[top]))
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
