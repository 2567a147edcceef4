"""Chooses a gate's threshold, and a learned gate's rules, from a weighted sample of objects."""

from __future__ import annotations

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from cascade_dask.geometry import Ints
from cascade_dask.image import Array

FEWEST_OBJECTS = 3
"""The fewest objects that a threshold is fitted to: one marks where the tail ends, and two give its width."""

_SIGNIFICANCE = 0.05

# The threshold.
_MISS_SHARE = 0.3
"""Of the misses allowed, this share may be seen in the sample, and as much again is left to the fitted tail. The rest
is kept back for sampling error. A guess."""
_TAIL_PART = 5
_MOST_TAIL_OBJECTS = 30
"""The tail is fitted to the faintest fifth of the objects, and to no more than this many. Both are guesses."""
_LOGIT_TAIL_OBJECTS = 5
"""The same for a network's logits. A guess."""
_STANDARD_ERRORS = 2
"""The tail's width is raised by this many of its standard errors, as for the upper end of a 95% interval."""
_BELOW_FAINTEST = 0.99
"""The threshold is at most this share of the faintest kept object's score. Any value just under 1 would do."""
_FREE_GROWTH = 1.15
"""A threshold is lowered for as long as it flags no more than this many times the blocks. A guess."""
_TIE_MARGIN = 1e-3
"""A lowered threshold stays this far above a block's score, so that rounding does not flag all that tie with it."""

# The rules of a learned gate. All are guesses.
_MOST_RULES = 3
_FIRST_RULES_TRIED = 3
"""Further rules are tried beside this many of the best single ones."""
_RULE_LOSS_RATIO = 0.8
"""A further rule must bring the loss down to this share, which chance seldom does."""
_GOOD_LOSS_RATIO = 2
_GOOD_LOSS_SLACK = 1e-3
"""A fit is kept if its loss is within the ratio of the best one's, plus the slack."""
_RIVALS = 4
_RIVAL_RATIO = 4
"""The rivals are the few tightest fits, if they flag within this ratio of the blocks that the tightest does."""

# The scale of scores.
_QUARTILES = (0.25, 0.75)
"""Where gating pays, objects lie in few blocks, so both of these quantiles are the background's."""
_LEAST_SPREAD_SHARE = 1e-4
_LEAST_SPREAD = np.float32(1e-12)
"""A blank background has no spread. It gets a share of the scores' range, and never 0. Any small values would do."""
_BLOCKS_RANKED = 2**13
"""About this many blocks stand for all in a quantile or a ranking. That saves time, and resolves `_GOOD_LOSS_SLACK`."""


class SampledObjects(NamedTuple):
    """The objects of a sample, each with the surveyed blocks that it lies in.

    Attributes:
        blocks: The blocks of each object in turn, as indices into a row of block scores.
        starts: Where each object's entries begin in `blocks`.
        weights: How many of the image's objects each stands for.
    """

    blocks: Ints
    starts: Ints
    weights: Array

    @classmethod
    def none(cls) -> SampledObjects:
        return cls(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))

    @property
    def size(self) -> int:
        return len(self.weights)

    @property
    def owners(self) -> Ints:
        """The object of each entry of `blocks`."""
        return np.repeat(np.arange(self.size), np.diff(self.starts, append=len(self.blocks)))

    def best(self, scores: Array) -> Array:
        """Each object's highest block score. One flagged block is enough, since following finds the rest."""
        return np.maximum.reduceat(scores[..., self.blocks], self.starts, axis=-1)

    def share_run(self, flagged: Array) -> float:
        """The estimated share of blocks that are flagged, or followed into."""
        weights_of_found = np.where(self.best(flagged), self.weights, 0.0)
        entry_weights = weights_of_found[self.owners]
        followed = np.where(flagged[self.blocks], 0.0, entry_weights).sum()
        return min(float((np.count_nonzero(flagged) + followed) / len(flagged)), 1.0)

    def recall(self, flagged: Array) -> float:
        """The estimated share of objects that have a flagged block."""
        return float(self.weights[self.best(flagged)].sum() / self.weights.sum())


