"""Overlap, suppression and scoring, against torchvision and pycocotools."""

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import box_iou, nms

from cascade_dask.analysis.evaluation.boxes import rank
from cascade_dask.geometry.overlap import overlapping, survivors


def scattered(rng, count, extent, ndim=2):
    lo = rng.uniform(-5, extent, (count, ndim))
    return np.c_[lo, lo + rng.lognormal(2.5, 0.7, (count, ndim))]


@pytest.mark.parametrize("count", [0, 1, 8, 9, 65, 700])
@pytest.mark.parametrize("least", [0, 0.3, 0.5])
def test_pairs_and_survivors_are_torchvisions(count, least):
    rng = np.random.default_rng(count)
    first, second, scores = scattered(rng, 300, 120), scattered(rng, count, 120), rng.random(count)
    wanted = box_iou(torch.tensor(first), torch.tensor(second)).numpy()
    found = np.zeros_like(wanted)
    rows, columns, overlap = overlapping(first, second, least)
    np.add.at(found, (rows, columns), overlap)
    np.testing.assert_allclose(found, np.where(wanted > least, wanted, 0))
    assert survivors(second, scores, least).tolist() == nms(torch.tensor(second), torch.tensor(scores), least).tolist()


@pytest.mark.parametrize("ndim", [1, 3, 4])
def test_pairs_in_other_dimensions(ndim):
    boxes = scattered(np.random.default_rng(ndim), 200, 40, ndim)
    lo, hi = boxes[:, :ndim], boxes[:, ndim:]
    shared = (np.minimum(hi[:, None], hi) - np.maximum(lo[:, None], lo)).clip(0).prod(2)
    volume = (hi - lo).prod(1)
    wanted = np.argwhere(shared / (volume[:, None] + volume - shared) > 0.1)
    assert sorted(zip(*overlapping(boxes, boxes, 0.1)[:2], strict=True)) == list(map(tuple, wanted))


def test_thirty_thousand_crowded_boxes_leave_one_for_each_cell():
    rng = np.random.default_rng(0)
    cells = np.indices((50, 60)).reshape(2, -1).T * 12.0
    lo = np.repeat(cells, 10, axis=0) + rng.uniform(-1, 1, (30_000, 2))
    scores = rng.random(30_000)
    kept = survivors(np.c_[lo, lo + 20], scores, 0.5)
    assert sorted(kept) == list(10 * np.arange(3000) + scores.reshape(-1, 10).argmax(1))


def coco(frames, boxes, **columns):
    sizes = boxes[:, 2:] - boxes[:, :2]
    annotations = [
        {"id": row + 1, "image_id": int(frames[row]), "category_id": 1, "area": sizes[row].prod(), "iscrowd": 0}
        | {"bbox": [*boxes[row, :2], *sizes[row]], **{key: values[row] for key, values in columns.items()}}
        for row in range(len(boxes))
    ]
    made = COCO()
    made.dataset = {"images": [{"id": n} for n in range(6)], "categories": [{"id": 1}], "annotations": annotations}
    made.createIndex()
    return made


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("iou", [0.5, 0.75])
def test_scores_are_those_of_pycocotools(seed, iou):
    rng = np.random.default_rng(seed)
    # Whole corners make overlaps that equal the limit, or each other.
    true, frames = np.round(scattered(rng, 200, 60)), np.sort(rng.integers(5, size=200))
    true[:, 2:] += 6
    source, crowd = np.sort(rng.integers(200, size=260)), rng.random(200) < 0.04 * (seed % 2)
    found, scores = true[source] + rng.integers(-2, 3, (260, 4)), rng.random(260).round(2)
    found_frames = np.where(np.arange(260) < 250, frames[source], 5)
    theirs = COCOeval(coco(frames, true, iscrowd=crowd), coco(found_frames, found, score=scores), "bbox")
    theirs.params.iouThrs, theirs.params.maxDets, theirs.params.areaRng = np.array([iou]), [1000], [[0, 1e10]]
    theirs.evaluate()
    theirs.accumulate()

    def stacked(frames, boxes):
        return np.c_[frames, boxes[:, :2], frames + 1, boxes[:, 2:]]

    ours = rank(stacked(found_frames, found), scores, stacked(frames, true), crowd, iou)
    assert 0.05 < ours.average_precision < 0.95
    assert ours.average_precision == pytest.approx(theirs.eval["precision"].mean(), abs=1e-9)
    assert ours.score().recall == pytest.approx(theirs.eval["recall"].item())
    assert ours.score().found == sum((~image["dtIgnore"].astype(bool)).sum() for image in theirs.evalImgs)


def test_nothing_found_and_nothing_true():
    box, none = np.array([[0.0, 0, 4, 4]]), np.empty((0, 4))
    missed = rank(none, np.empty(0), box, np.array([False]))
    assert (missed.average_precision, missed.score().recall, missed.score().precision) == (0, 0, None)
    invented = rank(box, np.ones(1), none, np.empty(0, bool))
    assert (invented.average_precision, invented.score().recall, invented.score().precision) == (None, None, 0)
