"""A forest's votes, for 64 neighbouring voxels at a time.

Neighbours mostly take the same branches. So a group descends a tree together, with a bit for each voxel, and
pays once for each node that any of them reaches. Nodes wait in a queue, which leaves no branch to mispredict.
"""

from typing import Any

import numpy as np

from cascade_dask.detectors.forest.simd import WIDTH, below, kernel, load, lowest_bit, store, variable, where
from cascade_dask.image import Array

ROWS = 4
GROUP = ROWS * WIDTH
ROUND = 16
"""Trees that descend together once some voxels may be decided."""

COLUMN, LIMIT, RECORD = 2, 3, 4
"""A split is a record in one flat table: its two children, where its feature lies in a group, and its limit."""

# Unsigned indices spare Numba's test for negative ones.
_U = np.uint64


@kernel
def _below(values: Array, at: int, limit: Any) -> Any:
    """A bit for each of the 64 values from `at` on, set where it is below `limit`."""
    bits = below(load(values, at), limit) | below(load(values, at + WIDTH), limit) << WIDTH
    bits |= below(load(values, at + 2 * WIDTH), limit) << 2 * WIDTH
    return bits | below(load(values, at + 3 * WIDTH), limit) << 3 * WIDTH


@kernel
def _descend(group: Array, votes: Array, live: int, roots: Array, forest: Any, queue: Array) -> None:
    """Add to `votes` what the trees at `roots` give the `live` voxels. A negative node is the leaf `~node`."""
    table, limits, leaves = forest
    nodes, ends, forks = queue[0], queue[1], queue[2]
    one, two = _U(1), _U(2)
    # Each queue holds pairs of a node and the bits of the voxels that have reached it.
    waiting = _U(2 * len(roots))
    ended = _U(0)
    for i in range(len(roots)):
        nodes[2 * i], nodes[2 * i + 1] = roots[i], live
    while waiting:
        # A depth at a time, in two loops, so that no comparison waits to learn where the last one was queued.
        count = two * waiting
        for at in range(_U(0), waiting, two):
            node, mask = _U(nodes[at]), nodes[at + one]
            to = two * at
            left = _below(group, table[node + _U(COLUMN)], limits[node + _U(LIMIT)]) & mask
            forks[to], forks[to + one] = table[node], left
            forks[to + two], forks[to + _U(3)] = table[node + one], mask ^ left
        waiting = _U(0)
        for at in range(_U(0), count, two):
            child, bits = forks[at], forks[at + one]
            nodes[waiting], nodes[waiting + one] = child, bits
            ends[ended], ends[ended + one] = child, bits
            # Each pair is written to both queues, and kept by moving an end. An `if` here would be mispredicted.
            waiting += two * _U((bits != 0) & (child >= 0))
            # Leaf 0 is worth nothing.
            ended += two * _U((bits != 0) & (child < -1))
    a, b, c, d = load(votes, 0), load(votes, WIDTH), load(votes, 2 * WIDTH), load(votes, 3 * WIDTH)
    for i in range(0, np.int64(ended), 2):
        worth, bits = leaves[_U(~ends[_U(i)])], ends[_U(i + 1)]
        a, b = where(bits, a + worth, a), where(bits >> WIDTH, b + worth, b)
        c, d = where(bits >> 2 * WIDTH, c + worth, c), where(bits >> 3 * WIDTH, d + worth, d)
    store(votes, 0, a)
    store(votes, WIDTH, b)
    store(votes, 2 * WIDTH, c)
    store(votes, 3 * WIDTH, d)


