"""Checksums of the masks that are too large for a fingerprint. The workers take them, of the part that a run uses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.scorers import view_of
from cascade_dask.engine.shipping import on_workers
from cascade_dask.engine.stages import ResolvedStage
from cascade_dask.errors import InputError, in_stage
from cascade_dask.executor.base import Executor
from cascade_dask.geometry import Box, Level, map_box
from cascade_dask.image import Image
from cascade_dask.image.checksums import checksum
from cascade_dask.retry import retried

_TILE_VOXELS = 2**26
MAX_VOXELS = 10**13
"""The most voxels of a mask that a run may use. They are hours of reading for a cluster."""


class MaskRecord(TypedDict):
    """The checksum of a mask's voxels from `lo` up to `hi`."""

    lo: Sequence[int]
    hi: Sequence[int]
    checksum: int


class LargeMask(NamedTuple):
    """A mask's `image`, and the `level` of the scanned image that it would be."""

    stage: ResolvedStage
    image: Image
    level: Level

    def used_by(self, gate: StagePlan) -> Box:
        """The voxels under the blocks that the mask's own stage can run."""
        blocks = gate.region_blocks.scale(gate.tiling.blocks.cell).intersect(Box.of(gate.stage.level.shape))
        count = len(self.image.axes)
        box = Box(*(corner[-count:] for corner in map_box(blocks, gate.stage.level, self.level)))
        if box.size > MAX_VOXELS:
            raise InputError(
                f"stage {gate.stage.index}: the run would use {box.size:.1e} voxels of the mask, past the limit of "
                f"{MAX_VOXELS:.0e}. Give a coarser mask, or a region."
            )
        return box

    def record(self, executor: Executor, box: Box) -> MaskRecord:
        """Read the voxels in `box` on the workers."""
        tile = list(self.image.levels[0].chunks)
        while math.prod(tile) < _TILE_VOXELS and (short := [a for a, n in enumerate(tile) if n < box.hi[a]]):
            tile[min(short, key=tile.__getitem__)] *= 2
        with on_workers(executor, self.image):
            calls = [(self.image, part) for part in box.tiles(tuple(tile))]
            checksums = executor.map(checksum_part, calls, doing="reading the mask")
        return MaskRecord(lo=box.lo, hi=box.hi, checksum=checksum(np.array(checksums, np.uint64)))


def large_masks(stages: Sequence[ResolvedStage]) -> list[LargeMask]:
    """The masks among `stages` whose fingerprint leaves out their voxels."""
    masks = []
    for stage in stages:
        with in_stage(stage.index):
            found = stage.detector.large_mask(view_of(stage)) if stage.detector.is_mask else None
        if found is not None:
            masks.append(LargeMask(stage, *found))
    return masks


def checksum_part(mask: Image, box: Box) -> int:
    return checksum(
        retried(lambda: mask.read(0, box), lambda: f"{box.describe(mask.axes)} of the mask: reading failed")
    )
