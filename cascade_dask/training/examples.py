"""The labelled parts of one level, read with their context and split for training and scoring."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cascade_dask.detectors.base import View
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array
from cascade_dask.training.marks import (
    BACKGROUND,
    OBJECT,
    UNLABELLED,
    TrainingMarks,
    bounds,
    cell_box,
    cell_shape,
    parent_box,
    parents,
    profile,
    reduce_marks,
)

MAX_VALUES = 2**28
"""Voxels times channels that one level keeps in memory. Past it, a seeded sample of the labelled parts is used."""


@dataclass(frozen=True)
class Example:
    """A labelled part of a level. `voxels` has shape (channels, *axes); `train` and `test` are marks on them."""

    voxels: Array
    train: Array
    test: Array

    @property
    def marks(self) -> Array:
        return np.asarray(self.train | self.test)


@dataclass(frozen=True)
class Holdout:
    """Which marks are held out: those of each class from `cuts[mark]` on, along `axis`, in level-0 voxels."""

    axis: int
    cuts: dict[int, int]
    with_objects: frozenset[Box]

    @classmethod
    def of(cls, marks: TrainingMarks, axes: tuple[str, ...], holdout: float) -> Holdout:
        """The share `holdout` of the marks, at one side of the image: neighbours are too alike to test each other."""
        across = [a for a, name in enumerate(axes) if name in "yx"]
        if not across:
            across = [len(axes) - 1]
        counts: dict[tuple[int, int], Counter[int]] = defaultdict(Counter)
        with_objects = set()
        for cell in marks.cells:
            values = marks.read(cell)
            for mark in (BACKGROUND, OBJECT):
                for axis in across:
                    along = profile(values == mark, axis)
                    counts[mark, axis].update({cell.lo[axis] + int(i): int(along[i]) for i in along.nonzero()[0]})
            if (values == OBJECT).any():
                with_objects.add(cell)
        for mark, name in ((OBJECT, "object"), (BACKGROUND, "background")):
            if not counts[mark, across[0]]:
                raise InputError(f"the labels mark no {name}, read as {marks.meaning}. Both are needed.")
        axis = max(reversed(across), key=lambda a: max(counts[OBJECT, a]) - min(counts[OBJECT, a]))
        cuts = {mark: _cut(counts[mark, axis], holdout) for mark in (BACKGROUND, OBJECT)}
        background = counts[BACKGROUND, axis]
        beyond = sum(n for place, n in background.items() if place >= cuts[OBJECT]) / background.total()
        # Strokes of the two classes may lie apart, and then each needs its own cut.
        if holdout / 4 <= beyond <= (1 + holdout) / 2 and holdout:
            cuts[BACKGROUND] = cuts[OBJECT]
        return cls(axis, cuts, frozenset(with_objects))

    def held_out(self, marks: Array, box: Box, view: View) -> Array:
        """Which of the marks in `box` of a level are held out. The voxel that a cut passes through is not."""
        shape = [-1 if axis == self.axis else 1 for axis in range(marks.ndim)]
        place = np.arange(box.lo[self.axis], box.hi[self.axis]).reshape(shape)
        held = np.zeros(marks.shape, bool)
        for mark, cut in self.cuts.items():
            held |= (marks == mark) & (place > parents(np.array(cut - 1), self.axis, view))
        return held


def _cut(counts: Counter[int], holdout: float) -> int:
    """The first place past all but `holdout` of the counts."""
    places = sorted(counts)
    running = np.cumsum([counts[place] for place in places])
    return places[int(np.searchsorted(running, (1 - holdout) * running[-1]))] + 1


def read_examples(
    marks: TrainingMarks, split: Holdout, view: View, index: int, step: Sequence[float] | None, halo: Shape, seed: int
) -> list[Example]:
    """The examples of level `index`, shrunk by `step`, for a model with `halo`. One with fewer axes gets planes."""
    image = view.image
    tile = cell_shape(image.axes, depth=64, side=256) if len(halo) == 3 else cell_shape(image.axes, depth=8, side=1024)
    members: dict[Box, list[Box]] = defaultdict(list)
    for cell in marks.cells:
        for place in parent_box(cell, view).cells(tile).points():
            members[cell_box(place, tile)].append(cell)
    examples: list[Example] = []
    room = MAX_VALUES
    lead = len(tile) - len(halo)
    for box in _in_turn(members, split, seed):
        if room <= 0:
            break
        reduced = _gather(marks, members[box], box, view)
        if not reduced.any():
            continue
        inner = bounds(reduced)
        core = Box.between(np.add(inner.lo, box.lo), np.add(inner.hi, box.lo))
        outer = core.grow((0,) * lead + halo).intersect(Box.of(view.level.shape))
        voxels = image.source(index, step=step).read(outer, view.picked)
        if voxels.dtype.kind == "f" and not np.isfinite(voxels).all():
            raise InputError(f"level {index} holds NaN or infinity in {outer.describe(image.axes)}. Replace them.")
        placed = np.zeros(outer.shape, np.uint8)
        placed[core.within(outer)] = reduced[inner.slices]
        test = np.where(split.held_out(placed, outer, view), placed, np.uint8(UNLABELLED))
        train = placed - test
        planes = [plane for plane in np.ndindex(outer.shape[:lead]) if placed[plane].any()]
        examples += [Example(voxels[:, *plane], train[plane], test[plane]) for plane in planes]
        room -= math.prod(voxels.shape)
    return examples


def _in_turn(members: dict[Box, list[Box]], split: Holdout, seed: int) -> Iterator[Box]:
    """The tiles in a seeded order, in which three that hold objects come for each that holds none."""
    tiles = sorted(members)
    filled_ranks = itertools.count()
    empty_ranks = itertools.count(step=3)
    rank = {}
    for index in np.random.default_rng(seed).permutation(len(tiles)):
        is_empty = split.with_objects.isdisjoint(members[tiles[index]])
        rank[tiles[index]] = next(empty_ranks if is_empty else filled_ranks)
    return iter(sorted(rank, key=rank.__getitem__))


def mean_and_std(planes: list[Array]) -> tuple[Array, Array]:
    """Those of each channel, in a sample of planes of shape (channels, y, x). A constant channel's spread is 1."""
    sample = np.concatenate([plane[:, ::4, ::4].reshape(len(plane), -1) for plane in planes], 1)
    std = sample.std(1, np.float64)
    return sample.mean(1, np.float64), np.where(std > 0, std, 1)


def _gather(marks: TrainingMarks, cells: list[Box], box: Box, view: View) -> Array:
    """The marks of some level-0 `cells`, in `box` of the view's level."""
    gathered = np.zeros(box.shape, np.uint8)
    for cell in cells:
        parent = parent_box(cell, view)
        shared = parent.intersect(box)
        into = gathered[shared.within(box)]
        np.maximum(into, reduce_marks(marks.read(cell), cell, view)[shared.within(parent)], out=into)
    return gathered
