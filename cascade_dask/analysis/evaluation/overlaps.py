"""How many voxels each found object shares with each true one, a tile at a time."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from cascade_dask.analysis.evaluation.layers import Layer
from cascade_dask.analysis.evaluation.scope import Under
from cascade_dask.geometry import Box, Grid, Ints, Level
from cascade_dask.image import Array
from cascade_dask.image.tiles import tile_shape
from cascade_dask.objects import Raster, components

_MAX_THREADS = 8


class Overlaps(NamedTuple):
    """A row for each pair of labels that share voxels. 0 is background, and no row has it twice.

    `wanted` is not 0 where some of those voxels lie under the run's masks, or where those were not looked up.
    """

    found: Ints
    true: Ints
    voxels: Ints
    wanted: Ints

    @property
    def has_misses(self) -> bool:
        """Whether any true object meets no found one."""
        return not np.isin(self.true[self.true != 0], self.true[self.found != 0]).all()

    def of_wanted(self) -> "Overlaps":
        """Without the true objects that neither touch the masks nor meet a found object."""
        kept = np.isin(self.true, self.true[(self.wanted != 0) | (self.found != 0)])
        return Overlaps(*(column[kept] for column in self))

    def summed(self) -> "Overlaps":
        order = np.lexsort((self.true, self.found))
        found, true = self.found[order], self.true[order]
        firsts = np.flatnonzero(np.diff(found, prepend=~found[:1]) | np.diff(true, prepend=true[:1]))
        voxels, wanted = (np.add.reduceat(column[order], firsts) for column in (self.voxels, self.wanted))
        return Overlaps(found[firsts], true[firsts], voxels, wanted)


class _Tile(NamedTuple):
    """Of a binary truth, `pieces` counts the components, and `border` has the start, stop and piece of each run
    that touches another tile.
    """

    overlaps: Overlaps
    pieces: int
    border: Ints


def overlaps(
    found: Layer,
    truth: Layer,
    grid: Level,
    raster: Raster,
    region: Box,
    advance: Callable[[int, int], None],
    under: Under | None = None,
) -> Overlaps:
    """Counted in voxels of `grid`, inside `region`. Only tiles in which either layer is stored are read."""
    finest = found if found.level == grid and truth.level != grid else truth
    tiles = Grid(grid.shape, tile_shape(finest.labels.levels[0].chunks, grid.shape))
    ids = np.union1d(found.tiles(region, grid, tiles), truth.tiles(region, grid, tiles)).tolist()

    def is_wanted(lo: Ints, hi: Ints) -> Array:
        return np.ones(len(lo), bool) if under is None else under(lo, hi, grid)

    def count(tile: int) -> _Tile:
        box = tiles.box(tile).intersect(region)
        return _count(
            found.read(box, grid), truth.read(box, grid), box, raster if truth.binary else None, tiles, is_wanted
        )

    empty = np.empty(0, np.int64)
    parts, borders, pieces = [Overlaps(empty, empty, empty, empty)], [empty.reshape(3, 0)], 0
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        for done, (part, more, border) in enumerate(pool.map(count, ids), 1):
            parts.append(part._replace(true=part.true + pieces * (part.true != 0)))
            borders.append(border + np.array([[0], [0], [pieces]]))
            pieces += more
            advance(done, len(ids))
    whole = Overlaps(*map(np.concatenate, zip(*parts, strict=True)))
    if truth.binary:
        border = np.concatenate(borders, 1)
        start, stop, piece = border[:, np.argsort(border[0])]
        first, second = raster.touching(start, stop)
        merged = components(pieces + 1, piece[first], piece[second])
        whole = whole._replace(true=(merged[whole.true] + 1) * (whole.true != 0))
    return whole.summed()


def _count(
    found: Ints, true: Ints, box: Box, raster: Raster | None, tiles: Grid, is_wanted: Callable[[Ints, Ints], Array]
) -> _Tile:
    """Works on runs along the last axis in which neither label changes."""
    fresh = np.ones(found.shape, bool)
    fresh[..., 1:] = (found[..., 1:] != found[..., :-1]) | (true[..., 1:] != true[..., :-1])
    firsts = np.flatnonzero(fresh)
    lengths = np.diff(firsts, append=fresh.size)
    a, b = (labels.ravel()[firsts].astype(np.int64) for labels in (found, true))
    pieces, border = 0, np.empty((3, 0), np.int64)
    inside = np.flatnonzero(b)
    lo = np.stack(np.unravel_index(firsts[inside], box.shape), 1) + box.lo
    hi = lo + 1
    hi[:, -1] = lo[:, -1] + lengths[inside]
    wanted = np.zeros(len(firsts), np.int64)
    wanted[inside] = is_wanted(lo, hi)
    if raster is not None and len(inside):
        start = raster.keys(lo)
        stop = start + lengths[inside]
        b[inside] = components(len(inside), *raster.touching(start, stop)) + 1
        outer = np.unique(raster.reached(start, stop, tiles)[0])
        pieces, border = int(b.max()), np.stack([start, stop, b[inside]])[:, outer]
    some = (a | b) != 0
    return _Tile(Overlaps(a[some], b[some], lengths[some], wanted[some]).summed(), pieces, border)
