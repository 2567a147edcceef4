"""A finished run against true boxes."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cascade_dask.analysis.evaluation.box_formats import Listed, read_listed
from cascade_dask.analysis.evaluation.box_labels import Stack, Truth, instance_masks, place
from cascade_dask.analysis.evaluation.frame_files import frame_files
from cascade_dask.analysis.evaluation.points import is_table
from cascade_dask.analysis.evaluation.scope import has_own_masks, under_masks
from cascade_dask.analysis.evaluation.scores import Score
from cascade_dask.detectors import KINDS
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box
from cascade_dask.image import Array
from cascade_dask.results.result import Result


def by_boxes(
    result: Result, truth: Any, region: Box, iou: float, options: Mapping[str, Any] | None
) -> tuple[str, Score, float | None] | None:
    """How the truth was read, the score and the average precision; or None if boxes do not apply.

    They apply to a run of boxes unless the truth is points. Components are scored by their bounding boxes against
    COCO or Pascal VOC, and against a table of boxes if an `iou` is given.
    """
    detector = result.summary["recipe"]["stage"][-1]["detector"]
    has_boxes = detector["kind"] in KINDS and KINDS[detector["kind"]].finds_boxes
    is_xml = str(truth).lower().endswith(".xml") if isinstance(truth, str | os.PathLike) else False
    listed = read_listed(truth) if has_boxes or iou or is_xml or not is_table(truth) else None
    if listed is None and (is_table(truth) or not has_boxes):
        return None
    from cascade_dask.analysis.evaluation.boxes import IOU, rank

    stack, iou = stack_of(result), iou or IOU
    ndim = min(2 if detector["kind"] == "ssd" else detector.get("ndim", 3), len(stack.axes) - ("t" in stack.axes))
    true = _truth(listed or truth, stack, ndim, options)
    found, scores = _corners(result), result.objects["score"].to_numpy()
    _require_same_depth(found, true, stack)
    chosen = _touch(found, region) & true.labelled[found[:, 0].astype(int)]
    near = _touch(true.boxes, region)
    ranking = rank(found[chosen], scores[chosen], true.boxes[near], true.vague[near], iou)
    if ranking.score().matched < ranking.true and has_own_masks(result, truth):
        lo, hi = np.split(true.boxes[near], 2, axis=1)
        wanted = under_masks(result)(np.floor(lo).astype(int), np.ceil(hi).astype(int), result.layout.levels[0])
        ranking = rank(found[chosen], scores[chosen], true.boxes[near], true.vague[near] | ~wanted, iou)
    return f"{true.meaning}, matched at IoU {iou:g}", ranking.score(), ranking.average_precision


def _require_same_depth(found: Array, true: Truth, stack: Stack) -> None:
    """A box through several planes has little in common with any one of its sections."""
    if "z" not in stack.axes or not len(true.boxes) or true.meaning == "another run":
        return
    found_depth, true_depth = (
        np.diff(boxes[:, stack.axes.index("z") :: len(stack.axes)]).max(initial=0) for boxes in (found, true.boxes)
    )
    if true_depth <= 1 < found_depth:
        raise InputError(
            f"the true boxes each lie in one plane, but the run's objects span up to {found_depth:g} planes. Give a "
            "label image, or a table of boxes with z_min and z_max; or run with per_plane = true."
        )


def stack_of(result: Result) -> Stack:
    image = result.summary["image"]
    shape, location = tuple(image["levels"][0]["shape"]), Path(image["location"])
    files = [file for file in frame_files(image["location"]) or [location] if location in (file, file.parent)]
    frames = shape[0] if len(shape) > 2 else 1
    return Stack(result.axes, shape, files if len(files) == frames else None, origin=tuple(image["origin"]))


def _corners(result: Result) -> Array:
    columns = [f"{axis}_{end}" for end in ("min", "max") for axis in result.axes]
    return np.asarray(result.objects[columns].to_numpy(float) - 2 * result.summary["image"]["origin"])


def _touch(boxes: Array, region: Box) -> Array:
    lo, hi = np.split(boxes, 2, axis=1)
    return np.asarray(((lo < region.hi) & (hi > region.lo)).all(axis=1))


def _truth(source: Any, stack: Stack, ndim: int, options: Mapping[str, Any] | None) -> Truth:
    from scipy.ndimage import find_objects

    if isinstance(source, Listed):
        return place(source, stack)
    labelled = np.ones(stack.shape[0], bool)
    if isinstance(source, Result):
        return Truth("another run", _corners(source), np.zeros(len(source.objects), bool), labelled)
    labelled[:], rows = ndim == len(stack.axes), []
    for at, mask in instance_masks(source, stack, ndim, options):
        labelled[at[:1]] = True
        after = [n + 1 for n in at]
        rows += [[*at, *(s.start for s in box), *after, *(s.stop for s in box)] for box in find_objects(mask)]
    boxes = np.array(rows, float).reshape(-1, 2 * len(stack.axes))
    return Truth("the boxes of instance masks", boxes, np.zeros(len(boxes), bool), labelled)
