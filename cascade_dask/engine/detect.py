"""From blocks to runs of foreground: read, score, threshold."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from cascade_dask.detectors.base import Patch, Scorer
from cascade_dask.engine.faces import face_checksums
from cascade_dask.engine.hints import Hints
from cascade_dask.engine.journal import BlockDigest
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.missing_chunks import AbsentChunks
from cascade_dask.engine.reading import BlockInput, Reader
from cascade_dask.engine.score_checks import ScoreCheck
from cascade_dask.engine.window import checked
from cascade_dask.errors import InputError, RunError
from cascade_dask.geometry import Box, Ints
from cascade_dask.image import Array
from cascade_dask.objects import Runs, encode
from cascade_dask.objects.runs import longest_run
from cascade_dask.retry import retried


def score_columns(plan: StagePlan, channels: int) -> int:
    """How many sums a run has. A gate's intensities are never reported."""
    values = 1 if plan.is_gate else 1 + channels
    if not plan.stage.finds_boxes:
        return values
    from cascade_dask.objects.sightings import columns

    return values + columns(len(plan.stage.level.shape))


def detection_for(plan: StagePlan, scorer: Scorer, bad_output: type[Exception] = RunError) -> Detection:
    """The kind of `Detection` that a stage needs. Only boxes load Numba."""
    if not plan.stage.finds_boxes:
        return Detection(plan, scorer, bad_output)
    from cascade_dask.engine.detect_boxes import BoxDetection

    return BoxDetection(plan, scorer, bad_output)


