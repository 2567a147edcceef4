"""The six families of features at one scale, from a smoothed tile, one plane at a time so that it stays in cache.

All planes are flat, with rows of one pitch, so a pass along any axis is one run of `correlate`. What lands in a
row's padding is never used.
"""

from typing import Any

import numpy as np

from cascade_dask.detectors.forest.gaussian import correlate
from cascade_dask.detectors.forest.simd import WIDTH, at_least, fma, kernel, load, sqrt, store, variable, widen
from cascade_dask.image import Array

GAUSSIAN, LAPLACIAN, GRADIENT, DIFFERENCE, TENSOR, HESSIAN = range(6)
# The planes of working memory: two for passes, ten for derivatives, and a ring for each of six tensor entries.
_FIRST_DERIVATIVE = 2
_FIRST_RING = _FIRST_DERIVATIVE + 10
_RING_PLANES = 5
PLANES = _FIRST_RING + 6 * _RING_PLANES

# The orders along z, y and x of each derivative, sorted so that neighbours share their first passes.
_ORDERS = np.array([(z, y, x) for z in range(3) for y in range(3 - z) for x in range(3 - z - y)])
_VALUE, _X, _XX, _Y, _YX, _YY, _Z, _ZX, _ZY, _ZZ = range(10)
# Sets of derivatives, with a bit for each.
_FIRST = 1 << _X | 1 << _Y | 1 << _Z
_PURE = 1 << _XX | 1 << _YY | 1 << _ZZ
_SECOND = _PURE | 1 << _YX | 1 << _ZX | 1 << _ZY
_IN_PLANE = (1 << _Z) - 1

# 2 cos(acos(r) / 3) is smooth in the square root of 1 + r, so a short polynomial gives it to 1e-10.
_ROOTS = np.sqrt(2) * (1 + np.cos(np.linspace(0, np.pi, 64)[1:])) / 2
_CUBIC = np.polyfit(_ROOTS, 2 * np.cos(np.arccos(_ROOTS**2 - 1) / 3), 10)


@kernel
def _derive(work: Array, volume: Array, at: int, count: int, wanted: int, weights: Any, shape: Any) -> None:
    """Put `count` values of each wanted derivative, from `volume[at]` on, in its plane of `work`."""
    plane, pitch, is_3d = shape
    last_z = last_y = -1
    source, centre = volume, at
    for number in range(len(_ORDERS)):
        if wanted >> number & 1:
            z, y, x = _ORDERS[number, 0], _ORDERS[number, 1], _ORDERS[number, 2]
            if is_3d and z != last_z:
                margin = (len(weights[1]) - 1) * pitch + WIDTH
                correlate(work[0], volume, at - margin, plane, count + 2 * margin, weights[z], z)
                source, centre = work[0], margin
            if z != last_z or y != last_y:
                correlate(work[1], source, centre - WIDTH, pitch, count + 2 * WIDTH, weights[y], y)
            correlate(work[_FIRST_DERIVATIVE + number], work[1], WIDTH, 1, count, weights[x], x)
            last_z, last_y = z, y


@kernel
def _eigenvalues(out: Array, at: int, entries: Array, count: int, is_3d: bool) -> None:
    """Write eigenvalues to the rows of `out`, largest first. Matrix entries lie where second derivatives would."""
    for i in range(0, count, WIDTH):
        # In double precision: the closed form loses half of its digits where two eigenvalues meet.
        xx, yx, yy = widen(load(entries[_XX], i)), widen(load(entries[_YX], i)), widen(load(entries[_YY], i))
        if not is_3d:
            mean, half = (xx + yy) * 0.5, (xx - yy) * 0.5
            spread = sqrt(fma(half, half, yx * yx))
            store(out[0], at + i, mean + spread)
            store(out[1], at + i, mean - spread)
            continue
        zx, zy, zz = widen(load(entries[_ZX], i)), widen(load(entries[_ZY], i)), widen(load(entries[_ZZ], i))
        mean = (xx + yy + zz) * (1 / 3)
        xx, yy, zz = xx - mean, yy - mean, zz - mean
        square = (xx * xx + yy * yy + zz * zz) * (1 / 6) + (yx * yx + zx * zx + zy * zy) * (1 / 3)
        spread = sqrt(square)
        determinant = xx * (yy * zz - zy * zy) - yx * (yx * zz - zy * zx) + zx * (yx * zy - yy * zx)
        ratio = determinant / at_least(2 * square * spread, 1e-300)
        up, down = sqrt(at_least(1 + ratio, 0)), sqrt(at_least(1 - ratio, 0))
        high, low = fma(up, _CUBIC[0], _CUBIC[1]), fma(down, _CUBIC[0], _CUBIC[1])
        for term in range(2, len(_CUBIC)):
            high, low = fma(high, up, _CUBIC[term]), fma(low, down, _CUBIC[term])
        store(out[0], at + i, fma(spread, high, mean))
        store(out[1], at + i, fma(spread, low - high, mean))
        store(out[2], at + i, mean - spread * low)


