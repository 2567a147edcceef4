"""Marks from a table of points."""

import numpy as np
from scipy.spatial import KDTree

from cascade_dask.geometry import Box, Grid
from cascade_dask.image import Array, Image
from cascade_dask.training.marks import BACKGROUND, OBJECT, UNLABELLED, TrainingMarks, any_cells, cell_shape

# In radii. A click misses the centre and objects vary, so a shell around each ball stays unlabelled.
_CORE = 0.7
_SHELL = 1.5
_SURROUNDINGS = 8.0


class Spots(TrainingMarks):
    """The marks of points: a ball around each is object. Background is assumed near them, or known if `complete`."""

    def __init__(self, points: Array, radii: Array, image: Image, region: Box, complete: bool, seed: int) -> None:
        self.points = np.floor(points + 0.5).astype(np.int64)
        self.radii = np.maximum(radii, 1e-3)  # That along time is 0, and is divided by.
        self.complete = complete
        self.assumed = not complete
        grid = Grid(image.levels[0].shape, cell_shape(image.axes))
        self.far = (self.radii * _SURROUNDINGS).astype(np.int64)
        self.span = np.array(grid.cell) + self.far
        self.tree = KDTree(self.points / self.span)
        lo = np.maximum(self.points - self.far, region.lo)
        hi = np.minimum(self.points + self.far + 1, region.hi)
        indices = set(map(tuple, grid.indices(grid.touched(lo, hi)).tolist()))
        self.place(indices | (any_cells(region, grid.cell, seed) if complete else set()), grid.cell, region)
        count = int(region.holds(self.points).sum())
        self.meaning = f"{count:,} points: " + (
            "all else is background" if complete else "their surroundings are assumed to be mostly background"
        )

    def read(self, cell: Box) -> Array:
        marks = np.full(cell.shape, BACKGROUND if self.complete else UNLABELLED, np.uint8)
        points = self.points[self.tree.query_ball_point(np.add(cell.lo, cell.hi) / 2 / self.span, 1, p=np.inf)]
        if not self.complete:
            for point in points:
                if (box := Box.between(point - self.far, point + self.far + 1).intersect(cell)).size:
                    marks[box.within(cell)] = BACKGROUND
        for share, mark in ((_SHELL, UNLABELLED), (_CORE, OBJECT)):
            radii = self.radii * share
            for point in points:
                if (box := Box.between(point - radii.astype(int), point + radii.astype(int) + 1).intersect(cell)).size:
                    steps = zip(np.ogrid[box.slices], point, radii, strict=True)
                    marks[box.within(cell)][sum(((at - centre) / r) ** 2 for at, centre, r in steps) <= 1] = mark
        return marks
