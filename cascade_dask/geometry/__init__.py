"""Boxes, grids, and the one place that maps between levels."""

from cascade_dask.geometry.box import Box, Ints, Shape
from cascade_dask.geometry.grid import Grid
from cascade_dask.geometry.levels import Level, factor_between, holders, map_bounds, map_box
from cascade_dask.geometry.ragged import by_value, expand, reduce_spans

__all__ = [
    "Box",
    "Grid",
    "Ints",
    "Level",
    "Shape",
    "by_value",
    "expand",
    "factor_between",
    "holders",
    "map_bounds",
    "map_box",
    "reduce_spans",
]
