"""Reads blocks with their halos, a slab of neighbours at a time and ahead of their use."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

import numpy as np

from cascade_dask.detectors.base import Patch
from cascade_dask.engine.calls import Call, Cover
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.window import padded
from cascade_dask.geometry import Box, Ints
from cascade_dask.image import Array
from cascade_dask.image.checksums import LoggedSource
from cascade_dask.retry import retried

_SLAB_BYTES = 2**24
"""Enough for a read's own cost not to matter, and little for a worker to hold twice."""
_BATCHED_BYTES = 2**25
"""Call areas of so many bytes are read together, so that calls of one shape from several of them can batch."""


class Slab(NamedTuple):
    """Neighbouring blocks `ids`, read at once. `voxels` has shape (channels, *axes), and holds `box` and no more.

    If blocks share calls, a slab is of one call area, and has its `calls`.
    """

    ids: Ints
    box: Box
    voxels: Array
    calls: list[Call] | None = None


class _Unread(NamedTuple):
    """A `Slab` without its voxels."""

    ids: Ints
    box: Box
    calls: list[Call] | None


class BlockInput(NamedTuple):
    """A block, or one plane of it for a detector with fewer axes. `keep` cuts `core` from the patch's scores.

    For a call that the blocks `shared` have in common, `core` holds them all, and `block` is the first. Each
    block that is cut from it may have `all_channels`, a slab of its intensities.
    """

    block: int
    core: Box
    patch: Patch
    keep: tuple[slice, ...]
    slab: Slab
    shared: Ints | None = None
    all_channels: Slab | None = None


