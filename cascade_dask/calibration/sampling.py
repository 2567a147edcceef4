"""A sample of blocks that grows in steps, and in which each block's chance of being drawn stays known."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from cascade_dask.calibration.fit import SampledObjects
from cascade_dask.engine.calls import Cover
from cascade_dask.engine.sample import ObjectBlocks
from cascade_dask.geometry import Grid, Ints
from cascade_dask.image import Array

_FEWEST_EVEN_PATCHES = 16
"""Enough to tell roughly whether objects lie in most blocks. A guess."""
_DECAY = 1.5
"""Past a ranking's top, the chance falls as this power of the rank. Above 1, all the blocks further down add a bounded
number of draws: at 1.5, twice as many as the top. The value itself is a guess."""
_PATCH_OVERHEAD = 1.6
"""A patch is large enough that its blocks cost no more than this many times what they do in a dense run. A guess."""
_RANDOM_STREAM = 1
"""Keeps these random numbers apart from those of the survey, which has the same seed."""


@dataclass(frozen=True)
class GrowingSample:
    """Each of `blocks` has a fixed random number, and is drawn once its chance has risen past that.

    So a sample with higher chances holds every earlier one, and no block that has run is wasted. The blocks
    of a patch share their number, so that they are drawn together and share calls.

    Attributes:
        patches: The patch of each block, counted from 0.
        even_chance: The chance that every block has, however it looks.
    """

    blocks: Ints
    patches: Ints
    random_numbers: Array
    chances: Array
    even_chance: float

    @classmethod
    def empty(cls, blocks: Ints, patches: Ints, seed: int) -> GrowingSample:
        # A permutation, so that the number of patches drawn evenly is exact.
        order = np.random.default_rng([seed, _RANDOM_STREAM]).permutation(patches.max() + 1)
        return cls(blocks, patches, ((order + 0.5) / len(order))[patches], np.zeros(len(blocks)), even_chance=0.0)

    @property
    def drawn(self) -> Ints:
        """The ids of the blocks in the sample."""
        return self.blocks[self.random_numbers < self.chances]

    def with_even_share(self, share: float) -> GrowingSample:
        """This sample, with at least `share` of all blocks. Only such blocks can show objects that no gate sees."""
        even_chance = min(max(self.even_chance, share, _FEWEST_EVEN_PATCHES / (int(self.patches.max()) + 1)), 1.0)
        return dataclasses.replace(self, chances=np.maximum(self.chances, even_chance), even_chance=even_chance)

    def with_top_ranks(self, ranks: Array, top: float, chance: float) -> GrowingSample:
        """This sample, with `chance` for the first `top` blocks of a ranking, and less and less for those after."""
        chances = min(chance, 1.0) * np.minimum(top / (ranks + 1), 1) ** _DECAY
        return dataclasses.replace(self, chances=np.maximum(self.chances, chances))

    def toward(self, larger: GrowingSample, share: float) -> GrowingSample:
        """This sample, grown `share` of the way to a `larger` one."""
        chances = self.chances + share * (larger.chances - self.chances)
        even_chance = self.even_chance + share * (larger.even_chance - self.even_chance)
        return dataclasses.replace(self, chances=chances, even_chance=even_chance)

    def weighted(self, objects: ObjectBlocks) -> SampledObjects:
        """The objects that touch this sample, each weighted by one over the chance that any of its blocks is drawn."""
        surveyed = objects.where(np.isin(objects.block, self.blocks))
        by_object = np.argsort(surveyed.id, kind="stable")
        by_block_id = np.argsort(self.blocks)
        indices = by_block_id[np.searchsorted(self.blocks, surveyed.block[by_object], sorter=by_block_id)]
        _, starts, owners = np.unique(surveyed.id[by_object], return_index=True, return_inverse=True)
        # Within a patch, an object is seen exactly if its likeliest block is.
        pairs, member = np.unique(np.stack([owners, self.patches[indices]]), axis=1, return_inverse=True)
        chance_in_patch = np.zeros(pairs.shape[1])
        np.maximum.at(chance_in_patch, member, self.chances[indices])
        chance_unseen = np.ones(len(starts))
        np.multiply.at(chance_unseen, pairs[0], 1 - chance_in_patch)
        return SampledObjects(indices, starts, 1 / (1 - chance_unseen))

    def occupied_share(self, objects: SampledObjects) -> float:
        """The share of blocks that hold an object, judged by those that were drawn evenly."""
        even = np.flatnonzero(self.random_numbers < self.even_chance)
        return float(np.isin(even, objects.blocks).mean())


def patches_of(cover: Cover, blocks: Ints) -> Ints:
    """The patch of each block. Where no calls are shared, each block is its own."""
    grid = cover.tiling.blocks
    if not cover.tiling.shares_calls:
        return np.arange(len(blocks))
    shape = cover.efficient_shape(_PATCH_OVERHEAD)
    return np.unique(Grid(grid.shape, shape).ids(grid.indices(blocks) // shape), return_inverse=True)[1]


def ranks_of(scores: Array) -> Array:
    """For each block, how many others score at least as high. Blocks that tie, such as blank ones, all rank last."""
    return np.asarray(len(scores) - 1 - np.searchsorted(np.sort(scores), scores))
