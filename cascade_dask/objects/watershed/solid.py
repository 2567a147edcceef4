"""One component as runs, and the image operations that `split` needs on it. Importing this loads Numba.

A map has an entry for each voxel of the component, in raster order. No operation looks at the bounding box, so a
fibre costs no more than a ball of as many voxels.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numba import njit

from cascade_dask.geometry import Ints
from cascade_dask.image import Array

_NONE = -1
_VISITED = -2


class Solid(NamedTuple):
    """Sorted runs of keys, no two end to end. `firsts` has each run's first place in a map, then the map's length."""

    start: Ints
    stop: Ints
    firsts: Ints

    @classmethod
    def of(cls, start: Ints, stop: Ints) -> Solid:
        return cls(start, stop, np.append(0, np.cumsum(stop - start)))

    def keys(self, places: Ints) -> Ints:
        run = np.searchsorted(self.firsts, places, "right") - 1
        return np.asarray(self.start[run] + places - self.firsts[run])

    def places(self, keys: Ints) -> Ints:
        """The place of each key, or for one in a gap, of the voxel after it."""
        run = np.searchsorted(self.stop, keys, "right")
        return np.asarray(self.firsts[run] + np.maximum(keys - self.start[run], 0))

    def spread(self, inner: Solid, values: Array, fill: float) -> Array:
        """A map with the `values` of a solid that lies within this one, and `fill` elsewhere."""
        found = np.full(self.firsts[-1], fill, values.dtype)
        _copy_runs(values, inner.firsts, found, self.places(inner.start))
        return found

    def filled(self, row_stride: int, strides: Ints, largest: float) -> Solid:
        """With its holes of up to `largest` voxels filled. `strides` lead to the rows that share a face with a row."""
        holes = _hole_sizes(self, row_stride, strides)
        is_filled = (holes > 0) & (holes <= largest)
        if not is_filled.any():
            return self
        return Solid.of(self.start[np.append(True, ~is_filled)], self.stop[np.append(~is_filled, True)])


@njit(cache=True, nogil=True)
def _copy_runs(source: Array, firsts: Ints, target: Array, places: Ints) -> None:
    for run, place in enumerate(places):
        for offset in range(firsts[run + 1] - firsts[run]):
            target[place + offset] = source[firsts[run] + offset]


@njit(cache=True, nogil=True)
def neighbours(solid: Solid, place: int, rows: Ints, found: Ints) -> int:
    """Put the places of a voxel's neighbours into `found`, and count them.

    `rows` has a line for each row of neighbours: the step to its middle, and how far it reaches to each side.
    """
    own = np.searchsorted(solid.firsts, place, "right") - 1
    key = solid.start[own] + place - solid.firsts[own]
    count = 0
    for row in range(len(rows)):
        step, reach = rows[row, 0], rows[row, 1]
        lo, hi = key + step - reach, key + step + reach + 1
        run = np.searchsorted(solid.stop, lo, "right") if step else own
        while run < len(solid.start) and solid.start[run] < hi:
            for near in range(max(lo, solid.start[run]), min(hi, solid.stop[run])):
                if near != key:
                    found[count] = solid.firsts[run] + near - solid.start[run]
                    count += 1
            run += 1
    return count


@njit(cache=True, nogil=True)
def root(parent: Array, node: int) -> int:
    """The root of a node in a forest of disjoint sets. The path to it is halved on the way."""
    while parent[node] != node:
        parent[node] = parent[parent[node]]
        node = parent[node]
    return node


@njit(cache=True, nogil=True)
def _hole_sizes(solid: Solid, row_stride: int, strides: Ints) -> Ints:
    """For the gap after each run but the last, the voxels of the hole that it is part of, or 0 if it is open."""
    start, stop = solid.start, solid.stop
    outside = len(start) - 1
    is_in_row = start[:-1] // row_stride == start[1:] // row_stride
    parent = np.arange(outside + 1).astype(np.int32)
    for gap in range(outside):
        if not is_in_row[gap]:
            parent[gap] = outside
    for gap in range(outside):
        if not is_in_row[gap]:
            continue
        for stride in strides:
            key, end = stop[gap] + stride, start[gap + 1] + stride
            run = np.searchsorted(stop, key, "right")
            while key < end:
                if run <= outside and start[run] <= key:
                    key = stop[run]
                    run += 1
                else:
                    is_between = 0 < run <= outside and is_in_row[run - 1]
                    parent[root(parent, gap)] = root(parent, run - 1 if is_between else outside)
                    key = start[run] if is_between else end
    sizes = np.zeros(outside + 1, np.int64)
    for gap in range(outside):
        if root(parent, gap) != root(parent, outside):
            sizes[root(parent, gap)] += start[gap + 1] - stop[gap]
    for gap in range(outside):
        sizes[gap] = sizes[root(parent, gap)]
    return sizes[:outside]


def distance(solid: Solid, strides: Ints, spacings: Array) -> Array:
    """The map of the Euclidean distance to the background, along the axes that have these strides."""
    squares = np.full(solid.firsts[-1], np.inf, np.float32)
    for stride, spacing in zip(strides, spacings, strict=True):
        _nearer_along(solid, squares, stride, spacing**2)
    return np.sqrt(squares, out=squares)


@njit(cache=True, nogil=True)
def _nearer_along(solid: Solid, squares: Array, stride: int, unit: float) -> None:
    """Lower a map of squared distances, in place, by allowing for one more axis, where a step's square is `unit`."""
    following, line = _lines(solid, stride)
    heights, lowest = np.empty(len(line) + 2), np.empty(len(line) + 2)
    apexes, begins = np.empty(len(line) + 2, np.int64), np.empty(len(line) + 3)
    for first in range(len(squares)):
        length = _walk(following, first, line)
        if length:
            # The background lies just past both ends of a line, so nothing further off can be nearer.
            heights[0] = heights[length + 1] = 0
            for at in range(length):
                heights[at + 1] = squares[line[at]] / unit
            _lower_envelope(heights[: length + 2], apexes, begins, lowest)
            for at in range(length):
                squares[line[at]] = lowest[at + 1] * unit