class Reader:
    """Reads one stage's voxels for a task, and keeps a checksum of each read.

    Attributes:
        slabs_at_once: How many slabs are read ahead, and may have their calls batched together.
    """

    def __init__(self, stage_plan: StagePlan) -> None:
        self.stage_plan = stage_plan
        self.image = stage_plan.image
        self.source = LoggedSource(stage_plan.stage.source)
        self.reads_voxels = stage_plan.stage.detector.reads_voxels
        self.grid = stage_plan.tiling.blocks
        self.slabs_at_once = 1
        if stage_plan.tiling.shares_calls:
            area_bytes = (
                math.prod(stage_plan.tiling.areas.cell) * len(stage_plan.stage.channels) * self.image.dtype.itemsize
            )
            self.slabs_at_once = max(_BATCHED_BYTES // area_bytes, 1)

    def where(self, block: int) -> str:
        box = self.grid.box(block).describe(self.image.axes)
        return f"stage {self.stage_plan.stage.index}, block {box} of level {self.stage_plan.stage.level_index}"

    def read(self, box: Box, channels: Sequence[int], block: int) -> Array:
        return retried(lambda: self.source.read(box, channels), lambda: f"{self.where(block)}: reading failed")

    def slabs(self, groups: Iterable[Ints]) -> Iterator[Slab]:
        """Every block of `groups`, each an array of neighbouring blocks."""
        split = self._by_area if self.stage_plan.tiling.shares_calls else self._split
        parts = [part for ids in groups for part in split(ids)]
        if len(parts) == 1:
            yield from self._load(*parts[0])
            return
        with ThreadPoolExecutor(1) as ahead:
            loads = (ahead.submit(self._load, *part) for part in parts)
            waiting = deque(islice(loads, self.slabs_at_once))
            while waiting:
                waiting.extend(islice(loads, 1))
                yield from waiting.popleft().result()

    def voxels_read(self, ids: Ints) -> int:
        """How many voxels of each channel are read for blocks that share calls."""
        return sum(part.box.size for part in self._by_area(ids))

    def whole(self, ids: Ints) -> Slab:
        """Blocks that fill a box, as one block that is named after the first."""
        box = self._box(ids)
        return Slab(ids[:1], box, self.read(box, self.stage_plan.stage.channels, int(ids[0])))

    def cuts(self, slab: Slab, bounds: tuple[Ints, Ints] | None = None) -> Iterator[BlockInput]:
        """The detector's input for each block or call of `slab`. `bounds` are corners that replace its blocks'."""
        window = self.stage_plan.window
        plane_axes = len(window.halo) - window.ndim
        blocks = slab.ids.tolist()
        shared: Sequence[Ints | None] = [None] * len(blocks)
        if slab.calls is not None:
            bounds = self._bounds(slab.calls)
            blocks, shared = [int(call.ids[0]) for call in slab.calls], [call.ids for call in slab.calls]
        lo, hi = bounds or self.grid.bounds(slab.ids)
        first, stop = window.scored(lo, hi, self.grid.extent)
        wanted_lo, wanted_hi = first - window.trim, stop + window.trim
        inside: Array = np.asarray(((wanted_lo >= slab.box.lo) & (wanted_hi <= slab.box.hi)).all(axis=1))
        # All blocks' corners are computed at once, since small blocks would spend their time here.
        for block, ids, is_inside, core, wanted, in_slab, keep in zip(
            blocks,
            shared,
            inside.tolist(),
            _boxes(lo, hi),
            _boxes(wanted_lo, wanted_hi),
            _slices(wanted_lo - slab.box.lo, wanted_hi - slab.box.lo),
            _slices((lo - first)[:, plane_axes:], (hi - first)[:, plane_axes:]),
            strict=True,
        ):
            voxels = slab.voxels[:, *in_slab] if is_inside else padded(slab.voxels, slab.box, wanted)
            if not plane_axes:
                yield BlockInput(block, core, Patch(voxels, wanted, self.grid.extent), keep, slab, ids)
                continue
            for plane in np.ndindex(*core.shape[:plane_axes]):
                at = tuple(start + offset for start, offset in zip(core.lo, plane, strict=False))
                patch = Patch(voxels[:, *plane], _plane_of(wanted, at), self.grid.extent)
                yield BlockInput(block, _plane_of(core, at), patch, keep, slab, ids)

    def _box(self, ids: Ints) -> Box:
        return self._box_around(*self.grid.bounds(ids))

    def _bounds(self, calls: list[Call]) -> tuple[Ints, Ints]:
        lo, hi = np.array([call.box for call in calls]).swapaxes(0, 1) * self.grid.cell
        return lo, np.minimum(hi, self.grid.extent)

    def _box_around(self, lo: Ints, hi: Ints) -> Box:
        first, stop = self.stage_plan.window.scored(lo, hi, self.grid.extent)
        return (
            Box.between(first.min(axis=0), stop.max(axis=0))
            .grow(self.stage_plan.window.trim)
            .intersect(Box.of(self.grid.extent))
        )

    def _by_area(self, ids: Ints) -> Iterator[_Unread]:
        cover = Cover(self.stage_plan)
        for area in cover.areas(ids):
            calls = cover.calls(area)
            yield _Unread(area, self._box_around(*self._bounds(calls)), calls)

    def _split(self, ids: Ints) -> Iterator[_Unread]:
        """Halve until each part is a full box of blocks, so that no skipped chunk is read."""
        indices = self.grid.indices(ids)
        span = np.ptp(indices, axis=0) + 1
        if len(ids) == math.prod(span.tolist()):
            box = self._box(ids)
            if (
                len(ids) == 1
                or box.size * len(self.stage_plan.stage.channels) * self.image.dtype.itemsize <= _SLAB_BYTES
            ):
                yield _Unread(ids, box, None)
                return
        axis = int(np.argmax((span - 1) * self.grid.cell / np.array(self.stage_plan.stage.level.chunks)))
        low = indices[:, axis] < indices[:, axis].min() + span[axis] // 2
        yield from self._split(ids[low])
        yield from self._split(ids[~low])

    def _load(self, ids: Ints, box: Box, calls: list[Call] | None) -> list[Slab]:
        channels = self.stage_plan.stage.channels
        if not self.reads_voxels:
            return [Slab(ids, box, np.broadcast_to(np.zeros((), self.image.dtype), (1, *box.shape)), calls)]
        try:
            return [Slab(ids, box, self.source.read(box, channels), calls)]
        except Exception:
            # Call by call, so that an error names the block that it is about.
            if calls is None:
                parts = [_Unread(one, self._box(one), None) for one in ids.reshape(-1, 1)]
            else:
                parts = [_Unread(call.ids, self._box_around(*self._bounds([call])), [call]) for call in calls]
            return [Slab(ids, box, self.read(box, channels, int(ids[0])), calls) for ids, box, calls in parts]


# These go by columns and make each row only when it is asked for. Thousands of rows at once would keep Python's
# garbage collector busy for longer than small blocks take.
def _boxes(lo: Ints, hi: Ints) -> Iterator[Box]:
    return map(Box, zip(*lo.T.tolist(), strict=True), zip(*hi.T.tolist(), strict=True))


def _slices(lo: Ints, hi: Ints) -> Iterator[tuple[slice, ...]]:
    by_axis = [map(slice, starts, stops) for starts, stops in zip(lo.T.tolist(), hi.T.tolist(), strict=True)]
    return zip(*by_axis, strict=True)


def _plane_of(box: Box, at: tuple[int, ...]) -> Box:
    """The part of `box` at the position `at` on its first axes."""
    return Box(at + box.lo[len(at) :], tuple(index + 1 for index in at) + box.hi[len(at) :])
