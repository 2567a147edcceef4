"""The cost of chunks that are decoded once into scratch files, kept apart from the time of the blocks that use them."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from cascade_dask.engine.layout import StagePlan
from cascade_dask.geometry import Level, Shape, map_box
from cascade_dask.image import Image
from cascade_dask.image.formats.assemble import ArrangedSource
from cascade_dask.image.scratch.chunks import ScratchArray

T = TypeVar("T")


class _ScratchLevel(NamedTuple):
    array: ScratchArray
    channel_axis: int | None


class Decoding:
    """Accounts for the decoding in one forecast, stage by stage, on an image that `decoded_once` gave."""

    def __init__(self, image: Image) -> None:
        self._image = image
        self._in_scratch = {
            index: _ScratchLevel(source.array, source.channel_axis)
            for index, source in enumerate(image.sources)
            if isinstance(source, ArrangedSource) and isinstance(source.array, ScratchArray)
        }
        self._chunks_charged: dict[tuple[int, Shape], float] = {}

    def timed(self, action: Callable[[], T]) -> tuple[float, T]:
        """The seconds that `action` takes once its chunks are in scratch, and its result."""
        decoded_before = self._chunks_decoded()
        started = time.perf_counter()
        result = action()
        if self._chunks_decoded() > decoded_before:
            started = time.perf_counter()
            action()
        return time.perf_counter() - started, result

    def charge(self, stage_plan: StagePlan, blocks: float) -> float:
        """The seconds to decode the chunks under so many of a stage's blocks, less those charged to earlier stages."""
        stage = stage_plan.stage
        stored_index = min(stage.level_index, len(self._image) - 1)
        if stored_index not in self._in_scratch:
            return 0.0
        array, channel_axis = self._in_scratch[stored_index]
        if not array.chunks_decoded:
            return 0.0
        chunks = _chunks_under(stage_plan, blocks, self._image.levels[stored_index])
        earlier = self._chunks_charged.get((stored_index, stage.channels), 0.0)
        self._chunks_charged[stored_index, stage.channels] = max(chunks, earlier)
        channel_chunks = 1 if channel_axis is None else math.ceil(len(stage.channels) / array.chunks[channel_axis])
        return float(max(chunks - earlier, 0) * channel_chunks * array.decoding_seconds / array.chunks_decoded)

    def _chunks_decoded(self) -> int:
        return sum(level.array.chunks_decoded for level in self._in_scratch.values())


def _chunks_under(stage_plan: StagePlan, blocks: float, stored: Level) -> float:
    """At most how many chunks of one channel of a `stored` level lie under so many blocks, with their halos."""
    level = stage_plan.stage.level
    read_shape = (
        np.add(stage_plan.tiling.blocks.cell, np.multiply(stage_plan.window.halo, 2)) * level.factors / stored.factors
    )
    in_region = map_box(stage_plan.extent, level, stored).cells(stored.chunks)
    under_block = np.minimum(np.ceil(read_shape / stored.chunks), in_region.shape)
    return float(min(blocks * math.prod(under_block.tolist()), in_region.size))
