"""Scores the last stage's blocks as a gate would: each gets the highest score among the voxels that would flag it."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from cascade_dask.cascade import Stage
from cascade_dask.detectors.screen import FILTERS, Bank, halo_of, steps_of
from cascade_dask.engine.detect import detection_for
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.plan import Plan, make_plan
from cascade_dask.engine.pooling import Spans
from cascade_dask.engine.scorers import loaded_scorer, view_of
from cascade_dask.errors import RunError
from cascade_dask.executor.base import Executor, Task
from cascade_dask.geometry import Box, Grid, Ints, Level, Shape, map_box
from cascade_dask.image import Array
from cascade_dask.progress import Progress
from cascade_dask.retry import retried

# These two bound the driver's memory: at most 26 rows a channel of float32 scores, 109 MB for each level tried.
MAX_BLOCKS = 2**18
MAX_CHANNELS = 4
# A tile is one task. It has about so many of the last stage's voxels, and no more than so many blocks.
_TILE_VOXELS = 2**24
_TILE_BLOCKS = 2**13
# Limits on the side of a gate's block while it is surveyed.
_SHORTEST_GATE_SIDE = 16
_LONGEST_GATE_SIDE_3D = 128
_LONGEST_GATE_SIDE_2D = 1024


@dataclass(frozen=True)
class Survey:
    """The blocks of a plan's last stage that gates are compared on, and the means to score them.

    Attributes:
        tile_shape: The shape of a whole tile, in blocks.
        tiles: Boxes of block indices: all those of the region, or a random share of a huge one.
        blocks: The ids of the tiles' blocks, in the order of the columns of all scores.
    """

    executor: Executor
    progress: Progress
    plan: Plan
    tile_shape: Shape
    tiles: list[Box]
    blocks: Ints

    @classmethod
    def of(cls, executor: Executor, plan: Plan, progress: Progress) -> Survey:
        """Choose the tiles. Nothing is read yet."""
        region = plan.last.region_blocks
        tile_shape = _tile_shape(plan.last)
        grid = Grid(region.shape, tile_shape)
        count = min(grid.count, max(MAX_BLOCKS // math.prod(tile_shape), 1))
        chosen = np.sort(np.random.default_rng(plan.cascade.seed).choice(grid.count, count, replace=False))
        tiles = [Box.between(lo + region.lo, hi + region.lo) for lo, hi in zip(*grid.bounds(chosen), strict=True)]
        blocks = np.concatenate([_block_ids(tile, plan.last.tiling.blocks) for tile in tiles])
        return cls(executor, progress, plan, tile_shape, tiles, blocks)

    @property
    def share(self) -> float:
        """The share of the region's blocks that are surveyed."""
        return len(self.blocks) / self.plan.last.region_blocks.size

    def filter_scores(self, level: int, ndim: int) -> Array:
        """A row for each channel, filter and sign (the highest value, then minus the lowest), in that order."""
        return self._score_tiles(score_by_filters, (level, ndim), level, gpu=False)

    def gate_scores(self, gate: Stage, margins: Sequence[Shape]) -> Array:
        """A row for each margin."""
        stage_plan = self._plan_of(gate)
        return self._score_tiles(
            score_by_gate, (stage_plan, margins), stage_plan.stage.level_index, gate.detector.uses_gpu
        )

    def gate_seconds(self, gate: Stage) -> float:
        """The time that a gate takes on one worker, judged by one of its blocks."""
        return self.executor.call(time_stage, self._plan_of(gate), gpu=gate.detector.uses_gpu)

    def gate_block(self, level: int) -> Shape:
        """A block for a gate at `level` that covers about one tile, so that little is scored in vain."""
        last = self.plan.last
        tile_voxels = np.multiply(self.tile_shape, last.tiling.blocks.cell)
        sides = np.ceil(tile_voxels * last.stage.level.factors / last.image.level(level).factors)
        longest = _LONGEST_GATE_SIDE_3D if last.stage.raster.joined == 3 else _LONGEST_GATE_SIDE_2D
        block = np.clip(sides, _SHORTEST_GATE_SIDE, longest).astype(int)
        return tuple(block[-len(last.image.spatial_axes) :].tolist())

    def _plan_of(self, gate: Stage) -> StagePlan:
        """The plan of `gate`, alone before the last stage."""
        plan = self.plan
        cascade = dataclasses.replace(plan.cascade, stages=[gate, plan.cascade.stages[-1]], audit=0)
        return make_plan(cascade, plan.image, plan.region, self.executor, known={1: plan.probes[-1]}).stages[0]

    def _score_tiles(self, function: Callable[..., Array], args: tuple[object, ...], level: int, gpu: bool) -> Array:
        tasks = [Task(function, (self.plan.last, tile, *args)) for tile in self.tiles]
        waiting = iter(tasks)
        scores_by_task = {}
        self.progress.start(f"survey of level {level}", "tiles")
        for task, scores in self.executor.stream(lambda: next(waiting, None), gpu):
            scores_by_task[id(task)] = scores
            self.progress.update(len(scores_by_task), len(tasks))
        self.progress.finish(f"{len(self.blocks):,} blocks")
        return np.concatenate([scores_by_task[id(task)] for task in tasks], axis=1)


