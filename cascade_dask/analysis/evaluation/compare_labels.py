"""A finished run against a label image, a mask or another run, by the voxels that their objects share."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cascade_dask.analysis.evaluation.label_image import LabelValues, filled_tiles, open_labels
from cascade_dask.analysis.evaluation.layers import LabelLayer
from cascade_dask.analysis.evaluation.overlaps import Overlaps, overlaps
from cascade_dask.analysis.evaluation.scope import has_own_masks, under_masks
from cascade_dask.analysis.evaluation.scores import Comparison, Score, TruthKind, paired
from cascade_dask.geometry import Box, Ints, map_box
from cascade_dask.objects import Raster
from cascade_dask.results.result import Result

_MEANINGS = {
    "run": "another run",
    "mask": "a mask, with an object for each connected component",
    "labels": "a label image, with an object for each value",
}


def compare_labels(
    result: Result,
    truth: Any,
    region: Box,
    iou: float,
    options: Mapping[str, Any] | None,
    advance: Callable[[int, int], None],
) -> Comparison:
    """The run's objects and voxels against the true ones in `region`, on the finer of their two levels."""
    found = LabelLayer.of_run(result)
    kind, true = truth_layer(truth, result, region, options)
    grid = max(found.level, true.level, key=lambda level: math.prod(level.shape))
    summary = result.summary
    raster = Raster(grid.shape, summary["stages"][-1]["object_axes"], summary["recipe"]["connectivity"])
    box = map_box(region, result.layout.levels[0], grid)
    pairs = overlaps(found, true, grid, raster, box, advance)
    # The masks are read again only if they can matter.
    if pairs.has_misses and has_own_masks(result, truth):
        pairs = overlaps(found, true, grid, raster, box, advance, under_masks(result)).only_asked()
    objects, merged = _score_objects(pairs, iou)
    return Comparison(kind, _MEANINGS[kind], objects, merged, _score_voxels(pairs))


def truth_layer(
    truth: Any, result: Result, region: Box, options: Mapping[str, Any] | None
) -> tuple[TruthKind, LabelLayer]:
    """What the truth turns out to be in `region`, and its labels. They lie on level 0 or on the run's last level."""
    if isinstance(truth, Result):
        return "run", LabelLayer.of_run(truth)
    image = result.layout
    base = image.levels[0]
    labels = open_labels(truth, image.axes, [base.shape, result.level().shape], options)
    level = base if labels.levels[0].shape == base.shape else result.level()
    box = map_box(region, base, level)
    found = LabelValues()
    for tile, voxels in filled_tiles(labels, box):
        found.add(tile, voxels)
        if not found.may_be_mask:
            break
    mask = LabelLayer(labels, level, binary=True)
    if found.is_mask:
        return "mask", mask
    if found.may_be_classes:
        raster = Raster(level.shape, len(image.spatial_axes), len(image.spatial_axes))
        components = overlaps(mask, mask, level, raster, box, lambda done, total: None).true
        found.refuse_classes(_count_objects(components), labels.location)
    return "labels", LabelLayer(labels, level)


def _score_objects(pairs: Overlaps, iou: float) -> tuple[Score, int]:
    """The score of pairing one to one, and how many true objects lost their partner to another."""
    union = _object_sizes(pairs.found, pairs.voxels) + _object_sizes(pairs.true, pairs.voxels) - pairs.voxels
    close = pairs.where((pairs.found != 0) & (pairs.true != 0) & (pairs.voxels / union >= iou))
    return paired(close.found, close.true, _count_objects(pairs.true), _count_objects(pairs.found))


def _object_sizes(ids: Ints, voxels: Ints) -> Ints:
    """For each row, the voxels of all rows with the same id."""
    _, which = np.unique(ids, return_inverse=True)
    return np.bincount(which, voxels)[which]


def _count_objects(ids: Ints) -> int:
    return int(np.count_nonzero(np.unique(ids)))


def _score_voxels(pairs: Overlaps) -> Score:
    is_found, is_true = pairs.found != 0, pairs.true != 0
    matched, true, found = (int(pairs.voxels[rows].sum()) for rows in (is_found & is_true, is_true, is_found))
    return Score(matched, true, found)
