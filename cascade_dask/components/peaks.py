"""The peaks of a depth map that stand on their own."""

import numpy as np
from numba import njit

from cascade_dask.geometry import Ints
from cascade_dask.image import Array


@njit(cache=True, nogil=True)
def lone_peaks(depth: Array, steps: Ints, least: float, neck: float) -> Ints:
    """The peaks from `least` up that no path above `neck` times their depth joins to a deeper one; deepest first.

    `depth` is flat, with a rim of zeros, and `steps` lead to a voxel's neighbours.
    """
    is_peak = depth >= least
    for at in np.flatnonzero(is_peak):
        for step in steps:
            if depth[at + step] > depth[at]:
                is_peak[at] = False
                break
    peaks = np.flatnonzero(is_peak)
    peaks = peaks[np.argsort(-depth[peaks], kind="mergesort")]
    # A flood that meets an earlier one can stop, as that is joined to a deeper peak at a higher level.
    flooded, queue = np.zeros(len(depth), np.int32), np.empty(len(depth), np.int32)
    is_lone = np.ones(len(peaks), np.bool_)
    for rank, peak in enumerate(peaks):
        is_lone[rank] = not flooded[peak]
        flooded[peak], queue[0], done, size = rank + 1, peak, 0, 1
        while done < size and is_lone[rank]:
            for step in steps:
                near = queue[done] + step
                if not flooded[near] and depth[near] >= neck * depth[peak]:
                    flooded[near], queue[size] = rank + 1, near
                    size += 1
                elif 0 < flooded[near] <= rank:
                    is_lone[rank] = False
            done += 1
    return peaks[is_lone]
