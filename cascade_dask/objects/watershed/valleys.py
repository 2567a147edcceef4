"""Tests the parts that a component's shape suggests against its scores. Importing this loads Numba.

A long or slanting cell has slight necks, if only from the voxel grid. Where scores rise toward the middle of an
object, as a blob filter's do, two objects also have a valley of scores between them. Where scores are flat, as a
mask's or a saturated probability's, they have no say.
"""

import numpy as np
from numba import njit

from cascade_dask.geometry import Ints
from cascade_dask.image import Array
from cascade_dask.objects.watershed.solid import Solid, neighbours, root

# A part's core and its mantle begin at these shares of its greatest depth. The rim outside them is left out, since
# even a flat object's scores fall there.
_CORE = 0.75
_MANTLE = 0.4
# Scores have a say if the core stands above the mantle by this share of its height. On the public somas and nuclei,
# it is 0.3 or more for the blob filter's false parts, and mostly less for nuclei that touch.
_DOMED = 0.25


@njit(cache=True, nogil=True)
def joined(solid: Solid, part: Array, depth: Array, scores: Array, rows: Ints, diameter: float) -> Ints:
    """For each part, the part that it belongs to. `part`, `depth` and `scores` are maps; `diameter` is in depths.

    A part with domed scores joins a higher neighbour unless a valley lies between them. Any valley will do between
    parts as thick as a typical object. A thinner part needs one that is deeper, as a share of its own height, by the
    share of the diameter that its radius falls short.
    """
    count, floor = part.max() + 1, scores.min()
    peak, radius = np.full(count, floor), np.zeros(count)
    for place, own in enumerate(part):
        peak[own] = max(peak[own], scores[place])
        radius[own] = max(radius[own], depth[place])
    is_domed = _are_domed(part, depth, scores, radius, floor)
    parent = np.arange(count)
    if not is_domed.any():
        return parent
    pairs, saddles = _saddles(solid, part, scores, rows, count)
    for pair in np.argsort(-saddles, kind="mergesort"):
        higher, lower = root(parent, pairs[pair] // count), root(parent, pairs[pair] % count)
        if peak[higher] < peak[lower]:
            higher, lower = lower, higher
        needed = max(0.5 - min(radius[higher], radius[lower]) / diameter, 0)
        if is_domed[lower] and peak[lower] - saddles[pair] <= needed * (peak[lower] - floor):
            parent[lower] = higher
            radius[higher] = max(radius[higher], radius[lower])
    for own in range(count):
        parent[own] = root(parent, own)
    return parent


@njit(cache=True, nogil=True)
def _are_domed(part: Array, depth: Array, scores: Array, radius: Array, floor: float) -> Array:
    core, core_voxels = np.zeros(len(radius)), np.zeros(len(radius))
    mantle, mantle_voxels = np.zeros(len(radius)), np.zeros(len(radius))
    for place, own in enumerate(part):
        if depth[place] >= _CORE * radius[own]:
            core[own] += scores[place] - floor
            core_voxels[own] += 1
        elif depth[place] >= _MANTLE * radius[own]:
            mantle[own] += scores[place] - floor
            mantle_voxels[own] += 1
    return (mantle_voxels > 0) & (mantle / np.maximum(mantle_voxels, 1) < (1 - _DOMED) * core / core_voxels)


@njit(cache=True, nogil=True)
def _saddles(solid: Solid, part: Array, scores: Array, rows: Ints, count: int) -> tuple[Ints, Array]:
    """Each pair of parts that touch, as `first * count + second`, and the highest score at which one can cross."""
    near = np.empty(3 * len(rows), np.int64)
    # Each pair of voxels needs looking at from one side only.
    forward = rows[rows[:, 0] >= 0]
    found = {}
    for place, own in enumerate(part):
        for other in near[: neighbours(solid, place, forward, near)]:
            if part[other] != own:
                pair = np.int64(min(own, part[other])) * count + max(own, part[other])
                height = min(scores[place], scores[other])
                if pair not in found:
                    found[pair] = height
                found[pair] = max(found[pair], height)
    return np.array(list(found.keys())), np.array(list(found.values()))
