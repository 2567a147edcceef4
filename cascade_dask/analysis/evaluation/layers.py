"""Labels at one level, seen on the voxels of another."""

from dataclasses import dataclass

import numpy as np

from cascade_dask.analysis.evaluation.label_image import read_labels
from cascade_dask.geometry import Box, Grid, Ints, Level, holders, map_bounds, map_box
from cascade_dask.image import Array, Image
from cascade_dask.image.tiles import stored_tiles, tile_shape


@dataclass(frozen=True)
class Layer:
    """`labels` lie on `level` of the scanned image. If `binary`, their objects are their connected components."""

    labels: Image
    level: Level
    binary: bool = False

    def read(self, box: Box, grid: Level) -> Array:
        """The label under the centre of each voxel in a box of `grid`."""
        if grid.shape == self.level.shape:
            return read_labels(self.labels, box)
        places = [holders(np.arange(*span), grid, self.level, a) for a, span in enumerate(zip(*box, strict=True))]
        held = Box.between((along[0] for along in places), (along[-1] + 1 for along in places))
        values = read_labels(self.labels, held)
        for axis, along in enumerate(places):
            values = values.take(along - along[0], axis)
        return values

    def tiles(self, region: Box, grid: Level, tiles: Grid) -> Ints:
        """The tiles of `grid` in which this layer may hold a label of `region`, a box of `grid`."""
        own = tile_shape(self.labels.levels[0].chunks, self.level.shape)
        boxes = np.array(stored_tiles(self.labels.sources[0], map_box(region, grid, self.level), own), np.int64)
        corners = boxes.reshape(-1, 2, len(own))
        lo, hi = map_bounds(corners[:, 0], corners[:, 1], self.level, grid)
        return tiles.touched(np.maximum(lo, region.lo), np.minimum(hi, region.hi))
