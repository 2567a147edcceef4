"""Progress on standard error: bars on a terminal or in a notebook, and a periodic line in a batch log."""

from __future__ import annotations

import sys
import time
from datetime import timedelta
from typing import Any

_LINE_EVERY_S = 30.0


class Progress:
    """A context manager that shows nothing. Its subclasses do."""

    _subject = ""

    def subject(self, name: str) -> None:
        """Say which image the steps from now on are about."""
        self._subject = f"{name}, "

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def start(self, title: str, unit: str = "blocks") -> None:
        """Begin a step that counts `unit`."""
        self.title, self.unit, self.done, self.total = self._subject + title, unit, 0, 0
        self._from: tuple[float, int] | None = None

    def update(self, done: int, total: int) -> None:
        # The clock starts with the first result, so neither start-up nor resumed blocks skew the estimate.
        if self._from is None and self.total and done > self.done:
            self._from = time.monotonic(), done
        self.done, self.total = done, total

    def note(self, text: str) -> None:
        """Say what the step is doing now, other than running blocks."""

    def finish(self, text: str) -> None:
        """End the step with its outcome."""

    def left(self) -> str:
        if self._from is None or not self._from[1] < self.done < self.total:
            return ""
        each = (time.monotonic() - self._from[0]) / (self.done - self._from[1])
        return f"about {timedelta(seconds=round(each * (self.total - self.done)))} left"


class Lines(Progress):
    def __init__(self) -> None:
        self._said = time.monotonic()
        self.title = "starting"

    def update(self, done: int, total: int) -> None:
        super().update(done, total)
        self.note(f"{done:,} of {total:,} {self.unit}, {self.left()}".removesuffix(", "))

    def note(self, text: str) -> None:
        if time.monotonic() - self._said >= _LINE_EVERY_S:
            self.finish(text)

    def finish(self, text: str) -> None:
        self._said = time.monotonic()
        print(f"{self.title}: {text}", file=sys.stderr, flush=True)


class Bars(Progress):
    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TextColumn("{task.fields[text]}", markup=False),
            console=Console(stderr=True),
            redirect_stdout=False,
        )
        self._bar: Any = self._bars.add_task("starting", total=None, text="")
        self._fresh = True

    def __enter__(self) -> Progress:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._fresh:
            self._bars.remove_task(self._bar)
        self._bars.stop()

    def start(self, title: str, unit: str = "blocks") -> None:
        super().start(title, unit)
        if self._fresh or self._subject:
            self._bars.remove_task(self._bar)
        self._bar, self._fresh = self._bars.add_task(self.title, total=None, text=""), False

    def update(self, done: int, total: int) -> None:
        super().update(done, total)
        self._bars.update(
            self._bar, completed=done, total=total, text=f"{done:,} of {total:,} {self.unit}  {self.left()}"
        )

    def note(self, text: str) -> None:
        self._bars.update(self._bar, text=text)

    def finish(self, text: str) -> None:
        self._bars.update(self._bar, completed=1, total=1, text=text)


def open_progress(wanted: bool) -> Progress:
    if not wanted:
        return Progress()
    return Bars() if sys.stderr.isatty() or "ipykernel" in sys.modules else Lines()
