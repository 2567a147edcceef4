"""`evaluate`: a finished run against the truth."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cascade_dask import validation
from cascade_dask.analysis.evaluation.compare_boxes import compare_boxes
from cascade_dask.analysis.evaluation.compare_labels import compare_labels, truth_layer
from cascade_dask.analysis.evaluation.compare_points import compare_points, point_voxels
from cascade_dask.analysis.evaluation.label_image import one_class, open_labels
from cascade_dask.analysis.evaluation.layers import LabelLayer
from cascade_dask.analysis.evaluation.points import is_table
from cascade_dask.analysis.evaluation.rates import Rates, RegionBlocks, rates
from cascade_dask.analysis.evaluation.scope import (
    has_own_masks,
    is_dense,
    masks_of,
    require_covers,
    shared_region,
    under_masks,
)
from cascade_dask.analysis.evaluation.scores import Comparison, Score, TruthKind
from cascade_dask.errors import InputError, RunError, wrap_errors
from cascade_dask.geometry import Box, Shape, map_bounds, map_box
from cascade_dask.image.region import own_coordinates
from cascade_dask.progress import open_progress
from cascade_dask.results.result import Result, as_result
from cascade_dask.storage import names
from cascade_dask.storage.folder import Folder


@dataclass(frozen=True)
class Evaluation:
    """A run's scores against the truth.

    Attributes
    ----------
    truth : str
        How the truth was read, in words.
    truth_kind : {"points", "boxes", "mask", "labels", "run"}
        The same in one word.
    region : str or None
        What was scored, if not the whole image.
    objects : Score
        Recall, precision and F1 by object.
    merged : int
        The true objects that went unmatched only because the run joined them to another.
    voxels : Score or None
        The same by voxel. Points and boxes give none.
    average_precision : float or None
        Of boxes, by COCO's rules.
    rates : Rates or None
        A cascade's rates by block beside the theory, if a dense run was given.
    is_masked : bool
        Whether only the true objects under the run's masks were counted.
    """

    truth: str
    truth_kind: TruthKind
    region: str | None
    objects: Score
    merged: int
    voxels: Score | None
    average_precision: float | None
    rates: Rates | None
    is_masked: bool

    def to_dict(self) -> dict[str, Any]:
        """The scores as plain values, as `evaluate --json` prints them."""
        return {
            "truth": self.truth,
            "region": self.region,
            "is_masked": self.is_masked,
            "merged": self.merged,
            "objects": self.objects.to_dict(),
            "voxels": self.voxels.to_dict() if self.voxels else None,
            "average_precision": self.average_precision,
            "rates": self.rates.to_dict() if self.rates else None,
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
    """Score a run by recall, precision and F1, by object and by voxel, without loading either image whole.

    Objects pair one to one. Only what the runs were asked about is scored: their regions, and the objects that touch
    a mask which restricts.

    Parameters
    ----------
    result : Result, str or path
        A finished run, or its output folder.
    truth
        A label image or mask, as a path or an array; a table or an array of points; a table of boxes, COCO or Pascal
        VOC; or another run.
    dense : Result, str or path, optional
        The cascade's dense run, to set the detectors' rates beside the theory. A `truth` that is itself a dense run
        serves as both, but cannot show the last stage's errors.
    region : str or dict, optional
        The level-0 voxels to score, as in `run`.
    iou : float
        The least intersection over union of a pair. By default any overlap will do. Boxes pair by COCO's rules, at
        0.5 by default.
    tolerance : float or str
        How far a point may lie from its object: level-0 voxels, or a length such as "5 um".
    partial : bool
        The truth leaves objects out, so that only recall is given.
    label : int, optional
        The objects' value, in a mask of several classes.
    progress : bool
        Show progress on standard error.
    storage_options : dict, optional
        Options for URLs, such as `endpoint_url`.

    Returns
    -------
    Evaluation
    """
    result = as_result(result, storage_options)
    iou = validation.number("iou", iou, 0, 1)
    validation.flag("partial", partial)
    with open_progress(progress) as shown, wrap_errors(f"the run in {result.path} cannot be scored", RunError):
        truth = _open_truth(truth, result, label, storage_options)
        dense = None if dense is None else as_result(dense, storage_options)
        other_runs = [run for run in (truth, dense) if isinstance(run, Result)]
        box = shared_region([result, *other_runs], region)
        for other in other_runs:
            require_covers(other, result)
        shown.start("scoring", "points" if is_table(truth) else "tiles")
        found = _compare(result, truth, box, iou, tolerance, storage_options, shown.update)
        if dense is None and found.truth_kind == "run" and _is_dense_run_of(truth, result):
            dense = truth
        block_rates = None if dense is None else _rates(result, truth, dense, box, storage_options)
    if partial:
        found = _recall_only(found)
    image = result.layout
    is_whole = box == Box.of(image.levels[0].shape)
    return Evaluation(
        truth=found.truth,
        truth_kind=found.truth_kind,
        region=None if is_whole else own_coordinates(box, image).describe(image.axes),
        objects=found.objects,
        merged=found.merged,
        voxels=found.voxels,
        average_precision=found.average_precision,
        rates=block_rates,
        is_masked=bool(masks_of(result)),
    )


def _open_truth(truth: Any, result: Result, label: int | None, options: Mapping[str, Any] | None) -> Any:
    """The truth, with an array of points as a table, a run's folder as its result, and one class as a mask."""
    image = result.layout
    if isinstance(truth, np.ndarray) and truth.shape[1:] == (len(image.axes),) and truth.shape != image.levels[0].shape:
        import pandas

        truth = pandas.DataFrame(truth, columns=image.axes)
    is_path = isinstance(truth, str | os.PathLike)
    if is_path and "://" not in str(truth):
        validation.path("the truth", truth)
    is_run_folder = is_path and not is_table(truth) and Folder.of(truth, options).is_file(names.RUN)
    if is_run_folder or isinstance(truth, Result):
        truth = as_result(truth, options)
    if label is None:
        return truth
    if is_table(truth) or isinstance(truth, Result):
        raise InputError(f"label is {label}, but it applies to a mask of several classes only")
    shapes = [image.levels[0].shape, result.level().shape]
    return one_class(open_labels(truth, image.axes, shapes, options, label), label)