@njit(cache=True, nogil=True)
def blur(solid: Solid, values: Array, stride: int, weights: Array) -> None:
    """Correlate a map with `weights` along one axis, in place. Past the end of a line it is taken for 0."""
    following, line = _lines(solid, stride)
    before, radius = np.empty(len(line)), len(weights) // 2
    for first in range(len(values)):
        length = _walk(following, first, line)
        for at in range(length):
            before[at] = values[line[at]]
        for at in range(length):
            total = 0.0
            for near in range(max(at - radius, 0), min(at + radius + 1, length)):
                total += before[near] * weights[near - at + radius]
            values[line[at]] = total


@njit(cache=True, nogil=True)
def _lines(solid: Solid, stride: int) -> tuple[Array, Array]:
    """For each voxel, the place of the next one along an axis; and room for the places of the longest line."""
    start, stop, firsts = solid
    following = np.full(firsts[-1], _NONE, np.int32)
    other = 0
    for run in range(len(start)):
        for key in range(start[run] + stride, stop[run] + stride):
            while other < len(stop) and stop[other] <= key:
                other += 1
            if other < len(stop) and start[other] <= key:
                following[firsts[run] + key - stride - start[run]] = firsts[other] + key - start[other]
    # A line across the runs meets each at most once, and is no longer than the span of their keys.
    longest = (stop - start).max() if stride == 1 else min(len(start), (stop[-1] - start[0]) // stride + 1)
    return following, np.empty(longest, np.int32)


@njit(cache=True, nogil=True)
def _walk(following: Array, place: int, line: Array) -> int:
    """Put the places of the line that begins at `place` into `line`, and count them; 0 if it was walked before."""
    length = 0
    while place != _NONE and following[place] != _VISITED:
        line[length] = place
        place = following[place]
        following[line[length]] = _VISITED
        length += 1
    return length


@njit(cache=True, nogil=True)
def _lower_envelope(heights: Array, apexes: Ints, begins: Array, lowest: Array) -> None:
    """Set `lowest[i]` to the least `heights[j] + (i - j)²`, by the method of Felzenszwalb and Huttenlocher.

    The envelope is made of the parabolas at `apexes`, each from where it `begins`. The first height must be finite.
    """
    top = 0
    apexes[0] = 0
    begins[0] = -np.inf
    for at in range(1, len(heights)):
        if heights[at] == np.inf:
            continue
        while True:
            apex = apexes[top]
            crossing = (heights[at] - heights[apex] + at * at - apex * apex) / (2 * (at - apex))
            if crossing > begins[top]:
                break
            top -= 1
        top += 1
        apexes[top] = at
        begins[top] = crossing
    begins[top + 1] = np.inf
    top = 0
    for at in range(len(heights)):
        while begins[top + 1] < at:
            top += 1
        lowest[at] = heights[apexes[top]] + (at - apexes[top]) ** 2
