"""Reads blocks with their halos, a slab of neighbours at a time and one slab ahead."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from cascade_dask.detectors.base import Patch
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.window import padded
from cascade_dask.geometry import Box, Ints
from cascade_dask.image import Array
from cascade_dask.image.checksums import LoggedSource
from cascade_dask.retry import retried

_SLAB_BYTES = 2**24


class Slab(NamedTuple):
    """`voxels` has shape (channels, *axes) and holds `box`: all that the blocks `ids` need, and nothing more."""

    ids: Ints
    box: Box
    voxels: Array


class BlockInput(NamedTuple):
    """A block, or one plane of it for a detector with fewer axes. `keep` cuts `core` from the patch's scores."""

    block: int
    core: Box
    patch: Patch
    keep: tuple[slice, ...]
    slab: Slab


class Reader:
    def __init__(self, plan: StagePlan) -> None:
        self.plan, self.image = plan, plan.image
        self.source = LoggedSource(plan.stage.source)
        self.reads_voxels = plan.stage.detector.reads_voxels
        self.grid = plan.tiling.blocks

    def where(self, block: int) -> str:
        box = self.grid.box(block).describe(self.image.axes)
        return f"stage {self.plan.stage.index}, block {box} of level {self.plan.stage.level_index}"

    def read(self, box: Box, channels: Sequence[int], block: int) -> Array:
        return retried(lambda: self.source.read(box, channels), lambda: f"{self.where(block)}: reading failed")

    def slabs(self, groups: Iterable[Ints]) -> Iterator[Slab]:
        """Every block of `groups`, each an array of neighbouring blocks."""
        parts = [part for ids in groups for part in self._split(ids)]
        if len(parts) == 1:
            yield from self._load(*parts[0])
            return
        with ThreadPoolExecutor(1) as ahead:
            loads = (ahead.submit(self._load, *part) for part in parts)
            current = next(loads, None)
            while current is not None:
                following = next(loads, None)
                yield from current.result()
                current = following

    def whole(self, ids: Ints) -> Slab:
        """Blocks that fill a box, as one block that is named after the first."""
        box = self._box(ids)
        return Slab(ids[:1], box, self.read(box, self.plan.stage.channels, int(ids[0])))

    def cuts(self, slab: Slab, bounds: tuple[Ints, Ints] | None = None) -> Iterator[BlockInput]:
        """`bounds` replace those of the slab's blocks."""
        window = self.plan.window
        lead = len(window.halo) - window.ndim
        lo, hi = bounds or self.grid.bounds(slab.ids)
        first, stop = window.scored(lo, hi, self.grid.extent)
        wanted_lo, wanted_hi = first - window.trim, stop + window.trim
        inside = ((wanted_lo >= slab.box.lo) & (wanted_hi <= slab.box.hi)).all(axis=1)
        places = (wanted_lo - slab.box.lo, wanted_hi - slab.box.lo, (lo - first)[:, lead:], (hi - first)[:, lead:])
        columns = (slab.ids, inside, lo, hi, wanted_lo, wanted_hi, *places)
        for block, is_inside, *row in zip(*(column.tolist() for column in columns), strict=True):
            core, wanted = Box(tuple(row[0]), tuple(row[1])), Box(tuple(row[2]), tuple(row[3]))
            voxels = slab.voxels[:, *map(slice, row[4], row[5])] if is_inside else padded(slab.voxels, slab.box, wanted)
            keep = tuple(map(slice, row[6], row[7]))
            if not lead:
                yield BlockInput(block, core, Patch(voxels, wanted, self.grid.extent), keep, slab)
                continue
            for plane in np.ndindex(*core.shape[:lead]):
                at = tuple(a + b for a, b in zip(core.lo, plane, strict=False))
                after = tuple(a + 1 for a in at)
                thin_core, thin = (Box(at + box.lo[lead:], after + box.hi[lead:]) for box in (core, wanted))
                yield BlockInput(block, thin_core, Patch(voxels[:, *plane], thin, self.grid.extent), keep, slab)

    def _box(self, ids: Ints) -> Box:
        first, stop = self.plan.window.scored(*self.grid.bounds(ids), self.grid.extent)
        return (
            Box.between(first.min(axis=0), stop.max(axis=0))
            .grow(self.plan.window.trim)
            .intersect(Box.of(self.grid.extent))
        )

    def _split(self, ids: Ints) -> Iterator[tuple[Ints, Box]]:
        """Halve until each part is a full box of blocks, so that no skipped chunk is read."""
        indices = self.grid.indices(ids)
        span = np.ptp(indices, axis=0) + 1
        if len(ids) == math.prod(span.tolist()):
            box = self._box(ids)
            if len(ids) == 1 or box.size * len(self.plan.stage.channels) * self.image.dtype.itemsize <= _SLAB_BYTES:
                yield ids, box
                return
        axis = int(np.argmax((span - 1) * self.grid.cell / np.array(self.plan.stage.level.chunks)))
        low = indices[:, axis] < indices[:, axis].min() + span[axis] // 2
        yield from self._split(ids[low])
        yield from self._split(ids[~low])

    def _load(self, ids: Ints, box: Box) -> list[Slab]:
        channels = self.plan.stage.channels
        if not self.reads_voxels:
            return [Slab(ids, box, np.broadcast_to(np.zeros((), self.image.dtype), (1, *box.shape)))]
        try:
            return [Slab(ids, box, self.source.read(box, channels))]
        except Exception:
            # Block by block, so that an error names the one that it is about.
            boxes = [(one, self._box(one)) for one in ids.reshape(-1, 1)]
            return [Slab(one, box, self.read(box, channels, int(one[0]))) for one, box in boxes]