def _compare(
    result: Result,
    truth: Any,
    region: Box,
    iou: float,
    tolerance: float | str,
    options: Mapping[str, Any] | None,
    advance: Callable[[int, int], None],
) -> Comparison:
    """Compare by boxes, points or labels, whichever the run, the truth and the options call for."""
    if not tolerance and (by_boxes := compare_boxes(result, truth, region, iou, options)):
        return by_boxes
    if is_table(truth):
        if iou:
            raise InputError(f"iou is {iou}, but points have no overlap. Use tolerance.")
        return compare_points(result, truth, region, tolerance, advance)
    if tolerance:
        raise InputError(f"tolerance is {tolerance!r}, but it applies to points only. Use iou.")
    return compare_labels(result, truth, region, iou, options, advance)


def _recall_only(found: Comparison) -> Comparison:
    voxels = replace(found.voxels, found=None) if found.voxels else None
    return replace(found, objects=replace(found.objects, found=None), voxels=voxels, average_precision=None)


def _is_dense_run_of(truth: Result, result: Result) -> bool:
    return is_dense(truth) and not is_dense(result) and not has_own_masks(result, truth)


def _rates(result: Result, truth: Any, dense: Result, region: Box, options: Mapping[str, Any] | None) -> Rates:
    if is_dense(result) or not is_dense(dense) or has_own_masks(result, dense):
        raise InputError(f"rates need a cascade in {result.path}, and the same recipe run with --dense in {dense.path}")
    base, level = result.layout.levels[0], result.level()
    blocks = RegionBlocks(result, level, map_box(region, base, level))
    if is_table(truth):
        points = point_voxels(truth, result.layout)
        at_level, _ = map_bounds(points, points + 1, base, level)
        true = blocks.of_points(at_level)
    else:
        _, layer = truth_layer(truth, result, region, options)
        true = blocks.of_layer(layer)
    dense_blocks = blocks.of_layer(LabelLayer.of_run(dense))
    unmatched = true & ~dense_blocks
    if has_own_masks(result, truth) and unmatched.any():
        lo = (np.argwhere(unmatched) + blocks.box.lo) * blocks.grid.cell
        true[unmatched] = under_masks(result)(lo, np.add(lo, blocks.grid.cell, dtype=np.int64), level)
    return rates(blocks, _decided_together(result), true, dense_blocks, blocks.of_layer(LabelLayer.of_run(result)))


def _decided_together(result: Result) -> Shape:
    """The shape, in the last stage's blocks, that the gate decides for at once.

    By the paper's rule that is all under one of the gate's blocks. A footprint decides for each block alone.
    """
    summary = result.summary
    if summary["recipe"]["rule"] != "chunk":
        return (1,) * len(result.axes)
    *_, gate, last = summary["stages"]
    span = np.multiply(gate["block"], result.level(-2).factors)
    blocks = (span / result.level().factors / last["block"]).round()
    return tuple(np.maximum(blocks, 1).astype(int).tolist())
