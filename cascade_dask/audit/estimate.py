"""The recall that follows from the objects in the audit's sample, and its confidence interval."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from cascade_dask.audit.sample import Sample
from cascade_dask.engine.sample import ObjectBlocks
from cascade_dask.geometry import Ints
from cascade_dask.image import Array

WIDE = 0.05
"""The user is told how to narrow an interval that is wider than this. A convention, which changes no figure."""
_TAIL = 0.025
"""The chance left on each side of a 95% interval."""
_DIGITS = 6
"""The shares of an object add up to 1 only after rounding to about this many digits."""
_SEARCH_STEP = 1.25
"""The sample size that would narrow an interval is found to within this factor."""
_MOST_HITS = 10**5
"""A limit on the memory of that search. So many hits give an interval far narrower than `WIDE`."""


class Recall(NamedTuple):
    """The estimated number of `missed` objects, and recall with its 95% interval."""

    missed: float
    estimate: float
    low: float
    high: float

    @property
    def is_wide(self) -> bool:
        return self.high - self.low > WIDE


def objects_per_block(blocks: Ints, objects: ObjectBlocks) -> Array:
    """How many objects each of `blocks` holds. An object that lies in n blocks counts 1/n in each."""
    _, object_index, block_counts = np.unique(objects.id, return_inverse=True, return_counts=True)
    shares = 1 / block_counts[object_index]
    is_drawn = np.isin(objects.block, blocks)
    order = np.argsort(blocks)
    places = order[np.searchsorted(blocks, objects.block[is_drawn], sorter=order)]
    return np.bincount(places, shares[is_drawn], len(blocks))


def recall(found: int, seen: int, weights: Array, held: Array, crowding: float) -> Recall:
    """Recall, from the number of objects that the run `found`, and the number of others `seen` by the audit.

    Each sampled block has one of the `weights`, and `held` so many missed objects. The blocks that were not drawn
    hold a weighted sum of counts, which gets the gamma interval of Fay and Feuer (1997). Its upper end allows for one
    more hit than was seen, of the heaviest weight. That hit is taken to hold as many objects as share a block among
    those found (`crowding`), or among the misses.
    """
    in_sample = round(float(held.sum()), _DIGITS)
    # The Horvitz-Thompson estimate, less what the sample itself holds, and its variance under independent draws.
    mean = float((weights - 1) @ held)
    variance = float((weights * (weights - 1)) @ held**2)

    heaviest = float(weights.max(initial=1))
    crowding_of_misses = float(held @ held) / in_sample if in_sample else 0.0
    hit_size = max(1.0, crowding, crowding_of_misses)
    hit_mean = (heaviest - 1) * hit_size
    hit_variance = heaviest * (heaviest - 1) * hit_size**2

    # An object that was seen has been missed, however little of it lies in the sample.
    missed = max(in_sample + mean, seen)
    most_missed = max(in_sample + _gamma_quantile(1 - _TAIL, mean + hit_mean, variance + hit_variance), seen)
    fewest_missed = max(in_sample + _gamma_quantile(_TAIL, mean, variance), seen)

    def recall_if(count: float) -> float:
        return found / (found + count) if count else 1.0

    return Recall(missed, recall_if(missed), low=recall_if(most_missed), high=recall_if(fewest_missed))


def _gamma_quantile(level: float, mean: float, variance: float) -> float:
    """A quantile of the gamma distribution that has this mean and variance."""
    from scipy.special import gammaincinv

    if mean <= 0:
        return 0.0
    return float(gammaincinv(mean**2 / variance, level) * variance / mean)


def blocks_to_narrow(found: int, missed: float, sample: Sample, crowding: float) -> int:
    """About how large an even sample makes the interval no longer wide, if misses are as common as estimated."""
    count = max(len(sample.blocks), 1)
    while (count := math.ceil(count * _SEARCH_STEP)) < sample.skipped:
        weight = sample.skipped / count
        hits = min(round(missed / weight / crowding), _MOST_HITS)
        # Empty blocks add nothing but their weight, so one stands for all of them.
        held = np.append(np.full(hits, crowding), 0)
        if not recall(found, 0, np.full(len(held), weight), held, crowding).is_wide:
            return count
    return sample.skipped
