"""From blocks to sightings of boxes, which travel as runs do."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np

from cascade_dask.detectors.base import Patch
from cascade_dask.detectors.boxes import BoxScorer, best_scores
from cascade_dask.engine.detect import Detection
from cascade_dask.engine.hints import Hints
from cascade_dask.engine.reading import BlockInput, Slab
from cascade_dask.engine.window import padded
from cascade_dask.geometry import Box, Ints, Shape
from cascade_dask.geometry.overlap import overlapping
from cascade_dask.image import Array
from cascade_dask.objects import Runs
from cascade_dask.objects.sightings import Sightings, mean_within, rounded

MAX_WINDOW_VOXELS = 2**26
"""A block's window is widened, up to this, until it holds all of each box that meets the block."""

_LEAST_GROWTH = 16
_TESTED = 4


class BoxDetection(Detection):
    """In place of scores, a cut has rows of boxes in its level: the corners on all axes, then the score."""

    def scores(self, groups: Iterable[Ints]) -> Iterator[tuple[Box, Array]]:
        self.threshold, none = -math.inf, np.empty((0, 2 * len(self.plan.window.halo) + 1))
        for cut, rows in self._scored(self._cuts(groups)):
            yield cut.core, self._painted(cut, none if rows is None else rows)

    def bounds(self, runs: Runs) -> tuple[Ints, Ints]:
        extent = self.plan.stage.level.shape
        return rounded(Sightings.of(runs, len(extent)).boxes, extent)

    def needed_halo(self, block: int) -> tuple[Shape, float]:
        """A halo that shows a block's largest boxes even to a block that holds only their centre.

        Also the best score among those that the stage's own halo loses so.
        """
        ndim = len(self.plan.window.halo)
        seen = Sightings.of(self.runs([np.array([block])]), ndim)
        boxes, first = np.unique(seen.boxes[~seen.cut], axis=0, return_index=True)
        lo, hi = rounded(boxes, self.reader.grid.extent)
        halos, lost = [self.plan.window.halo], 0.0
        for row in np.argsort(-(hi - lo).max(axis=1), kind="stable")[:_TESTED]:
            centre, halo = (lo[row] + hi[row]) // 2, self.plan.window.halo
            # A box that is not shown with twice its length on each side is lost to something other than the halo.
            longest = max(2 * int((hi[row] - lo[row]).max()), _LEAST_GROWTH)
            while True:
                cut = self._window(block, Box.between(centre, centre + 1), halo)
                if cut is None or self._shows(cut, boxes[row]):
                    halos.append(halo)
                    break
                if min(halo[-self.plan.window.ndim :]) >= longest:
                    break
                halo = self._wider(halo)
            if halos[-1] == halo != self.plan.window.halo:
                lost = max(lost, abs(float(seen.values[~seen.cut][first[row], 0])))
        return max(halos), lost

    def _shows(self, cut: BlockInput, box: Array) -> bool:
        rows = self._alone(cut)
        if rows is None:
            return False
        return bool(self._is_cut(cut, rows).any() or len(overlapping(box[None], rows[:, :-1], 0.5)[0]))

    def _detect(self, patches: Iterable[Patch]) -> Iterator[Array]:
        return cast(BoxScorer, self.scorer).boxes(patches, self._floor)

    def _kept(self, cut: BlockInput, scores: Array | None) -> Array | None:
        """The boxes that meet the block, in a fixed order. Of boxes with the same corners, the best."""
        if scores is None or not len(scores):
            return None
        ndim, extent, window = self.plan.window.ndim, self.reader.grid.extent, cut.patch.box
        corners = np.empty((len(scores), 2, len(extent)))
        corners[:] = window
        corners[:, :, -ndim:] = scores[:, :-1].reshape(-1, 2, ndim) + window.lo[-ndim:]
        corners = np.clip(corners, 0, extent)
        rows = np.c_[corners.reshape(len(scores), -1), scores[:, -1]]
        lo, hi = rounded(rows[:, :-1], extent)
        rows = rows[((lo < cut.core.hi) & (hi > cut.core.lo) & (corners[:, 0] < corners[:, 1])).all(axis=1)]
        if self.plan.watched_stage is not None and len(rows):
            hints = Hints.of_scores(self.plan, self._painted(cut, rows), cut.core, float(rows[:, -1].max()))
            self.hints += [hints] if hints else []
        rows = rows[rows[:, -1] > self.threshold]
        rows = rows[np.lexsort((-rows[:, -1], *rows.T[:-1]))]
        return rows[np.diff(rows[:, :-1], axis=0, prepend=-1).any(axis=1)] if len(rows) else None

    def _encode(self, found: list[tuple[BlockInput, Array]], threshold: float) -> list[Runs]:
        plan, runs, count = self.plan, [], 0
        for cut, rows in found:
            values = rows[:, -1:]
            # A gate's box need not be whole, since each block flags the part that it sees.
            if not plan.is_gate:
                cut, rows = self._whole(cut, rows)
                values = np.c_[rows[:, -1], self._intensities(cut, rows)]
            serial = np.arange(count, count := count + len(rows))
            seen = Sightings(values, rows[:, :-1], np.full(len(rows), cut.block), serial, self._is_cut(cut, rows))
            runs.append(seen.runs(plan.stage.raster, plan.tiling.groups))
        return runs

    def _painted(self, cut: BlockInput, rows: Array) -> Array:
        """The best score at each voxel of the block. Where there is no box, it does not pass the stage's threshold."""
        lo, hi = (corner - cut.core.lo for corner in rounded(rows[:, :-1], self.reader.grid.extent))
        return best_scores(np.c_[lo, hi, rows[:, -1]], cut.core.shape, min(2 * self.plan.stage.threshold, 0))

    def _is_cut(self, cut: BlockInput, rows: Array) -> Array:
        """Which boxes reach a side of the window that is not a side of the image."""
        window, extent = cut.patch.box, self.reader.grid.extent
        lo, hi = rounded(rows[:, :-1], extent)
        reaches = ((lo <= window.lo) & np.greater(window.lo, 0)) | ((hi >= window.hi) & np.less(window.hi, extent))
        return np.asarray(reaches[:, -self.plan.window.ndim :].any(axis=1))

    def _whole(self, cut: BlockInput, rows: Array) -> tuple[BlockInput, Array]:
        halo = self.plan.window.halo
        while self._is_cut(cut, rows).any():
            wider = self._window(cut.block, cut.core, halo := self._wider(halo))
            if wider is None:
                raise self.bad_output(
                    f"{self.reader.where(cut.block)}: a box is still cut by a window of shape {cut.patch.box.shape}, "
                    f"and the limit is {MAX_WINDOW_VOXELS:.1e} voxels. Raise the threshold, use a coarser level, or "
                    "have the detector leave out boxes that large."
                )
            cut, found = wider, self._alone(wider)
            rows = rows[:0] if found is None else found
        return cut, rows

    def _wider(self, halo: Shape) -> Shape:
        ndim = self.plan.window.ndim
        return halo[:-ndim] + tuple(max(2 * n, _LEAST_GROWTH) for n in halo[-ndim:])

    def _window(self, block: int, core: Box, halo: Shape) -> BlockInput | None:
        """`core`, which is one plane if the detector takes planes, read anew. None if that is past the limit."""
        window, extent = dataclasses.replace(self.plan.window, halo=halo), self.reader.grid.extent
        wanted = Box.between(*window.scored(np.array(core.lo), np.array(core.hi), extent))
        if wanted.size > max(MAX_WINDOW_VOXELS, 4 * core.size):
            return None
        held = wanted.intersect(Box.of(extent))
        slab = Slab(np.array([block]), held, self.reader.read(held, self.plan.stage.channels, block))
        voxels = padded(slab.voxels, held, wanted).reshape(-1, *wanted.shape[-window.ndim :])
        return BlockInput(block, core, Patch(voxels, wanted, extent), (), slab)

    def _intensities(self, cut: BlockInput, rows: Array) -> Array:
        ndim, held = self.plan.window.ndim, cut.patch.box.intersect(cut.slab.box)
        if self.plan.stage.channels == self.channels:
            voxels = cut.slab.voxels[:, *held.within(cut.slab.box)]
        else:
            voxels = self.reader.read(held, self.channels, cut.block)
        lo, hi = ((corner - held.lo)[:, -ndim:] for corner in rounded(rows[:, :-1], self.reader.grid.extent))
        return mean_within(voxels.reshape(-1, *held.shape[-ndim:]), lo, hi)
