"""Separable Gaussian filters, whose result at a voxel is the same to the bit in any block that holds its halo."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from cascade_dask.detectors.forest.scratch import scratch, whole_vectors
from cascade_dask.detectors.forest.simd import WIDTH, fma, kernel, load, store
from cascade_dask.geometry import Box
from cascade_dask.image import Array


def radius(sigma: float, window: float) -> int:
    """The radius of a Gaussian that is cut off at `window` sigmas."""
    return int(window * sigma + 0.5)


@lru_cache(256)
def taps(sigma: float, window: float, order: int = 0) -> Array:
    """The weights of a Gaussian or its derivative at offsets 0 to the radius. A sigma of 0 changes nothing."""
    reach = max(radius(sigma, window), min(order, 1))
    x = np.arange(-reach, reach + 1.0)
    weights = np.exp(-0.5 * (x / sigma) ** 2) if reach else np.ones(1)
    if order == 1:
        weights *= x
    elif order == 2:
        weights *= (x / sigma) ** 2 - 1
        weights -= weights.mean()
    return np.asarray(weights[reach:] / (weights * x**order).sum() * max(order, 1), np.float32)


@kernel
def correlate(out: Array, source: Array, centre: int, step: int, count: int, weights: Array, order: int) -> None:
    """Filter `count` flat values from `source[centre]` on, along the axis whose neighbours lie `step` apart."""
    sign = -1.0 if order == 1 else 1.0
    done = 0
    # Four sums at a time hide the latency of each.
    while done + 4 * WIDTH <= count:
        at = centre + done
        w = weights[0]
        a, b = load(source, at) * w, load(source, at + WIDTH) * w
        c, d = load(source, at + 2 * WIDTH) * w, load(source, at + 3 * WIDTH) * w
        for j in range(1, len(weights)):
            lo, hi = at - j * step, at + j * step
            w = weights[j]
            a = fma(fma(load(source, lo), sign, load(source, hi)), w, a)
            b = fma(fma(load(source, lo + WIDTH), sign, load(source, hi + WIDTH)), w, b)
            c = fma(fma(load(source, lo + 2 * WIDTH), sign, load(source, hi + 2 * WIDTH)), w, c)
            d = fma(fma(load(source, lo + 3 * WIDTH), sign, load(source, hi + 3 * WIDTH)), w, d)
        store(out, done, a)
        store(out, done + WIDTH, b)
        store(out, done + 2 * WIDTH, c)
        store(out, done + 3 * WIDTH, d)
        done += 4 * WIDTH
    for i in range(done, count, WIDTH):
        at = centre + i
        a = load(source, at) * weights[0]
        for j in range(1, len(weights)):
            a = fma(fma(load(source, at - j * step), sign, load(source, at + j * step)), weights[j], a)
        store(out, i, a)


@kernel
def _smooth(out: Array, values: Array, zs: Array, ys: Array, xs: Array, weights: Any, work: Array, width: int) -> None:
    """Filter along z, y and x into `out`. `zs`, `ys` and `xs` list the voxels to read, into rows of `width`."""
    depth, height, pitch = out.shape
    rz, ry, rx = len(weights[0]) - 1, len(weights[1]) - 1, len(weights[2]) - 1
    plane = len(ys) * width
    planes, gathered = work[: depth * plane], work[depth * plane :]
    # The run of `xs` that is not mirrored is copied as vectors.
    first = 0
    while first + 1 < len(xs) and xs[first + 1] != xs[first] + 1:
        first += 1
    run = min(len(xs) - first, values.shape[2] - xs[first])
    run = run if run >= WIDTH else 0
    for y in range(len(ys)):
        # Gathered rows lie side by side in the first-level cache; in place they would evict each other.
        for z in range(len(zs)):
            row = values[zs[z], ys[y]]
            into = gathered[z * width :]
            for x in range(first):
                into[x] = row[xs[x]]
            for x in range(0, run, WIDTH):
                start = min(x, run - WIDTH)
                store(into, first + start, load(row, xs[first] + start))
            for x in range(first + run, len(xs)):
                into[x] = row[xs[x]]
        for z in range(depth):
            correlate(planes[z * plane + y * width :], gathered, (z + rz) * width, width, width, weights[0], 0)
    for z in range(depth):
        correlate(gathered, planes, z * plane + ry * width, width, height * width, weights[1], 0)
        for y in range(height):
            correlate(out[z, y], gathered, y * width + rx, 1, pitch, weights[2], 0)


@lru_cache(1024)
def mirrored(lo: int, hi: int, extent: int) -> tuple[Array, Array]:
    """The voxel that each place from `lo` to `hi` mirrors, and -1 where the axis runs backwards there, else 1."""
    period = max(2 * extent - 2, 1)
    phase = np.arange(lo, hi) % period
    return np.minimum(phase, period - phase), np.where(phase < extent, 1, -1).astype(np.float32)


def smooth(values: Array, box: Box, sigmas: Sequence[float], window: float, name: str) -> Array:
    """The Gaussian of contiguous float32 `values` (z, y, x) in `box`, with edges mirrored as in SciPy.

    The box may pass the edges. The result is the scratch buffer `name`, with rows padded to whole vectors.
    """
    weights = tuple(taps(sigma, window) for sigma in sigmas)
    spans = zip(box.lo, box.hi, weights, values.shape, strict=True)
    zs, ys, xs = (mirrored(lo - len(h) + 1, hi + len(h) - 1, extent)[0] for lo, hi, h, extent in spans)
    depth, height, length = box.shape
    pitch = whole_vectors(length)
    width = whole_vectors(len(xs))
    work = scratch("work", (depth * len(ys) + max(len(zs), height) + 1) * width)
    out = scratch(name, depth * height * pitch).reshape(depth, height, pitch)
    _smooth(out, values, zs, ys, xs, weights, work, width)
    return out


def as_volume(voxels: Array, keep: Box) -> tuple[Array, Box]:
    """A patch (channels, *axes) as float32 (channels, z, y, x) in scratch memory, and `keep` on those axes."""
    missing = 4 - voxels.ndim
    values = scratch("volume", voxels.size).reshape(voxels.shape)
    np.copyto(values, voxels, "unsafe")
    shape = (len(voxels), *(1,) * missing, *voxels.shape[1:])
    return values.reshape(shape), Box((0,) * missing + keep.lo, (1,) * missing + keep.hi)


def even_tiles(box: Box, largest: Sequence[int]) -> list[Box]:
    """`box` in the fewest tiles of near-equal size that are no larger than `largest`."""
    cell = tuple(math.ceil(n / math.ceil(n / limit)) for n, limit in zip(box.shape, largest, strict=True))
    tiles = Box.of(box.shape).tiles(cell)
    return [Box.between(np.add(tile.lo, box.lo), np.add(tile.hi, box.lo)) for tile in tiles]


def difference(voxels: Array, keep: Box, first: Sequence[float], second: Sequence[float], window: float) -> Array:
    """The Gaussian with sigmas `first` less that with `second`, in `keep` of a patch's only channel."""
    values, box = as_volume(voxels, keep)
    out = np.empty(box.shape, np.float32)
    flat = (0.0,) * (3 - len(first))
    for tile in even_tiles(box, (64, 128, 256) if box.shape[0] > 1 else (1, 256, 1024)):
        a = smooth(values[0], tile, (*flat, *first), window, "smoothed")
        b = smooth(values[0], tile, (*flat, *second), window, "features")
        np.subtract(a[..., : tile.shape[2]], b[..., : tile.shape[2]], out=out[tile.within(box)])
    return out.reshape(keep.shape)
