"""The detectors that a worker has loaded. They outlive an image, so a cohort loads each model once."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from cascade_dask.detectors import Detector
from cascade_dask.detectors.base import Scorer, View
from cascade_dask.errors import wrap_errors

_VIEWS_HELD = 8


class Models:
    """One detector's scorers, which go when the detector does."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.scorers: dict[tuple[Hashable, str], Scorer] = {}
        self.in_use: Counter[str] = Counter()


_loaded: dict[int, Models] = {}
_lock = threading.Lock()


@contextmanager
def scorer_of(detector: Detector, view: View, devices: list[str]) -> Iterator[Scorer]:
    """The detector, loaded for `view` on the least busy of `devices`."""
    with _lock:
        if id(detector) not in _loaded:
            _loaded[id(detector)] = Models()
            weakref.finalize(detector, _loaded.pop, id(detector))
        models = _loaded[id(detector)]
    with models.lock:
        device = min(devices, key=models.in_use.__getitem__)
        key = detector.view_key(view), device
        if key not in models.scorers:
            if len(models.scorers) >= _VIEWS_HELD * len(devices):
                del models.scorers[next(iter(models.scorers))]
            with wrap_errors(f"the {detector.kind} detector cannot be loaded"):
                models.scorers[key] = detector.load(view, device)
            object.__setattr__(models.scorers[key], "notes", view.notes)
        scorer = models.scorers[key]
        models.in_use[device] += 1
    try:
        yield scorer
    finally:
        with models.lock:
            models.in_use[device] -= 1