def _tile_shape(last: StagePlan) -> Shape:
    """The shape of a tile, in blocks: about a cube in voxels, found by doubling its shortest side."""
    region = last.region_blocks
    block = last.tiling.blocks.cell
    shape = [1] * len(block)

    def priority(axis: int) -> tuple[bool, int, int]:
        # Axes along which objects do not join, such as time, grow last. Of equal sides, the later axis grows first.
        is_separate = axis < len(shape) - last.stage.raster.joined
        return is_separate, shape[axis] * block[axis], -axis

    while math.prod(shape) < min(_TILE_BLOCKS, _TILE_VOXELS / math.prod(block), region.size):
        can_grow = [axis for axis, side in enumerate(shape) if side < region.shape[axis]]
        shape[min(can_grow, key=priority)] *= 2
    return tuple(shape)


def _block_ids(tile: Box, grid: Grid) -> Ints:
    return grid.ids(np.indices(tile.shape).reshape(len(tile.shape), -1).T + tile.lo)


def _spans(last: StagePlan, tile: Box, level: Level, margin: Shape) -> Spans:
    """The voxels of `level` that would flag each block of a tile."""
    grid = last.tiling.blocks
    under_tile = map_box(tile.scale(grid.cell).intersect(Box.of(grid.extent)), last.stage.level, level)
    return Spans.near(under_tile, level, margin, last.stage.level, grid).only(tile)


def _box_around(spans: Spans) -> Box:
    return Box.between((lo[0] for lo in spans.lo), (hi[-1] for hi in spans.hi))


def score_by_filters(last: StagePlan, tile: Box, level_index: int, ndim: int) -> Array:
    """The task of `Survey.filter_scores` for one tile."""
    image = last.image
    level = image.level(level_index)
    unfiltered_axes = (0,) * (len(image.axes) - ndim)
    view = dataclasses.replace(view_of(last.stage), level=level)
    steps = [unfiltered_axes + step for step in steps_of(view, ndim)]
    spans = _spans(last, tile, level, margin=(0,) * len(image.axes))
    box = _box_around(spans).grow(halo_of(steps)).intersect(Box.of(level.shape))
    where = f"calibration, {box.describe(image.axes)} of level {level_index}"
    channels = last.stage.channels[:MAX_CHANNELS]
    voxels = retried(lambda: image.source(level_index).read(box, channels), lambda: f"{where}: reading failed")
    rows = []
    for channel in voxels:
        bank = Bank(channel, steps)
        for name in FILTERS:
            values = bank.apply(name)
            rows += [spans.fold(values, box, np.maximum), -spans.fold(values, box, np.minimum)]
    if not np.isfinite(rows).all():
        raise RunError(f"{where}: the image holds NaN or infinite values")
    return np.array(rows)


def score_by_gate(last: StagePlan, tile: Box, gate: StagePlan, margins: Sequence[Shape]) -> Array:
    """The task of `Survey.gate_scores` for one tile."""
    spans_by_margin = [_spans(last, tile, gate.stage.level, margin) for margin in margins]
    box = max(map(_box_around, spans_by_margin), key=lambda box: box.size)
    scores = np.full(box.shape, -np.inf, np.float32)
    blocks = gate.tiling.blocks.touched(np.array([box.lo]), np.array([box.hi]))
    with loaded_scorer(gate.stage) as scorer:
        for core, values in detection_for(gate, scorer).scores([blocks]):
            part = core.intersect(box)
            scores[part.within(box)] = values.reshape(core.shape)[part.within(core)]
    return np.nan_to_num([spans.fold(scores, box, np.maximum) for spans in spans_by_margin])


def time_stage(gate: StagePlan) -> float:
    """The seconds that a whole stage takes on one worker, judged by a block in the middle."""
    grid = gate.tiling.blocks
    region = gate.region_blocks
    # Just before the middle, since the last block of an axis may be cut short.
    index = np.maximum(np.add(region.lo, region.hi) // 2 - 1, region.lo)
    block = grid.ids(index[None])
    with loaded_scorer(gate.stage) as scorer:
        if gate.stage.detector.uses_torch:
            detection_for(gate, scorer).fragments([block])  # A network's first call prepares its kernels.
        started = time.perf_counter()
        detection_for(gate, scorer).fragments([block])
        return (time.perf_counter() - started) * gate.extent.size / grid.box(block[0]).size
