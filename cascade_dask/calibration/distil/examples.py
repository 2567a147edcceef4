"""Crops of a gate's level, marked with what the last stage found in them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cascade_dask.engine.journal import Journal
from cascade_dask.engine.layout import StagePlan
from cascade_dask.errors import RunError
from cascade_dask.geometry import Box, Ints, Shape, by_value, map_bounds
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.geometry.levels import holders
from cascade_dask.image import Array
from cascade_dask.retry import retried

UNKNOWN, BACKGROUND, OBJECT = range(3)
"""A voxel's mark. A cell of several voxels takes the highest."""


class Examples(NamedTuple):
    """Crops of one shape, each around a block that the last stage has run.

    Attributes:
        voxels: With shape (crops, channels, *axes).
        marks: With shape (crops, *axes).
        blocks: The block that each lies around.
        cores: For each, the lower and the upper corner of its block within it.
    """

    voxels: Array
    marks: Array
    blocks: Ints
    cores: Ints

    @classmethod
    def load(cls, journal: Journal, files: Sequence[str]) -> Examples:
        parts = []
        for name in files:
            with journal.folder.arrays(journal.path(name)) as saved:
                parts.append([saved[field] for field in cls._fields])
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def only(self, rows: Array) -> Examples:
        return Examples(*(column[rows] for column in self))


class Answers(NamedTuple):
    """What the last stage has done in one group: the blocks `examined`, those `with_objects`, and their `records`."""

    examined: BlockSet
    with_objects: BlockSet
    records: list[str]


def save_examples(
    last: StagePlan, journal: Journal, answers: Answers, blocks: Ints, level_index: int, crop: Shape, name: str
) -> None:
    """Write `read_examples` to the journal, since they are too large to pass through the scheduler."""
    examples = read_examples(last, journal, answers, blocks, level_index, crop)
    journal.folder.write_arrays(journal.path(name), examples._asdict())


def read_examples(
    last: StagePlan, journal: Journal, answers: Answers, blocks: Ints, level_index: int, crop: Shape
) -> Examples:
    """A crop of the last `len(crop)` axes of a level for each of `blocks`, which lie in one group."""
    level = last.image.level(level_index)
    grid = last.tiling.blocks
    found_lo, found_hi, found_in = _foreground(last, journal, answers, blocks)
    lo, hi = grid.bounds(blocks)
    centres = (lo + hi) // 2
    # A block can be larger than a crop, which is then placed on its foreground.
    full_crop = np.array((1,) * (len(level.shape) - len(crop)) + crop)
    core_lo, core_hi = map_bounds(lo, hi, last.stage.level, level)
    for block, rows in by_value(found_in):
        middle = rows[len(rows) // 2]
        is_longer = (blocks == block)[:, None] & (core_hi - core_lo > full_crop)
        centres = np.where(is_longer, (found_lo[middle] + found_hi[middle]) // 2, centres)
    corners = np.clip(holders(centres, last.stage.level, level) - full_crop // 2, 0, level.shape - full_crop)
    area = Box.between(corners.min(axis=0), corners.max(axis=0) + full_crop)

    marks = np.full(area.shape, UNKNOWN, np.uint8)
    _paint(marks, area, *map_bounds(*grid.bounds(answers.examined.ids()), last.stage.level, level), BACKGROUND)
    painted_lo, painted_hi = map_bounds(found_lo, found_hi, last.stage.level, level)
    # Foreground that is too small to count is neither wanted nor held against the gate.
    counts = answers.with_objects.holds(found_in)
    _paint(marks, area, painted_lo[~counts], painted_hi[~counts], UNKNOWN)
    _paint(marks, area, painted_lo[counts], painted_hi[counts], OBJECT)

    where = f"calibration, {area.describe(last.image.axes)} of level {level_index}"
    source = last.image.source(level_index)
    voxels = retried(lambda: source.read(area, last.stage.channels), lambda: f"{where}: reading failed")
    windows = [Box.between(corner, corner + full_crop).within(area) for corner in corners]
    crops = np.array([voxels[:, *window].reshape(-1, *crop) for window in windows])
    if not np.isfinite(crops).all():
        raise RunError(f"{where}: the image holds NaN or infinite values")
    cores = np.clip(np.stack([core_lo, core_hi], axis=1) - corners[:, None], 0, full_crop)[..., -len(crop) :]
    return Examples(crops, np.array([marks[window].reshape(crop) for window in windows]), blocks, cores)


def _foreground(last: StagePlan, journal: Journal, answers: Answers, blocks: Ints) -> tuple[Ints, Ints, Ints]:
    """The lower and upper corner and the block of each fragment in the group of `blocks`."""
    kind = last.stage.object_kind
    (group,), _ = last.tiling.split(blocks[:1])
    none = np.empty((0, len(last.stage.level.shape)), np.int64)
    parts = [(none, none, np.empty(0, np.int64))]
    for page in journal.read_fragments(kind.fragment_type, answers.records, *last.tiling.groups.bounds(group[None])):
        page = page.take(answers.examined.holds(last.blocks_of(page.start)))
        parts.append((*kind.bounds(page, last.tiling), last.blocks_of(page.start)))
    lo, hi, found_in = map(np.concatenate, zip(*parts, strict=True))
    order = np.lexsort(lo.T[::-1])  # The order of records depends on the tasks.
    return lo[order], hi[order], found_in[order]


def _paint(marks: Array, area: Box, lo: Ints, hi: Ints, mark: int) -> None:
    """Set the boxes from `lo` up to `hi` in `marks`, which holds `area`."""
    boxes = np.unique(np.clip(np.stack([lo, hi], axis=1), area.lo, area.hi) - area.lo, axis=0)
    for first, stop in boxes.tolist():
        marks[*map(slice, first, stop)] = mark
