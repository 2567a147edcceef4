"""The detectors that a process has loaded. They outlive an image, so a cohort loads each model once."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from cascade_dask.detectors import Detector
from cascade_dask.detectors.base import Scorer, View
from cascade_dask.engine.stages import ResolvedStage
from cascade_dask.errors import InputError, in_stage, wrap_errors
from cascade_dask.executor.allocator import HeapReserve
from cascade_dask.executor.devices import torch_devices
from cascade_dask.image import Image
from cascade_dask.image.opening import open_marked

_VIEWS_HELD = 8
"""The most scorers of one detector that are kept for each device."""


class Scorers:
    """One detector's scorers, by view and device. `with_scratch` is applied to each mask that it opens."""

    def __init__(self) -> None:
        self.with_scratch: Callable[[Image], Image] = lambda image: image
        self._lock = threading.Lock()
        self._loaded: dict[tuple[Hashable, str], Scorer] = {}
        self._in_use: Counter[str] = Counter()
        self._reserve = HeapReserve()

    def clear(self) -> None:
        self._loaded.clear()
        self._reserve.release()

    def open_mask(self, source: Any, **options: Any) -> Image:
        return self.with_scratch(open_marked(source, **options))

    def acquire(self, detector: Detector, view: View, devices: list[str]) -> tuple[Scorer, str]:
        """The detector, loaded for `view`, and the least busy of `devices`, which it is on."""
        with self._lock:
            device = min(devices, key=self._in_use.__getitem__)
            key = detector.view_key(view), device
            scorer = self._loaded.get(key)
            if scorer is None:
                if len(self._loaded) >= _VIEWS_HELD * len(devices):
                    del self._loaded[next(iter(self._loaded))]
                with wrap_errors(f"the {detector.kind} detector cannot be loaded"):
                    scorer = detector.load(view, device)
                if not isinstance(scorer, Scorer):
                    raise InputError(
                        f"the {detector.kind} detector's load returned a {type(scorer).__name__}, but must return a "
                        "Scorer, such as Filter(InputSpec.known(halo), function)"
                    )
                object.__setattr__(scorer, "notes", view.notes)
                self._loaded[key] = scorer
            self._in_use[device] += 1
            if detector.uses_torch and device == "cpu":
                self._reserve.extend_to_this_thread()
        return scorer, device

    def release(self, device: str) -> None:
        with self._lock:
            self._in_use[device] -= 1


_by_detector: dict[int, Scorers] = {}
_lock = threading.Lock()


def scorers_of(detector: Detector) -> Scorers:
    """The scorers of `detector` in this process, which go when it does."""
    with _lock:
        if id(detector) not in _by_detector:
            _by_detector[id(detector)] = Scorers()
            weakref.finalize(detector, _forget, id(detector))
        return _by_detector[id(detector)]


def _forget(key: int) -> None:
    _by_detector.pop(key).clear()


def view_of(stage: ResolvedStage) -> View:
    """What `stage` shows its detector."""
    open_mask = functools.partial(scorers_of(stage.detector).open_mask, formats=stage.image.formats)
    return View(stage.image, stage.level, stage.channels, open_mask)


@contextmanager
def loaded_scorer(stage: ResolvedStage) -> Iterator[Scorer]:
    """The stage's detector, loaded on one of this task's devices."""
    scorers = scorers_of(stage.detector)
    with in_stage(stage.index):
        devices = torch_devices() if stage.detector.uses_torch else ["cpu"]
        scorer, device = scorers.acquire(stage.detector, view_of(stage), devices)
    try:
        yield scorer
    finally:
        scorers.release(device)
