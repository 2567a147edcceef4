"""Forecasts the cost of chunks that are decoded once into scratch, where one block pays for many."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from cascade_dask.engine.layout import StagePlan
from cascade_dask.geometry import map_box
from cascade_dask.image import Image
from cascade_dask.image.formats.assemble import Arranged
from cascade_dask.image.scratch.chunks import Shared

T = TypeVar("T")


class Decoding:
    """Times the stages of one forecast, in their order, on an image that `decoded_once` gave."""

    def __init__(self, image: Image) -> None:
        self.image = image
        self._shared = {
            index: (source.array, source.channel_axis)
            for index, source in enumerate(image.sources)
            if isinstance(source, Arranged) and isinstance(source.array, Shared)
        }
        self._charged: dict[tuple[int, tuple[int, ...]], float] = {}

    def timed(self, action: Callable[[], T]) -> tuple[float, T]:
        """The seconds that `action` takes once its chunks are in scratch, and its result."""
        before = self._chunks_decoded()
        started = time.perf_counter()
        result = action()
        if self._chunks_decoded() > before:
            started = time.perf_counter()
            action()
        return time.perf_counter() - started, result

    def charge(self, plan: StagePlan, blocks: float) -> float:
        """The seconds to decode the chunks under so many of a stage's blocks, less those charged to earlier stages."""
        bound = plan.stage
        index = min(bound.level_index, len(self.image) - 1)
        array, channel_axis = self._shared.get(index, (None, None))
        if array is None or not array.chunks_decoded:
            return 0.0
        level = self.image.levels[index]
        read = np.add(plan.tiling.blocks.cell, np.multiply(plan.window.halo, 2)) * bound.level.factors / level.factors
        in_area = map_box(plan.extent, bound.level, level).cells(level.chunks)
        under_block = np.minimum(np.ceil(read / level.chunks), in_area.shape)
        chunks = min(blocks * math.prod(under_block.tolist()), in_area.size)
        earlier = self._charged.get((index, bound.channels), 0.0)
        self._charged[index, bound.channels] = max(chunks, earlier)
        layers = 1 if channel_axis is None else math.ceil(len(bound.channels) / array.chunks[channel_axis])
        return float(max(chunks - earlier, 0) * layers * array.decoding_seconds / array.chunks_decoded)

    def _chunks_decoded(self) -> int:
        return sum(array.chunks_decoded for array, _ in self._shared.values())
