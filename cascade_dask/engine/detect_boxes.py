"""Detection for a scorer that gives boxes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from cascade_dask.detectors.base import Patch
from cascade_dask.detectors.boxes import BoxScorer, best_scores, split_rows
from cascade_dask.engine.detection import Detection, Found
from cascade_dask.engine.reading import BlockInput, Slab
from cascade_dask.engine.window import padded
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array
from cascade_dask.objects import BlockBoxes, Fragments
from cascade_dask.objects.kinds.boxes import rounded

MAX_WINDOW_VOXELS = 2**26
"""A block's window is widened, up to this, until it holds all of each box that meets the block."""

_LEAST_WIDER_HALO = 16
_BOXES_TESTED = 4
"""How many of a block's largest boxes test the halo. Each costs a few calls of the detector."""
_LEAST_MATCH = 0.5
"""The intersection over union above which a tested box counts as found again."""


class _Boxes(NamedTuple):
    """Boxes in their level. A row of `corners` is the lower and then the upper corner, on all axes of the image."""

    corners: Array
    scores: Array

    def take(self, rows: Any) -> _Boxes:
        return _Boxes(self.corners[rows], self.scores[rows])


class BoxDetection(Detection):
    """A block's own part of an output is the boxes that meet it."""

    def needed_halo(self, block: int) -> tuple[Shape, float]:
        """A halo that shows a block's largest boxes even to a block that holds only their centre.

        The second value is the best score among the boxes that the stage's own halo loses in that way.
        """
        own_halo = self.stage_plan.window.halo
        outputs = self._run(self._calls([np.array([block])]), self.stage_plan.stage.threshold)
        whole = [self._no_boxes]
        for output in self._as_block_boxes([(call, boxes) for call, boxes in outputs if boxes is not None]):
            whole.append(_Boxes(output.corners, output.scores).take(~output.is_cut))
        corners, first = np.unique(np.concatenate([boxes.corners for boxes in whole]), axis=0, return_index=True)
        scores = np.concatenate([boxes.scores for boxes in whole])[first]
        lo, hi = rounded(corners, self.reader.grid.extent)
        needed = own_halo
        best_lost = 0.0
        for row in np.argsort(-(hi - lo).max(axis=1), kind="stable")[:_BOXES_TESTED]:
            halo = self._halo_that_shows(block, corners[row], Box.between(lo[row], hi[row]))
            if halo is not None and halo != own_halo:
                needed = max(needed, halo)
                best_lost = max(best_lost, abs(float(scores[row])))
        return needed, best_lost

    def _halo_that_shows(self, block: int, corners: Array, voxels: Box) -> Shape | None:
        """The first halo around a box's centre with which it is found, or None if it is lost to something else."""
        centre = np.add(voxels.lo, voxels.hi) // 2
        longest = max(2 * max(voxels.shape), _LEAST_WIDER_HALO)
        halo = self.stage_plan.window.halo
        while True:
            call = self._call_on(block, Box.between(centre, centre + 1), halo)
            if call is None or self._shows(call, corners):
                return halo
            if min(halo[-self.stage_plan.window.ndim :]) >= longest:
                return None
            halo = self._wider(halo)

    def _shows(self, call: BlockInput, corners: Array) -> bool:
        """Whether a call finds a box, or a cut one that would have its window widened."""
        from cascade_dask.geometry.overlap import overlapping

        boxes = self._run_alone(call, self.stage_plan.stage.threshold)
        if boxes is None:
            return False
        matches, _, _ = overlapping(corners[None], boxes.corners, _LEAST_MATCH)
        return len(matches) > 0 or bool(self._are_cut(call, boxes).any())

    @property
    def _no_boxes(self) -> _Boxes:
        return _Boxes(np.empty((0, 2 * len(self.reader.grid.extent))), np.empty(0))

    def _outputs(self, patches: Iterable[Patch], floor: float) -> Iterator[Array]:
        return cast(BoxScorer, self.scorer).boxes(patches, floor)

    def _own_part(self, call: BlockInput, output: Array, threshold: float) -> _Boxes | None:
        """The boxes come in a fixed order. Of those with the same corners, the best is kept."""
        if not len(output):
            return None
        boxes = self._meeting_core(call, output)
        if self.stage_plan.watched_stage is not None and len(boxes.scores):
            self._note_near_misses(call, self._score_map(call, boxes), float(boxes.scores.max()))
        boxes = boxes.take(boxes.scores > threshold)
        if not len(boxes.scores):
            return None
        boxes = boxes.take(np.lexsort((-boxes.scores, *boxes.corners.T)))
        return boxes.take(np.diff(boxes.corners, axis=0, prepend=-1).any(axis=1))

    def _meeting_core(self, call: BlockInput, output: Array) -> _Boxes:
        """The scorer's rows as boxes that are cut to the level, without those that miss the call's core."""
        ndim, extent = self.stage_plan.window.ndim, self.reader.grid.extent
        own_lo, own_hi, scores = split_rows(output)
        # On the axes that the detector does not see, a box is as thick as the call.
        corners = np.empty((len(output), 2, len(extent)))
        corners[:] = call.patch.box
        corners[:, :, -ndim:] = np.stack([own_lo, own_hi], axis=1) + call.patch.box.lo[-ndim:]
        corners = np.clip(corners, 0, extent)
        lower, upper = corners.swapaxes(0, 1)
        boxes = _Boxes(corners.reshape(len(output), -1), np.asarray(scores, np.float64))
        lo, hi = rounded(boxes.corners, extent)
        return boxes.take(((lo < call.core.hi) & (hi > call.core.lo) & (lower < upper)).all(axis=1))

    def _encode(self, found: list[Found]) -> list[Fragments]:
        return self.kind.encode(self._as_block_boxes(found), self.stage_plan.tiling)

    def _as_block_boxes(self, found: list[Found]) -> Iterator[BlockBoxes]:
        for call, boxes in found:
            # A gate's box need not be whole, since each block flags the part that it sees.
            if not self.stage_plan.is_gate:
                call, boxes = self._whole(call, boxes)
            window = call.patch.box.intersect(call.slab.box)
            intensities = None if self.stage_plan.is_gate else self._intensities(call, window)
            yield BlockBoxes(call.block, boxes.corners, boxes.scores, self._are_cut(call, boxes), window, intensities)

    def _score_map(self, call: BlockInput, own_part: _Boxes | None) -> Array:
        """The best score at each voxel. Where there is no box, it does not pass the stage's threshold."""
        boxes = self._no_boxes if own_part is None else own_part
        lo, hi = rounded(boxes.corners, self.reader.grid.extent)
        rows = np.column_stack([lo - call.core.lo, hi - call.core.lo, boxes.scores])
        return best_scores(rows, call.core.shape, min(2 * self.stage_plan.stage.threshold, 0))

    def _are_cut(self, call: BlockInput, boxes: _Boxes) -> Array:
        """Which boxes reach a side of the call's window that is not a side of the image."""
        window, extent = call.patch.box, self.reader.grid.extent
        lo, hi = rounded(boxes.corners, extent)
        reaches = ((lo <= window.lo) & np.greater(window.lo, 0)) | ((hi >= window.hi) & np.less(window.hi, extent))
        return np.asarray(reaches[:, -self.stage_plan.window.ndim :].any(axis=1))

    def _whole(self, call: BlockInput, boxes: _Boxes) -> tuple[BlockInput, _Boxes]:
        """The call and its boxes, after its halo has been widened until none is cut."""
        halo = self.stage_plan.window.halo
        while self._are_cut(call, boxes).any():
            halo = self._wider(halo)
            wider = self._call_on(call.block, call.core, halo)
            if wider is None:
                raise self.bad_output(
                    f"{self.reader.where(call.block)}: a box is still cut by a window of shape {call.patch.box.shape}, "
                    f"and the limit is {MAX_WINDOW_VOXELS:.1e} voxels. Raise the threshold, use a coarser level, or "
                    "have the detector leave out boxes that large."
                )
            call = wider
            found = self._run_alone(call, self.stage_plan.stage.threshold)
            boxes = self._no_boxes if found is None else found
        return call, boxes

    def _wider(self, halo: Shape) -> Shape:
        ndim = self.stage_plan.window.ndim
        return halo[:-ndim] + tuple(max(2 * length, _LEAST_WIDER_HALO) for length in halo[-ndim:])

    def _call_on(self, block: int, core: Box, halo: Shape) -> BlockInput | None:
        """`core`, which is one plane if the detector takes planes, read anew. None if that is past the limit."""
        window = dataclasses.replace(self.stage_plan.window, halo=halo)
        extent = self.reader.grid.extent
        wanted = Box.between(*window.scored(np.array(core.lo), np.array(core.hi), extent))
        if wanted.size > max(MAX_WINDOW_VOXELS, 4 * core.size):
            return None
        held = wanted.intersect(Box.of(extent))
        slab = Slab(np.array([block]), held, self.reader.read(held, self.stage_plan.stage.channels, block))
        voxels = padded(slab.voxels, held, wanted).reshape(-1, *wanted.shape[-window.ndim :])
        return BlockInput(block, core, Patch(voxels, wanted, extent), (), slab)

    def _intensities(self, call: BlockInput, window: Box) -> Array:
        if self.stage_plan.stage.channels == self._all_channels:
            voxels = call.slab.voxels[:, *window.within(call.slab.box)]
        else:
            voxels = self.reader.read(window, self._all_channels, call.block)
        return voxels.reshape(-1, *window.shape[-self.stage_plan.window.ndim :])
