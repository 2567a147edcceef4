"""The detectors that a worker has loaded. They outlive an image, so a cohort loads each model once."""

from __future__ import annotations

import math
import threading
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from cascade_dask.detectors import Detector, Function, Mask, Torch
from cascade_dask.detectors.base import Scorer, View
from cascade_dask.errors import blame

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
        key = _seen_of(detector, view), device
        if key not in models.scorers:
            if len(models.scorers) >= _VIEWS_HELD * len(devices):
                del models.scorers[next(iter(models.scorers))]
            with blame(f"the {detector.kind} detector cannot be loaded"):
                models.scorers[key] = detector.load(view, device)
            object.__setattr__(models.scorers[key], "notes", view.notes)
        scorer = models.scorers[key]
        models.in_use[device] += 1
    try:
        yield scorer
    finally:
        with models.lock:
            models.in_use[device] -= 1


def _seen_of(detector: Detector, view: View) -> Hashable:
    """As much of a view as the detector's loading depends on."""
    seen = view.axes, view.channels, view.dtype
    if isinstance(detector, Function | Torch):
        return seen
    if isinstance(detector, Mask):
        return view.image.axes, view.image.levels[0].shape, view.level
    scale = (*(view.voxel_size or ()), *view.level.factors)
    # A network only checks the scale, and that of one scanner's slides differs in the third digit.
    scale = tuple(round(math.log(size) / 0.04) for size in scale) if detector.uses_gpu else scale
    return seen, scale, view.channel_names, view.image.channel_names
