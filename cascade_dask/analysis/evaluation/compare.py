"""`evaluate`: a finished run against the truth."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cascade_dask import validation
from cascade_dask.analysis.evaluation.compare_boxes import by_boxes
from cascade_dask.analysis.evaluation.compare_points import by_points, point_voxels
from cascade_dask.analysis.evaluation.label_image import Census, filled_tiles, one_class, open_labels
from cascade_dask.analysis.evaluation.layers import Layer
from cascade_dask.analysis.evaluation.overlaps import Overlaps, overlaps
from cascade_dask.analysis.evaluation.points import is_table
from cascade_dask.analysis.evaluation.rates import Blocks, Rates, rates
from cascade_dask.analysis.evaluation.scope import (
    has_own_masks,
    is_dense,
    masks_of,
    require_covers,
    shared_region,
    under_masks,
)
from cascade_dask.analysis.evaluation.scores import Score, paired
from cascade_dask.errors import InputError, RunError, wrap_errors
from cascade_dask.geometry import Box, Level, map_bounds, map_box
from cascade_dask.image import Image
from cascade_dask.image.region import own_coordinates
from cascade_dask.objects import Raster
from cascade_dask.progress import open_progress
from cascade_dask.results import names
from cascade_dask.results.result import Result, as_result
from cascade_dask.storage.folder import Folder


@dataclass(frozen=True)
class Evaluation:
    """`truth` says how the truth was understood. Points give no score by voxel.

    `merged` counts the true objects that went unmatched only because the run joined them to another. Boxes give no
    score by voxel, but an `average_precision`. Given a dense run, a cascade has `rates`. `is_masked` says that only
    the true objects under the run's masks were counted.
    """

    truth: str
    region: str | None
    objects: Score
    merged: int
    voxels: Score | None
    average_precision: float | None = None
    rates: Rates | None = None
    is_masked: bool = False

    def to_dict(self) -> dict[str, Any]:
        scores: dict[str, Any] = {"objects": self.objects.to_dict(), "voxels": self.voxels and self.voxels.to_dict()}
        scores |= {"average_precision": self.average_precision, "rates": self.rates and self.rates.to_dict()}
        return {
            "truth": self.truth,
            "region": self.region,
            "is_masked": self.is_masked,
            "merged": self.merged,
            **scores,
        }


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
    picks one class of a mask of several. `region` is as in `run`. Only what the runs were asked about is scored:
    their regions, and the objects that touch a mask which restricts.

    Boxes pair by COCO's rules, at an `iou` of 0.5 by default. Their truth may also be a table of boxes, COCO or VOC.

    With `dense`, the dense run of a cascade, the detectors' rates are set beside the theory. A `truth` that is itself
    a dense run serves as both, but cannot show the last stage's errors.
    """
    result = as_result(result, storage_options)
    image, found = result.layout, _labels_of(result)
    base = image.levels[0]
    iou, partial = validation.number("iou", iou, 0, 1), validation.flag("partial", partial)
    with open_progress(progress) as shown, wrap_errors(f"the run in {result.path} cannot be scored", RunError):
        truth = _opened(truth, result, label, storage_options)
        dense = None if dense is None else as_result(dense, storage_options)
        others = [run for run in (truth, dense) if isinstance(run, Result)]
        inside = shared_region([result, *others], region)
        for other in others:
            require_covers(other, result)
        shown.start("scoring", "points" if is_table(truth) else "tiles")
        average_precision, merged, voxels = None, 0, None
        if boxed := None if tolerance else by_boxes(result, truth, inside, iou, storage_options):
            meaning, objects, average_precision = boxed
        elif is_table(truth):
            if iou:
                raise InputError(f"iou is {iou}, but points have no overlap. Use tolerance.")
            meaning = "points"
            objects, merged = by_points(result, found, truth, inside, tolerance, shown.update)
        else:
            if tolerance:
                raise InputError(f"tolerance is {tolerance!r}, but it applies to points only. Use iou.")
            meaning, true = _layer(truth, image, found.level, inside, storage_options)
            grid = max(found.level, true.level, key=lambda level: math.prod(level.shape))
            joined = result.summary["stages"][-1]["object_axes"]
            raster = Raster(grid.shape, joined, result.summary["recipe"]["connectivity"])
            count = functools.partial(overlaps, found, true, grid, raster, map_box(inside, base, grid), shown.update)
            pairs = count()
            if pairs.has_misses and has_own_masks(result, truth):
                pairs = count(under_masks(result)).of_wanted()
            objects, merged, voxels = _by_overlap(pairs, iou)
        if dense is None and not boxed and _is_dense_run_of(truth, result):
            dense = truth
        measured = None if dense is None else _rates(result, truth, dense, inside, storage_options)
    if partial:
        objects = Score(objects.matched, objects.true, None)
        voxels = voxels and Score(voxels.matched, voxels.true, None)
        average_precision = None
    where = None if inside == Box.of(base.shape) else own_coordinates(inside, image).describe(image.axes)
    return Evaluation(meaning, where, objects, merged, voxels, average_precision, measured, bool(masks_of(result)))


