"""Matching boxes to default boxes, the loss, and the scales that suit a set of boxes."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_iou

from cascade_dask.detectors.ssd.default_boxes import FRAME, corners, encode, shapes
from cascade_dask.detectors.ssd.network import OBJECTNESS, OFFSETS
from cascade_dask.image import Array

MATCH_IOU = 0.45
"""A default box that overlaps a cell's box by more than this learns that cell."""
NEGATIVES_PER_POSITIVE = 3
IGNORED, BACKGROUND, CELL = -1, 0, 1

_VAGUE_IOU = 0.3
"""A default box that overlaps a vague box by more than this is not taught as background."""
_LEAST_NEGATIVES = 16
_MOST_FITTED = 2000
"""The most cells that the scales are fitted to."""


def match(boxes: Tensor, vague: Tensor, defaults: Tensor) -> tuple[Tensor, Tensor]:
    """Each default box's label, and its offsets to the box that it overlaps most.

    A box that no default box fits still takes its nearest, or very long and very small cells would never be taught.
    """
    placed = corners(defaults)
    labels = torch.full((len(defaults),), BACKGROUND)
    offsets = torch.zeros_like(defaults)
    if len(vague):
        labels[box_iou(vague, placed).amax(0) > _VAGUE_IOU] = IGNORED
    if len(boxes):
        overlap = box_iou(boxes, placed)
        overlap[torch.arange(len(boxes)), overlap.argmax(1)] += 1
        best, box = overlap.max(0)
        matched = best > MATCH_IOU
        labels[matched] = CELL
        offsets[matched] = encode(boxes[box[matched]], defaults[matched])
    return labels, offsets


def loss(output: Tensor, labels: Tensor, offsets: Tensor) -> Tensor:
    """Smooth L1 and binary cross-entropy, over the matches and the hardest of the rest, for each match.

    The hardest are mined across the batch, so that an empty crop teaches too.
    """
    cell = labels == CELL
    count = int(cell.sum())
    logits = output[..., OBJECTNESS]
    background = logits[labels == BACKGROUND]
    hardest = background.topk(min(max(NEGATIVES_PER_POSITIVE * count, _LEAST_NEGATIVES), len(background))).values
    objectness = functional.softplus(-logits[cell]).sum() + functional.softplus(hardest).sum()
    location = functional.smooth_l1_loss(output[..., OFFSETS][cell], offsets[cell], reduction="sum")
    total: Tensor = (objectness + location) / max(count, 1)
    return total


def coverage(scales: Sequence[float], sizes: Array) -> Array:
    """For rows of height and width, the overlap with the best default box, were the two centred on each other."""
    sides = torch.cat(shapes(scales)).numpy()
    shared = np.minimum(sizes[:, None], sides).prod(2)
    return np.asarray((shared / (sizes.prod(1)[:, None] + sides.prod(1) - shared)).max(1))


def fitted_scales(sizes: Array) -> tuple[float, ...]:
    """The three scales whose default boxes best cover boxes of these heights and widths.

    The mean is geometric, so that the odd shapes count.
    """
    sizes = sizes[:: math.ceil(len(sizes) / _MOST_FITTED)]
    typical = float(np.median(np.sqrt(sizes.prod(1)))) / FRAME
    steps = np.geomspace(1.25, 3.5, 8)
    trials = itertools.product(typical * np.geomspace(0.3, 1.1, 10), steps, steps)
    scales = [tuple(float(f"{scale:.3g}") for scale in np.cumprod(trial)) for trial in trials]
    return max(scales, key=lambda trial: np.log(coverage(trial, sizes)).mean())
