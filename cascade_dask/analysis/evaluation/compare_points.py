"""A finished run against true points."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cascade_dask import units, validation
from cascade_dask.analysis.evaluation.layers import LabelLayer
from cascade_dask.analysis.evaluation.points import read_points
from cascade_dask.analysis.evaluation.scope import masks_of, under_masks
from cascade_dask.analysis.evaluation.scores import Comparison, paired
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box, Grid, Ints, Level, by_value, holders
from cascade_dask.image import Array, Image
from cascade_dask.image.tiles import tile_shape
from cascade_dask.results.result import Result

_MAX_SEARCH_VOXELS = 2**22
_ROUNDING = 1e-9


def point_voxels(table: Any, image: Image) -> Ints:
    """The level-0 voxel of each point of a table."""
    points = read_points(table, image.axes, image.levels[0].shape, image.origin)
    return _nearest_voxels(points)


def _nearest_voxels(points: Array) -> Ints:
    return np.asarray(np.floor(points + 0.5), np.int64)


def compare_points(
    result: Result, table: Any, region: Box, tolerance: float | str, advance: Callable[[int, int], None]
) -> Comparison:
    """The run's objects against the points in `region`, each of which pairs with an object within `tolerance`."""
    image = result.layout
    base = image.levels[0]
    offsets = _offsets_within(_reach(tolerance, image))
    points = point_voxels(table, image)
    points = points[region.holds(points)]
    object_ids, point_indices = _candidate_pairs(LabelLayer.of_run(result), base, points, offsets, advance)
    true_count = len(points)
    missed = np.delete(points, point_indices, axis=0)
    if len(missed) and masks_of(result):
        true_count -= int(np.count_nonzero(~under_masks(result)(missed, missed + 1, base)))
    # An object counts if its centre lies in the region, or if a point of the region reaches it.
    centres = _nearest_voxels(result.objects[list(image.axes)].to_numpy(float) - image.origin)
    counted = np.union1d(result.objects["id"].to_numpy()[region.holds(centres)], object_ids)
    return Comparison("points", "points", *paired(object_ids, point_indices, true_count, len(counted)))


def _offsets_within(reach: Array) -> Ints:
    """The steps from a voxel to all within the ellipsoid whose half axes are `reach`."""
    most = reach.astype(np.int64)
    offsets = np.indices((2 * most + 1).tolist()).reshape(len(most), -1).T - most
    return np.asarray(offsets[np.square(offsets / np.maximum(reach, _ROUNDING)).sum(axis=1) <= 1 + _ROUNDING])


def _candidate_pairs(
    found: LabelLayer, base: Level, points: Ints, offsets: Ints, advance: Callable[[int, int], None]
) -> tuple[Ints, Ints]:
    """The object's id and the point's index for each object that lies at one of `offsets` from a point.

    The labels are read a tile at a time, and only around the points.
    """

    def in_labels(voxels: Ints) -> Ints:
        return holders(voxels, base, found.level)

    tiles = Grid(found.level.shape, tile_shape(found.labels.levels[0].chunks, found.level.shape))
    margin = offsets.max(axis=0)
    object_ids: list[int] = []
    point_indices: list[int] = []
    done = 0
    for _, members in by_value(tiles.ids(in_labels(points) // tiles.cell)):
        first, last = in_labels(np.array([points[members].min(axis=0) - margin, points[members].max(axis=0) + margin]))
        labels = found.read(Box.between(first, last + 1), found.level)
        for index in members.tolist():
            nearby = np.unique(labels[*(in_labels(points[index] + offsets) - first).T])
            ids = nearby[nearby != 0].tolist()
            object_ids += ids
            point_indices += [index] * len(ids)
        done += len(members)
        advance(done, len(points))
    return np.array(object_ids, np.int64), np.array(point_indices, np.int64)


def _reach(tolerance: float | str, image: Image) -> Array:
    """The tolerance along each axis, in level-0 voxels."""
    sizes = image.levels[0].voxel_size or (None,) * len(image.axes)
    if isinstance(tolerance, str) and None in sizes:
        units.length_um("tolerance", tolerance)  # Text that is no length gets its own message.
        raise InputError(f"tolerance is {tolerance!r}, but the run did not know its voxel size. Give it in voxels.")
    reach = [validation.number("tolerance", units.in_voxels("tolerance", tolerance, size), 0) for size in sizes]
    along = np.where(np.array(image.axes) == "t", 0, reach)
    if np.prod(2 * along + 1) > _MAX_SEARCH_VOXELS:
        raise InputError(f"tolerance {tolerance!r} spans over {_MAX_SEARCH_VOXELS:,} voxels. Give a smaller one.")
    return along