def _opened(truth: Any, result: Result, label: int | None, options: Mapping[str, Any] | None) -> Any:
    """An array of points as a table, a run's folder as its result, and one class of labels as a mask."""
    image = result.layout
    if isinstance(truth, np.ndarray) and truth.shape[1:] == (len(image.axes),) and truth.shape != image.levels[0].shape:
        import pandas

        truth = pandas.DataFrame(truth, columns=image.axes)
    if isinstance(truth, str | os.PathLike) and "://" not in str(truth):
        validation.path("the truth", truth)
    is_path = isinstance(truth, str | os.PathLike)
    if isinstance(truth, Result) or (is_path and not is_table(truth) and _holds_run(truth, options)):
        truth = as_result(truth, options)
    if label is None:
        return truth
    if is_table(truth) or isinstance(truth, Result):
        raise InputError(f"label is {label}, but it applies to a mask of several classes only")
    shapes = [image.levels[0].shape, result.level().shape]
    return one_class(open_labels(truth, image.axes, shapes, options, label), label)


def _holds_run(path: str | os.PathLike[str], options: Mapping[str, Any] | None) -> bool:
    fs, place = Folder.of(path, options).locate(names.RUN)
    return bool(fs.isfile(place))


def _is_dense_run_of(truth: Any, result: Result) -> bool:
    return isinstance(truth, Result) and is_dense(truth) and not is_dense(result) and not has_own_masks(result, truth)


def _labels_of(result: Result) -> Layer:
    return Layer(result.open(names.LABELS), result.level())


def _layer(truth: Any, image: Image, level: Level, region: Box, options: Mapping[str, Any] | None) -> tuple[str, Layer]:
    if isinstance(truth, Result):
        return "another run", _labels_of(truth)
    base = image.levels[0]
    labels = open_labels(truth, image.axes, [base.shape, level.shape], options)
    level = base if labels.levels[0].shape == base.shape else level
    box, census = map_box(region, base, level), Census()
    for tile, voxels in filled_tiles(labels, box):
        census.add(tile, voxels)
        if not census.may_be_mask:
            break
    mask = Layer(labels, level, binary=True)
    if census.is_mask:
        return "a mask, with an object for each connected component", mask
    if census.may_be_classes:
        raster = Raster(level.shape, len(image.spatial_axes), len(image.spatial_axes))
        pieces = np.unique(overlaps(mask, mask, level, raster, box, lambda done, total: None).true)
        census.refuse_classes(len(pieces), labels.location)
    return "a label image, with an object for each value", Layer(labels, level)


def _rates(result: Result, truth: Any, dense: Result, region: Box, options: Mapping[str, Any] | None) -> Rates:
    if is_dense(result) or not is_dense(dense) or has_own_masks(result, dense):
        raise InputError(f"rates need a cascade in {result.path}, and the same recipe run with --dense in {dense.path}")
    image, found = result.layout, _labels_of(result)
    base, level = image.levels[0], found.level
    blocks = Blocks(result, level, map_box(region, base, level))
    if is_table(truth):
        points = point_voxels(truth, image)
        true = blocks.of_points(map_bounds(points, points + 1, base, level)[0])
    else:
        true = blocks.of_layer(_layer(truth, image, level, region, options)[1])
    dense_blocks = blocks.of_layer(_labels_of(dense))
    if has_own_masks(result, truth) and (unmatched := true & ~dense_blocks).any():
        lo = (np.argwhere(unmatched) + blocks.box.lo) * blocks.grid.cell
        true[unmatched] = under_masks(result)(lo, np.add(lo, blocks.grid.cell, dtype=np.int64), level)
    # The paper's rule decides for all the blocks under a gate's block at once; a footprint, for each alone.
    parent = np.ones(len(level.shape), int)
    if result.summary["recipe"]["rule"] == "chunk":
        span = np.multiply(result.summary["stages"][-2]["block"], result.level(-2).factors)
        parent = np.maximum((span / level.factors / blocks.grid.cell).round(), 1).astype(int)
    return rates(blocks, tuple(parent.tolist()), true, dense_blocks, blocks.of_layer(found))


def _by_overlap(pairs: Overlaps, iou: float) -> tuple[Score, int, Score]:
    both = (pairs.found != 0) & (pairs.true != 0)
    owners = [np.unique(ids, return_inverse=True)[1] for ids in (pairs.found, pairs.true)]
    union = sum(np.bincount(owner, pairs.voxels)[owner] for owner in owners) - pairs.voxels
    close = both & (pairs.voxels / union >= iou)
    true, found = (int(np.count_nonzero(np.unique(ids))) for ids in (pairs.true, pairs.found))
    voxels = (int(pairs.voxels[chosen].sum()) for chosen in (both, pairs.true != 0, pairs.found != 0))
    return *paired(pairs.found[close], pairs.true[close], true, found), Score(*voxels)
