"""The outlines of labelled runs, plane by plane, along the edges of pixels."""

from typing import NamedTuple

import numpy as np

from cascade_dask.geometry import Ints
from cascade_dask.objects.raster import Raster, components


class Rings(NamedTuple):
    """Open rings, by id and then in raster order. A polygon's outer ring comes first, and its holes follow.

    Ring `i` has the `corners` from `firsts[i]` up to `firsts[i + 1]`, each a row with an entry for every axis. With x
    to the right and y up, outer rings turn anticlockwise, as GeoJSON asks.
    """

    ids: Ints
    is_outer: Ints
    firsts: Ints
    corners: Ints


def trace(shape: tuple[int, ...], lo: Ints, lengths: Ints, ids: Ints) -> Rings:
    """Pixels that meet only at a corner are in separate polygons, or else close a hole: no ring may touch itself."""
    raster = Raster(shape, 2, 1)
    order = np.argsort(start := raster.keys(lo))
    start, stop, ids = start[order], (start + lengths)[order], ids[order]
    begins = np.flatnonzero(np.r_[True, (start[1:] != stop[:-1]) | (ids[1:] != ids[:-1])])
    start, stop, ids = start[begins], stop[np.r_[begins[1:], 0] - 1], ids[begins]
    first, second = raster.touching(start, stop)
    same = ids[first] == ids[second]
    polygon = components(len(start), first[same], second[same])
    order = np.lexsort((polygon, ids))
    start, stop, ids, polygon = start[order], stop[order], ids[order], polygon[order]

    # Each run has a left edge, which leads to the row before, and a right edge, which leads to the next.
    row, count = raster.strides[-2], 2 * len(start)
    tails, heads = np.column_stack([start + row, stop]).ravel(), np.column_stack([start, stop + row]).ravel()
    # Along a line between two rows the ends pair off, with left edges first where they meet.
    ends = np.lexsort((np.arange(2 * count) % 2, np.r_[tails, heads], np.tile(polygon.repeat(2), 2))).reshape(-1, 2)
    following = np.empty(count, np.int64)
    following[ends.max(axis=1) - count] = ends.min(axis=1)
    edges, ring = _walked(following)
    turns = heads[edges] != tails[following[edges]]
    corners = np.column_stack([heads[edges], tails[following[edges]]])[turns].ravel()
    leads = edges[np.flatnonzero(np.diff(ring, prepend=-1))] // 2
    is_outer = np.diff(polygon[leads], prepend=-1) != 0
    return Rings(ids[leads], is_outer, np.r_[0, 2 * np.bincount(ring[turns]).cumsum()], raster.points(corners))


def _walked(following: Ints) -> tuple[Ints, Ints]:
    """The nodes of a permutation, cycle by cycle from each one's lowest node, and the cycle of each."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import breadth_first_order

    nodes = np.arange(len(following))
    cycle = components(len(nodes), nodes, following)
    lowest = np.sort(np.unique(cycle, return_index=True)[1])
    # Each cycle's last node leads on to the next cycle, which makes one path of them all.
    path, before = following.copy(), np.argsort(following)
    path[before[lowest]] = np.roll(lowest, -1)
    order = breadth_first_order(csr_array((np.ones(len(path)), path, np.r_[nodes, len(path)])), 0, True, False)
    return order.astype(np.int64), np.cumsum(np.diff(cycle[order], prepend=cycle[0]) != 0)
