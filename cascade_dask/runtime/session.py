"""What each worker holds for the length of a run."""

from __future__ import annotations

import os
import sysconfig
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from cascade_dask import checks
from cascade_dask.detectors import Detector, Function
from cascade_dask.detectors.base import Scorer, View
from cascade_dask.errors import CascadeError, InputError, RunError, cause
from cascade_dask.image import Image, Source
from cascade_dask.planning.binding import Bound, in_stage
from cascade_dask.planning.cascade import Cascade
from cascade_dask.readers import open_marked
from cascade_dask.recipe import as_cascade
from cascade_dask.runtime import devices
from cascade_dask.runtime.models import scorer_of

T = TypeVar("T")

_PAUSES_S = (0.05, 0.4, 2.0)


def _is_network(detector: Detector) -> bool:
    """A function on a GPU chooses its own library and device."""
    return detector.uses_gpu and not isinstance(detector, Function)


def _users_line(error: BaseException) -> str:
    """Where in the user's own code an error arose, since its traceback stays on the worker."""
    ours = (os.path.dirname(os.path.dirname(__file__)), *sysconfig.get_paths().values())
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    return f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})" if frames else ""


def retried(action: Callable[[], T], failure: Callable[[], str]) -> T:
    """The result of `action`, which gets several tries. A CascadeError is final."""
    for pause in (*_PAUSES_S, None):
        try:
            return action()
        except CascadeError:
            raise
        except (Exception, SystemExit) as error:
            if pause is None:
                message = f"{failure()} after {len(_PAUSES_S) + 1} tries: {cause(error)}{_users_line(error)}"
                raise RunError(message) from None
            time.sleep(pause)
    raise AssertionError


@dataclass(frozen=True)
class Task:
    """`function(session, *args)`. `about` says what it was doing, should it kill its worker."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    about: Callable[[], str] | None = None


@dataclass
class Session:
    """The first argument of every task.

    `places` gives each GPU worker's rank on its host and the number of them there; `place` is this worker's.
    On a worker, `shared` gives a mask, under a name for it, the scratch that the image has.
    """

    image: Image
    cascade: Cascade
    device: str = "auto"
    places: dict[str, tuple[int, int]] = field(default_factory=dict)
    place: tuple[int, int] = (0, 1)
    shared: Callable[[Image, str], Image] | None = None

    @classmethod
    def checked(cls, image: Image, cascade: Any, device: str) -> Session:
        device = "cuda" if checks.folded(device) == "gpu" else device
        return cls(image, as_cascade(cascade), checks.choice("device", device, ("auto", "cpu", "cuda")))

    @property
    def has_models(self) -> bool:
        """Whether any stage's tasks go to GPU workers, where there are some."""
        return any(stage.model.uses_gpu for stage in self.cascade.stages)

    @property
    def wants_gpus(self) -> bool:
        return self.has_models and self.device != "cpu"

    @property
    def needs_torch(self) -> bool:
        return any(_is_network(stage.model) for stage in self.cascade.stages)

    def source(self, stage: Bound) -> Source:
        return self.image.source(stage.level_index, stage.downsample, stage.step)

    def view(self, stage: Bound) -> View:
        def open_mask(source: Any, **options: Any) -> Image:
            mask = open_marked(source, **options)
            return self.shared(mask, f"mask of stage {stage.index}") if self.shared else mask

        return View(self.image, stage.level, stage.channels, open_mask)

    @contextmanager
    def scorer(self, stage: Bound) -> Iterator[Scorer]:
        detector = self.cascade.stages[stage.index].model
        with ExitStack() as stack:
            with in_stage(stage.index):
                choices = self._devices() if _is_network(detector) else ["cpu"]
                scorer = stack.enter_context(scorer_of(detector, self.view(stage), choices))
            yield scorer

    def _devices(self) -> list[str]:
        if self.device == "cpu":
            return ["cpu"]
        import torch

        if gpus := torch.cuda.device_count() if torch.cuda.is_available() else 0:
            return [f"cuda:{index}" for index in devices.share(gpus, *self.place)]
        if self.device == "cuda":
            raise InputError('device is "cuda", but torch sees no GPU on the worker. Use "auto" or "cpu".')
        return ["cpu"]
