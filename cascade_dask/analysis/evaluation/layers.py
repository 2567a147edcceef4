"""Labels at one level, seen on the voxels of another."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cascade_dask.analysis.evaluation.label_image import read_labels
from cascade_dask.geometry import Box, Grid, Ints, Level, holders, map_bounds, map_box
from cascade_dask.image import Array, Image
from cascade_dask.image.tiles import stored_tiles, tile_shape
from cascade_dask.results.result import Result
from cascade_dask.storage import names


@dataclass(frozen=True)
class LabelLayer:
    """Labels that lie on `level` of the scanned image. If `binary`, their objects are their connected components."""

    labels: Image
    level: Level
    binary: bool = False

    @classmethod
    def of_run(cls, result: Result) -> LabelLayer:
        return cls(result.open(names.LABELS), result.level())

    def read(self, box: Box, grid: Level) -> Array:
        """The label under the centre of each voxel in a box of `grid`."""
        if grid.shape == self.level.shape:
            return read_labels(self.labels, box)
        spans = [np.arange(lo, hi) for lo, hi in zip(box.lo, box.hi, strict=True)]
        places = [holders(span, grid, self.level, axis) for axis, span in enumerate(spans)]
        held = Box.between((along[0] for along in places), (along[-1] + 1 for along in places))
        values = read_labels(self.labels, held)
        for axis, along in enumerate(places):
            values = values.take(along - along[0], axis)
        return values

    def tiles(self, region: Box, grid: Level, tiles: Grid) -> Ints:
        """The tiles of `grid` in which this layer may hold a label of `region`, a box of `grid`."""
        shape = tile_shape(self.labels.levels[0].chunks, self.level.shape)
        stored = stored_tiles(self.labels.sources[0], map_box(region, grid, self.level), shape)
        own_lo = np.array([box.lo for box in stored], np.int64).reshape(-1, len(shape))
        own_hi = np.array([box.hi for box in stored], np.int64).reshape(-1, len(shape))
        lo, hi = map_bounds(own_lo, own_hi, self.level, grid)
        return tiles.touched(np.maximum(lo, region.lo), np.minimum(hi, region.hi))
