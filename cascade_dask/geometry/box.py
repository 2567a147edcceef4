"""Half-open boxes of whole numbers, in any dimension."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Ints = NDArray[np.int64]


class Box(NamedTuple):
    """The points from `lo` up to, but without, `hi`."""

    lo: Shape
    hi: Shape

    @classmethod
    def of(cls, shape: Iterable[int]) -> Box:
        hi = tuple(shape)
        return cls((0,) * len(hi), hi)

    @classmethod
    def between(cls, lo: Iterable[float], hi: Iterable[float]) -> Box:
        return cls(tuple(map(int, lo)), tuple(map(int, hi)))

    @property
    def shape(self) -> Shape:
        return tuple([max(b - a, 0) for a, b in zip(self.lo, self.hi, strict=True)])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.lo, self.hi))

    def within(self, outer: Box) -> tuple[slice, ...]:
        """The slices that cut this box from an array that holds `outer`."""
        return tuple([slice(a - o, b - o) for a, b, o in zip(self.lo, self.hi, outer.lo, strict=True)])

    def intersect(self, other: Box) -> Box:
        return Box(tuple(map(max, self.lo, other.lo)), tuple(map(min, self.hi, other.hi)))

    def union(self, other: Box) -> Box:
        """The least box that holds both."""
        return Box(tuple(map(min, self.lo, other.lo)), tuple(map(max, self.hi, other.hi)))

    def grow(self, by: Sequence[int]) -> Box:
        return Box.between(np.subtract(self.lo, by), np.add(self.hi, by))

    def along(self, axis: int, lo: int, hi: int) -> Box:
        """This box with other bounds on one axis."""
        return Box((*self.lo[:axis], lo, *self.lo[axis + 1 :]), (*self.hi[:axis], hi, *self.hi[axis + 1 :]))

    def cells(self, cell: Shape) -> Box:
        """The indices of the cells that this box touches, in a grid of `cell` from the origin."""
        return Box(
            tuple([a // n for a, n in zip(self.lo, cell, strict=True)]),
            tuple([-(-b // n) for b, n in zip(self.hi, cell, strict=True)]),
        )

    def scale(self, cell: Shape) -> Box:
        """The points of the cells that this box indexes."""
        return Box(
            tuple([a * n for a, n in zip(self.lo, cell, strict=True)]),
            tuple([b * n for b, n in zip(self.hi, cell, strict=True)]),
        )

    def points(self) -> Iterator[Shape]:
        return itertools.product(*map(range, self.lo, self.hi))

    def tiles(self, cell: Shape) -> Iterator[Box]:
        """This box, cut along a grid of `cell` from the origin."""
        for index in self.cells(cell).points():
            yield Box(index, tuple([i + 1 for i in index])).scale(cell).intersect(self)

    def holds(self, points: Ints) -> NDArray[np.bool_]:
        """Which rows of `points` lie inside."""
        return np.asarray(((points >= self.lo) & (points < self.hi)).all(axis=1))

    def describe(self, axes: Sequence[str]) -> str:
        return ",".join(f"{name}={a}:{b}" for name, a, b in zip(axes, self.lo, self.hi, strict=True))
