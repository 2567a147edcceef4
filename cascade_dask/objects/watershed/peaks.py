"""The peaks of a component's depth map, and the basins around them. Importing this loads Numba.

Depths are whole numbers. `rows` say which voxels are neighbours, as for `solid.neighbours`.
"""

import numpy as np
from numba import njit

from cascade_dask.geometry import Ints
from cascade_dask.image import Array
from cascade_dask.objects.watershed.solid import Solid, neighbours

_DRY, _FLOODING, _FLOODED = 0, 1, 2
_END = -1


@njit(cache=True, nogil=True)
def lone_peaks(solid: Solid, depth: Array, rows: Ints, least: float, neck: float) -> Ints:
    """The peaks from `least` up that no path above `neck` times their depth joins to a deeper one; deepest first."""
    near = np.empty(3 * len(rows), np.int64)
    peaks = _local_peaks(solid, depth, rows, least)
    peaks = peaks[np.argsort(-depth[peaks].astype(np.int64), kind="mergesort")]
    # A flood that meets an earlier one can stop, as that is joined to a deeper peak at a higher level.
    state = np.full(len(depth), _DRY, np.uint8)
    queue = np.empty(len(depth), np.int32)
    is_lone = np.zeros(len(peaks), np.bool_)
    for rank, peak in enumerate(peaks):
        is_lone[rank] = state[peak] == _DRY
        state[peak] = _FLOODING
        queue[0] = peak
        done, size = 0, 1
        while done < size and is_lone[rank]:
            for place in near[: neighbours(solid, queue[done], rows, near)]:
                if state[place] == _FLOODED:
                    is_lone[rank] = False
                elif state[place] == _DRY and depth[place] >= neck * depth[peak]:
                    state[place] = _FLOODING
                    queue[size] = place
                    size += 1
            done += 1
        for place in queue[:size]:
            state[place] = _FLOODED
    return peaks[is_lone]


@njit(cache=True, nogil=True)
def _local_peaks(solid: Solid, depth: Array, rows: Ints, least: float) -> Ints:
    """The voxels from `least` up with no deeper neighbour, nor one as deep that comes before them."""
    near = np.empty(3 * len(rows), np.int64)
    is_peak = np.zeros(len(depth), np.bool_)
    for run in range(len(solid.start)):
        first, last = solid.firsts[run], solid.firsts[run + 1] - 1
        for place in range(first, last + 1):
            own = depth[place]
            # Most voxels fail within their own run, which needs no search.
            if own < least or (place > first and depth[place - 1] >= own) or (place < last and depth[place + 1] > own):
                continue
            is_peak[place] = True
            for other in near[: neighbours(solid, place, rows, near)]:
                if depth[other] > own or (depth[other] == own and other < place):
                    is_peak[place] = False
    return np.flatnonzero(is_peak)


@njit(cache=True, nogil=True)
def watershed(solid: Solid, depth: Array, rows: Ints, seeds: Ints) -> Array:
    """The map of each voxel's seed, from 0. The deepest voxels are reached first, and equal ones in turn."""
    near = np.empty(3 * len(rows), np.int64)
    unseen = len(depth)
    # One map serves twice, to halve the memory. A voxel in a queue holds the place of the next one, and a voxel that
    # has its seed holds a number below `_END`.
    found = np.full(len(depth), unseen, np.int32)
    heads = np.full(int(depth.max()) + 1, _END, np.int64)
    tails = heads.copy()
    level = len(heads) - 1
    for number, seed in enumerate(seeds):
        found[seed] = _END - 1 - number
    for seed in seeds:
        _queue_unseen(near[: neighbours(solid, seed, rows, near)], depth, level, found, heads, tails)
    while level >= 0:
        place = heads[level]
        if place == _END:
            level -= 1
            continue
        heads[level] = found[place]
        around = near[: neighbours(solid, place, rows, near)]
        deepest = _END
        for other in around:
            if found[other] < _END and (deepest == _END or depth[other] > depth[deepest]):
                deepest = other
        found[place] = found[deepest]
        _queue_unseen(around, depth, level, found, heads, tails)
    for place in range(len(found)):
        found[place] = _END - 1 - found[place]
    return found


@njit(cache=True, nogil=True, inline="always")
def _queue_unseen(places: Ints, depth: Array, level: int, found: Array, heads: Ints, tails: Ints) -> None:
    """Add the unseen among `places` to the queue of their depth, or to that of `level` if it has sunk below."""
    for place in places:
        if found[place] == len(depth):
            queue = min(int(depth[place]), level)
            if heads[queue] == _END:
                heads[queue] = place
            else:
                found[tails[queue]] = place
            tails[queue] = place
            found[place] = _END
