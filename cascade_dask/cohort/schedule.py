"""The order in which a cohort's images run, and how many run at once."""

from __future__ import annotations

import contextvars
import itertools
import logging
import math
from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import psutil

from cascade_dask.cohort.image_runs import ImageOutcome, ImageRuns
from cascade_dask.cohort.members import Member, MemberChecks
from cascade_dask.cohort.progress import CohortProgress
from cascade_dask.errors import CascadeError
from cascade_dask.image import Image
from cascade_dask.image.formats.arrays import IN_MEMORY

logger = logging.getLogger(__name__)

_MOST_IMAGES = 64
"""Each running image has two threads and a few open files, of which macOS allows 256 by default."""
_IMAGES_PER_SLOT = 2
"""While the driver opens one image or draws its report, another can use the slot."""
_OPENED_AHEAD = 4
_BYTES_PER_SLOT = 2**28
"""What the running images may hold on the workers: a quarter of the 1 GiB that a slot is sized for."""
_DRIVER_SPARE_BYTES = 2**30
_POLL_S = 0.05


@dataclass
class _Running:
    """An image in a thread. `held_bytes` is what it may hold on the workers, for each slot."""

    member: Member
    held_bytes: float
    has_overlapped: bool = False


class Schedule:
    """Runs a cohort's images, in three phases.

    1. One at a time and in the list's order, until what they share is settled. So no result depends on timing.
    2. The rest, overlapping: an image starts when the earlier ones leave slots and memory free.
    3. One at a time again, those that failed while they overlapped, since another may have killed their workers.
    """

    def __init__(
        self, members: Sequence[Member], runs: ImageRuns, checks: MemberChecks, progress: CohortProgress
    ) -> None:
        self._runs = runs
        self._checks = checks
        self._progress = progress
        self._waiting = deque(members)
        self._opening: dict[Member, Future[Image]] = {}
        self._running: dict[Future[ImageOutcome], _Running] = {}
        self._to_run_alone: list[Member] = []
        self._outcomes: dict[str, ImageOutcome] = {}

    def run(self) -> dict[str, ImageOutcome]:
        """Each image's outcome, by name."""
        while self._waiting and not self._runs.has_begun:
            self._begin_with_next()
        while self._waiting and (not self._runs.is_settled or self._runs.executor.is_serial):
            self._run_alone(self._waiting.popleft())
        if self._waiting:
            self._run_overlapping()
        for member in sorted(self._to_run_alone, key=lambda member: member.index):
            logger.info("%s failed beside other images, and is tried alone", member.name)
            self._run_alone(member)
        return self._outcomes

    def _begin_with_next(self) -> None:
        """Begin the cohort with the next image, which stays next unless it fails."""
        member = self._waiting[0]
        try:
            image = self._open(member)
            self._runs.begin(member, image)
        except CascadeError as error:
            self._end(self._waiting.popleft(), self._runs.failure(member, error))
        else:
            self._opening[member] = Future()
            self._opening[member].set_result(image)

    def _run_alone(self, member: Member) -> None:
        try:
            outcome = self._runs.run(member, self._open(member), self._progress.start(member))
        except CascadeError as error:
            outcome = self._runs.failure(member, error)
        self._end(member, outcome)

    def _run_overlapping(self) -> None:
        with ThreadPoolExecutor(_MOST_IMAGES + _OPENED_AHEAD, "cohort") as threads:
            try:
                while self._waiting or self._running:
                    self._start_images(threads)
                    awaited: list[Future[Any]] = [future for future in self._opening.values() if not future.done()]
                    awaited.extend(self._running)
                    wait(awaited, _POLL_S, FIRST_COMPLETED)
                    for future in [future for future in self._running if future.done()]:
                        self._take_in(future)
            except BaseException:
                # Only this thread sees a Ctrl-C, and the others must end before their cluster does.
                self._runs.executor.stop()
                raise

    def _start_images(self, threads: ThreadPoolExecutor) -> None:
        """Start the next images, as far as they are open and there is room."""
        while self._waiting:
            for member in itertools.islice(self._waiting, _OPENED_AHEAD):
                if member not in self._opening:
                    self._opening[member] = threads.submit(member.open)
            member = self._waiting[0]
            opening = self._opening[member]
            if not opening.done():
                return
            if opening.exception() is None and not self._has_room_for(opening.result()):
                return
            self._waiting.popleft()
            try:
                self._start(member, self._open(member), threads)
            except CascadeError as error:
                self._end(member, self._runs.failure(member, error))

    def _has_room_for(self, image: Image) -> bool:
        if not self._running:
            return True
        held = sum(running.held_bytes for running in self._running.values())
        return (
            len(self._running) < min(_IMAGES_PER_SLOT * self._slots(), _MOST_IMAGES)
            and self._runs.executor.has_room()
            and held + _held_bytes(image, self._slots()) <= _BYTES_PER_SLOT
            and psutil.virtual_memory().available >= _DRIVER_SPARE_BYTES
        )

    def _start(self, member: Member, image: Image, threads: ThreadPoolExecutor) -> None:
        logger.debug("%s starts beside %d other image(s)", member.name, len(self._running))
        progress = self._progress.start(member)
        # In this thread's context, by which Dask's log knows the run's own cluster.
        future = threads.submit(contextvars.copy_context().run, self._runs.run, member, image, progress)
        self._running[future] = _Running(member, _held_bytes(image, self._slots()))
        if len(self._running) > 1:
            for running in self._running.values():
                running.has_overlapped = True

    def _take_in(self, future: Future[ImageOutcome]) -> None:
        running = self._running.pop(future)
        try:
            outcome = future.result()
        except CascadeError as error:
            outcome = self._runs.failure(running.member, error)
        if outcome.has_failed and not outcome.is_bad_input and running.has_overlapped:
            self._to_run_alone.append(running.member)
            self._progress.postpone(running.member)
        else:
            self._end(running.member, outcome)

    def _open(self, member: Member) -> Image:
        """The member's image, checked against the earlier ones."""
        opening = self._opening.pop(member, None)
        image = member.open() if opening is None else opening.result()
        self._checks.check(member, image)
        return image

    def _end(self, member: Member, outcome: ImageOutcome) -> None:
        self._outcomes[member.name] = outcome
        self._progress.end(member, outcome.row)

    def _slots(self) -> int:
        return max(self._runs.executor.slots(), 1)


def _held_bytes(image: Image, slots: int) -> float:
    """About what the workers hold of a running image, for each slot.

    Each has a copy of an array, and keeps the chunks of a file that it has read, up to its cache's size. Two images
    always fit, so that the second can use the slots that the first leaves idle as it ends.
    """
    size = math.prod(image.levels[0].shape) * image.channels * image.dtype.itemsize
    held = size if IN_MEMORY in image.location else size / slots
    return min(held, _BYTES_PER_SLOT / 2)