class ScaledScores(NamedTuple):
    """Rows of block scores as `(score - base) / spread`: 0 is a quiet block, and 1 the background's own variation."""

    scores: Array
    base: Array
    spread: Array

    @classmethod
    def of(cls, raw: Array, counts: Array | None = None) -> ScaledScores:
        """From the `raw` scores of all blocks, or of those that `counts` marks."""
        if counts is not None and not counts.all():
            raw = raw.compress(counts, axis=1)  # Indexing would leave each row scattered in memory.
        base, upper = np.quantile(_thinned(raw), _QUARTILES, axis=1, method="lower")
        least_spread = np.maximum(_LEAST_SPREAD_SHARE * (raw.max(axis=1) - base), _LEAST_SPREAD)
        spread = np.maximum(upper - base, least_spread)
        return cls((raw - base[:, None]) / spread[:, None], base, spread)


Rows = tuple[int, ...]
ThresholdRule = Callable[[Array, SampledObjects, float], float]
"""A function like `threshold_for`."""


class Fit(NamedTuple):
    """A gate that flags a block if the highest of some `rows` of its scaled scores passes `threshold`.

    Attributes:
        share: The share of blocks that the last stage would then run.
        loss: The share of blocks that score as high as the average object.
    """

    rows: Rows
    threshold: float
    share: float
    loss: float


def fits(scaled: Array, objects: SampledObjects, misses: float, combine: bool, rule: ThresholdRule) -> list[Fit]:
    """The good fits to rows of `scaled` scores, each meant to miss under the share `misses` of objects.

    Each row is tried alone. With `combine` so are a few together, which suits objects of more than one look.
    """
    losses: dict[Rows, float] = {(row,): _loss(scores, objects) for row, scores in enumerate(scaled)}
    if combine:
        for rows in sorted(losses, key=losses.__getitem__)[:_FIRST_RULES_TRIED]:
            losses |= _with_further_rows(scaled, objects, rows, losses[rows])
    # A gate that ranks objects poorly can only have a good threshold by luck.
    worst_loss = _GOOD_LOSS_RATIO * min(losses.values()) + _GOOD_LOSS_SLACK
    good = {rows: highest(scaled, rows) for rows, loss in losses.items() if loss <= worst_loss}
    thresholds = {rows: rule(scores, objects, misses) for rows, scores in good.items()}
    least_flagged = _flagged_by_rivals(good, thresholds) if combine else 0
    found = []
    for rows, scores in good.items():
        threshold = _lowered(thresholds[rows], scores, least_flagged)
        found.append(Fit(rows, threshold, objects.share_run(scores > threshold), losses[rows]))
    return found


def objects_to_certify(recall: float) -> int:
    """How many objects must all be found to show `recall` with 95% confidence."""
    return math.ceil(math.log(_SIGNIFICANCE) / math.log(recall))


def highest(scaled: Array, rows: Rows) -> Array:
    """Each block's highest score in `rows`."""
    return np.asarray(scaled[list(rows)].max(axis=0))


def _with_further_rows(scaled: Array, objects: SampledObjects, rows: Rows, loss: float) -> dict[Rows, float]:
    """The losses of `rows` with one more row, and another, for as long as the best one to add helps much."""
    losses = {}
    while len(rows) < _MOST_RULES:
        scores = highest(scaled, rows)
        losses_by_row = [_loss(np.maximum(scores, other), objects) for other in scaled]
        best = int(np.argmin(losses_by_row))
        if losses_by_row[best] > _RULE_LOSS_RATIO * loss:
            break
        rows = (*rows, best)
        loss = losses_by_row[best]
        losses[rows] = loss
    return losses


def _flagged_by_rivals(scores: dict[Rows, Array], thresholds: dict[Rows, float]) -> int:
    """How many blocks the tightest fits flag on average.

    The tightest of many thresholds is also the luckiest, so each is lowered until it flags this many.
    """
    counts = sorted(np.count_nonzero(scores[rows] > value) for rows, value in thresholds.items() if value > -math.inf)
    rivals = [count for count in counts[:_RIVALS] if count <= _RIVAL_RATIO * counts[0]]
    return int(np.mean(rivals)) if rivals else 0


