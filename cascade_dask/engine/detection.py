"""From blocks to fragments of objects: read, call the detector, threshold and encode."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from cascade_dask.detectors.base import Patch, Scorer
from cascade_dask.engine.fragment_pages import no_fragments
from cascade_dask.engine.hints import Hints
from cascade_dask.engine.journal import BlockDigest
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.missing_chunks import AbsentChunks
from cascade_dask.engine.reading import BlockInput, Reader
from cascade_dask.errors import InputError, RunError
from cascade_dask.geometry import Box, Ints
from cascade_dask.image import Array
from cascade_dask.objects import Fragments
from cascade_dask.retry import retried

Found = tuple[BlockInput, Any]
"""A call, and the part of its output that belongs to its block. That is None if nothing is above the threshold."""


class Detection(ABC):
    """One task's use of a scorer. A subclass knows one form of the scorer's output.

    Blocks are given as `groups`, each an array of the ids of neighbours. An output that can never be right raises
    `bad_output`.

    Attributes:
        digest: That of the block with most foreground so far.
        hints: What the outputs have shown besides their foreground.
    """

    def __init__(self, stage_plan: StagePlan, scorer: Scorer, bad_output: type[Exception] = RunError) -> None:
        self.stage_plan = stage_plan
        self.scorer = scorer
        self.bad_output = bad_output
        self.kind = stage_plan.stage.object_kind
        self.reader = Reader(stage_plan)
        self.digest: BlockDigest | None = None
        self.hints: list[Hints] = []
        self._all_channels = tuple(range(stage_plan.image.channels))
        self._absent_chunks = AbsentChunks(stage_plan, scorer)

    def fragments(self, groups: Iterable[Ints]) -> Fragments:
        """The fragments of blocks."""
        empty = no_fragments(self.stage_plan)
        return empty.join([empty, *self.parts(groups)])

    def parts(self, groups: Iterable[Ints]) -> Iterator[Fragments]:
        """The same fragments in small parts, so that the caller need not hold all of them."""
        outputs = self._run(self._calls(groups), self.stage_plan.stage.threshold)
        if self.stage_plan.tiling.shares_calls:
            outputs = itertools.chain.from_iterable(itertools.starmap(self._by_block, outputs))
        for block, planes in itertools.groupby(outputs, _block_of):
            found = [(call, output) for call, output in planes if output is not None]
            parts = self._encode(found) if found else []
            if found or self.digest is None:
                self._keep_if_fullest(block, parts)
            yield from parts

    def accepted(self, groups: Iterable[Ints]) -> Iterator[Fragments]:
        """The fragments of blocks that are taken to be all foreground, without a call of the detector."""
        raise NotImplementedError("only a detector that scores voxels can have its blocks accepted")

    def bounds(self, fragments: Fragments) -> tuple[Ints, Ints]:
        """The lower and upper corners of the voxels that each fragment covers."""
        return self.kind.bounds(fragments, self.stage_plan.tiling)

    def scores(self, groups: Iterable[Ints]) -> Iterator[tuple[Box, Array]]:
        """Where each block lies, or each of its planes, and its voxels' scores whatever the threshold."""
        if self.stage_plan.tiling.shares_calls:
            groups = (block for ids in groups for block in ids.reshape(-1, 1))
        return self._score_maps(self._calls(groups))

    def together(self, ids: Ints, box: Box) -> Iterator[tuple[Box, Array]]:
        """The same as `scores`, but from one call on the `box` that neighbouring blocks fill."""
        return self._score_maps(self.reader.cuts(self.reader.whole(ids), (np.array([box.lo]), np.array([box.hi]))))

    def scores_of(self, call: BlockInput) -> Array:
        """The scores of one call's core, whatever the threshold."""
        scores = self._score_map(call, self._run_alone(call, -math.inf))
        return np.full(call.core.shape[-self.stage_plan.window.ndim :], -np.inf) if scores is None else scores

    @abstractmethod
    def _outputs(self, patches: Iterable[Patch], floor: float) -> Iterator[Array | None]:
        """The scorer's output for each patch. It may leave out what scores no more than `floor`."""

    @abstractmethod
    def _own_part(self, call: BlockInput, output: Array, threshold: float) -> Any:
        """The part of an output that belongs to the call's block, or None if none of that is above `threshold`."""

    @abstractmethod
    def _encode(self, found: list[Found]) -> list[Fragments]:
        """The fragments of one block, from the calls that found something in it."""

    @abstractmethod
    def _score_map(self, call: BlockInput, own_part: Any) -> Array | None:
        """A score for each voxel of the call's core, or None if it has none."""

    def _by_block(self, call: BlockInput, own_part: Any) -> Iterator[Found]:
        """A shared call's output, cut into its blocks. Those without foreground may be left out, but not all."""
        raise NotImplementedError("only a detector that scores voxels can share calls")

    def _patch(self, call: BlockInput) -> Patch:
        """What the scorer is given for a call."""
        return call.patch

    def _calls(self, groups: Iterable[Ints]) -> Iterator[BlockInput]:
        slabs = self.reader.slabs(groups)
        while some := list(itertools.islice(slabs, self.reader.slabs_at_once)):
            for slab in some:
                self._absent_chunks.check(slab)
            calls = itertools.chain.from_iterable(map(self.reader.cuts, some))
            # Calls of one shape come in a row, so that they batch.
            yield from sorted(calls, key=_shape_of) if self.stage_plan.tiling.shares_calls else calls

    def _score_maps(self, calls: Iterator[BlockInput]) -> Iterator[tuple[Box, Array]]:
        for call, own_part in self._run(calls, -math.inf):
            if (scores := self._score_map(call, own_part)) is not None:
                yield call.core, scores

    def _run(self, calls: Iterator[BlockInput], threshold: float) -> Iterator[Found]:
        """Stream `calls` through the scorer, which may take several at once."""
        waiting: deque[BlockInput] = deque()
        read_errors: list[Exception] = []

        def patches() -> Iterator[Patch]:
            # A reader's error must not pass through the scorer, where it would be taken for the detector's.
            try:
                for call in calls:
                    waiting.append(call)
                    yield self._patch(call)
            except Exception as error:
                read_errors.append(error)

        while True:
            try:
                for output in self._outputs(patches(), self._floor(threshold)):
                    own_part = None if output is None else self._own_part(waiting[0], output, threshold)
                    yield waiting.popleft(), own_part
                break
            except (Exception, SystemExit) as error:
                if isinstance(error, RunError) or not waiting:
                    raise
            # Any block of the batch may be to blame, so each is tried alone.
            while waiting:
                call = waiting.popleft()
                yield call, self._run_alone(call, threshold)
        if read_errors:
            raise read_errors[0]
        unanswered = waiting[0] if waiting else next(calls, None)
        if unanswered is not None:
            raise RunError(f"{self.reader.where(unanswered.block)}: the detector gave no scores")

    def _run_alone(self, call: BlockInput, threshold: float) -> Any:
        """The block's own part of one call, which is tried again if it fails. Errors name the block."""

        def attempt() -> Any:
            output = next(self._outputs([self._patch(call)], self._floor(threshold)))
            return None if output is None else self._own_part(call, output, threshold)

        try:
            return retried(attempt, lambda: f"{self.reader.where(call.block)}: the detector failed")
        except InputError as error:
            raise self.bad_output(f"{self.reader.where(call.block)}: {error}") from None

    def _floor(self, threshold: float) -> float:
        """The lowest score of interest. A gate that watches for near misses needs those below its threshold too."""
        if self.stage_plan.watched_stage is None:
            return threshold
        # A probability under half of the threshold is never near, and a forest saves much by not finishing it.
        return threshold / 2 if 0 < threshold <= 1 else -math.inf

    def _note_near_misses(self, call: BlockInput, scores: Array, peak: float) -> None:
        if (hints := Hints.of_scores(self.stage_plan, scores, call.core, peak)) is not None:
            self.hints.append(hints)

    def _keep_if_fullest(self, block: int, parts: list[Fragments]) -> None:
        amount = sum(int(part.amounts.sum()) for part in parts)
        if self.digest is None or amount > self.digest.voxels:
            score_sum = sum(float(part["score"].sum()) for part in parts)
            self.digest = BlockDigest(block, amount, score_sum, *_longest(parts))


def _shape_of(call: BlockInput) -> tuple[int, ...]:
    return *call.patch.voxels.shape, *(end for part in call.keep for end in (part.start, part.stop))


def _block_of(found: Found) -> int:
    call, _ = found
    return call.block


def _longest(parts: list[Fragments]) -> tuple[int, int]:
    """The keys at which the fragment with most foreground starts and stops. Of equals, it is the first."""
    start = length = 0
    for part in filter(len, parts):
        amounts = part.amounts
        row = amounts.argmax()
        if amounts[row] > length:
            start, length = int(part.start[row]), int(amounts[row])
    return start, start + length
