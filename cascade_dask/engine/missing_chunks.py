"""Tells a sparse pyramid from an incomplete one: absent chunks read as background, and would hide objects.

Every absent chunk that a stage reads is compared with the image's other stored levels.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from itertools import compress, islice

import numpy as np

from cascade_dask.detectors.base import Scorer
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.probe.scoring import whole_scores
from cascade_dask.engine.reading import Slab
from cascade_dask.errors import RunError
from cascade_dask.geometry import Box, Grid, Level, map_bounds, map_box, reduce_spans
from cascade_dask.image import Array, reduce
from cascade_dask.image.source import CHUNKS_LISTED
from cascade_dask.retry import retried

# A plane's or a strip's chunks can be single rows, which are too many to look at one by one.
_LEAST_STRIDE = 8
# All that lie under a chunk in a level that is twice as fine in three axes, or four times in two.
_FINER_CHUNKS = 16
# Levels further down matter only if the one between is incomplete too, which leaves many chunks to notice it by.
_DISTANT_CHUNKS_READ = 2
_READ_VOXELS = 2**24
# What a pyramid's filter spreads from a stored chunk is faint beside its origin. Each pair is a distance in coarse
# voxels, and the share that can be left there: a Gaussian's or a Lanczos filter's lobes, and a spline's ringing.
_SPREAD = ((3, 0.5), (8, 0.01))
_VOXELS_ASKED_ABOUT = 256
_PLACES_COMPARED = 4
_COMPARED_SIDE = 32


class AbsentChunks:
    """Checks the absent chunks of one stage, slab by slab. `index` is the stored level that the stage reads."""

    def __init__(self, stage_plan: StagePlan, scorer: Scorer) -> None:
        self.image = stage_plan.image
        self.stage_plan = stage_plan
        self.scorer = scorer
        self.index = min(stage_plan.stage.level_index, len(self.image) - 1)
        self.level = self.image.levels[self.index]
        self.source = self.image.sources[self.index]
        self._is_needed = len(self.image) > 1 and stage_plan.stage.detector.reads_voxels
        self._passed: set[tuple[int, int]] = set()

    def check(self, slab: Slab) -> None:
        """Raise RunError if another level shows that an absent chunk of `slab` should have held something."""
        if not self._is_needed:
            return
        for channel, voxels in zip(self.stage_plan.stage.channels, slab.voxels, strict=True):
            if blank := self._blank_chunks(slab.box, voxels):
                where = f"stage {self.stage_plan.stage.index}, {slab.box.describe(self.image.axes)}"
                retried(
                    functools.partial(self._check_blank, slab, blank, channel),
                    lambda: f"{where}: reading failed, in the levels that absent chunks are compared with",  # noqa: B023
                )

    def _blank_chunks(self, box: Box, voxels: Array) -> list[int]:
        """The stored chunks whose middle voxel within `box` has the fill value. No other chunk can be absent."""
        level = self.stage_plan.stage.level
        strides = [n if n > 1 or axis < len(box.lo) - 2 else _LEAST_STRIDE for axis, n in enumerate(level.chunks)]
        places = []
        for lo, hi, stride in zip(*box, strides, strict=True):
            edges = np.clip(np.arange(lo // stride, -(-hi // stride) + 1) * stride, lo, hi)
            places.append((edges[:-1] + edges[1:]) // 2 - lo)
        blank = np.nonzero(_is_fill(voxels[np.ix_(*places)], self.source.fill))
        if not len(blank[0]):
            return []
        points = np.stack([place[at] for place, at in zip(places, blank, strict=True)], axis=1) + box.lo
        corners = map_bounds(points, points + 1, level, self.level)[0]
        return list(np.unique(self._chunks.ids(corners // self.level.chunks)).tolist())

    @property
    def _chunks(self) -> Grid:
        return Grid(self.level.shape, self.level.chunks)

    def _check_blank(self, slab: Slab, blank: list[int], channel: int) -> None:
        area = map_box(slab.box, self.stage_plan.stage.level, self.level)
        for coarser in range(self.index + 1, len(self.image)):
            self._check_coarser(area, blank, channel, coarser)
        fresh = [chunk for chunk in blank if (chunk, channel) not in self._passed]
        if not fresh or not self.index:
            return
        # Where nothing is stored at all, as in most of a sparse image, one question a level settles it.
        whole = area.cells(self.level.chunks).scale(self.level.chunks).intersect(Box.of(self.level.shape))
        finer_levels = [
            finer
            for finer in reversed(range(self.index))
            if self.image.sources[finer].stored([map_box(whole, self.level, self.image.levels[finer])], channel)[0]
        ]
        boxes = [self._chunks.box(chunk) for chunk in fresh] if finer_levels else []
        absent = [box for box, exists in zip(boxes, self.source.stored(boxes, channel), strict=True) if not exists]
        if absent:
            for finer in finer_levels:
                self._check_finer(slab, absent, channel, finer)
        self._passed.update((chunk, channel) for chunk in fresh)

    def _check_coarser(self, area: Box, blank: list[int], channel: int, coarser: int) -> None:
        """Fail if a coarser level has data over chunks that are absent."""
        level = self.image.levels[coarser]
        source = self.image.sources[coarser]
        window = map_box(area, self.level, level)
        over_blank = self._over_blank(window, level, area, blank)
        if not over_blank.any():
            return
        wide = window.grow([max(reach for reach, _ in _SPREAD)] * len(window.lo)).intersect(Box.of(level.shape))
        voxels = source.read(wide, [channel])[0]
        is_data = ~_is_fill(voxels, source.fill) & ~_is_fill(voxels, self.source.fill)
        if not (is_data[window.within(wide)] & over_blank).any():
            return
        # A blank voxel in the middle of a chunk only suggests that it is absent.
        stored = self.source.stored([self._chunks.box(chunk) for chunk in blank], channel)
        absent = [chunk for chunk, exists in zip(blank, stored, strict=True) if not exists]
        over_absent = np.zeros(wide.shape, bool)
        over_absent[window.within(wide)] = self._over_blank(window, level, area, absent)
        if not (is_data & over_absent).any():
            return
        from scipy.ndimage import maximum_filter

        contrast = np.where(is_data, np.abs(np.nan_to_num(voxels) - np.nan_to_num(np.float64(source.fill))), 0)
        for reach, share in _SPREAD:
            over_absent &= contrast > share * maximum_filter(contrast, 2 * reach + 1)
        points = np.argwhere(over_absent) + wide.lo
        points = points[:: max(len(points) // _VOXELS_ASKED_ABOUT, 1)]
        # A voxel at the slab's side also lies over chunks that have not been asked about.
        margin = self._margin(level)
        under = [map_box(Box.between(point, point + 1).grow(margin), level, self.level) for point in points]
        for box, exists in zip(under, self.source.stored(under, channel), strict=True):
            if not exists:
                middle = np.add(box.lo, box.hi)[None] // 2
                raise self._incomplete(self._chunks.box(self._chunks.ids(middle // self.level.chunks)[0]), coarser)

    def _margin(self, coarse: Level) -> list[int]:
        """How many coarse voxels on a chunk's border are ignored, since they may be made from its neighbour."""
        sizes = zip(coarse.factors, self.level.factors, strict=True)
        return [int(coarse_factor != factor) for coarse_factor, factor in sizes]

    def _over_blank(self, window: Box, coarse: Level, area: Box, blank: Sequence[int]) -> Array:
        """Which voxels in `window` of a coarser level have under them, within `area`, only the chunks `blank`."""
        cells = area.cells(self.level.chunks)
        flags = np.zeros(cells.shape, bool)
        flags[*(self._chunks.indices(np.array(blank, np.int64)) - cells.lo).T] = True
        places: Array = np.minimum(np.arange(max(window.shape))[:, None], np.subtract(window.shape, 1)) + window.lo
        margin: Array = np.array(self._margin(coarse))
        lo, hi = map_bounds(places - margin, places + 1 + margin, coarse, self.level)
        first: Array = np.clip(lo // self.level.chunks - cells.lo, 0, np.subtract(cells.shape, 1))
        stop: Array = np.clip((hi - 1) // self.level.chunks + 1 - cells.lo, first + 1, cells.shape)
        for axis, length in enumerate(window.shape):
            flags = reduce_spans(flags, first[:length, axis], stop[:length, axis], axis, np.minimum)
        return flags

    def _check_finer(self, slab: Slab, absent: list[Box], channel: int, finer: int) -> None:
        """Fail if a finer level has data under the `absent` chunks that should show in them."""
        fine = self.image.levels[finer]
        source = self.image.sources[finer]
        ratio = np.divide(self.level.factors, fine.factors)
        step = tuple(np.ceil(ratio).astype(int).tolist())
        is_aligned = (ratio == step).all() and self.level.offset == fine.offset
        areas = []
        for box in absent:
            # Unless the levels are aligned, voxels on the chunk's border may have gone into its neighbours.
            inner = box if is_aligned else box.grow([-1 if n > 2 else 0 for n in box.shape])
            under = map_box(inner, self.level, fine).cells(step).scale(step).intersect(Box.of(fine.shape))
            areas.append(under.intersect(Box.of(self.level.shape).scale(step)))
        most_read = _FINER_CHUNKS if finer == self.index - 1 else _DISTANT_CHUNKS_READ
        for box, under, exists in zip(absent, areas, source.stored(areas, channel), strict=True):
            if not exists:
                continue
            for chunk in islice(self._stored_within(under, finer, channel), most_read):
                for part in _readable(chunk.cells(step).scale(step).intersect(under), step):
                    if self._shows_data(slab, part, finer, channel, step):
                        raise self._incomplete(box, finer)

    def _stored_within(self, under: Box, finer: int, channel: int) -> Iterator[Box]:
        """The stored chunks of a finer level in `under`; of more than can be listed, those in a seeded sample."""
        fine = self.image.levels[finer]
        cells = under.cells(fine.chunks)
        is_listed = cells.size <= CHUNKS_LISTED and "://" not in self.image.location
        count = cells.size if is_listed else min(cells.size, _FINER_CHUNKS)
        picks = np.random.default_rng(under.lo).choice(cells.size, count, replace=False)
        corners = np.stack(np.unravel_index(picks, cells.shape), axis=1) + cells.lo
        for first in range(0, count, _FINER_CHUNKS):
            batch = corners[first : first + _FINER_CHUNKS]
            chunks = [Box.between(corner, corner + 1).scale(fine.chunks).intersect(under) for corner in batch]
            yield from compress(chunks, self.image.sources[finer].stored(chunks, channel))

    def _shows_data(self, slab: Slab, part: Box, finer: int, channel: int, step: tuple[int, ...]) -> bool:
        """Whether `part` of a finer level, shrunk by `step`, could not have come out as an absent chunk."""
        source = self.image.sources[finer]
        fill = self.source.fill
        voxels = source.read(part, [channel])[0]
        if _is_fill(voxels, fill).all() or _is_fill(voxels, source.fill).all():
            return False
        # However a coarse voxel is made, it is not the fill value if all those under it lie to one side.
        if (reduce(voxels, step, "min") > fill).any() or (reduce(voxels, step, "max") < fill).any():
            return True
        if self.level != self.stage_plan.stage.level:
            return False
        rebuilt = reduce(source.read(part, self.stage_plan.stage.channels), (1, *step), "mean")
        return self._would_pass(rebuilt) and not self._is_decimated(slab, finer, step)

    def _is_decimated(self, slab: Slab, finer: int, step: tuple[int, ...]) -> bool:
        """Whether the slab's level picks one finer voxel for each of its own, and so can drop a small object."""
        data = np.flatnonzero(~_is_fill(slab.voxels[0], self.source.fill))
        complete = Box.of(np.floor_divide(self.image.levels[finer].shape, step).tolist())
        reach = [_COMPARED_SIDE // size for size in step]
        for place in data[:: len(data) // _PLACES_COMPARED + 1]:
            point = np.add(np.unravel_index(place, slab.box.shape), slab.box.lo)
            window = Box.between(point, point + 1).grow(reach).intersect(slab.box).intersect(complete)
            if not window.size:
                continue
            coarse = slab.voxels[0][window.within(slab.box)]
            fine = self.image.sources[finer].read(window.scale(step), self.stage_plan.stage.channels[:1])[0]
            # Where the image is flat, every way to shrink it gives the same.
            if not any(np.array_equal(coarse, reduce(fine, step, method)) for method in ("mean", "max")):
                picks = (fine[*map(slice, first, fine.shape, step)] for first in Box.of(step).points())
                return any(np.array_equal(coarse, picked) for picked in picks)
        return False

    def _would_pass(self, rebuilt: Array) -> bool:
        """Whether the stage finds foreground in the rebuilt voxels that it does not find in an absent chunk."""
        window = self.stage_plan.window
        fill = self.source.fill
        rounding = 0 if rebuilt.dtype.kind == "f" else 1
        if any(window.tile) or np.abs(rebuilt - np.float64(fill)).max() <= rounding:
            return False
        planes = rebuilt.reshape(len(rebuilt), -1, *rebuilt.shape[-window.ndim :]).swapaxes(0, 1)

        def found(plane: Array) -> Array:
            return whole_scores(self.scorer, plane, window.align[-window.ndim :]) > self.stage_plan.stage.threshold

        blank = found(np.full_like(planes[0], fill))
        return any((found(plane) & ~blank).any() for plane in planes)

    def _incomplete(self, chunk: Box, other: int) -> RunError:
        remedy = f"Copy or write level {self.index} again."
        if self.index:
            remedy = (
                f"Rebuild level {self.index}, or open the finest array alone so that coarser levels are computed "
                "from it."
            )
        return RunError(
            f"the pyramid is incomplete: the chunk {chunk.describe(self.image.axes)} of level {self.index} is absent, "
            f"but level {other} has data there, so objects would be missed. {remedy}"
        )


def _is_fill(voxels: Array, fill: float) -> Array:
    return np.asarray(np.isnan(voxels) if math.isnan(fill) else voxels == fill)


def _readable(box: Box, step: tuple[int, ...]) -> Iterator[Box]:
    """`box` in parts that fit in memory, each of whole steps."""
    cell = list(box.cells(step).shape)
    while math.prod(cell) * math.prod(step) > _READ_VOXELS and max(cell) > 1:
        longest = cell.index(max(cell))
        cell[longest] = -(-cell[longest] // 2)
    if math.prod(step) <= _READ_VOXELS:
        yield from (part.scale(step).intersect(box) for part in box.cells(step).tiles(tuple(cell)))
