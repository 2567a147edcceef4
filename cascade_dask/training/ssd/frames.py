"""The frames that an SSD learns from, with their cells."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cascade_dask.analysis.evaluation.box_formats import read_boxes
from cascade_dask.analysis.evaluation.box_labels import NO_BOXES, FrameStack, instance_masks, place_boxes
from cascade_dask.analysis.evaluation.frame_files import frame_files
from cascade_dask.analysis.evaluation.points import is_table
from cascade_dask.detectors.base import View
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box, Shape, by_value
from cascade_dask.image import Array, Image
from cascade_dask.image.opening import open_image, open_marked

MAX_VALUES = 2**30
"""Pixels times channels of all the frames, which are kept in memory."""
LEAST_SEEN = 0.4
"""A cell that shows less than this share of itself is vague."""

_GRID = 11
"""Each cell is this many points, squared."""
_DIRECTIONS = 48
"""Of an outlined cell's points, this many lie on its convex hull."""


@dataclass(frozen=True)
class Frame:
    """One plane, with `pixels` of shape (channels, y, x), and its cells.

    `points` has shape (cells, points, 2): a sample of each cell, which spans its box. They follow the cell's shape
    if `outlined`. `vague` cells are neither taught nor scored.
    """

    name: str
    pixels: Array
    points: Array
    vague: Array
    outlined: bool

    @property
    def boxes(self) -> Array:
        """Rows of y0, x0, y1, x1."""
        return np.concatenate([self.points.min(1), self.points.max(1)], 1, dtype=np.float64)

    def part(self, box: Box) -> Frame:
        """The frame cut to `box`. Cells that lie mostly outside it become vague."""
        if box.shape == self.pixels.shape[1:]:
            return self
        seen = ((self.points >= box.lo) & (self.points <= box.hi)).all(2).mean(1)
        points = np.clip(self.points[seen > 0] - box.lo, 0, box.shape)
        vague = (self.vague | (seen < LEAST_SEEN))[seen > 0] | (np.ptp(points, axis=1) == 0).any(1)
        return Frame(f"{self.name} {box.describe('yx')}", self.pixels[:, *box.slices], points, vague, self.outlined)


@dataclass(frozen=True)
class Frames:
    """The frames of a training. `view` is that of the first, and `meaning` says how the labels were read."""

    frames: list[Frame]
    view: View
    level: int
    meaning: str


def cell_sizes(frames: list[Frame], shrink: int = 1) -> Array:
    """The height and width of each cell that is not vague, in frames reduced by `shrink`."""
    lo, hi = np.split(np.concatenate([frame.boxes[~frame.vague] for frame in frames]) / shrink, 2, axis=1)
    return np.asarray(hi - lo)


def read_frames(images: Any, labels: Any, level: int, channel: Any, options: Mapping[str, Any]) -> Frames:
    """The labelled frames at `level`.

    `images` is a list, folder or pattern of files with a plane each, or an image whose planes are the frames.
    """
    listed = read_boxes(labels)
    if listed is None and is_table(labels):
        raise InputError(f"{labels if not hasattr(labels, 'columns') else 'the table'} {NO_BOXES}")
    files = frame_files(images)
    if files and listed is None:
        masks = set(frame_files(labels) or ())
        if unmasked := [file for file in files if file not in masks]:
            files = unmasked
    # Each file is one frame, whatever its folder's axes are called.
    own = dict(options)
    if options.get("axes"):
        own["axes"] = "".join(options["axes"]).lstrip("tz")
    opened = _planes(files, own) if files else [open_image(images, **options)]
    first = opened[0]
    if files:
        shapes = [image.levels[0].shape for image in opened]
        stack = FrameStack(("t", "y", "x"), (len(files), *map(int, np.max(shapes, 0))), files, shapes)
    else:
        stack = FrameStack(first.axes, first.levels[0].shape, origin=first.origin)
    if stack.axes[-2:] != ("y", "x") or first.level(level).shape[:-2] != first.levels[0].shape[:-2]:
        raise InputError(
            f"an SSD takes whole planes, but level {level} of {first.location} has axes {', '.join(first.axes)} and "
            f"shape {first.level(level).shape}. Use level 0, or name the axes (--axes tyx)."
        )
    cells: Iterator[tuple[Shape, Array, Array]]
    if listed is None:
        meaning = "instance masks"
        masks_at = instance_masks(labels, stack, 2, options.get("storage_options"))
        cells = _by_mask(masks_at)
    else:
        truth = place_boxes(listed, stack)
        meaning = truth.meaning
        cells = _by_plane(truth.boxes, truth.vague, truth.labelled, stack.shape[:-2])
    channels = first.channel_indices(channel)
    frames = []
    room = MAX_VALUES
    for at, points, vague in cells:
        image = opened[at[0]] if files else first
        seen = image.level(level)
        plane = () if files else at
        room -= len(channels) * math.prod(seen.shape[-2:])
        if room < 0:
            raise InputError(
                f"the labelled frames hold over {MAX_VALUES:.1e} values, past the limit. Use fewer or a coarser level."
            )
        box = Box((*plane, 0, 0), (*(n + 1 for n in plane), *seen.shape[-2:]))
        name = str(files[at[0]]) if files else ",".join(f"{a}={n}" for a, n in zip(stack.axes, at, strict=False))
        pixels = image.source(level).read(box, channels).reshape(-1, *seen.shape[-2:])
        if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
            raise InputError(f"the frame {name} holds NaN or infinity. Replace them.")
        frames.append(Frame(name, pixels, (points - seen.offset[-2:]) / seen.factors[-2:], vague, listed is None))
    return Frames(frames, View(first, first.level(level), channels, open_marked), level, meaning)


