"""What a stage notices on the way, besides its foreground."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.pooling import Spans
from cascade_dask.geometry import Box, Ints
from cascade_dask.image import Array

_NEAR_BLOCKS = 2**13
"""The most near misses that are kept. An audit samples fewer."""
_MAX_POOLED = 2**22
"""Near misses are not looked for in a gate's block that lies over more of the next stage's blocks than this."""
_SAMPLE_STRIDE = 7
"""A block's usual score is the median of every so many voxels. A prime does not line up with a periodic pattern."""
_NONE = np.empty(0, np.int64)


class Hints(NamedTuple):
    """What a gate's scores say of the next stage's blocks. It is the same however blocks were split among tasks.

    `near` are the blocks that came nearest to being flagged, the nearest first, with their `near_scores`. `sure` has
    a row of block, gate voxels and the gate voxels that it has in all, for each part of a block that lies wholly
    above `accept`.

    `faces` is of the stage's own blocks. It has a row of face and checksum for each face whose two blocks have not
    reported the same foreground on it. Their checksums have opposite signs, so those that agree cancel.
    """

    near: Ints = _NONE
    near_scores: Array = np.empty(0)
    sure: Ints = np.empty((0, 3), np.int64)
    faces: Ints = np.empty((0, 2), np.int64)

    @classmethod
    def join(cls, parts: list[Hints]) -> Hints:
        near, scores, sure, faces = map(np.concatenate, zip(cls(), *parts, strict=True))
        order = np.lexsort((shuffled(near), -scores))
        _, first_of_each = np.unique(near[order], return_index=True)
        best = order[np.sort(first_of_each)][:_NEAR_BLOCKS]
        return cls(near[best], scores[best], sure, _uncancelled(faces))

    @classmethod
    def of_scores(cls, stage_plan: StagePlan, scores: Array, box: Box, peak: float) -> Hints | None:
        """What the last gate's `scores`, which hold `box` and rise to `peak`, say of the next stage's blocks."""
        gate, after = stage_plan.stage, stage_plan.watched_stage
        assert after is not None
        # Near means past half-way from the block's usual score to the threshold.
        usual = scores[(slice(None, None, _SAMPLE_STRIDE),) * scores.ndim].astype(np.float64)
        floor = (min(float(np.median(usual)), gate.threshold) + gate.threshold) / 2
        is_sure = gate.accept is not None and peak > gate.accept
        if peak <= floor and not is_sure:
            return None
        grid = after.tiling.blocks
        scores = scores.reshape(box.shape)
        spans = Spans.near(box, gate.level, gate.margin, after.stage.level, grid)
        hints = cls()
        if math.prod(map(len, spans.blocks)) <= _MAX_POOLED:
            highest = spans.fold(scores, box, np.maximum).astype(np.float64)
            near = (highest > floor) & (highest <= gate.threshold)
            hints = cls(near=spans.ids(grid)[near], near_scores=highest[near])
        if is_sure:
            rows = np.stack([spans.ids(grid), spans.clipped(box).voxels(), spans.voxels()], axis=1)
            hints = hints._replace(sure=rows[spans.fold(scores, box, np.minimum) > gate.accept])
        return hints

    def accepted(self) -> Ints:
        """The blocks that lie wholly above `accept`, in all their parts."""
        part_blocks, part_voxels, block_voxels = self.sure.T
        blocks, first, member = np.unique(part_blocks, return_index=True, return_inverse=True)
        return np.asarray(blocks[np.bincount(member, part_voxels) == block_voxels[first]])


def _uncancelled(faces: Ints) -> Ints:
    """A row for each face whose checksums do not add up to 0."""
    ids, checksums = faces.T
    ids, member = np.unique(ids, return_inverse=True)
    totals = np.zeros(len(ids), np.int64)
    np.add.at(totals, member, checksums)
    return np.asarray(np.stack([ids, totals], axis=1)[totals != 0])


def shuffled(ids: Ints) -> Array:
    """Sort keys that put ids in a fixed order which looks random."""
    # Fibonacci hashing: the factor is 2**64 divided by the golden ratio.
    return ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
