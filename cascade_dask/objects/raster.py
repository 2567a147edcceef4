"""Positions as single integers in raster order, and which runs touch."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from cascade_dask.geometry import Grid, Ints, Shape, expand

MAX_VOXELS = 2**60


@dataclass(frozen=True)
class Raster:
    """Numbers the voxels of `shape` with keys. Objects join along the last `joined` axes only.

    Each axis has one spare position, so that a step past the edge never lands on another voxel.
    """

    shape: Shape
    joined: int
    connectivity: int

    @cached_property
    def strides(self) -> Ints:
        return np.array([math.prod(n + 1 for n in self.shape[a + 1 :]) for a in range(len(self.shape))], np.int64)

    @cached_property
    def steps(self) -> Ints:
        """The offsets to a voxel's neighbours, a row each."""
        fixed = (0,) * (len(self.shape) - self.joined)
        steps = itertools.product((-1, 0, 1), repeat=self.joined)
        return np.array([fixed + step for step in steps if 0 < np.count_nonzero(step) <= self.connectivity])

    def keys(self, points: Ints) -> Ints:
        return points @ self.strides

    def points(self, keys: Ints) -> Ints:
        points = np.empty((len(self.shape), len(keys)), np.int64)
        for axis, stride in enumerate(self.strides):
            points[axis] = keys // stride
            keys = keys - points[axis] * stride
        return points.T

    def bounds(self, start: Ints, stop: Ints) -> tuple[Ints, Ints]:
        """Runs as boxes."""
        lo = self.points(start)
        hi = lo + 1
        hi[:, -1] += stop - start - 1
        return lo, hi

    def touching(self, start: Ints, stop: Ints) -> tuple[Ints, Ints]:
        """Every pair of sorted, disjoint runs that touch, as two arrays of indices."""
        along = np.flatnonzero(stop[:-1] == start[1:])
        firsts, seconds = [along], [along + 1]
        for step in self.steps[self.steps[:, -1] == 0]:
            shift = int(step @ self.strides)
            if shift > 0:
                slack = int(np.count_nonzero(step) < self.connectivity)
                low = np.searchsorted(stop, start + (shift - slack), "right")
                owner, rank = expand(np.searchsorted(start, stop + (shift + slack)) - low)
                firsts.append(owner)
                seconds.append(low[owner] + rank)
        return np.concatenate(firsts), np.concatenate(seconds)

    def links(self, start: Ints, stop: Ints) -> tuple[Ints, Ints]:
        """Enough of the pairs that touch to connect the same runs. Those that lie end to end are searched as one."""
        begins, ends = stretches(start, stop)
        first, second = self.touching(start[begins], stop[ends])
        along = np.flatnonzero(~ends)
        leads = np.flatnonzero(begins)
        return np.append(along, leads[first]), np.append(along + 1, leads[second])

    def reached(self, start: Ints, stop: Ints, grid: Grid) -> tuple[Ints, Ints]:
        """Every pair of a run, which lies in one cell of `grid`, and another cell that it touches."""
        lo, hi = self.bounds(start, stop)
        cells = lo // grid.cell
        corner = cells * grid.cell
        bits = 1 << np.arange(2 * len(self.shape))
        faces = np.hstack([(lo == corner) & (lo > 0), (hi == corner + grid.cell) & (hi < grid.extent)]) @ bits
        needs = np.hstack([self.steps < 0, self.steps > 0]) @ bits
        outer = np.flatnonzero(faces)
        run, step = np.nonzero(faces[outer, None] & needs == needs)
        id_strides = np.array([math.prod(grid.shape[axis + 1 :]) for axis in range(len(self.shape))], np.int64)
        return outer[run], grid.ids(cells[outer])[run] + (self.steps @ id_strides)[step]


def stretches(start: Ints, stop: Ints) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which of some sorted runs begin a stretch of runs that lie end to end, and which end one."""
    begins, ends = np.ones((2, len(start)), bool)
    begins[1:] = ends[:-1] = stop[:-1] != start[1:]
    return begins, ends


def components(count: int, first: Ints, second: Ints) -> Ints:
    """The component of each of `count` nodes, given edges. Components are numbered from 0."""
    if not len(first):
        return np.arange(count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(first)), (first, second)), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)
