"""Detection for a scorer that gives a score for each voxel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from cascade_dask.detectors.base import Patch, Scorer
from cascade_dask.engine.detection import Detection, Found
from cascade_dask.engine.faces import face_checksums
from cascade_dask.engine.hints import Hints
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.reading import BlockInput, Slab
from cascade_dask.engine.score_checks import ScoreCheck
from cascade_dask.engine.window import checked
from cascade_dask.errors import InputError, RunError
from cascade_dask.geometry import Box, Ints, reduce_spans
from cascade_dask.image import Array
from cascade_dask.objects import BlockScores, Fragments


class ScoreDetection(Detection):
    """A block's own part of an output is the scores of its core."""

    def __init__(self, stage_plan: StagePlan, scorer: Scorer, bad_output: type[Exception] = RunError) -> None:
        super().__init__(stage_plan, scorer, bad_output)
        self._score_check = ScoreCheck.of(stage_plan.stage.settings, stage_plan)
        self._faces: list[tuple[int, int]] = []
        self._slabs_hold_intensities = stage_plan.stage.channels == self._all_channels and self.reader.reads_voxels
        # Faces are compared in the halo, so then its scores are needed too.
        self._scores_only_core = scorer.takes_keep and not stage_plan.compares_faces

    def parts(self, groups: Iterable[Ints]) -> Iterator[Fragments]:
        yield from super().parts(groups)
        if self._faces:
            self.hints.append(Hints(faces=np.array(self._faces, np.int64)))
            self._faces = []

    def accepted(self, groups: Iterable[Ints]) -> Iterator[Fragments]:
        """The accepted voxels score 1."""
        for _, calls in itertools.groupby(self._calls(groups), lambda call: call.block):
            ones = [(call, np.ones(call.core.shape[-self.stage_plan.window.ndim :], bool)) for call in calls]
            yield from self.kind.encode(self._with_intensities(ones, threshold=0), self.stage_plan.tiling)

    def _patch(self, call: BlockInput) -> Patch:
        if not self._scores_only_core:
            return call.patch
        keep = Box(tuple(part.start for part in call.keep), tuple(part.stop for part in call.keep))
        return call.patch._replace(keep=keep)

    def _outputs(self, patches: Iterable[Patch], floor: float) -> Iterator[Array | None]:
        return self.scorer.scores(patches, floor)

    def _own_part(self, call: BlockInput, output: Array, threshold: float) -> Array | None:
        if self._scores_only_core:
            core = checked(output, call.core.shape[-self.stage_plan.window.ndim :], trim=())
        else:
            core = checked(output, call.patch.voxels.shape[1:], self.stage_plan.window.trim)[call.keep]
        peak = core.max()
        if math.isnan(peak):
            if np.isnan(call.patch.voxels).any():
                raise InputError(
                    "the image holds NaN. Replace it, or use a function that starts with numpy.nan_to_num."
                )
            raise InputError("the detector returned NaN, which is neither foreground nor background")
        if self.stage_plan.watched_stage is not None:
            self._note_near_misses(call, core, float(peak))
        if self.stage_plan.compares_faces:
            blocks = [call]
            if call.shared is not None:
                blocks = list(self._cut(call, self._near_foreground(call, output, call.keep, reach=1)))
            for block in blocks:
                self._faces += face_checksums(self.stage_plan, block, output)
        # A copy, because a function may reuse its output array for the block's next plane.
        return core.copy() if peak > threshold else None

    def _by_block(self, call: BlockInput, own_part: Array | None) -> Iterator[Found]:
        if own_part is None:
            yield call, None
            return
        if self._score_check is not None:
            self._score_check.check(own_part)  # A small block would be too little to judge by.
        ids = self._near_foreground(call, own_part, Box.of(own_part.shape).slices, reach=0)
        if not len(ids):
            yield call, None
        elif not self._slabs_hold_intensities:
            lo, hi = self.stage_plan.tiling.blocks.bounds(ids)
            call = call._replace(all_channels=self._read_all_channels(ids, Box.between(lo.min(axis=0), hi.max(axis=0))))
        for block in self._cut(call, ids):
            yield block, own_part[block.core.within(call.core)[-own_part.ndim :]]

    def _near_foreground(self, call: BlockInput, scores: Array, core: tuple[slice, ...], reach: int) -> Ints:
        """Those of a call's shared blocks that lie within `reach` of foreground. `core` is its part of `scores`."""
        assert call.shared is not None
        grid = self.stage_plan.tiling.blocks
        found = scores > self.stage_plan.stage.threshold
        for axis, (part, side) in enumerate(zip(core, grid.cell[-scores.ndim :], strict=True)):
            lo = np.arange(part.start, part.stop, side)
            if reach:
                hi = np.minimum(np.minimum(lo + side, part.stop) + reach, found.shape[axis])
                found = reduce_spans(found, np.maximum(lo - reach, 0), hi, axis, np.maximum)
            else:
                found = np.maximum.reduceat(found, lo, axis)
        places = grid.indices(call.shared) - np.floor_divide(call.core.lo, grid.cell)
        return np.asarray(call.shared[found[*places.T[-scores.ndim :]]])

    def _cut(self, call: BlockInput, ids: Ints) -> Iterator[BlockInput]:
        """Some of a call's shared blocks, each as if it had had the call alone."""
        ndim = len(call.keep)
        shift = np.subtract([part.start for part in call.keep], call.core.lo[-ndim:])
        for block, lo, hi in zip(ids.tolist(), *self.stage_plan.tiling.blocks.bounds(ids), strict=True):
            keep = Box.between(lo[-ndim:] + shift, hi[-ndim:] + shift).slices
            yield call._replace(block=block, core=Box.between(lo, hi), keep=keep, shared=None)

    def _encode(self, found: list[Found]) -> list[Fragments]:
        if self._score_check is not None and not self.stage_plan.tiling.shares_calls:
            for _, scores in found:
                self._score_check.check(scores)
        return self.kind.encode(self._with_intensities(found, self.stage_plan.stage.threshold), self.stage_plan.tiling)

    def _score_map(self, call: BlockInput, own_part: Array | None) -> Array | None:
        return own_part

    def _with_intensities(self, found: list[Found], threshold: float) -> list[BlockScores]:
        """The scores of one block's calls, as its kind of object takes them."""
        if self.stage_plan.is_gate:
            return [BlockScores(call.core, scores, threshold, None) for call, scores in found]
        first, _ = found[0]
        held = first.slab if self._slabs_hold_intensities else first.all_channels
        if held is None:
            held = self._read_all_channels(np.array([first.block]), self.reader.grid.box(first.block))
        return [
            BlockScores(
                call.core, scores, threshold, held.voxels[:, *call.core.within(held.box)].reshape(-1, *scores.shape)
            )
            for call, scores in found
        ]

    def _read_all_channels(self, ids: Ints, box: Box) -> Slab:
        return Slab(ids, box, self.reader.read(box, self._all_channels, int(ids[0])))