class Detection:
    """One task's use of a scorer. It keeps the block with most foreground as a witness."""

    def __init__(self, plan: StagePlan, scorer: Scorer, bad_output: type[Exception] = RunError) -> None:
        self.plan, self.scorer, self.bad_output = plan, scorer, bad_output
        self.reader = Reader(plan)
        self.absent_chunks = AbsentChunks(plan, scorer)
        self.channels = tuple(range(plan.image.channels))
        self.columns = score_columns(plan, len(self.channels))
        self.witness: BlockDigest | None = None
        self.hints: list[Hints] = []
        self.threshold = plan.stage.threshold
        self._score_check = ScoreCheck.of(plan.stage.settings, plan)
        self._faces: list[tuple[int, int]] = []

    def runs(self, groups: Iterable[Ints]) -> Runs:
        """The foreground of blocks, given as arrays of neighbours."""
        return Runs.join(list(self.parts(groups)), self.columns)

    def parts(self, groups: Iterable[Ints]) -> Iterator[Runs]:
        """The same foreground in small parts, so that the caller need not hold all of it."""
        for _, planes in itertools.groupby(self._scored(self._cuts(groups)), lambda item: item[0].block):
            cuts = list(planes)
            found = [(cut, scores) for cut, scores in cuts if scores is not None]
            if self._score_check is not None:
                for _, scores in found:
                    self._score_check.check(scores)
            if found or self.witness is None:
                runs = self._encode(found, self.plan.stage.threshold)
                self._testify(cuts[0][0], runs)
                yield from runs
        if self._faces:
            self.hints.append(Hints(faces=np.array(self._faces, np.int64)))
            self._faces = []

    def bounds(self, runs: Runs) -> tuple[Ints, Ints]:
        """The lower and upper corners of what `runs` stand for."""
        return self.plan.stage.raster.bounds(runs.start, runs.stop)

    def scores(self, groups: Iterable[Ints]) -> Iterator[tuple[Box, Array]]:
        """The scores of each block, or of each of its planes, whatever the threshold."""
        self.threshold = -math.inf
        return ((cut.core, scores) for cut, scores in self._scored(self._cuts(groups)) if scores is not None)

    def scores_of(self, cut: BlockInput) -> Array:
        """The scores of one cut's core, whatever the threshold."""
        self.threshold = -math.inf
        scores = self._alone(cut)
        return np.full(cut.core.shape[-self.plan.window.ndim :], -np.inf) if scores is None else scores

    def together(self, ids: Ints, box: Box) -> Iterator[tuple[Box, Array]]:
        """As `scores`, but from one call on the `box` that neighbouring blocks fill."""
        self.threshold = -math.inf
        cuts = self.reader.cuts(self.reader.whole(ids), (np.array([box.lo]), np.array([box.hi])))
        return ((cut.core, scores) for cut, scores in self._scored(cuts) if scores is not None)

    @property
    def _floor(self) -> float:
        """A gate that watches for near misses needs the scores below its threshold too."""
        if self.plan.watched_stage is None:
            return self.threshold
        # A probability under half of the threshold is never near, and a forest saves much by not finishing it.
        return self.threshold / 2 if 0 < self.threshold <= 1 else -math.inf

    def filled(self, groups: Iterable[Ints]) -> Iterator[Runs]:
        """Blocks as all foreground, in parts, without calling the detector. Their voxels score 1."""
        for _, cuts in itertools.groupby(self._cuts(groups), lambda cut: cut.block):
            ones = [(cut, np.ones(cut.core.shape[-self.plan.window.ndim :], bool)) for cut in cuts]
            yield from self._encode(ones, 0.5)

    def _cuts(self, groups: Iterable[Ints]) -> Iterator[BlockInput]:
        for slab in self.reader.slabs(groups):
            self.absent_chunks.check(slab)
            yield from self.reader.cuts(slab)

    def _scored(self, cuts: Iterator[BlockInput]) -> Iterator[tuple[BlockInput, Array | None]]:
        """Each cut's scores, or None where all are background."""
        waiting: deque[BlockInput] = deque()
        read_errors: list[Exception] = []

        def feed() -> Iterator[Patch]:
            # A reader's error must not pass through the scorer, where it would be taken for the detector's.
            try:
                for cut in cuts:
                    waiting.append(cut)
                    yield cut.patch
            except Exception as error:
                read_errors.append(error)

        while True:
            try:
                for scores in self._detect(feed()):
                    kept = self._kept(waiting[0], scores)
                    yield waiting.popleft(), kept
                break
            except (Exception, SystemExit) as error:
                if isinstance(error, RunError) or not waiting:
                    raise
            # Any block of the batch may be to blame, so each is tried alone.
            while waiting:
                yield waiting[0], self._alone(waiting.popleft())
        if read_errors:
            raise read_errors[0]
        if unscored := waiting[0] if waiting else next(cuts, None):
            raise RunError(f"{self.reader.where(unscored.block)}: the detector gave no scores")

    def _detect(self, patches: Iterable[Patch]) -> Iterator[Array | None]:
        return self.scorer.scores(patches, self._floor)

    def _alone(self, cut: BlockInput) -> Array | None:
        def score() -> Array | None:
            return self._kept(cut, next(self._detect([cut.patch])))

        try:
            return retried(score, lambda: f"{self.reader.where(cut.block)}: the detector failed")
        except InputError as error:
            raise self.bad_output(f"{self.reader.where(cut.block)}: {error}") from None

    def _kept(self, cut: BlockInput, scores: Array | None) -> Array | None:
        if scores is None:
            return None
        core = checked(scores, cut.patch.voxels.shape[1:], self.plan.window.trim)[cut.keep]
        peak = core.max()
        if peak != peak and np.isnan(cut.patch.voxels).any():
            raise InputError("the image holds NaN. Replace it, or use a function that starts with numpy.nan_to_num.")
        if peak != peak:
            raise InputError("the detector returned NaN, which is neither foreground nor background")
        if self.plan.watched_stage is not None and (hints := Hints.of_scores(self.plan, core, cut.core, float(peak))):
            self.hints.append(hints)
        if self.plan.compares_faces:
            self._faces += face_checksums(self.plan, cut, scores)
        # A copy, because a function may reuse its output array for the block's next plane.
        return core.copy() if peak > self.threshold else None

    def _encode(self, found: list[tuple[BlockInput, Array]], threshold: float) -> list[Runs]:
        if not found:
            return []
        bound, first = self.plan.stage, found[0][0]
        held, voxels = first.slab.box, first.slab.voxels
        if self.plan.is_gate:
            voxels = voxels[:0]
        elif bound.channels != self.channels or not self.reader.reads_voxels:
            held = self.reader.grid.box(first.block)
            voxels = self.reader.read(held, self.channels, first.block)
        runs = []
        for cut, scores in found:
            values = voxels[:, *cut.core.within(held)].reshape(-1, *scores.shape)
            runs += encode(scores > threshold, [scores, *values], cut.core.lo, bound.raster, bool(bound.split))
        return runs

    def _testify(self, cut: BlockInput, runs: list[Runs]) -> None:
        voxels = sum(int((part.stop - part.start).sum()) for part in runs)
        if self.witness is None or voxels > self.witness.voxels:
            total = sum(float(part.sums[:, 0].sum()) for part in runs)
            longest = longest_run(runs)
            self.witness = BlockDigest(cut.block, voxels, total, *longest)
