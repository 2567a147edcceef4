"""A module that is asked for a box of its output: from its graph where that is shown to agree, and else in full."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from cascade_dask.detectors.torch.graph.graph import Graph
from cascade_dask.detectors.torch.graph.layers import last_axes
from cascade_dask.detectors.torch.graph.record import NotRecordable, Recording, record
from cascade_dask.detectors.torch.graph.rewrite import rewritten
from cascade_dask.errors import cause
from cascade_dask.geometry import Box, Shape

logger = logging.getLogger(__name__)

_SHAPES_KEPT = 256
_MOST_STRUCTURES = 4
"""Most modules make the same calls for every shape. Each other set costs a check, and a copy of the weights."""
_CHECKED_SIDE = {1: 1024, 2: 128, 3: 32}
"""By number of axes: about the side of the input on which a graph is checked, so that this costs less than a block."""
_COMMON_STRIDE = 32
_TOLERANCE = 1e-4
"""The share of the largest output by which the graph may differ. Float32 sums in another order give about 1e-6."""


class _Structure:
    """One set of calls, and its graph for each precision. Only one that `agrees` with the module is used."""

    def __init__(self, recording: Recording, device: torch.device) -> None:
        self.recording = recording
        self.agrees = False
        self.graph = functools.lru_cache(1)(lambda dtype: Graph(rewritten(recording, dtype, device)))


class CroppedModule:
    """`forward` maps (batch, channels, *axes) to one tensor. If it takes only one size of batch, that is `batch`."""

    def __init__(self, forward: Callable[[Tensor], Any], batch: int | None) -> None:
        self._forward = forward
        self._batch = batch
        self._structures: list[_Structure] = []
        self._by_shape: dict[Shape, tuple[_Structure, tuple[Shape, ...]] | None] = {}
        self._lock = threading.Lock()

    def run(self, values: Tensor, extent: Shape, keep: Box, half: torch.dtype | None) -> Tensor | None:
        """The box `keep` of an output of `extent`, or None if the module must run. `half` is that of any autocast."""
        shape = tuple(values.shape[1:])
        with self._lock, torch.autocast(values.device.type, enabled=False):
            if shape not in self._by_shape:
                if len(self._by_shape) >= _SHAPES_KEPT:
                    self._by_shape.clear()
                self._by_shape[shape] = self._prepare(values, extent)
            if (prepared := self._by_shape[shape]) is None:
                return None
            structure, extents = prepared
            graph = structure.graph(half or torch.float32)
        try:
            return graph.run(values, extents, keep) if structure.agrees else None
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            logger.info("the network is computed in full from now on, as its graph failed: %s", cause(error))
            structure.agrees = False
            return None

    def recording(self, values: Tensor, extent: Shape) -> Recording | None:
        """The layers for the shape of `values`, if they are shown to agree with the module."""
        with self._lock:
            prepared = self._prepare(values, extent)
        if prepared is None:
            return None
        structure, extents = prepared
        return structure.recording._replace(extents=extents)

    def _prepare(self, values: Tensor, extent: Shape) -> tuple[_Structure, tuple[Shape, ...]] | None:
        """The structure and the extents for the shape of `values`, if its graph can be used."""
        try:
            recording = self._record(values)
            if recording.extents[recording.output.tensor] != extent:
                raise NotRecordable("its output has an unexpected shape")
            structure = next((known for known in self._structures if known.recording.is_like(recording)), None)
            if structure is None:
                structure = self._checked(recording, values)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            logger.info("the network is computed in full on inputs of %s: %s", list(values.shape[2:]), cause(error))
            return None
        return (structure, recording.extents) if structure.agrees else None

    def _checked(self, recording: Recording, values: Tensor) -> _Structure:
        """A new structure, once its graph has been compared with the module in float32."""
        if len(self._structures) >= _MOST_STRUCTURES:
            raise NotRecordable("its calls depend on the shape of its input")
        structure = _Structure(recording, values.device)
        sample, extents = self._sample(recording, values)
        # Off the middle and off every stride, so that windows meet an edge on one side only.
        extent = extents[recording.output.tensor]
        keep = Box(tuple(min(length // 4 | 1, length - 1) for length in extent), extent)
        expected = self._forward(sample.clone())[last_axes(keep.slices)].float()
        try:
            found = structure.graph(torch.float32).run(sample, extents, keep).float()
            structure.agrees = found.shape == expected.shape and bool(
                (found - expected).abs().max() <= _TOLERANCE * expected.abs().max()
            )
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            logger.info("the network's graph failed: %s", cause(error))
        logger.info("the network's graph %s the module", "agrees with" if structure.agrees else "differs from")
        self._structures.append(structure)
        return structure

    def _sample(self, recording: Recording, values: Tensor) -> tuple[Tensor, tuple[Shape, ...]]:
        """An input for the check, and its extents. It is a corner of `values` if the module treats that alike."""
        values = values[: self._batch or 1]
        side = _CHECKED_SIDE[values.ndim - 2]
        corner = values[last_axes(slice(side + length % _COMMON_STRIDE) for length in values.shape[2:])]
        with suppress(Exception):
            if (small := self._record(corner)).is_like(recording):
                return _with_noise(corner), small.extents
        return _with_noise(values), recording.extents

    def _record(self, values: Tensor) -> Recording:
        return record(self._forward, values.new_zeros((self._batch or 0, *values.shape[1:])))


def _with_noise(values: Tensor) -> Tensor:
    """`values` with noise added, since on a blank block a misplaced window would not show."""
    noise = torch.rand(values.shape, generator=torch.Generator().manual_seed(0)).to(values.device)
    return values + noise * values.abs().max().clamp(min=1)
