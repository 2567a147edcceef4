"""For each fine block of a sample of the image: the score by which each possible gate would flag it."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cascade_dask.detectors.screen import FILTERS, Bank, halo_of, steps_of
from cascade_dask.engine.detect import detection_for
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.pooling import Spans
from cascade_dask.engine.scorers import loaded_scorer, view_of
from cascade_dask.errors import RunError
from cascade_dask.executor.base import Executor, Task
from cascade_dask.geometry import Box, Grid, Ints, Level, Shape, map_box
from cascade_dask.image import Array
from cascade_dask.progress import Progress
from cascade_dask.retry import retried

MAX_BLOCKS = 2**18
MAX_CHANNELS = 4
_TILE_VOXELS = 2**24
_TILE_BLOCKS = 2**13


class Survey:
    """Tiles of fine blocks: all those of the region, or a random share of a huge one."""

    def __init__(self, executor: Executor, fine: StagePlan, seed: int, progress: Progress) -> None:
        self.executor, self.fine, self.progress = executor, fine, progress
        grid, home = fine.tiling.blocks, fine.region_blocks
        tile = [1] * len(home.shape)
        while math.prod(tile) < min(_TILE_BLOCKS, _TILE_VOXELS / math.prod(grid.cell), home.size):
            short = [axis for axis, n in enumerate(tile) if n < home.shape[axis]]
            tile[min(short, key=lambda a: (a < len(tile) - fine.stage.raster.joined, tile[a] * grid.cell[a], -a))] *= 2
        self.tile = tuple(tile)
        tiles = Grid(home.shape, self.tile)
        wanted = min(tiles.count, max(MAX_BLOCKS // math.prod(tile), 1))
        chosen = np.sort(np.random.default_rng(seed).choice(tiles.count, wanted, replace=False))
        self.tiles = [Box.between(lo + home.lo, hi + home.lo) for lo, hi in zip(*tiles.bounds(chosen), strict=True)]
        self.blocks: Ints = np.concatenate([_ids(tile, grid) for tile in self.tiles])

    def filters(self, level: int, ndim: int) -> Array:
        """A row for each channel, filter, and sign (highest, then minus the lowest), in that order."""
        return self._gather(bank_scores, (level, ndim), f"survey of level {level}", False)

    def gate(self, plan: StagePlan, margins: Sequence[Shape]) -> Array:
        """A row for each margin, for a gate of the executor's cascade."""
        gpu = plan.stage.detector.uses_gpu
        return self._gather(gate_scores, (plan, margins), f"survey of level {plan.stage.level_index}", gpu)

    def seconds_of(self, plan: StagePlan) -> float:
        """A gate's time for each fine block, from one of its own blocks."""
        gpu = plan.stage.detector.uses_gpu
        return self.executor.call(gate_seconds, plan, gpu=gpu) / self.fine.region_blocks.size

    def gate_block(self, level: Level) -> Shape:
        """A block of a gate that covers about one tile, so that little is scored in vain."""
        voxels = np.multiply(self.tile, self.fine.tiling.blocks.cell) * self.fine.stage.level.factors / level.factors
        return tuple(
            np.clip(np.ceil(voxels), 16, 128 if self.fine.stage.raster.joined == 3 else 1024).astype(int).tolist()
        )

    def _gather(self, function: Callable[..., Array], args: tuple[Any, ...], title: str, gpu: bool) -> Array:
        tasks = [Task(function, (self.fine, tile, *args)) for tile in self.tiles]
        waiting, parts = iter(tasks), {}
        self.progress.start(title, "tiles")
        for task, scores in self.executor.stream(lambda: next(waiting, None), gpu):
            parts[id(task)] = scores
            self.progress.update(len(parts), len(tasks))
        self.progress.finish(f"{len(self.blocks):,} blocks")
        return np.concatenate([parts[id(task)] for task in tasks], axis=1)


def _ids(tile: Box, grid: Grid) -> Ints:
    return grid.ids(np.indices(tile.shape).reshape(len(tile.shape), -1).T + tile.lo)


def _spans(fine: StagePlan, tile: Box, level: Level, margin: Shape) -> tuple[Spans, Box]:
    """The voxels of `level` that would flag each block of a tile, and the box that holds them all."""
    grid = fine.tiling.blocks
    under = map_box(tile.scale(grid.cell).intersect(Box.of(grid.extent)), fine.stage.level, level)
    spans = Spans.near(under, level, margin, fine.stage.level, grid).only(tile)
    return spans, Box.between((lo[0] for lo in spans.lo), (hi[-1] for hi in spans.hi))


def bank_scores(fine: StagePlan, tile: Box, index: int, ndim: int) -> Array:
    image, level = fine.image, fine.image.level(index)
    lead = (0,) * (len(image.axes) - ndim)
    steps = [lead + step for step in steps_of(dataclasses.replace(view_of(fine.stage), level=level), ndim)]
    spans, box = _spans(fine, tile, level, (0,) * len(image.axes))
    box = box.grow(halo_of(steps)).intersect(Box.of(level.shape))
    where = f"calibration, {box.describe(image.axes)} of level {index}"
    channels = fine.stage.channels[:MAX_CHANNELS]
    voxels = retried(lambda: image.source(index).read(box, channels), lambda: f"{where}: reading failed")
    rows = []
    for channel in voxels:
        bank = Bank(channel, steps)
        for values in map(bank.apply, FILTERS):
            rows += [spans.fold(values, box, np.maximum), -spans.fold(values, box, np.minimum)]
    if not np.isfinite(rows).all():
        raise RunError(f"{where}: the image holds NaN or infinite values")
    return np.array(rows)


def gate_scores(fine: StagePlan, tile: Box, gate: StagePlan, margins: Sequence[Shape]) -> Array:
    spans = [_spans(fine, tile, gate.stage.level, margin) for margin in margins]
    box = max((box for _, box in spans), key=lambda box: box.size)
    scores = np.full(box.shape, -np.inf, np.float32)
    with loaded_scorer(gate.stage) as scorer:
        blocks = gate.tiling.blocks.touched(np.array([box.lo]), np.array([box.hi]))
        for core, values in detection_for(gate, scorer).scores([blocks]):
            part = core.intersect(box)
            scores[part.within(box)] = values.reshape(core.shape)[part.within(core)]
    return np.nan_to_num([item.fold(scores, box, np.maximum) for item, _ in spans])


def gate_seconds(gate: StagePlan) -> float:
    """The time of the whole stage on one worker."""
    grid = gate.tiling.blocks
    middle = grid.ids(
        np.add(gate.region_blocks.lo, gate.region_blocks.hi)[None] // 2 - (np.array(gate.region_blocks.shape) > 1)
    )
    with loaded_scorer(gate.stage) as scorer:
        started = time.perf_counter()
        detection_for(gate, scorer).runs([middle])
        return (time.perf_counter() - started) * gate.extent.size / grid.box(middle[0]).size