def _planes(files: Sequence[Any], options: Mapping[str, Any]) -> list[Image]:
    """The files, opened. Each must be one plane, with the channels and the type of the first."""
    opened: list[Image] = []
    for file in files:
        image = open_image(file, **options)
        first = opened[0] if opened else image
        if image.axes != ("y", "x"):
            raise InputError(f"{file} has axes {', '.join(image.axes)}, but must be one plane. Give a stack alone.")
        if (image.channels, image.dtype) != (first.channels, first.dtype):
            raise InputError(
                f"{file} has {image.channels} channel(s) of {image.dtype}, but {files[0]} has {first.channels} of "
                f'{first.dtype}. Pick frames that are alike with a pattern in quotes, as in "frames/*/raw.png".'
            )
        opened.append(image)
    return opened


def _by_mask(masks: Iterable[tuple[Shape, Array]]) -> Iterator[tuple[Shape, Array, Array]]:
    """Each mask's place, its cells' points, and which of those are vague: none."""
    for at, mask in masks:
        points = _mask_points(mask)
        yield at, points, np.zeros(len(points), bool)


def _by_plane(boxes: Array, vague: Array, labelled: Array, lead: Shape) -> Iterator[tuple[Shape, Array, Array]]:
    """Each labelled plane's place along the `lead` axes, its boxes' points, and which of those are vague."""
    lo, hi = np.split(boxes, 2, axis=1)
    steps = np.indices((_GRID, _GRID)).reshape(2, -1).T / (_GRID - 1)
    spans = [Box.between(np.floor(a[:-2]), np.ceil(b[:-2])) for a, b in zip(lo, hi, strict=True)]
    pairs = [(row, np.ravel_multi_index(at, lead) if lead else 0) for row, s in enumerate(spans) for at in s.points()]
    rows, planes = np.array(pairs, np.int64).reshape(-1, 2).T
    members = dict(by_value(planes))
    for plane, at in enumerate(np.ndindex(lead)):
        if not at or labelled[at[0]]:
            own = rows[members.get(plane, rows[:0])]
            yield at, lo[own, None, -2:] + steps * (hi - lo)[own, None, -2:], vague[own]


def _mask_points(mask: Array) -> Array:
    """For each cell, its outermost corners in many directions, and a regular sample of its pixels."""
    from skimage.measure import regionprops

    angles = np.linspace(0, 2 * np.pi, _DIRECTIONS, endpoint=False)
    directions = np.round([np.sin(angles), np.cos(angles)], 9)
    cells = []
    for region in regionprops(mask):
        centres = region.coords + 0.5
        outermost = centres[(centres @ directions).argmax(0)] + np.sign(directions.T) / 2
        cells.append([*outermost, *centres[np.linspace(0, len(centres) - 1, _GRID**2 - _DIRECTIONS).astype(int)]])
    return np.reshape(cells, (-1, _GRID**2, 2))


def held_out(frames: list[Frame], share: float, side: int) -> tuple[list[Frame], list[Frame]]:
    """The frames to train on, and those to validate on, which are spread evenly. None is over `side` pixels long.

    A lone frame is cut in two.
    """
    parts = [frame.part(box) for frame in frames for box in Box.of(frame.pixels.shape[1:]).tiles((side, side))]
    filled = [index for index, part in enumerate(parts) if not part.vague.all()]
    if not share or not filled:
        return parts, []
    if len(filled) == 1:
        lone = parts[filled[0]]
        whole = Box.of(lone.pixels.shape[1:])
        _, _, bottoms, _ = lone.boxes.T
        cut = math.ceil(np.quantile(bottoms, 1 - share))
        if cut >= whole.hi[0]:
            return parts, []
        parts[filled[0]] = lone.part(whole.along(0, 0, cut))
        return parts, [lone.part(whole.along(0, cut, whole.hi[0]))]
    chosen: set[int] = set()
    for group, least in ((filled, 1), (sorted(set(range(len(parts))) - set(filled)), 0)):
        count = min(max(round(share * len(group)), least), len(group) - least)
        chosen |= {group[int((rank + 0.5) * len(group) / count)] for rank in range(count)}
    return [part for index, part in enumerate(parts) if index not in chosen], [parts[index] for index in sorted(chosen)]
