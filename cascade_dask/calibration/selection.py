"""Fits every candidate to the sampled objects, and selects one for each gate."""

from __future__ import annotations

from typing import NamedTuple

from cascade_dask.calibration.candidates import Candidate, Candidates
from cascade_dask.calibration.fit import Fit, SampledObjects, fits, highest
from cascade_dask.image import Array

MOST_WORK_SHARE = 0.7
"""A gate is worth its risk of misses if it leaves less than this share of the dense run's work. A guess."""


class FittedGate(NamedTuple):
    """A candidate with one of its fits."""

    candidate: Candidate
    fit: Fit

    @property
    def scores(self) -> Array:
        """Each surveyed block's scaled score."""
        return highest(self.candidate.scaled.scores, self.fit.rows)

    @property
    def work(self) -> float:
        """The cost of this gate and of the blocks that it leaves to run, as a share of the dense run's."""
        return self.fit.share + self.candidate.cost


def cheapest_gates(candidates: Candidates, objects: SampledObjects, recall: float) -> list[FittedGate]:
    """For each gate, the fit that leaves least work. A gate that saves too little is left out."""
    fitted = _fit_all(candidates, objects, recall)
    cheapest = [min(gates, key=lambda gate: (gate.work, gate.fit.loss)) for gates in fitted]
    return [gate for gate in cheapest if gate.work < MOST_WORK_SHARE]


def best_ranking_gates(candidates: Candidates, objects: SampledObjects, recall: float) -> list[FittedGate]:
    """For each gate, the fit that ranks the objects highest, whatever it costs."""
    return [min(gates, key=lambda gate: gate.fit.loss) for gates in _fit_all(candidates, objects, recall)]


def _fit_all(candidates: Candidates, objects: SampledObjects, recall: float) -> list[list[FittedGate]]:
    # The misses of gates in a row add up at worst, so each gets an equal part.
    misses = (1 - recall) / len(candidates.by_gate)
    return [
        [
            FittedGate(candidate, fit)
            for candidate in for_one_gate
            for fit in fits(candidate.scaled.scores, objects, misses, candidate.combines_rows)
        ]
        for for_one_gate in candidates.by_gate
    ]