@kernel
def find_candidates(candidates: Array, values: Array, tile: Any, place: Any, bounds: Array, outside: Array) -> int:
    """List the voxels with a feature outside `bounds`, neighbours together, and return their count.

    Each gets a row of `candidates`: where it lies in a row of `values`, and where in the output.
    """
    depth, height, width, pitch = tile
    origin, out_plane, out_row = place
    count = 0
    across = pitch // WIDTH
    for z in range(depth):
        for top in range(0, height, ROWS):
            rows = min(ROWS, height - top)
            start = (z * height + top) * pitch
            for i in range(rows * across):
                outside[i] = 0
            for column in range(len(values)):
                source = values[column]
                low, high = bounds[0, column], bounds[1, column]
                for i in range(rows * across):
                    value = load(source, start + i * WIDTH)
                    outside[_U(i)] |= below(value, low) | ~below(value, high)
            for x in range(0, width, WIDTH):
                for y in range(rows):
                    bits = outside[y * across + x // WIDTH] & (1 << min(width - x, WIDTH)) - 1
                    while bits:
                        candidates[count, 0] = start + y * pitch + x + lowest_bit(bits)
                        candidates[count, 1] = origin + z * out_plane + (top + y) * out_row + x + lowest_bit(bits)
                        count += 1
                        bits &= bits - 1
    return count


@kernel
def vote(
    out: Array, voxels: Array, values: Array, roots: Array, forest: Any, cut: Any, work: Array, queue: Array
) -> None:
    """Write the mean vote of the listed voxels, unless it is `cut` or less. Features that are not finite give NaN."""
    trees = len(roots)
    floor = least_sum(cut, trees)
    votes, group = work[:GROUP], work[GROUP:]
    # No voxel can be ruled out before this many trees have voted.
    first = min(max(int(trees - floor) + 1, 1), trees)
    for start in range(0, len(voxels), GROUP):
        members = voxels[start : start + GROUP]
        for i in range(GROUP):
            votes[i] = 0
        for column in range(len(values)):
            source = values[column]
            into = group[column * GROUP :]
            for i in range(len(members)):
                into[_U(i)] = source[members[_U(i), 0]]
            # x - x is 0, or NaN if x is not finite.
            for i in range(0, GROUP, WIDTH):
                store(votes, i, load(votes, i) + (load(into, i) - load(into, i)))
        live = -1 if len(members) == GROUP else (1 << len(members)) - 1
        done = 0
        while done < trees and live:
            stop = min(done + ROUND, trees) if done else first
            _descend(group, votes, live, roots[done:stop], forest, queue)
            done = stop
            live &= ~_below(votes, variable(0), np.float32(floor - (trees - done)))
        while live:
            i = lowest_bit(live)
            live &= live - 1
            score = votes[i] / np.float32(trees)
            if not score <= cut:
                out[members[i, 1]] = score


@kernel
def least_sum(cut: Any, trees: int) -> float:
    """The least sum of votes whose mean may be above `cut`, with room for rounding."""
    return float(cut * trees) - 0.01


@kernel
def widen_bounds(bounds: Array, steps: Array, roots: Array, forest: Any, floor: float, queue: Array) -> None:
    """Move each bound of `bounds` along `steps` (step, side, column) while nothing inside can pass `floor`."""
    for step in range(len(steps)):
        for column in range(bounds.shape[1]):
            for side in range(2):
                old = bounds[side, column]
                if old == steps[max(step - 1, 0), side, column] != steps[step, side, column]:
                    bounds[side, column] = steps[step, side, column]
                    if highest_sum(bounds, roots, forest, queue) >= floor:
                        bounds[side, column] = old


@kernel
def highest_sum(bounds: Array, roots: Array, forest: Any, queue: Array) -> float:
    """An upper limit on the sum of votes of any voxel with `bounds[0] <= features < bounds[1]`."""
    table, limits, leaves = forest
    pending = queue[0]
    total = 0.0
    for root in roots:
        pending[0] = root
        held = 1
        best = 0.0
        while held and best < 1:
            held -= 1
            node = pending[held]
            if node < 0:
                best = max(best, leaves[~node])
                continue
            column = table[node + COLUMN] // GROUP
            # Each child is pushed, and stays only if the bounds reach its side.
            pending[held] = table[node]
            held += bounds[0, column] < limits[node + LIMIT]
            pending[held] = table[node + 1]
            held += bounds[1, column] > limits[node + LIMIT]
        total += best
    return total
