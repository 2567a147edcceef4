"""Keeps a run's progress in its output folder, where `cascade-dask status` can read it from anywhere."""

from __future__ import annotations

import threading
import time
from contextlib import suppress

from cascade_dask.errors import cause
from cascade_dask.progress import Progress
from cascade_dask.results.claim import Claim
from cascade_dask.results.status import BEAT_S
from cascade_dask.storage import names


class StatusWriter(Progress):
    """Progress that is kept in a run's folder.

    It passes progress on to `shown`, and writes it down every few seconds and when the attempt ends.
    """

    def __init__(self, shown: Progress, held: Claim) -> None:
        self.shown = shown
        self.claim = held
        self._ended = threading.Event()
        self._beat = threading.Thread(target=self._keep_writing, daemon=True)
        self._note = ""
        self._error = ""
        self._is_written = False
        super().start("starting")

    def fail(self, error: str) -> None:
        """End as failed, though nothing is raised."""
        self._error = error

    def __enter__(self) -> StatusWriter:
        self._beat.start()
        return self

    def __exit__(self, *failure: object) -> None:
        self._ended.set()
        self._beat.join()
        _, raised, _ = failure
        error = cause(raised) if isinstance(raised, Exception) else self._error
        self._write("failed" if error else "stopped", error)
        with suppress(Exception):
            if self.claim.has_begun and self.claim.folder.read_json(names.SUMMARY):
                self.claim.clear_journal()  # A last beat may have crossed its removal.

    def start(self, title: str, unit: str = "blocks") -> None:
        super().start(title, unit)
        self._note = ""
        self.shown.start(title, unit)

    def update(self, done: int, total: int) -> None:
        super().update(done, total)
        self._note = ""
        self.shown.update(done, total)

    def note(self, text: str) -> None:
        self._note = text
        self.shown.note(text)

    def finish(self, text: str) -> None:
        self._note = text
        self.shown.finish(text)

    def _keep_writing(self) -> None:
        while not self._ended.wait(BEAT_S if self._is_written else BEAT_S / 10):
            self._write("running")

    def _write(self, state: str, error: str | None = None) -> None:
        # A status that cannot be written must not cost the run, or hide the error that ended it.
        with suppress(Exception):
            if self.claim.has_begun and not self.claim.folder.read_json(names.SUMMARY):
                self.claim.confirm()
                counts = {"done": self.done, "total": self.total, "unit": self.unit, "note": self._note or self.left()}
                status = {"state": state, "step": self.title, **counts, "error": error, "time": time.time()}
                self.claim.folder.write_json(names.STATUS, status)
                self._is_written = True
