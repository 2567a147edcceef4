"""A random forest as flat arrays, whoever trained it, and the classifier that joins it to features."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cascade_dask.detectors.forest.background_bounds import BackgroundBounds
from cascade_dask.detectors.forest.scratch import scratch
from cascade_dask.detectors.forest.voting import COLUMN, GROUP, LIMIT, RECORD, find_candidates, least_sum, vote
from cascade_dask.detectors.pixels.features import Features
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box
from cascade_dask.image import Array

MAX_TREES = 4096

_FLOAT32_BITS = 24
"""The significant bits of a float32."""


@dataclass(frozen=True)
class Trees:
    """All nodes, with an entry for each. A voxel goes to `children[node, 0]` if `x[column] < limit`.

    A leaf has column -1, and its `value` is the probability of the wanted class. Children follow their parents.
    """

    roots: Array
    column: Array
    limit: Array
    children: Array
    value: Array

    @classmethod
    def joined(cls, trees: Sequence[tuple[Array, Array, Array, Array]]) -> Trees:
        """A forest from each tree's column, float32 limit, children and value. Its first node is its root."""
        sizes = [len(tree[0]) for tree in trees]
        roots = np.cumsum([0, *sizes[:-1]])
        column, limit, children, value = map(np.concatenate, zip(*trees, strict=True))
        children = np.where(column[:, None] < 0, -1, children + np.repeat(roots, sizes)[:, None])
        return cls(roots, column.astype(np.int32), limit, children.astype(np.int32), value.astype(np.float32))

    @classmethod
    def from_sklearn(cls, forest: Any) -> Trees:
        """The trees of a fitted `RandomForestClassifier`, which give the probability of its last class."""
        trees = []
        for tree in (estimator.tree_ for estimator in forest.estimators_):
            # scikit-learn goes left at the threshold too.
            limit = float32_limit(np.nextafter(tree.threshold, np.inf))
            children = np.stack([tree.children_left, tree.children_right], 1)
            trees.append((np.maximum(tree.feature, -1), limit, children, tree.value[:, 0, -1]))
        return cls.joined(trees)

    def check(self, columns: int) -> None:
        """Refuse damaged trees, since the kernels check no index. `columns` is the number of features."""
        if not 1 <= len(self.roots) <= MAX_TREES:
            raise InputError(f"the forest has {len(self.roots)} trees, but must have 1 to {MAX_TREES}")
        if not self._is_sound(columns):
            raise InputError("the forest's trees are damaged. Restore the file, or train again.")

    def _is_sound(self, columns: int) -> bool:
        count = len(self.column)
        if not self.limit.shape == self.value.shape == self.column.shape or self.children.shape != (count, 2):
            return False
        splits = np.flatnonzero(self.column >= 0)
        children = self.children[splits]
        is_each_reached_once = np.array_equal(np.sort(np.r_[self.roots, children.ravel()]), range(count))
        return bool(
            is_each_reached_once
            and (children > splits[:, None]).all()
            and self.column.max() < columns
            and ((self.value >= 0) & (self.value <= 1)).all()
        )


def float32_limit(limit: Array) -> Array:
    """The float32 limits that the same float32 values lie below."""
    rounded = limit.astype(np.float32)
    return np.where(rounded < limit, np.nextafter(rounded, np.float32(np.inf)), rounded)


class Classifier:
    """A pixel classifier that scores by the mean vote of `trees`. Features that no tree asks about are not computed."""

    def __init__(self, features: Features, trees: Trees) -> None:
        trees.check(features.columns)
        # A tree that is one leaf becomes a split whose sides agree, so that every root is a split.
        stumps = trees.roots[trees.column[trees.roots] < 0]
        splits = np.r_[np.flatnonzero(trees.column >= 0), stumps]
        columns = np.maximum(trees.column[splits], 0)
        self.features, renumbered = features.only(columns)
        # Votes are whole multiples of a power of two, so their sum is exact in whatever order they arrive.
        unit = 2.0 ** (len(trees.roots).bit_length() - _FLOAT32_BITS)
        leaves, leaf = np.unique(np.r_[0, np.round(trees.value / unit) * unit], return_inverse=True)
        number = np.zeros(len(trees.column), np.int32)
        number[splits] = np.arange(len(splits)) * RECORD
        children = np.where(trees.column[splits, None] < 0, splits[:, None], trees.children[splits])
        children = np.where(trees.column[children] < 0, ~leaf[1:][children], number[children])
        self.roots = number[trees.roots]
        table = np.empty((len(splits), RECORD), np.int32)
        table[:, :COLUMN] = children
        table[:, COLUMN] = renumbered[columns] * GROUP
        table.view(np.float32)[:, LIMIT] = trees.limit[splits]
        self.forest = (table.reshape(-1), table.view(np.float32).reshape(-1), leaves.astype(np.float32))
        self.capacity = 2 * len(splits) + 2
        self.backgrounds: dict[float, BackgroundBounds] = {}

    def scores(self, voxels: Array, keep: Box, threshold: float | None) -> Array:
        """The float32 scores in `keep` of a patch (channels, *axes). Those at or below `threshold` come as 0."""
        columns = self.features.columns
        cut = np.float32(-1 if threshold is None else np.clip(threshold, -1, 1))
        floor = least_sum(cut, len(self.roots))
        background = self.backgrounds.setdefault(floor, BackgroundBounds(self.roots, self.forest, columns, floor))
        out = np.zeros(keep.shape, np.float32)
        _, height, width = (1, 1, *keep.shape)[-3:]
        steps = (height * width, width, 1)
        work = scratch("group", (1 + columns) * GROUP)
        # Scratch memory is float32, so each 64-bit number takes two places.
        queue = scratch("queue", 12 * self.capacity).view(np.int64).reshape(3, -1)
        for stack in self.features.stacks(voxels, keep):
            background.learn(stack, queue)
            candidates = scratch("candidates", 4 * stack.box.size).view(np.uint64).reshape(-1, 2)
            outside = scratch("outside", stack.pitch).view(np.int32)
            place = (int(np.subtract(stack.box.lo, (0, 0, *keep.lo)[-3:]) @ steps), *steps[:2])
            count = find_candidates(
                candidates, stack.values, (*stack.box.shape, stack.pitch), place, background.bounds, outside
            )
            vote(out.reshape(-1), candidates[:count], stack.values, self.roots, self.forest, cut, work, queue)
        return out
