"""Recall, precision and F1, and the matching behind them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cascade_dask.geometry import Ints


@dataclass(frozen=True)
class Score:
    """Counts of objects or voxels. `found` is None where the truth is partial, so that precision is unknown.

    A rate with nothing to divide by is None.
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


def most_pairs(found: Ints, true: Ints) -> int:
    """The most of these candidate pairs that can be taken with no object used twice."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import maximum_bipartite_matching

    if not len(found):
        return 0
    rows, columns = (np.unique(ids, return_inverse=True)[1].astype(np.int32) for ids in (found, true))
    return int((maximum_bipartite_matching(csr_array((np.ones(len(rows)), (rows, columns)))) >= 0).sum())


def paired(found: Ints, true: Ints, true_count: int, found_count: int) -> tuple[Score, int]:
    """The score of the most pairs among these, and how many true objects lost theirs to another."""
    matched = most_pairs(found, true)
    return Score(matched, true_count, found_count), len(np.unique(true)) - matched
