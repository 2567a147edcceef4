"""What a detector is: a small description that travels to the workers, and loads there as a scorer."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import xxhash

from cascade_dask import validation
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box, Level, Shape
from cascade_dask.image import Array, Image

_SAME_SCALE = 0.04
"""Voxel sizes within about this share of each other are one scale to a network."""


@dataclass(frozen=True)
class View:
    """What a stage shows its detector. `axes` are the spatial ones, without `t`.

    `picked` are the image's channels that are shown. A detector that loads adds its doubts to `notes`, for the user.
    """

    image: Image
    level: Level
    picked: Shape
    open_mask: Callable[..., Image]
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def channels(self) -> int:
        return len(self.picked)

    @property
    def channel_names(self) -> tuple[str, ...]:
        return tuple(self.image.channel_names[index] for index in self.picked)

    @property
    def axes(self) -> tuple[str, ...]:
        return self.image.spatial_axes

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.image.dtype

    @property
    def voxel_size(self) -> tuple[float, ...] | None:
        """Micrometres along each of `axes`, if known."""
        return self.level.voxel_size and self.level.voxel_size[-len(self.axes) :]


@dataclass(frozen=True)
class InputSpec:
    """What a scorer needs around a block. Tuples have one entry for each of its `ndim` axes.

    A scorer with fewer axes than the image is called plane by plane. A `halo` or `align` left as None is found
    by a probe. `trim` is what the scorer cuts from each side of its input; the halo includes it. `tile` is the
    only input shape that it takes, if there is just one.
    """

    ndim: int
    halo: Shape | None = None
    align: Shape | None = None
    trim: Shape | None = None
    tile: Shape | None = None

    @classmethod
    def known(cls, halo: Iterable[int]) -> InputSpec:
        """The context of an unstrided filter."""
        halo = tuple(halo)
        return cls(len(halo), halo, (1,) * len(halo))


class Patch(NamedTuple):
    """One input of a scorer: `voxels` has shape (channels, *ndim axes), halo included, and is read-only.

    `box` is where it lies in the level, on all axes of the image, and `extent` is that level's shape. A scorer
    serves many images, so it learns where an image ends from here, and never from the view that it was loaded for.
    """

    voxels: Array
    box: Box
    extent: Shape


class Scorer(ABC):
    """A loaded detector. One serves all the threads of a worker."""

    input_spec: InputSpec
    notes: Sequence[str] = ()

    @abstractmethod
    def scores(self, patches: Iterable[Patch], threshold: float | None) -> Iterator[Array | None]:
        """The scores of each patch, in order, with the patch's spatial shape less twice the trim.

        Given a `threshold`, None may stand for scores that are all finite and at or below it. Without one, the
        patches are probes: every score is wanted, and none is held to a range.
        """


@dataclass(frozen=True)
class Filter(Scorer):
    """A scorer that maps one patch's voxels to its scores."""

    input_spec: InputSpec
    function: Callable[[Array], Array]

    def scores(self, patches: Iterable[Patch], threshold: float | None) -> Iterator[Array]:
        return (self.function(patch.voxels) for patch in patches)


class Detector(ABC):
    """The base of all detectors. Each is a frozen dataclass, whose fields are its keys in a recipe.

    The attributes and properties below are all that the engine knows of a detector. Their defaults suit a filter
    that states its own halo and runs on a CPU.
    """

    kind: ClassVar[str]
    """Its name in a recipe."""
    threshold: ClassVar[float] = 0.5
    """The threshold of a stage that gives none."""
    reads_voxels: ClassVar[bool] = True
    """False if it scores a patch by its position alone, so that the image need not be read."""
    finds_boxes: ClassVar[bool] = False
    """Whether it gives boxes, and not a score for each voxel."""
    states_halo: ClassVar[bool] = True
    """Whether its scorer knows the halo that it needs. Otherwise the engine measures that."""
    reach_varies: ClassVar[bool] = False
    """Whether the halo that it needs can depend on the objects, so that it is tested again on each image."""
    has_unscaled_scores: ClassVar[bool] = False
    """Whether its scores can be on any scale, so that the default threshold may be far off."""
    is_mask: ClassVar[bool] = False
    """Whether it marks places of one image. Calibration leaves such a gate as it is."""
    is_learned_gate: ClassVar[bool] = False
    """Whether calibration made it, and so may replace it."""

    @property
    def uses_gpu(self) -> bool:
        """Whether its tasks go to GPU workers, where there are any."""
        return False

    @property
    def uses_torch(self) -> bool:
        """Whether it is a torch network, for which the engine chooses the device."""
        return self.uses_gpu

    @property
    def restricts(self) -> bool:
        """Whether, as a gate, it says where to count: only objects that touch its foreground are reported."""
        return False

    @property
    def may_return_labels(self) -> bool:
        """Whether its scores could be label numbers that nobody has declared, which would merge touching objects."""
        return False

    @property
    def is_cheap(self) -> bool:
        """Whether it costs about as much as one filter."""
        return False

    @property
    def suits_any_level(self) -> bool:
        """Whether calibration may move it to another level. A trained model belongs to its own."""
        return self.is_cheap

    def view_key(self, view: View) -> Hashable:
        """As much of `view` as `load` depends on. Images with equal keys share one loaded scorer."""
        scale = (*(view.voxel_size or ()), *view.level.factors)
        if self.uses_gpu:
            # A network only checks the scale, and that of one scanner's slides differs in the third digit.
            scale = tuple(round(math.log(size) / _SAME_SCALE) for size in scale)
        return view.axes, view.dtype, scale, view.channel_names, view.image.channel_names

    @abstractmethod
    def load(self, view: View, device: str) -> Scorer:
        """Load on a worker, once. `device` is "cpu" or "cuda:N". Raises InputError if `view` does not suit."""

    def settings(self) -> dict[str, Any]:
        """The keys of this detector in a recipe."""
        values = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.init}  # type: ignore[arg-type]
        return {"kind": self.kind, **{key: value for key, value in values.items() if value is not None}}

    def files(self) -> list[str]:
        """Every file, folder or URL that the detector reads."""
        path = getattr(self, "path", None)
        if isinstance(path, Image):
            return list(path.paths)
        return [os.fspath(path)] if isinstance(path, str | os.PathLike) else []

    def fingerprint(self) -> str:
        """Tells apart detectors with the same settings: a digest of named files, weights and source code."""
        return ""


def existing_file(key: str, path: Any) -> Path:
    found = validation.path(key, path).resolve()
    if not found.is_file():
        raise InputError(f"{key} names {found}, but there is no such file")
    return found


def file_digest(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def one_channel(kind: str, view: View) -> None:
    if view.channels != 1:
        raise InputError(
            f"the {kind} detector takes one channel, but the stage shows it {view.channels}. "
            f"Set the stage's channel, from 0 to {view.image.channels - 1}."
            + " If they are planes of a stack, give axes (--axes zyx)."
            * (view.channels > 4 and "z" not in view.axes)
        )
