"""Recall, precision and F1, and the matching behind them."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from cascade_dask.geometry import Ints

TruthKind = Literal["points", "boxes", "mask", "labels", "run"]


@dataclass(frozen=True)
class Score:
    """Counts of objects or of voxels, with the rates that follow. A rate with nothing to divide by is None.

    Attributes
    ----------
    matched, true : int
        How many were found rightly, and how many the truth has.
    found : int or None
        How many the run has. It is None where the truth is partial, so that precision is unknown.
    recall, precision, f1 : float or None
    """

    matched: int
    true: int
    found: int | None

    @property
    def recall(self) -> float | None:
        return self.matched / self.true if self.true else None

    @property
    def precision(self) -> float | None:
        return self.matched / self.found if self.found else None

    @property
    def f1(self) -> float | None:
        if self.found is None or not self.true + self.found:
            return None
        return 2 * self.matched / (self.true + self.found)

    def to_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("recall", "precision", "f1", "matched", "true", "found")}


@dataclass(frozen=True)
class Comparison:
    """What comparing a run with one kind of truth gave. The fields are those of `Evaluation`."""

    truth_kind: TruthKind
    truth: str
    objects: Score
    merged: int = 0
    voxels: Score | None = None
    average_precision: float | None = None


def most_pairs(found: Ints, true: Ints) -> int:
    """The most of these candidate pairs that can be taken with no object used twice."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import maximum_bipartite_matching

    if not len(found):
        return 0
    rows, columns = (np.unique(ids, return_inverse=True)[1].astype(np.int32) for ids in (found, true))
    partners = maximum_bipartite_matching(csr_array((np.ones(len(rows)), (rows, columns))))
    return int(np.count_nonzero(partners >= 0))


def paired(found: Ints, true: Ints, true_count: int, found_count: int) -> tuple[Score, int]:
    """The score of the most pairs among these, and how many true objects lost theirs to another."""
    matched = most_pairs(found, true)
    return Score(matched, true_count, found_count), len(np.unique(true)) - matched
