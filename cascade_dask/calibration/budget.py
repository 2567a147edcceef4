"""What calibration may spend, and what gates would save. All costs are shares of the dense run's."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from cascade_dask.calibration.fit import SampledObjects
from cascade_dask.engine.calls import Cover
from cascade_dask.engine.layout import StagePlan
from cascade_dask.geometry import Ints
from cascade_dask.image import Array

AT_RISK = 0.08
"""What may be spent before any gate is known to pay, and is lost if none does."""
_SURE_WORK = 0.5
_SHARE_OF_SAVING = 0.5
"""A gate that leaves less than that work is sure to pay, and this share of the rest may go to improving it. Guesses."""
# A calibration that serves other images too may take a minute of one core, or what twenty such images would. Guesses.
_REUSED_NS = 60e9
_REUSED_IMAGES = 20
_DENSE_RUNS_TO_AFFORD_ALL = 4
TRIAL_VOXELS = 2**23
"""An image that is no larger is taken for a trial, and is calibrated with filters whatever that costs."""

_LOCAL_READ_NS = 2.0
_REMOTE_READ_NS = 20.0
_SHARED_SCATTER = 1.3
"""Calls of many small shapes take so many times their counted cost, beside large ones. Measured: 1.1 to 1.5."""
_CHEAP_SCATTER = 2.0
"""A cheap detector's block takes about so many times as long without its neighbours, whose chunks it must decode."""
_FOLLOWED_SHARE_OF_LONE = 0.7
"""A followed block costs about this share of a lone one, since some are reached together. A guess."""


@dataclass
class Budget:
    """The costs of a calibration of the last stage `last`. If it `is_reused`, its gates will serve other images.

    Attributes:
        spent: What a run that goes dense from here would have lost.
        best_work: The work that the best gate so far leaves, its own included.
        slowness: How many times its counted cost the last stage has been seen to take.
    """

    last: StagePlan
    is_reused: bool
    spent: float = 0.0
    best_work: float = 1.0
    slowness: float = 1.0
    cover: Cover = field(init=False)

    def __post_init__(self) -> None:
        self.cover = Cover(self.last)

    @property
    def is_trial(self) -> bool:
        return self.last.extent.size <= TRIAL_VOXELS

    @property
    def surveys_all(self) -> bool:
        """Whether the survey has no limit. A function with a stated block is taken for a costly model."""
        stage = self.last.stage
        return self.is_trial or (stage.detector.reach_varies and stage.block is not None)

    @property
    def dense_ns(self) -> float:
        computing = self.slowness * self.last.region_blocks.size * self.cover.dense_block_ns
        return computing + self.last.extent.size * self._read_ns(len(self.last.stage.channels))

    @property
    def left(self) -> float:
        allowed = AT_RISK + _SHARE_OF_SAVING * max(_SURE_WORK - self.best_work, 0)
        if self.is_reused:
            allowed = max(allowed, min(_REUSED_NS / self.dense_ns, _REUSED_IMAGES))
        return allowed - self.spent

    @property
    def charges_for_samples(self) -> bool:
        """Whether a block that runs early can be a loss. A dense run shares calls, or the decoding of chunks."""
        return (self.last.tiling.shares_calls or self.last.stage.detector.is_cheap) and not self.is_trial

    @property
    def affords_all(self) -> bool:
        """Whether to run the last stage everywhere. In a small image that costs little more than scattered calls."""
        return self.last.tiling.shares_calls and not self.is_trial and self.left >= _DENSE_RUNS_TO_AFFORD_ALL

    def revalue(self, slowness: float) -> None:
        """Take the last stage to cost `slowness` times what was counted. What was spent is then a smaller share."""
        self.spent /= slowness
        self.slowness = slowness

    def of_gate(self, level: int, voxel_ns: float, channels: int = 1) -> float:
        """The cost of a gate at `level` over the whole region. A computed level is read from the last stored one."""
        image = self.last.image

        def voxels(index: int) -> float:
            return (
                self.last.extent.size * math.prod(self.last.stage.level.factors) / math.prod(image.level(index).factors)
            )

        reading = self._read_ns(channels) * voxels(min(level, len(image) - 1))
        return (voxel_ns * voxels(level) + reading) / self.dense_ns

    def of_sample(self, blocks: Ints) -> float:
        """What running `blocks` early can lose."""
        if not self.charges_for_samples:
            return 0.0
        return self.slowness * self._scatter * self.cover.cost_ns(blocks) / self.dense_ns

    def of_flagged(self, blocks: Ints, flagged: Array, objects: SampledObjects) -> float:
        """The last stage's work behind a gate that flags some of the surveyed `blocks`, following included."""
        count = np.count_nonzero(flagged)
        followed = objects.share_run(flagged) * len(blocks) - count
        followed_ns = max(_FOLLOWED_SHARE_OF_LONE * self.cover.lone_block_ns, self.cover.dense_block_ns)
        total = self.cover.cost_ns(blocks[flagged]) + followed * followed_ns
        return min(self._scatter * float(total) / (len(blocks) * self.cover.dense_block_ns), 1.0)

    def of_objects(self, blocks: Ints, objects: SampledObjects) -> float:
        """The last stage's work behind a perfect gate."""
        held = np.unique(objects.blocks)
        if not len(held):
            return 0.0
        block_weights = np.zeros(len(blocks))
        np.maximum.at(block_weights, objects.blocks, objects.weights[objects.owners])
        total = self.cover.cost_ns(blocks[held]) * block_weights[held].mean()
        return min(self._scatter * float(total) / (len(blocks) * self.cover.dense_block_ns), 1.0)

    @property
    def _scatter(self) -> float:
        if not self.charges_for_samples:
            return 1.0
        return _SHARED_SCATTER if self.last.tiling.shares_calls else _CHEAP_SCATTER

    def _read_ns(self, channels: int) -> float:
        return channels * (_REMOTE_READ_NS if "://" in self.last.image.location else _LOCAL_READ_NS)
