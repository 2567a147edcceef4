"""A cohort's progress: the steps of the earliest image that is running, and a line for each image that has ended."""

import threading
from typing import Any

from cascade_dask.cohort.members import Member
from cascade_dask.progress import Progress


class _ImageProgress(Progress):
    """One image's progress, which is passed on from the time when `show_on` is called."""

    def __init__(self) -> None:
        self._shown: Progress = Progress()
        self._lock = threading.Lock()
        super().start("starting")
        self._shown.start(self.title)

    def show_on(self, shown: Progress) -> None:
        with self._lock:
            self._shown = shown
            shown.start(self.title, self.unit)
            if self.total:
                shown.update(self.done, self.total)

    def start(self, title: str, unit: str = "blocks") -> None:
        with self._lock:
            super().start(title, unit)
            self._shown.start(title, unit)

    def update(self, done: int, total: int) -> None:
        with self._lock:
            super().update(done, total)
            self._shown.update(done, total)

    def note(self, text: str) -> None:
        with self._lock:
            self._shown.note(text)

    def finish(self, text: str) -> None:
        with self._lock:
            self._shown.finish(text)


class CohortProgress:
    """Shows `count` images on `shown`, in the order in which they start, and counts those that end on `overall`."""

    def __init__(self, count: int, shown: Progress, overall: Progress) -> None:
        self._count = count
        self._shown = shown
        self._overall = overall
        self._ended = 0
        self._untold: dict[Member, _ImageProgress] = {}
        self._rows: dict[Member, dict[str, Any]] = {}
        self._followed: Member | None = None

    def start(self, member: Member) -> Progress:
        """The progress for the run of `member`."""
        progress = _ImageProgress()
        self._untold[member] = progress
        self._tell()
        return progress

    def end(self, member: Member, row: dict[str, Any]) -> None:
        """Note that `member` has finished or failed, with its row of the cohort's table."""
        self._ended += 1
        self._overall.update(self._ended, self._count)
        self._untold.setdefault(member, _ImageProgress())
        self._rows[member] = row
        self._tell()

    def postpone(self, member: Member) -> None:
        """Note that `member` has stopped, and will start again."""
        del self._untold[member]
        if self._followed is member:
            self._followed = None
        self._tell()

    def _tell(self) -> None:
        """Tell of the images that have ended, up to the first that is still running, and follow that one."""
        for member, progress in list(self._untold.items()):
            self._shown.subject(f"{member.name} ({member.index + 1} of {self._count})")
            row = self._rows.pop(member, None)
            if row is None:
                self._overall.note(member.name)
                if self._followed is not member:
                    self._followed = member
                    progress.show_on(self._shown)
                return
            del self._untold[member]
            self._shown.start(row["status"])
            if row["status"] == "failed":
                self._shown.finish(row["error"])
            else:
                self._shown.finish(f"{row['objects']:,} objects, {row['seconds']:.1f} s")
