"""What the user gives as true boxes, placed on the frames of an image."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cascade_dask.analysis.evaluation.box_formats import BoxList
from cascade_dask.analysis.evaluation.frame_files import find_frames, frame_files, pair_files
from cascade_dask.analysis.evaluation.label_image import LabelValues, open_labels, read_labels
from cascade_dask.errors import CascadeWarning, InputError
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array

MAX_MASK_VOXELS = 2**30
# Boxes that all end below this are taken for shares of the frame, as YOLO writes them.
_MOST_SHARE = 1.5
NO_BOXES = (
    "needs a header row that names the columns x0, y0, x1, y1 (or xmin, ymin, xmax, ymax; or x, y, width, height) "
    "and, for several frames, frame. Text must be UTF-8."
)


class FrameStack(NamedTuple):
    """An image as frames, which lie along the first of `axes` if that is t or z.

    `files` and their `shapes` are given if each frame has its own.
    """

    axes: tuple[str, ...]
    shape: Shape
    files: Sequence[Path] | None = None
    shapes: Sequence[Shape] | None = None
    origin: Shape | None = None


class TrueBoxes(NamedTuple):
    """True boxes inside a stack. Rows of `boxes` are the lower and the half-open upper corner on all its axes, from 0.

    `meaning` says how the labels were read. `labelled` says of each frame whether it was looked at.
    """

    meaning: str
    boxes: Array
    vague: Array
    labelled: Array


def place_boxes(listed: BoxList, stack: FrameStack) -> TrueBoxes:
    """The listed boxes, placed in `stack`.

    Boxes without area, and those of frames that are not at hand, are left out with a warning.
    """
    if "y" not in stack.axes:
        raise InputError("the labels are boxes in a plane, but the image has one axis. Give points or a label image.")
    lo, hi = _listed_corners(listed, stack)
    kept = np.ones(len(lo), bool)
    labelled = np.ones(stack.shape[0], bool)
    frame_axis = _frame_axis(listed, stack)
    if listed.frames is not None and frame_axis is not None:
        frames = _frames(listed, stack.files, stack.shape[frame_axis])
        places = np.array([frames.get(name, -1) for name in listed.frames], int)
        kept = places >= 0
        lo[:, frame_axis] = places
        hi[:, frame_axis] = places + 1
        if listed.labelled is not None and frame_axis == 0:
            labelled = np.isin(np.arange(stack.shape[0]), list(frames.values()))
    elif listed.frames is not None and len(_frame_names(listed)) > 1:
        # The image is one of the several that the list is about.
        frames = _frames(listed, stack.files, 1)
        kept = np.array([name in frames for name in listed.frames], bool)
    return _clipped(TrueBoxes(listed.meaning, np.hstack([lo, hi])[kept], listed.vague[kept], labelled), stack)


def _listed_corners(listed: BoxList, stack: FrameStack) -> tuple[Array, Array]:
    """The boxes' corners on the stack's axes. Along an axis that the list lacks they reach from 0 to 1."""
    listed_lo, listed_hi = np.split(listed.boxes, 2, axis=1)
    lo = np.zeros((len(listed.boxes), len(stack.axes)))
    hi = np.ones_like(lo)
    for column, name in enumerate(listed.axes):
        if name in stack.axes:
            axis = stack.axes.index(name)
        elif stack.axes[0] == "t" and not listed.frames:
            axis = 0  # The planes of a folder are frames, whether the table calls them z or not.
        else:
            continue
        start = stack.origin[axis] if stack.origin and listed.has_origin else 0
        lo[:, axis] = listed_lo[:, column] - start
        hi[:, axis] = listed_hi[:, column] - start
    return lo, hi


def _frame_axis(listed: BoxList, stack: FrameStack) -> int | None:
    """The axis on which the list has no column, so that its frames must place the boxes. A second one is refused."""
    if "z" in listed.axes and "z" not in stack.axes and not listed.frames:
        return None
    missing = [name for name, size in zip(stack.axes, stack.shape, strict=True) if size > 1 and name not in listed.axes]
    allowed = 0 if listed.frames is None else 1
    if len(missing) > allowed and len(listed.boxes):
        column = "frame" if missing[-1] == stack.axes[0] else missing[-1]
        raise InputError(f"the labels do not say where along {missing[-1]} each box lies. Add a column {column}.")
    return stack.axes.index(missing[0]) if missing else None


def _frame_names(listed: BoxList) -> list[str]:
    """The frames that the list is about, each once."""
    return list(dict.fromkeys(listed.labelled or listed.frames or ()))


def _frames(listed: BoxList, files: Sequence[Path] | None, count: int) -> dict[str, int]:
    """The index, among `count` frames, of each frame that the list names."""
    names = _frame_names(listed)
    frames = find_frames(names, files, count)
    lost = [name for name in names if name not in frames]
    if lost and not frames:
        remedy = f"such as {files[0]}" if files else "which are counted from 0 and have no names"
        raise InputError(f"the labels name frames such as {lost[0]!r}, but none is among those given, {remedy}")
    if lost:
        _warn(f"{len(lost)} labelled frame(s), such as {lost[0]!r}, are not among those given, and are left out.")
    return frames


def _clipped(truth: TrueBoxes, stack: FrameStack) -> TrueBoxes:
    """The boxes that have an area, cut to their frames. Boxes that look misread are refused."""
    lo, hi = np.split(truth.boxes, 2, axis=1)
    extent = np.broadcast_to(stack.shape, lo.shape).copy()
    if stack.shapes:
        extent[:, 1:] = np.array(stack.shapes)[np.clip(lo[:, 0].astype(int), 0, len(stack.shapes) - 1)]
    has_area = np.asarray((hi > lo).all(axis=1))
    empty = truth.boxes[~has_area]
    if len(empty) > max(len(lo) / 2, 2):
        raise InputError(
            f"{len(empty)} of the {len(lo)} boxes end before they begin, such as {_describe(empty[0], stack)}. "
            "If those columns are sizes, name them width and height."
        )
    if len(lo) and hi[:, -2:].max() <= _MOST_SHARE < extent[:, -2:].min():
        raise InputError("the boxes lie between 0 and 1, but must be in pixels. Multiply them by the frame's size.")
    outside = np.flatnonzero(has_area & ((hi <= 0) | (lo >= extent)).any(axis=1))
    if len(outside):
        first = outside[0]
        raise InputError(
            f"{len(outside)} of the {len(lo)} boxes lie outside the image, "
            f"{Box.of(extent[first]).describe(stack.axes)}; the first is {_describe(truth.boxes[first], stack)}. "
            "Boxes are in level-0 pixels, with x across and y down."
        )
    if len(empty):
        _warn(f"{len(empty)} box(es) have no area, such as {_describe(empty[0], stack)}, and are left out.")
    clipped = np.hstack([np.maximum(lo, 0), np.minimum(hi, extent)])
    return truth._replace(boxes=clipped[has_area], vague=truth.vague[has_area])


def _describe(box: Array, stack: FrameStack) -> str:
    lo, hi = np.split(box, 2)
    return ",".join(f"{axis}={start:g}:{stop:g}" for axis, start, stop in zip(stack.axes, lo, hi, strict=True))


def _warn(text: str) -> None:
    warnings.warn(text, CascadeWarning, stacklevel=3)


def instance_masks(
    source: Any, stack: FrameStack, ndim: int, storage_options: Mapping[str, Any] | None
) -> Iterator[tuple[Shape, Array]]:
    """Each labelled frame's index, and its labels on the `ndim` last axes, with cells numbered from 1 without gaps.

    A plain mask has a cell for each connected component.
    """
    from skimage.measure import label

    frame_axes = len(stack.axes) - ndim
    frame_shape = stack.shape[frame_axes:]
    if math.prod(frame_shape) > MAX_MASK_VOXELS:
        raise InputError(f"a mask of shape {frame_shape} is past the limit of {MAX_MASK_VOXELS:.1e} voxels")
    for index, location, labels in _read_masks(source, stack, frame_axes, storage_options):
        found = LabelValues()
        found.add(Box.of(labels.shape), labels)
        if found.may_be_classes:
            found.refuse_classes(label(labels != 0).max(), location)
        if found.is_mask:
            yield index, label(labels != 0)
        else:
            yield index, np.searchsorted(sorted(found.values), labels, "right")


def _read_masks(
    source: Any, stack: FrameStack, frame_axes: int, options: Mapping[str, Any] | None
) -> Iterator[tuple[Shape, str, Array]]:
    """Each labelled frame's index, the file that holds its labels, and those as they are stored."""
    if stack.files and frame_axes == 1 and (files := frame_files(source)):
        pairs = pair_files(stack.files, files)
        if unpaired := [file for frame, file in enumerate(stack.files) if frame not in pairs]:
            _warn(f"{len(unpaired)} frame(s), such as {unpaired[0]}, have no mask, and are left out.")
        for frame, file in sorted(pairs.items()):
            shape = stack.shapes[frame] if stack.shapes else stack.shape[1:]
            yield (frame,), str(file), read_labels(open_labels(file, stack.axes[1:], [shape], None), Box.of(shape))
        return
    labels = open_labels(source, stack.axes, [stack.shape], options)
    for index in np.ndindex(stack.shape[:frame_axes]):
        box = Box.of(stack.shape)
        for axis, position in enumerate(index):
            box = box.along(axis, position, position + 1)
        yield index, labels.location, read_labels(labels, box).reshape(stack.shape[frame_axes:])
