"""`evaluate`: a finished run against the truth."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cascade_dask import checks, units
from cascade_dask.components import Raster
from cascade_dask.errors import InputError, RunError, blame
from cascade_dask.evaluation.compare_boxes import by_boxes
from cascade_dask.evaluation.label_image import Census, filled_tiles, one_class, open_labels
from cascade_dask.evaluation.layers import Layer
from cascade_dask.evaluation.overlaps import Overlaps, overlaps
from cascade_dask.evaluation.points import is_table, read_points
from cascade_dask.evaluation.rates import Blocks, Rates, rates
from cascade_dask.evaluation.scores import Score, most_pairs
from cascade_dask.geometry import Box, Grid, Ints, Level, by_value, holders, map_bounds, map_box
from cascade_dask.image import Array, Image
from cascade_dask.image.tiles import tile_shape
from cascade_dask.planning.region import own_coordinates, parse_region
from cascade_dask.results import names
from cascade_dask.results.folder import Folder
from cascade_dask.results.result import Result, as_result
from cascade_dask.runtime.progress import open_progress

_MAX_SEARCH_VOXELS = 2**22


@dataclass(frozen=True)
class Evaluation:
    """`truth` says how the truth was understood. Points give no score by voxel.

    `merged` counts the true objects that went unmatched only because the run joined them to another. Boxes give no
    score by voxel, but an `average_precision`. Given a dense run, a cascade has `rates`.
    """

    truth: str
    region: str | None
    objects: Score
    merged: int
    voxels: Score | None
    average_precision: float | None = None
    rates: Rates | None = None

    def to_dict(self) -> dict[str, Any]:
        scores: dict[str, Any] = {"objects": self.objects.to_dict(), "voxels": self.voxels and self.voxels.to_dict()}
        scores |= {"average_precision": self.average_precision, "rates": self.rates and self.rates.to_dict()}
        return {"truth": self.truth, "region": self.region, "merged": self.merged, **scores}


def evaluate(
    result: Result | str | os.PathLike[str],
    truth: Any,
    *,
    dense: Result | str | os.PathLike[str] | None = None,
    region: Any = None,
    iou: float = 0.0,
    tolerance: float | str = 0,
    partial: bool = False,
    label: int | None = None,
    progress: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Recall, precision and F1 of a run, by object and by voxel, without loading either image whole.

    `truth` is a label image or array, a table of points, or another run. Objects pair one to one: where they overlap
    with an intersection over union of at least `iou`, or where a point lies within `tolerance` (level-0 voxels, or
    a length) of an object. `partial` says that the truth leaves objects out, so that only recall is given. `label`
    picks one class of a mask of several. `region` is as in `run`, and is the run's own by default.

    Boxes pair by COCO's rules, at an `iou` of 0.5 by default. Their truth may also be a table of boxes, COCO or VOC.

    With `dense`, the dense run of a cascade, the detectors' rates are set beside the theory. A `truth` that is itself
    a dense run serves as both, but cannot show the last stage's errors.
    """
    result = as_result(result, storage_options)
    image, found = _scanned(result)
    base = image.levels[0]
    if isinstance(truth, np.ndarray) and truth.shape[1:] == (len(image.axes),) and truth.shape != base.shape:
        import pandas

        truth = pandas.DataFrame(truth, columns=image.axes)
    elif label is not None:
        if is_table(truth) or isinstance(truth, Result):
            raise InputError(f"label is {label}, but it applies to a mask of several classes only")
        truth = one_class(
            open_labels(truth, image.axes, [base.shape, found.level.shape], storage_options, label), label
        )
    box = parse_region(result.summary["region"] if region is None else region, image)
    inside, iou = box or Box.of(base.shape), checks.number("iou", iou, 0, 1)
    with open_progress(progress) as shown, blame(f"the run in {result.path} cannot be scored", RunError):
        shown.start("scoring", "points" if is_table(truth) else "tiles")
        if isinstance(truth, str | os.PathLike) and not is_table(truth) and _holds_run(truth, storage_options):
            truth = as_result(truth, storage_options)
        if boxed := None if tolerance else by_boxes(result, truth, inside, iou, storage_options):
            meaning, objects, merged, voxels = boxed[0], boxed[1], 0, None
        elif is_table(truth):
            if iou:
                raise InputError(f"iou is {iou}, but points have no overlap. Use tolerance.")
            meaning, voxels = "points", None
            objects, merged = _by_points(result, found, image, truth, inside, _reach(tolerance, image), shown.update)
        else:
            if tolerance:
                raise InputError(f"tolerance is {tolerance!r}, but it applies to points only. Use iou.")
            meaning, true = _layer(truth, image, found.level, inside, storage_options)
            grid = max(found.level, true.level, key=lambda level: math.prod(level.shape))
            recipe, spatial = result.summary["recipe"], image.spatial_axes
            joined = len(spatial) - bool(recipe.get("per_plane") and "z" in spatial[:-1])
            raster = Raster(grid.shape, joined, recipe["connectivity"])
            pairs = overlaps(found, true, grid, raster, map_box(inside, base, grid), shown.update)
            objects, merged, voxels = _by_overlap(pairs, iou)
        if dense is None and isinstance(truth, Result) and len(truth.summary["stages"]) == 1:
            dense = truth if len(result.summary["stages"]) > 1 and not boxed else None
        measured = None if dense is None else _rates(result, truth, dense, inside, storage_options)
    if checks.flag("partial", partial):
        objects, voxels = (
            Score(objects.matched, objects.true, None),
            voxels and Score(voxels.matched, voxels.true, None),
        )
    average_precision = boxed[2] if boxed and not partial else None
    return Evaluation(
        meaning,
        box and own_coordinates(box, image).describe(image.axes),
        objects,
        merged,
        voxels,
        average_precision,
        measured,
    )


