"""A sample of blocks that grows in steps, and in which each block's chance of being drawn stays known."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from cascade_dask.calibration.fit import SampledObjects
from cascade_dask.engine.sample import ObjectBlocks
from cascade_dask.geometry import Ints
from cascade_dask.image import Array

_FEWEST_EVEN_BLOCKS = 16
"""Enough to tell roughly whether objects lie in most blocks. A guess."""
_DECAY = 1.5
"""Past a ranking's top, the chance falls as this power of the rank. Above 1, all the blocks further down add a bounded
number of draws: at 1.5, twice as many as the top. The value itself is a guess."""
_RANDOM_STREAM = 1
"""Keeps these random numbers apart from those of the survey, which has the same seed."""


@dataclass(frozen=True)
class GrowingSample:
    """Each of `blocks` has a fixed random number, and is drawn once its chance has risen past that.

    So a sample with higher chances holds every earlier one, and no block that has run is wasted.

    Attributes:
        even_chance: The chance that every block has, however it looks.
    """

    blocks: Ints
    random_numbers: Array
    chances: Array
    even_chance: float

    @classmethod
    def empty(cls, blocks: Ints, seed: int) -> GrowingSample:
        # A permutation, so that the number of blocks drawn evenly is exact.
        order = np.random.default_rng([seed, _RANDOM_STREAM]).permutation(len(blocks))
        return cls(blocks, (order + 0.5) / len(blocks), np.zeros(len(blocks)), even_chance=0.0)

    @property
    def drawn(self) -> Ints:
        """The ids of the blocks in the sample."""
        return self.blocks[self.random_numbers < self.chances]

    def with_even_share(self, share: float) -> GrowingSample:
        """This sample, with at least `share` of all blocks. Only such blocks can show objects that no gate sees."""
        even_chance = min(max(self.even_chance, share, _FEWEST_EVEN_BLOCKS / len(self.blocks)), 1.0)
        return dataclasses.replace(self, chances=np.maximum(self.chances, even_chance), even_chance=even_chance)

    def with_top_ranks(self, ranks: Array, top: float, chance: float) -> GrowingSample:
        """This sample, with `chance` for the first `top` blocks of a ranking, and less and less for those after."""
        chances = min(chance, 1.0) * np.minimum(top / (ranks + 1), 1) ** _DECAY
        return dataclasses.replace(self, chances=np.maximum(self.chances, chances))

    def weighted(self, objects: ObjectBlocks) -> SampledObjects:
        """The objects that touch this sample, each weighted by one over the chance that any of its blocks is drawn."""
        surveyed = objects.where(np.isin(objects.block, self.blocks))
        by_object = np.argsort(surveyed.id, kind="stable")
        by_block_id = np.argsort(self.blocks)
        indices = by_block_id[np.searchsorted(self.blocks, surveyed.block[by_object], sorter=by_block_id)]
        _, starts = np.unique(surveyed.id[by_object], return_index=True)
        chance_unseen = np.multiply.reduceat(1 - self.chances[indices], starts)
        return SampledObjects(indices, starts, 1 / (1 - chance_unseen))

    def occupied_share(self, objects: SampledObjects) -> float:
        """The share of blocks that hold an object, judged by those that were drawn evenly."""
        even = np.flatnonzero(self.random_numbers < self.even_chance)
        return float(np.isin(even, objects.blocks).mean())


def ranks_of(scores: Array) -> Array:
    """For each block, how many others score at least as high. Blocks that tie, such as blank ones, all rank last."""
    return np.asarray(len(scores) - 1 - np.searchsorted(np.sort(scores), scores))
