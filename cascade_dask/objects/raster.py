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
"""Keys are signed 64-bit integers, and a step to a neighbour must not overflow them."""


@dataclass(frozen=True)
class Raster:
    """A numbering of the voxels of `shape` with integer keys, and the rule for which voxels are neighbours.

    Objects join along the last `joined` axes only, with a `connectivity` as in scikit-image. Each axis has one spare
    position, so that a step past the edge never lands on another voxel.
    """

    shape: Shape
    joined: int
    connectivity: int

    @cached_property
    def strides(self) -> Ints:
        """How far the key moves for a step along each axis."""
        return _strides(tuple(length + 1 for length in self.shape))

    @cached_property
    def steps(self) -> Ints:
        """The offsets to a voxel's neighbours, a row each."""
        fixed = (0,) * (len(self.shape) - self.joined)
        steps = itertools.product((-1, 0, 1), repeat=self.joined)
        return np.array([fixed + step for step in steps if 0 < np.count_nonzero(step) <= self.connectivity])

    @property
    def row_steps(self) -> Ints:
        """Those of `steps` that lead straight to another row."""
        return np.asarray(self.steps[self.steps[:, -1] == 0])

    def keys(self, points: Ints) -> Ints:
        """The keys of voxels that are given as rows of coordinates."""
        return points @ self.strides

    def points(self, keys: Ints) -> Ints:
        """The coordinates of voxels, a row each."""
        points = np.empty((len(self.shape), len(keys)), np.int64)
        for axis, stride in enumerate(self.strides):
            points[axis] = keys // stride
            keys = keys - points[axis] * stride
        return points.T

    def bounds(self, start: Ints, stop: Ints) -> tuple[Ints, Ints]:
        """The lower and upper corners of runs."""
        lo = self.points(start)
        hi = lo + 1
        hi[:, -1] += stop - start - 1
        return lo, hi

    def touching(self, start: Ints, stop: Ints, label: Ints | None = None) -> tuple[Ints, Ints]:
        """Every pair of sorted, disjoint runs that touch and have the same `label`, as two arrays of indices."""
        end_to_end = np.flatnonzero(stop[:-1] == start[1:])
        firsts, seconds = [end_to_end], [end_to_end + 1]
        for step in self.row_steps:
            shift = int(step @ self.strides)
            if shift > 0:
                # Where the connectivity allows one more axis, runs also touch diagonally.
                diagonal = 1 if np.count_nonzero(step) < self.connectivity else 0
                low = np.searchsorted(stop, start + (shift - diagonal), "right")
                owner, rank = expand(np.searchsorted(start, stop + (shift + diagonal)) - low)
                firsts.append(owner)
                seconds.append(low[owner] + rank)
        first, second = np.concatenate(firsts), np.concatenate(seconds)
        if label is None:
            return first, second
        is_same = label[first] == label[second]
        return first[is_same], second[is_same]

    def links(self, start: Ints, stop: Ints, label: Ints | None = None) -> tuple[Ints, Ints]:
        """Fewer pairs than `touching` gives, which connect the same runs. A stretch of runs is searched as one."""
        begins, ends = stretches(start, stop, label)
        first, second = self.touching(start[begins], stop[ends], None if label is None else label[begins])
        continued = np.flatnonzero(~ends)
        first_runs = np.flatnonzero(begins)
        return np.append(continued, first_runs[first]), np.append(continued + 1, first_runs[second])

    def reached(self, start: Ints, stop: Ints, grid: Grid) -> tuple[Ints, Ints]:
        """Every pair of a run, which lies in one cell of `grid`, and the id of another cell that it touches."""
        lo, hi = self.bounds(start, stop)
        cells = lo // grid.cell
        corner = cells * grid.cell
        # A bit for each face of a cell. A step leaves the cell from the runs that lie on all the faces that it crosses.
        bits = 1 << np.arange(2 * len(self.shape))
        on_faces = np.hstack([(lo == corner) & (lo > 0), (hi == corner + grid.cell) & (hi < grid.extent)]) @ bits
        crossed = np.hstack([self.steps < 0, self.steps > 0]) @ bits
        outer = np.flatnonzero(on_faces)
        run, step = np.nonzero(on_faces[outer, None] & crossed == crossed)
        return outer[run], grid.ids(cells[outer])[run] + (self.steps @ _strides(grid.shape))[step]


def stretches(start: Ints, stop: Ints, label: Ints | None = None) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which sorted runs begin a stretch, and which end one. A stretch's runs lie end to end, and have one `label`."""
    is_break = stop[:-1] != start[1:]
    if label is not None:
        is_break |= label[:-1] != label[1:]
    begins, ends = np.ones((2, len(start)), bool)
    begins[1:] = is_break
    ends[:-1] = is_break
    return begins, ends


def equal_pairs(major: Ints, minor: Ints) -> tuple[Ints, Ints]:
    """Pairs of indices that connect all the rows which are equal in two columns."""
    order = np.lexsort((minor, major))
    same = np.flatnonzero((np.diff(major[order]) == 0) & (np.diff(minor[order]) == 0))
    return order[same], order[same + 1]


def components(count: int, first: Ints, second: Ints) -> Ints:
    """The connected component of each of `count` nodes, from 0, given the edges from `first` to `second`."""
    if not len(first):
        return np.arange(count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(first)), (first, second)), shape=(count, count))
    _, component = connected_components(graph, directed=False)
    return np.asarray(component, np.int64)


def _strides(shape: Shape) -> Ints:
    return np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int64)
