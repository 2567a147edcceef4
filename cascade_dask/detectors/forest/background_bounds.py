"""A box of feature values in which a forest provably stays below its threshold.

Most of a sparse image lies inside, and needs no tree at all. Where the box lies is learnt from the voxels seen
so far, which changes the time taken but never a score.
"""

from typing import Any

import numpy as np

from cascade_dask.detectors.forest.voting import highest_sum, widen_bounds
from cascade_dask.detectors.pixels.features import FeatureTile
from cascade_dask.image import Array

_TAILS = 0.5 ** np.arange(1, 12)
"""The shares of a feature's values that a bound may leave outside, down to two of the samples."""
_SAMPLES = 2**12
_FIRST_VOXELS = 2**16


class BackgroundBounds:
    """A range for each feature, within which the votes sum to less than `floor`. The ranges start empty.

    `bounds` has a row of lower ends and a row of upper ends.
    """

    def __init__(self, roots: Array, forest: Any, columns: int, floor: float) -> None:
        self.roots = roots
        self.forest = forest
        self.floor = floor
        self.bounds: Array = np.full((2, columns), np.inf, np.float32)
        self.samples: list[Array] = []
        self.seen = 0
        self.due = _FIRST_VOXELS

    def learn(self, stack: FeatureTile, queue: Array) -> None:
        """Sample a tile, and fit the box anew each time that four times as many voxels have been seen."""
        if self.floor <= 0:
            return
        self.seen += stack.box.size
        # Threads may lose each other's counts and samples, which does no harm.
        count = stack.box.size * _SAMPLES / self.due
        rng = np.random.default_rng(self.seen)
        places = rng.integers(stack.box.shape, size=(min(rng.poisson(count), _SAMPLES), 3))
        self.samples.append(stack.shaped()[:, *places.T])
        if self.seen >= self.due:
            samples = np.concatenate(self.samples, 1)
            self.samples = []
            self.due = 4 * self.seen
            if samples.size and np.isfinite(samples).all():
                self._fit(np.sort(samples), queue)

    def _fit(self, ordered: Array, queue: Array) -> None:
        """Widen the bounds from the median outwards, halving each one's tail for as long as the proof holds."""
        ranks = (_TAILS * ordered.shape[1]).astype(int)
        low = ordered[:, ranks].T
        high = np.nextafter(ordered[:, ordered.shape[1] - 1 - ranks].T, np.inf)
        steps = np.stack([low, high], 1)
        # Infinities stay outside, and so reach the vote that reports them.
        everything = np.broadcast_to(np.array([[np.finfo(np.float32).min], [np.inf]], np.float32), steps[:1].shape)
        bounds = steps[0].copy()
        if highest_sum(bounds, self.roots, self.forest, queue) < self.floor:
            widen_bounds(
                bounds, np.ascontiguousarray(np.r_[steps, everything]), self.roots, self.forest, self.floor, queue
            )
            self.bounds = bounds
