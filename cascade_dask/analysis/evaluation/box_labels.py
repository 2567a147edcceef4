"""What the user gives as true boxes, placed on the frames of an image."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cascade_dask.analysis.evaluation.box_formats import Listed
from cascade_dask.analysis.evaluation.frame_files import find_frames, frame_files, pair_files
from cascade_dask.analysis.evaluation.label_image import Census, open_labels, read_labels
from cascade_dask.errors import CascadeWarning, InputError
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array

MAX_MASK_VOXELS = 2**30
NO_BOXES = (
    "needs a header row that names the columns x0, y0, x1, y1 (or xmin, ymin, xmax, ymax; or x, y, width, height) "
    "and, for several frames, frame. Text must be UTF-8."
)


class Stack(NamedTuple):
    """Frames along the first of `axes`, if it is t or z. `files` and their `shapes` are given if each has its own."""

    axes: tuple[str, ...]
    shape: Shape
    files: Sequence[Path] | None = None
    shapes: Sequence[Shape] | None = None
    origin: Shape | None = None


class Truth(NamedTuple):
    """Rows of `boxes` are the lower and half-open upper corner on all axes of a stack, inside it and counted from 0.

    `labelled` says of each place along the first axis whether it was looked at.
    """

    meaning: str
    boxes: Array
    vague: Array
    labelled: Array


def place(listed: Listed, stack: Stack) -> Truth:
    """Boxes without area, and those of frames that are not at hand, are left out with a warning."""
    ndim, count = len(stack.axes), len(listed.boxes)
    if "y" not in stack.axes:
        raise InputError("the labels are boxes in a plane, but the image has one axis. Give points or a label image.")
    lo, hi = np.zeros((count, ndim)), np.ones((count, ndim))
    for column, axis in enumerate(listed.axes):
        # The planes of a folder are frames, whether the table calls them z or not.
        at = stack.axes.index(axis) if axis in stack.axes else 0 if stack.axes[0] == "t" and not listed.frames else None
        if at is not None:
            start = stack.origin[at] if stack.origin and listed.has_origin else 0
            lo[:, at], hi[:, at] = (listed.boxes[:, column :: len(listed.axes)] - start).T
    unnamed = [axis for at, axis in enumerate(stack.axes) if stack.shape[at] > 1 and axis not in listed.axes]
    if "z" in listed.axes and "z" not in stack.axes and not listed.frames:
        unnamed = []
    if unnamed[listed.frames is not None :] and count:
        raise InputError(
            f"the labels do not say where along {unnamed[-1]} each box lies. "
            f"Add a column {'frame' if unnamed[-1] == stack.axes[0] else unnamed[-1]}."
        )
    kept, labelled = np.ones(count, bool), np.ones(stack.shape[0], bool)
    if listed.frames is not None and (unnamed or len(set(listed.labelled or listed.frames)) > 1):
        at = stack.axes.index(unnamed[0]) if unnamed else 0
        frames = _frames(listed, stack.files, stack.shape[at] if unnamed else 1)
        found = np.array([frames.get(name, -1) for name in listed.frames], int)
        kept = found >= 0
        if unnamed:
            lo[:, at], hi[:, at] = found, found + 1
            if listed.labelled is not None and at == 0:
                labelled = np.isin(np.arange(stack.shape[0]), list(frames.values()))
    return _inside(Truth(listed.meaning, np.c_[lo, hi][kept], listed.vague[kept], labelled), stack)


def _frames(listed: Listed, files: Sequence[Path] | None, count: int) -> dict[str, int]:
    names = list(dict.fromkeys(listed.labelled or listed.frames or ()))
    frames = find_frames(names, files, count)
    lost = [name for name in names if name not in frames]
    if lost and not frames:
        remedy = f"such as {files[0]}" if files else "which are counted from 0 and have no names"
        raise InputError(f"the labels name frames such as {lost[0]!r}, but none is among those given, {remedy}")
    if lost:
        _warn(f"{len(lost)} labelled frame(s), such as {lost[0]!r}, are not among those given, and are left out.")
    return frames


def _inside(truth: Truth, stack: Stack) -> Truth:
    lo, hi = np.split(truth.boxes, 2, axis=1)
    extent = np.broadcast_to(stack.shape, lo.shape).copy()
    if stack.shapes:
        extent[:, 1:] = np.array(stack.shapes)[np.clip(lo[:, 0].astype(int), 0, len(stack.shapes) - 1)]
    flat = np.asarray(~(hi > lo).all(axis=1))
    if flat.sum() > max(len(flat) / 2, 2):
        raise InputError(
            f"{flat.sum()} of the {len(flat)} boxes end before they begin, such as {_told(truth.boxes[flat][0], stack)}"
            ". If those columns are sizes, name them width and height."
        )
    if len(lo) and hi[:, -2:].max() <= 1.5 < extent[:, -2:].min():
        raise InputError("the boxes lie between 0 and 1, but must be in pixels. Multiply them by the frame's size.")
    if (outside := ~flat & ((hi <= 0) | (lo >= extent)).any(axis=1)).any():
        first = int(outside.argmax())
        raise InputError(
            f"{outside.sum()} of the {len(flat)} boxes lie outside the image, "
            f"{Box.of(extent[first]).describe(stack.axes)}; the first is {_told(truth.boxes[first], stack)}. "
            "Boxes are in level-0 pixels, with x across and y down."
        )
    if flat.any():
        _warn(f"{flat.sum()} box(es) have no area, such as {_told(truth.boxes[flat][0], stack)}, and are left out.")
    return truth._replace(boxes=np.c_[np.maximum(lo, 0), np.minimum(hi, extent)][~flat], vague=truth.vague[~flat])


def _told(box: Array, stack: Stack) -> str:
    return ",".join(f"{axis}={a:g}:{b:g}" for axis, a, b in zip(stack.axes, *np.split(box, 2), strict=True))


def _warn(text: str) -> None:
    warnings.warn(text, CascadeWarning, stacklevel=3)


def instance_masks(
    source: Any, stack: Stack, ndim: int, storage_options: Mapping[str, Any] | None
) -> Iterator[tuple[Shape, Array]]:
    """For each labelled frame, its place and its `ndim` last axes, with the cells numbered from 1 without gaps.

    A plain mask has a cell for each connected component.
    """
    from skimage.measure import label

    lead = len(stack.axes) - ndim
    if math.prod(stack.shape[lead:]) > MAX_MASK_VOXELS:
        raise InputError(f"a mask of shape {stack.shape[lead:]} is past the limit of {MAX_MASK_VOXELS:.1e} voxels")
    for at, name, values in _masks(source, stack, lead, storage_options):
        census = Census()
        census.add(Box.of(values.shape), values)
        if census.may_be_classes:
            census.refuse_classes(label(values != 0).max(), name)
        yield at, label(values != 0) if census.is_mask else np.searchsorted(sorted(census.values), values, "right")


def _masks(
    source: Any, stack: Stack, lead: int, options: Mapping[str, Any] | None
) -> Iterator[tuple[Shape, str, Array]]:
    if stack.files and lead == 1 and (files := frame_files(source)):
        pairs = pair_files(stack.files, files)
        if bare := [file for frame, file in enumerate(stack.files) if frame not in pairs]:
            _warn(f"{len(bare)} frame(s), such as {bare[0]}, have no mask, and are left out.")
        for frame, file in sorted(pairs.items()):
            shape = stack.shapes[frame] if stack.shapes else stack.shape[1:]
            yield (frame,), str(file), read_labels(open_labels(file, stack.axes[1:], [shape], None), Box.of(shape))
        return
    labels = open_labels(source, stack.axes, [stack.shape], options)
    for at in np.ndindex(stack.shape[:lead]):
        box = Box((*at, *[0] * (len(stack.axes) - lead)), (*(n + 1 for n in at), *stack.shape[lead:]))
        yield at, labels.location, read_labels(labels, box).reshape(stack.shape[lead:])
