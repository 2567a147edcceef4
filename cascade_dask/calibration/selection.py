"""Fits every candidate to the sampled objects, and selects one for each gate."""

from __future__ import annotations

from typing import NamedTuple

from cascade_dask.calibration.budget import Budget
from cascade_dask.calibration.candidates import Candidate, Candidates
from cascade_dask.calibration.fit import Fit, SampledObjects, fits, highest
from cascade_dask.image import Array

MOST_WORK_SHARE = 0.7
"""A gate is worth its risk of misses if it leaves less than this share of the dense run's work. A guess."""


class FittedGate(NamedTuple):
    """A candidate with one of its fits, and the `last_work` that this leaves to the last stage."""

    candidate: Candidate
    fit: Fit
    last_work: float

    @property
    def scores(self) -> Array:
        """Each surveyed block's scaled score."""
        return highest(self.candidate.scaled.scores, self.fit.rows)

    @property
    def work(self) -> float:
        """The cost of this gate and of the blocks that it leaves to run, as a share of the dense run's."""
        return self.last_work + self.candidate.cost


def cheapest_gates(candidates: Candidates, objects: SampledObjects, recall: float, budget: Budget) -> list[FittedGate]:
    """For each gate, the fit that leaves least work. A gate that saves too little is left out."""
    cheapest = []
    for for_one_gate in candidates.by_gate:
        gates = []
        for candidate in for_one_gate:
            fit = min(_fits(candidates, candidate, objects, recall), key=lambda fit: (fit.share, fit.loss))
            gates.append(_costed(candidates, candidate, fit, objects, budget))
        cheapest.append(min(gates, key=lambda gate: (gate.work, gate.fit.loss)))
    return [gate for gate in cheapest if gate.work < MOST_WORK_SHARE]


def best_ranking_gates(
    candidates: Candidates, objects: SampledObjects, recall: float, budget: Budget
) -> list[FittedGate]:
    """For each gate, the fit that ranks the objects highest, whatever it costs."""
    best = []
    for for_one_gate in candidates.by_gate:
        pairs = (
            (candidate, fit) for candidate in for_one_gate for fit in _fits(candidates, candidate, objects, recall)
        )
        candidate, fit = min(pairs, key=lambda pair: pair[1].loss)
        best.append(_costed(candidates, candidate, fit, objects, budget))
    return best


def least_work(gates: list[FittedGate]) -> float:
    """The work that the best of `gates` leaves, or all of it if none is worth using."""
    return min((gate.work for gate in gates if gate.work < MOST_WORK_SHARE), default=1.0)


def _fits(candidates: Candidates, candidate: Candidate, objects: SampledObjects, recall: float) -> list[Fit]:
    # The misses of gates in a row add up at worst, so each gets an equal part.
    misses = (1 - recall) / len(candidates.by_gate)
    return fits(candidate.scaled.scores, objects, misses, candidate.combines_rows, candidate.threshold_for)


def _costed(
    candidates: Candidates, candidate: Candidate, fit: Fit, objects: SampledObjects, budget: Budget
) -> FittedGate:
    flagged = highest(candidate.scaled.scores, fit.rows) > fit.threshold
    return FittedGate(candidate, fit, budget.of_flagged(candidates.blocks, flagged, objects))
