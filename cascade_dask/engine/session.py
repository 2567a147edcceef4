"""What each worker holds for the length of a run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from cascade_dask import validation
from cascade_dask.cascade import Cascade
from cascade_dask.detectors import Detector, Function
from cascade_dask.detectors.base import Scorer, View
from cascade_dask.engine.scorers import scorer_of
from cascade_dask.engine.stages import ResolvedStage, in_stage
from cascade_dask.errors import InputError
from cascade_dask.executor import devices
from cascade_dask.image import Image, Source
from cascade_dask.image.formats import open_marked
from cascade_dask.recipe import as_cascade


def _is_network(detector: Detector) -> bool:
    """A function on a GPU chooses its own library and device."""
    return detector.uses_gpu and not isinstance(detector, Function)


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
        device = "cuda" if validation.folded(device) == "gpu" else device
        return cls(image, as_cascade(cascade), validation.choice("device", device, ("auto", "cpu", "cuda")))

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

    def source(self, stage: ResolvedStage) -> Source:
        return self.image.source(stage.level_index, stage.downsample, stage.step)

    def view(self, stage: ResolvedStage) -> View:
        def open_mask(source: Any, **options: Any) -> Image:
            mask = open_marked(source, **options)
            return self.shared(mask, f"mask of stage {stage.index}") if self.shared else mask

        return View(self.image, stage.level, stage.channels, open_mask)

    @contextmanager
    def scorer(self, stage: ResolvedStage) -> Iterator[Scorer]:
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
