"""A finished run against true points."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cascade_dask import units, validation
from cascade_dask.analysis.evaluation.layers import Layer
from cascade_dask.analysis.evaluation.points import read_points
from cascade_dask.analysis.evaluation.scope import masks_of, under_masks
from cascade_dask.analysis.evaluation.scores import Score, paired
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box, Grid, Ints, by_value, holders
from cascade_dask.image import Array, Image
from cascade_dask.image.tiles import tile_shape
from cascade_dask.results.result import Result

_MAX_SEARCH_VOXELS = 2**22


def point_voxels(table: Any, image: Image) -> Ints:
    """The level-0 voxel of each point of a table."""
    points = read_points(table, image.axes, image.levels[0].shape, image.origin)
    return np.asarray(np.floor(points + 0.5), np.int64)


def by_points(
    result: Result, found: Layer, table: Any, region: Box, tolerance: float | str, advance: Callable[[int, int], None]
) -> tuple[Score, int]:
    """The score, and how many points went unmatched only because they share an object."""
    image, base = result.layout, result.layout.levels[0]
    reach = _reach(tolerance, image)
    points = point_voxels(table, image)
    points = points[region.holds(points)]
    near = reach.astype(np.int64)
    offsets = np.indices((2 * near + 1).tolist()).reshape(len(near), -1).T - near
    offsets = offsets[np.square(offsets / np.maximum(reach, 1e-9)).sum(1) <= 1 + 1e-9]

    def places(voxels: Ints) -> Ints:
        return holders(voxels, base, found.level)

    tiles = Grid(found.level.shape, tile_shape(found.labels.levels[0].chunks, found.level.shape))
    pairs: list[tuple[int, int]] = []
    done = 0
    for _, members in by_value(tiles.ids(places(points) // tiles.cell)):
        lo, hi = places(np.array([points[members].min(0) - near, points[members].max(0) + near]))
        labels = found.read(Box.between(lo, hi + 1), found.level)
        for member in members.tolist():
            hits = np.unique(labels[*(places(points[member] + offsets) - lo).T])
            pairs += [(label, member) for label in hits[hits != 0].tolist()]
        advance(done := done + len(members), len(points))
    hit, point = np.array(pairs, np.int64).reshape(-1, 2).T
    true_count, missed = len(points), np.delete(points, point, axis=0)
    if len(missed) and masks_of(result):
        true_count -= int(np.count_nonzero(~under_masks(result)(missed, missed + 1, base)))
    # An object counts if its centre lies in the region, or if a point of the region reaches it.
    centres = np.floor(result.objects[list(image.axes)].to_numpy(float) - image.origin + 0.5).astype(np.int64)
    counted = np.union1d(result.objects["id"].to_numpy()[region.holds(centres)], hit)
    return paired(hit, point, true_count, len(counted))


def _reach(tolerance: float | str, image: Image) -> Array:
    """The tolerance along each axis, in level-0 voxels."""
    sizes = image.levels[0].voxel_size or (None,) * len(image.axes)
    if isinstance(tolerance, str) and None in sizes:
        units.length_um("tolerance", tolerance)
        raise InputError(f"tolerance is {tolerance!r}, but the run did not know its voxel size. Give it in voxels.")
    reach = [validation.number("tolerance", units.in_voxels("tolerance", tolerance, size), 0) for size in sizes]
    along = np.where(np.array(image.axes) == "t", 0, reach)
    if np.prod(2 * along + 1) > _MAX_SEARCH_VOXELS:
        raise InputError(f"tolerance {tolerance!r} spans over {_MAX_SEARCH_VOXELS:,} voxels. Give a smaller one.")
    return along