def threshold_for(scores: Array, objects: SampledObjects, misses: float) -> float:
    """A scaled threshold that should leave under `misses` of all objects at or below it. It is -inf if none does."""
    kept, shares = _kept_objects(scores, objects, misses)
    if len(kept) < FEWEST_OBJECTS or kept[0] <= 0:
        return -math.inf
    threshold = min(_tail_quantile(kept, shares, _MISS_SHARE * misses), _BELOW_FAINTEST * float(kept[0]))
    # Where objects stand well clear of the background, a much lower threshold costs almost nothing.
    return _lowered(threshold, scores, int(np.count_nonzero(scores > threshold) * _FREE_GROWTH))


def logit_threshold_for(scores: Array, objects: SampledObjects, misses: float) -> float:
    """The same for a network's logits. Those of clear objects spread widely, and say nothing of the faint ones.

    So only the few faintest are fitted, with the exponential tail of Weissman (1978).
    """
    kept, shares = _kept_objects(scores, objects, misses)
    if len(kept) <= _LOGIT_TAIL_OBJECTS or kept[0] <= 0:
        return -math.inf
    tail_end = kept[_LOGIT_TAIL_OBJECTS]
    tail_share = float(shares[:_LOGIT_TAIL_OBJECTS].sum())
    mean_depth = shares[:_LOGIT_TAIL_OBJECTS] @ (tail_end - kept[:_LOGIT_TAIL_OBJECTS]) / tail_share
    level = _MISS_SHARE * misses
    return float(min(tail_end - mean_depth * math.log(tail_share / level), _BELOW_FAINTEST * kept[0]))


def _kept_objects(scores: Array, objects: SampledObjects, misses: float) -> tuple[Array, Array]:
    """The objects' scores in rising order, less the faintest that may be given up; and their shares of all objects."""
    object_scores = objects.best(scores).astype(np.float64)
    order = np.argsort(object_scores, kind="stable")
    shares = objects.weights[order] / objects.weights.sum()
    given_up = int(np.searchsorted(np.cumsum(shares), _MISS_SHARE * misses, "right"))
    return object_scores[order][given_up:], shares[given_up:]


def _tail_quantile(scores: Array, shares: Array, level: float) -> float:
    """The score below which the share `level` of all objects lies, from ascending `scores` and their `shares`.

    The faintest objects of the sample are not the faintest of the image. So a log-normal tail is fitted to them, and
    is taken to be wider the fewer they are.
    """
    count = int(np.clip(len(scores) // _TAIL_PART, FEWEST_OBJECTS - 1, _MOST_TAIL_OBJECTS))
    logs = np.log(scores[: count + 1])
    tail_end = logs[-1]
    tail_share = float(shares[:count].sum())
    mean_depth = float(shares[:count] @ (tail_end - logs[:-1])) / tail_share
    normal = NormalDist()
    z_end = normal.inv_cdf(tail_share)
    # A standard normal's values below z lie, on average, z + pdf(z) / cdf(z) below it.
    deviation = mean_depth / (z_end + normal.pdf(z_end) / tail_share)
    # Depths are about exponential, so the mean of n has a relative standard error of about 1 / sqrt(n).
    deviation *= 1 + _STANDARD_ERRORS / math.sqrt(count)
    return math.exp(tail_end - deviation * max(z_end - normal.inv_cdf(level), 0))


def _lowered(threshold: float, scores: Array, count: int) -> float:
    """`threshold`, or if that is lower, one that flags up to `count` blocks and none of the quiet ones."""
    rank = min(count, len(scores) - 1)
    first_unflagged = max(float(-np.partition(-scores, rank)[rank]), 0.0)
    return min(threshold, first_unflagged + _TIE_MARGIN * (first_unflagged + 1))


def _loss(scores: Array, objects: SampledObjects) -> float:
    """The share of blocks that score at least as high as an object, averaged over the objects."""
    ranked = np.sort(_thinned(scores))
    as_high = len(ranked) - np.searchsorted(ranked, objects.best(scores))
    return float(objects.weights @ as_high / objects.weights.sum() / len(ranked))


def _thinned(scores: Array) -> Array:
    """The scores of about `_BLOCKS_RANKED` evenly spaced blocks."""
    # An odd step does not fall in with the rows of a tile, whose sides are powers of two.
    step = (scores.shape[-1] // _BLOCKS_RANKED) | 1
    return scores[..., ::step]
