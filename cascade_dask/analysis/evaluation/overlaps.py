"""How many voxels each found object shares with each true one, a tile at a time."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from cascade_dask.analysis.evaluation.layers import LabelLayer
from cascade_dask.analysis.evaluation.scope import UnderMasks
from cascade_dask.geometry import Box, Grid, Ints, Level
from cascade_dask.image import Array
from cascade_dask.image.tiles import tile_shape
from cascade_dask.objects import Raster, components

_MAX_THREADS = 8


class Overlaps(NamedTuple):
    """A row for each pair of labels that share voxels. 0 is background, and no row has it twice.

    `is_asked` says that some of those voxels lie under the run's masks, or that those were not looked up.
    """

    found: Ints
    true: Ints
    voxels: Ints
    is_asked: Array

    @property
    def has_misses(self) -> bool:
        """Whether any true object meets no found one."""
        return not np.isin(self.true[self.true != 0], self.true[self.found != 0]).all()

    def only_asked(self) -> Overlaps:
        """These, without the true objects that neither touch the masks nor meet a found object."""
        return self.where(np.isin(self.true, self.true[self.is_asked | (self.found != 0)]))

    def where(self, chosen: Array) -> Overlaps:
        return Overlaps(*(column[chosen] for column in self))

    def summed(self) -> Overlaps:
        """These, with the rows of each pair joined into one."""
        rows = self.where(np.lexsort((self.true, self.found)))
        is_first = np.ones(len(rows.found), bool)
        is_first[1:] = (rows.found[1:] != rows.found[:-1]) | (rows.true[1:] != rows.true[:-1])
        firsts = np.flatnonzero(is_first)
        voxels = np.add.reduceat(rows.voxels, firsts)
        return Overlaps(rows.found[firsts], rows.true[firsts], voxels, np.logical_or.reduceat(rows.is_asked, firsts))


class _BorderRuns(NamedTuple):
    """The runs of a binary truth that touch another tile: their positions in raster order, and their pieces."""

    start: Ints
    stop: Ints
    piece: Ints


class _Tile(NamedTuple):
    """One tile's overlaps. A binary truth's labels there are its `pieces`, the components within the tile."""

    overlaps: Overlaps
    pieces: int
    border: _BorderRuns


_NONE = np.empty(0, np.int64)
_NO_BORDER = _BorderRuns(_NONE, _NONE, _NONE)


def overlaps(
    found: LabelLayer,
    truth: LabelLayer,
    grid: Level,
    raster: Raster,
    region: Box,
    advance: Callable[[int, int], None],
    under_masks: UnderMasks | None = None,
) -> Overlaps:
    """The overlaps inside `region`, in voxels of `grid`. Only tiles in which either layer is stored are read."""
    finest = found if found.level == grid and truth.level != grid else truth
    tiles = Grid(grid.shape, tile_shape(finest.labels.levels[0].chunks, grid.shape))
    ids = np.union1d(found.tiles(region, grid, tiles), truth.tiles(region, grid, tiles)).tolist()

    def is_asked(lo: Ints, hi: Ints) -> Array:
        return np.ones(len(lo), bool) if under_masks is None else under_masks(lo, hi, grid)

    def count(tile: int) -> _Tile:
        box = tiles.box(tile).intersect(region)
        components_in = raster if truth.binary else None
        return _count_tile(found.read(box, grid), truth.read(box, grid), box, components_in, tiles, is_asked)

    parts = [Overlaps(_NONE, _NONE, _NONE, np.empty(0, bool))]
    borders = [_NO_BORDER]
    pieces = 0
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        for done, tile in enumerate(pool.map(count, ids), 1):
            # Each tile's pieces are numbered after those of the tiles before.
            true = tile.overlaps.true
            parts.append(tile.overlaps._replace(true=np.where(true != 0, true + pieces, 0)))
            borders.append(tile.border._replace(piece=tile.border.piece + pieces))
            pieces += tile.pieces
            advance(done, len(ids))
    whole = Overlaps(*map(np.concatenate, zip(*parts, strict=True)))
    if truth.binary:
        border = _BorderRuns(*map(np.concatenate, zip(*borders, strict=True)))
        component = _join_pieces(border, pieces, raster)
        whole = whole._replace(true=np.where(whole.true != 0, component[whole.true] + 1, 0))
    return whole.summed()


def _join_pieces(border: _BorderRuns, pieces: int, raster: Raster) -> Ints:
    """The component of each piece, by its number."""
    order = np.argsort(border.start)
    first, second = raster.touching(border.start[order], border.stop[order])
    piece = border.piece[order]
    return components(pieces + 1, piece[first], piece[second])


def _count_tile(
    found: Ints, true: Ints, box: Box, raster: Raster | None, tiles: Grid, is_asked: Callable[[Ints, Ints], Array]
) -> _Tile:
    """The overlaps of two tiles of labels. Given a `raster`, `true` is a mask, whose components are labelled here.

    It works on runs along the last axis in which neither label changes.
    """
    is_first = np.ones(found.shape, bool)
    is_first[..., 1:] = (found[..., 1:] != found[..., :-1]) | (true[..., 1:] != true[..., :-1])
    firsts = np.flatnonzero(is_first)
    lengths = np.diff(firsts, append=is_first.size)
    found_ids = found.ravel()[firsts].astype(np.int64)
    true_ids = true.ravel()[firsts].astype(np.int64)
    true_runs = np.flatnonzero(true_ids)
    lo = np.column_stack(np.unravel_index(firsts[true_runs], box.shape)) + box.lo
    hi = lo + 1
    hi[:, -1] = lo[:, -1] + lengths[true_runs]
    asked = np.zeros(len(firsts), bool)
    asked[true_runs] = is_asked(lo, hi)
    pieces = 0
    border = _NO_BORDER
    if raster is not None and len(true_runs):
        start = raster.keys(lo)
        stop = start + lengths[true_runs]
        piece = components(len(true_runs), *raster.touching(start, stop)) + 1
        true_ids[true_runs] = piece
        pieces = int(piece.max())
        at_border = np.unique(raster.reached(start, stop, tiles)[0])
        border = _BorderRuns(start[at_border], stop[at_border], piece[at_border].astype(np.int64))
    runs = Overlaps(found_ids, true_ids, lengths, asked)
    return _Tile(runs.where((found_ids != 0) | (true_ids != 0)).summed(), pieces, border)
