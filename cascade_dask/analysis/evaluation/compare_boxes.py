"""A finished run against true boxes."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cascade_dask.analysis.evaluation.box_formats import BoxList, read_boxes
from cascade_dask.analysis.evaluation.box_labels import FrameStack, TrueBoxes, instance_masks, place_boxes
from cascade_dask.analysis.evaluation.frame_files import frame_files
from cascade_dask.analysis.evaluation.points import is_table
from cascade_dask.analysis.evaluation.scope import has_own_masks, under_masks
from cascade_dask.analysis.evaluation.scores import Comparison
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box
from cascade_dask.image import Array
from cascade_dask.results.result import Result
from cascade_dask.results.table_sample import position_columns, positions


def compare_boxes(
    result: Result, truth: Any, region: Box, iou: float, options: Mapping[str, Any] | None
) -> Comparison | None:
    """The run's boxes against the true ones, or None if boxes do not apply.

    They apply to a run of boxes unless the truth is points. Components are scored by their bounding boxes against
    COCO or Pascal VOC, and against a table of boxes if an `iou` is given.
    """
    stage = result.summary["stages"][-1]
    has_boxes = stage["boxes"]
    is_xml = isinstance(truth, str | os.PathLike) and os.fspath(truth).lower().endswith(".xml")
    # A table may hold both points and boxes, as our own does.
    wants_points = is_table(truth) and not (has_boxes or iou or is_xml)
    listed = None if wants_points else read_boxes(truth)
    if listed is None and (is_table(truth) or not has_boxes):
        return None
    from cascade_dask.analysis.evaluation.boxes import IOU, rank

    iou = iou or IOU
    stack = stack_of(result)
    true = _true_boxes(truth if listed is None else listed, stack, stage["object_axes"], options)
    found = _corners(result)
    if not isinstance(truth, Result):
        _require_same_depth(found, true.boxes, stack)
    frames = found[:, 0].astype(int)
    scored = _touch(found, region) & true.labelled[frames]
    found = found[scored]
    scores = result.objects["score"].to_numpy()[scored]
    in_region = _touch(true.boxes, region)
    boxes, vague = true.boxes[in_region], true.vague[in_region]
    ranking = rank(found, scores, boxes, vague, iou)
    if ranking.score().matched < ranking.true and has_own_masks(result, truth):
        lo, hi = np.split(boxes, 2, axis=1)
        is_asked = under_masks(result)(np.floor(lo).astype(int), np.ceil(hi).astype(int), result.layout.levels[0])
        ranking = rank(found, scores, boxes, vague | ~is_asked, iou)
    meaning = f"{true.meaning}, matched at IoU {iou:g}"
    return Comparison("boxes", meaning, ranking.score(), average_precision=ranking.average_precision)


def stack_of(result: Result) -> FrameStack:
    """A run's image as frames, with their files if each has its own."""
    image = result.layout
    shape = image.levels[0].shape
    location = Path(image.location)
    files = [file for file in frame_files(image.location) or [location] if location in (file, file.parent)]
    frames = shape[0] if len(shape) > 2 else 1
    return FrameStack(result.axes, shape, files if len(files) == frames else None, origin=image.origin)


def _require_same_depth(found: Array, true: Array, stack: FrameStack) -> None:
    """Refuse flat true boxes for deep found ones. A box has little in common with any one of its sections."""
    if "z" not in stack.axes or not len(true):
        return

    def most_planes(boxes: Array) -> float:
        lo, hi = np.split(boxes, 2, axis=1)
        return float((hi - lo)[:, stack.axes.index("z")].max(initial=0))

    if most_planes(true) <= 1 < most_planes(found):
        raise InputError(
            f"the true boxes each lie in one plane, but the run's objects span up to {most_planes(found):g} planes. "
            "Give a label image, or a table of boxes with z_min and z_max; or run with per_plane = true."
        )


def _corners(result: Result) -> Array:
    """The box of each of a run's objects, as rows of the lower and the upper corner, from 0."""
    rows = {name: result.objects[name].to_numpy() for name in position_columns(result.axes)}
    _, lo, hi = positions(rows, result.layout)
    return np.hstack([lo, hi]).astype(float)


def _touch(boxes: Array, region: Box) -> Array:
    lo, hi = np.split(boxes, 2, axis=1)
    return np.asarray(((lo < region.hi) & (hi > region.lo)).all(axis=1))


def _true_boxes(source: Any, stack: FrameStack, ndim: int, options: Mapping[str, Any] | None) -> TrueBoxes:
    """The boxes of a list, of another run, or of the cells in masks whose `ndim` last axes make a frame."""
    from scipy.ndimage import find_objects

    if isinstance(source, BoxList):
        return place_boxes(source, stack)
    if isinstance(source, Result):
        return TrueBoxes("another run", _corners(source), np.zeros(source.count, bool), np.ones(stack.shape[0], bool))
    labelled = np.zeros(stack.shape[0], bool)
    rows = []
    for frame, mask in instance_masks(source, stack, ndim, options):
        labelled[frame[:1]] = True  # A mask of the whole image has the empty index, which marks all.
        for slices in find_objects(mask):
            lo = [*frame, *(side.start for side in slices)]
            hi = [*(index + 1 for index in frame), *(side.stop for side in slices)]
            rows.append(lo + hi)
    boxes = np.array(rows, float).reshape(-1, 2 * len(stack.axes))
    return TrueBoxes("the boxes of instance masks", boxes, np.zeros(len(boxes), bool), labelled)