@kernel
def pointwise(out: Array, rows: Array, volume: Array, tile: Any, weights: Any, narrow: Any, work: Array) -> None:
    """Fill `out[rows[family]]` onward for each family but the structure tensor, unless that row is negative."""
    start, depth, count, plane, pitch, is_3d = tile
    shape = (plane, pitch, is_3d)
    found = work[_FIRST_DERIVATIVE:]
    wanted = 0
    if rows[GAUSSIAN] >= 0 or rows[DIFFERENCE] >= 0:
        wanted |= 1 << _VALUE
    if rows[GRADIENT] >= 0:
        wanted |= _FIRST
    if rows[LAPLACIAN] >= 0:
        wanted |= _PURE
    if rows[HESSIAN] >= 0:
        wanted |= _SECOND
    if not is_3d:
        wanted &= _IN_PLANE
    for z in range(depth):
        at = start + z * plane
        to = z * count
        _derive(work, volume, at, count, variable(wanted), weights, shape)
        for i in range(0, count, WIDTH):
            if rows[GAUSSIAN] >= 0:
                store(out[rows[GAUSSIAN]], to + i, load(found[_VALUE], i))
            if rows[DIFFERENCE] >= 0:
                store(out[rows[DIFFERENCE]], to + i, load(found[_VALUE], i))
            if rows[LAPLACIAN] >= 0:
                total = load(found[_XX], i) + load(found[_YY], i)
                store(out[rows[LAPLACIAN]], to + i, total + load(found[_ZZ], i) if is_3d else total)
            if rows[GRADIENT] >= 0:
                x, y = load(found[_X], i), load(found[_Y], i)
                total = fma(x, x, y * y)
                if is_3d:
                    total = fma(load(found[_Z], i), load(found[_Z], i), total)
                store(out[rows[GRADIENT]], to + i, sqrt(total))
        if rows[HESSIAN] >= 0:
            _eigenvalues(out[rows[HESSIAN] :], to, found, count, is_3d)
        if rows[DIFFERENCE] >= 0:
            _derive(work, volume, at, count, variable(1), narrow, shape)
            into = out[rows[DIFFERENCE]]
            for i in range(0, count, WIDTH):
                store(into, to + i, load(into, to + i) - load(found[_VALUE], i))


@kernel
def structure_tensor(out: Array, volume: Array, tile: Any, inner: Any, outer: Array, signs: Any, work: Array) -> None:
    """Write its eigenvalues to the first rows of `out`. `signs` undo the mirroring of gradients past the edges."""
    start, depth, count, plane, pitch, is_3d = tile
    found = work[_FIRST_DERIVATIVE:]
    reach = len(outer) - 1
    deep = reach if is_3d else 0
    rows = count // pitch + 2 * reach
    entries = 6 if is_3d else 3
    slots = 2 * deep + 1
    places = (_XX, _YX, _YY, _ZX, _ZY, _ZZ)
    for z in range(depth + 2 * deep):
        at = start + (z - deep) * plane - reach * pitch - reach
        _derive(work, volume, at, rows * pitch, _FIRST if is_3d else _FIRST & _IN_PLANE, inner, (plane, pitch, is_3d))
        for y in range(rows):
            for x in range(0, pitch, WIDTH):
                i = y * pitch + x
                dx, dy = load(found[_X], i) * load(signs[2], x), load(found[_Y], i) * signs[1][y]
                store(found[_XX], i, dx * dx)
                store(found[_YX], i, dy * dx)
                store(found[_YY], i, dy * dy)
                if is_3d:
                    dz = load(found[_Z], i) * signs[0][z]
                    store(found[_ZX], i, dz * dx)
                    store(found[_ZY], i, dz * dy)
                    store(found[_ZZ], i, dz * dz)
        for entry in range(entries):
            ring = work[_FIRST_RING + _RING_PLANES * entry :]
            into = found[places[entry]]
            correlate(work[1], into, reach * pitch, pitch, count + WIDTH, outer, variable(0))
            correlate(ring[z % slots] if is_3d else into, work[1], reach, variable(1), count, outer, variable(0))
            if is_3d and z >= 2 * deep:
                _blend(into, ring, z - deep, count, outer)
        if z >= 2 * deep:
            _eigenvalues(out, (z - 2 * deep) * count, found, count, is_3d)


@kernel
def _blend(out: Array, ring: Array, centre: int, count: int, weights: Array) -> None:
    """Filter across the planes of a ring buffer, with a radius of 2 at most."""
    reach = len(weights) - 1
    slots = 2 * reach + 1
    one = min(reach, 1)
    near = weights[1] if reach > 0 else 0
    far = weights[2] if reach > 1 else 0
    a, b, c = ring[(centre - reach) % slots], ring[(centre - one) % slots], ring[centre % slots]
    d, e = ring[(centre + one) % slots], ring[(centre + reach) % slots]
    for i in range(0, count, WIDTH):
        total = fma(load(b, i) + load(d, i), near, load(c, i) * weights[0])
        store(out, i, fma(load(a, i) + load(e, i), far, total))