def _scanned(result: Result) -> tuple[Image, Layer]:
    """The geometry of a run's image, which need not be at hand, and the run's labels on it."""
    image = result.layout
    return image, Layer(result.open(names.LABELS), image.level(result.summary["stages"][-1]["level"]))


def _layer(truth: Any, image: Image, level: Level, region: Box, options: Mapping[str, Any] | None) -> tuple[str, Layer]:
    base = image.levels[0]
    if isinstance(truth, Result):
        other, layer = _scanned(truth)
        if (other.axes, other.levels[0].shape) != (image.axes, base.shape):
            raise InputError(
                f"the run in {truth.path} scanned an image of shape {other.levels[0].shape}, but must have scanned "
                f"one of shape {base.shape}"
            )
        covered = parse_region(truth.summary["region"], other)
        if covered and covered.meet(region) != region:
            raise InputError(
                f"the run in {truth.path} covers only {truth.summary['region']}. Give a region inside that."
            )
        return "another run", layer
    labels = open_labels(truth, image.axes, [base.shape, level.shape], options)
    level = base if labels.levels[0].shape == base.shape else level
    census = Census()
    for tile, voxels in filled_tiles(labels, map_box(region, base, level)):
        census.add(tile, voxels)
        if not census.may_be_mask:
            break
    if not census.is_mask:
        return "a label image, with an object for each value", Layer(labels, level)
    return "a mask, with an object for each connected component", Layer(labels, level, binary=True)


def _rates(result: Result, truth: Any, dense: Any, region: Box, options: Mapping[str, Any] | None) -> Rates:
    dense = as_result(dense, options)
    stages = result.summary["stages"]
    if len(stages) == 1 or len(dense.summary["stages"]) > 1:
        raise InputError(f"rates need a cascade in {result.path} and a run of its last stage alone in {dense.path}")
    image, found = _scanned(result)
    base, level = image.levels[0], found.level
    blocks = Blocks(result, level, map_box(region, base, level))
    if is_table(truth):
        points = np.floor(read_points(truth, image.axes, base.shape, image.origin) + 0.5).astype(np.int64)
        true = blocks.of_points(map_bounds(points, points + 1, base, level)[0])
    else:
        true = blocks.of_layer(_layer(truth, image, level, region, options)[1])
    # The paper's rule decides for all the blocks under a gate's block at once; a footprint, for each alone.
    under = (
        np.multiply(stages[-2]["block"], image.level(stages[-2]["level"]).factors) / level.factors / blocks.grid.cell
    )
    parent = np.maximum(under.round() * (result.summary["recipe"]["rule"] == "chunk"), 1).astype(int)
    dense_blocks = blocks.of_layer(_layer(dense, image, level, region, options)[1])
    return rates(blocks, tuple(parent.tolist()), true, dense_blocks, blocks.of_layer(found))


def _holds_run(path: str | os.PathLike[str], options: Mapping[str, Any] | None) -> bool:
    fs, place = Folder.of(path, options).locate(names.RUN)
    return bool(fs.isfile(place))


def _by_overlap(pairs: Overlaps, iou: float) -> tuple[Score, int, Score]:
    both = (pairs.found != 0) & (pairs.true != 0)
    owners = [np.unique(ids, return_inverse=True)[1] for ids in pairs[:2]]
    union = sum(np.bincount(owner, pairs.voxels)[owner] for owner in owners) - pairs.voxels
    close = both & (pairs.voxels / union >= iou)
    true, found = (int(np.count_nonzero(np.unique(ids))) for ids in (pairs.true, pairs.found))
    voxels = (int(pairs.voxels[chosen].sum()) for chosen in (both, pairs.true != 0, pairs.found != 0))
    return *_paired(pairs.found[close], pairs.true[close], true, found), Score(*voxels)


def _paired(found: Ints, true: Ints, true_count: int, found_count: int) -> tuple[Score, int]:
    matched = most_pairs(found, true)
    return Score(matched, true_count, found_count), len(np.unique(true)) - matched


def _reach(tolerance: float | str, image: Image) -> Array:
    """The tolerance along each axis, in level-0 voxels."""
    sizes = image.levels[0].voxel_size or (None,) * len(image.axes)
    reach = [checks.number("tolerance", units.in_voxels("tolerance", tolerance, size), 0) for size in sizes]
    along = np.where(np.array(image.axes) == "t", 0, reach)
    if np.prod(2 * along + 1) > _MAX_SEARCH_VOXELS:
        raise InputError(f"tolerance {tolerance!r} spans over {_MAX_SEARCH_VOXELS:,} voxels. Give a smaller one.")
    return along


def _by_points(
    result: Result,
    found: Layer,
    image: Image,
    table: Any,
    region: Box,
    reach: Array,
    advance: Callable[[int, int], None],
) -> tuple[Score, int]:
    base = image.levels[0]
    points = np.floor(read_points(table, image.axes, base.shape, image.origin) + 0.5).astype(np.int64)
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
    # An object counts if its centre lies in the region, or if a point of the region reaches it.
    centres = np.floor(result.objects[list(image.axes)].to_numpy(float) - image.origin + 0.5).astype(np.int64)
    counted = np.union1d(result.objects["id"].to_numpy()[region.holds(centres)], hit)
    return _paired(hit, point, len(points), len(counted))
