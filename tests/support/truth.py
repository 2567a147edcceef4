"""The objects that a run should report, found without the engine, and how a result is held against them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from helpers import reference
from scipy import ndimage


class Object(NamedTuple):
    """`voxels` has an array of positions for each axis."""

    voxels: tuple
    score: float


@dataclass(frozen=True)
class Truth:
    """The objects of `image`, which has shape (channels, *axes). Boxes may overlap; components are in raster order."""

    image: np.ndarray
    objects: list
    are_boxes: bool = False

    @classmethod
    def of_labels(cls, image, labels, scores):
        places = ndimage.value_indices(labels, ignore_value=0).values()
        return cls(image, [Object(voxels, scores[voxels].mean()) for voxels in places])

    @classmethod
    def of_boxes(cls, image, rows, min_size):
        """From rows of the lower corner, the upper corner and the score."""
        shape, objects = image.shape[1:], []
        for *corners, score in rows:
            lo, hi = np.clip(np.floor(np.reshape(corners, (2, -1)) + 0.5), 0, shape).astype(int)
            inside = np.zeros(shape, bool)
            inside[*map(slice, lo, hi)] = True
            if inside.sum() >= min_size:
                objects.append(Object(np.nonzero(inside), score))
        return cls(image, objects, are_boxes=True)

    def __len__(self):
        return len(self.objects)

    def touching(self, where):
        """The objects with a voxel in the boolean array `where`."""
        return replace(self, objects=[item for item in self.objects if where[item.voxels].any()])

    def apart_from(self, where):
        return replace(self, objects=[item for item in self.objects if not where[item.voxels].any()])

    def labels(self):
        painted = np.zeros(self.image.shape[1:], int)
        for number, item in enumerate(self.objects, 1):
            painted[item.voxels] = number
        return painted

    def table(self, axes):
        """The columns of a result's table that follow from the voxels."""
        count = len(self.image)
        means = [f"mean_intensity_{index}" for index in range(count)] if count > 1 else ["mean_intensity"]
        columns = [*(f"{axis}{end}" for end in ("_min", "_max", "") for axis in axes), "voxels", "score", *means]
        rows = []
        for voxels, score in self.objects:
            position = [*np.min(voxels, axis=1), *np.max(voxels, axis=1) + 1, *np.mean(voxels, axis=1)]
            rows.append([*position, len(voxels[0]), score, *self.image[:, *voxels].mean(axis=1)])
        return pd.DataFrame(rows, columns=columns, dtype=float)


def label_apart(foreground, apart, min_size=0, connectivity=None):
    """scikit-image's labels in raster order, with no object joined across the first `apart` axes."""
    labels = np.zeros(foreground.shape, int)
    for index in np.ndindex(foreground.shape[:apart]):
        own = reference(foreground[index], 0, min_size, connectivity)
        labels[index] = np.where(own > 0, own + labels.max(), 0)
    return labels


def enlarged(array, factors, shape):
    """`array` with each element repeated by `factors`, cut to `shape`."""
    return array[np.ix_(*(np.arange(n) // factor for n, factor in zip(shape, factors, strict=True)))]


def examined(result, shape):
    """Whether the last stage ran on each voxel's block."""
    return enlarged(np.asarray(result.masks[-1]), result.summary["stages"][-1]["block"], shape)


def check_table(table, truth, axes):
    """`table` has a row for each of the true objects, and no other."""
    wanted = truth.table(axes)
    assert len(table) == len(wanted), f"{len(table)} objects for {len(wanted)}"
    corners = [f"{axis}_{end}" for end in ("min", "max") for axis in axes]
    found, wanted = (rows[wanted.columns].sort_values([*corners, "voxels"]) for rows in (table, wanted))
    for column in wanted.columns:
        if truth.are_boxes and column in axes:
            tolerance = {"atol": 0.5}  # A box's centre is that of its corners before they are rounded.
        else:
            tolerance = {"rtol": 1e-4 if column == "score" else 1e-9}  # Detectors score in float32.
        np.testing.assert_allclose(found[column].astype(float), wanted[column], err_msg=column, **tolerance)


def check_found(result, truth):
    """The result's count, table and labels are those of `truth`."""
    check_table(result.objects, truth, result.axes)
    assert result.count == len(truth)
    assert result.objects["id"].tolist() == list(range(1, len(truth) + 1))
    if truth.are_boxes:
        np.testing.assert_array_equal(np.asarray(result.labels) > 0, truth.labels() > 0)
    else:
        np.testing.assert_array_equal(result.labels, truth.labels())


def check_cascade(result, truth):
    """The result holds, whole, the true objects in the blocks that it examined. Gives the others."""
    seen = examined(result, truth.image.shape[1:])
    check_found(result, truth.touching(seen))
    assert np.asarray(result.masks[-1]).sum() == result.summary["stages"][-1]["blocks_run"]
    return truth.apart_from(seen)


def check_complete_audit(result, truth):
    """Found plus missed is `truth`, object for object, and the audit's recall is exact. Gives the missed objects."""
    missed = check_cascade(result, truth)
    check_table(result.missed, missed, result.axes)
    audit = result.summary["audit"]
    assert audit["blocks"] == audit["blocks_skipped"], audit
    assert audit["missed_objects"] == len(missed), audit
    recall = 1 - len(missed) / max(len(truth), 1)
    np.testing.assert_allclose([audit["recall"], audit["recall_low"], audit["recall_high"]], recall, atol=1e-9)
    return missed
