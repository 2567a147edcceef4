"""What a detector is: a small description that travels to the workers, and loads there as a scorer."""

from __future__ import annotations

import dataclasses
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, SupportsIndex

import numpy as np

from cascade_dask import validation
from cascade_dask.detectors.cost import CallCost
from cascade_dask.detectors.fingerprint import Dependencies, dependencies_of_class
from cascade_dask.detectors.fingerprint.paths import file_digest, path_digest
from cascade_dask.detectors.imports import Imports
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box, Level, Shape
from cascade_dask.image import Array, Image

_SAME_SCALE = 0.04
"""Voxel sizes within about this share of each other are one scale to a network."""
_MOST_COLOURS = 4
"""Red, green, blue and alpha. More channels than this may be planes that were taken for channels."""


@dataclass(frozen=True)
class View:
    """What a stage shows its detector: some channels of one level of an image.

    Parameters
    ----------
    image : Image
        The image that is scanned.
    level : Level
        The stage's level of it.
    picked : tuple of int
        The indices of the channels that are shown.
    open_mask : callable
        Opens another image as a mask, with the options of `open_image`.
    notes : list of str
        Warnings for the user, to which a detector may add as it loads.
    """

    image: Image
    level: Level
    picked: Shape
    open_mask: Callable[..., Image]
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def channels(self) -> int:
        """The number of channels that are shown."""
        return len(self.picked)

    @property
    def channel_names(self) -> tuple[str, ...]:
        return tuple(self.image.channel_names[index] for index in self.picked)

    @property
    def axes(self) -> tuple[str, ...]:
        """The spatial axes, which leave out `t`."""
        return self.image.spatial_axes

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.image.dtype

    @property
    def voxel_size(self) -> tuple[float, ...] | None:
        """Micrometres along each of `axes`, if known."""
        if self.level.voxel_size is None:
            return None
        return self.level.voxel_size[-len(self.axes) :]


@dataclass(frozen=True)
class InputSpec:
    """The input that a scorer needs for a block. Each tuple has one entry for each of its `ndim` axes.

    Parameters
    ----------
    ndim : int
        The number of spatial axes that it takes. With fewer than the image has, it is called plane by plane.
    halo : tuple of int, optional
        The voxels on each side of a block that its scores depend on. Left out, it is measured.
    align : tuple of int, optional
        Its stride: inputs start and end on multiples of this. Left out, it is measured.
    trim : tuple of int, optional
        The voxels that it cuts from each side of its input. The halo includes them.
    tile : tuple of int, optional
        The only input shape that it takes, if there is just one.
    """

    ndim: int
    halo: Shape | None = None
    align: Shape | None = None
    trim: Shape | None = None
    tile: Shape | None = None

    @classmethod
    def known(cls, halo: Iterable[int]) -> InputSpec:
        """The input of a filter with this `halo` and no stride."""
        if not isinstance(halo, Iterable):
            raise InputError(f"the halo is {halo!r}, but needs an entry for each axis: [{halo!r}] * len(view.axes)")
        halo = tuple(halo)
        return cls(len(halo), halo, (1,) * len(halo))


class Patch(NamedTuple):
    """One input of a scorer.

    Parameters
    ----------
    voxels : numpy.ndarray
        Values as stored, with shape (channels, *axes), halo included. It is read-only.
    box : Box
        Where it lies in the level, on all axes of the image.
    extent : tuple of int
        The level's shape. A scorer serves many images, so it learns from here where an image ends, and never from
        the view that it was loaded for.
    keep : Box, optional
        The only part of the scores that is to be returned. It is given only to a scorer that `takes_keep`.
    """

    voxels: Array
    box: Box
    extent: Shape
    keep: Box | None = None


class Scorer(ABC):
    """A loaded detector. One serves all the threads of a worker.

    Attributes
    ----------
    input_spec : InputSpec
        The input that it needs for a block.
    takes_keep : bool
        Whether it returns just the `keep` of a patch that has one, and so can save the work on the rest.
    """

    input_spec: InputSpec
    notes: Sequence[str] = ()
    takes_keep = False

    @property
    def precision(self) -> str | None:
        """The floating-point type that it computes in, if it is a network."""
        return None

    @abstractmethod
    def scores(self, patches: Iterable[Patch], threshold: float | None) -> Iterator[Array | None]:
        """The scores of each patch, in order, with the patch's spatial shape less twice the trim.

        Given a `threshold`, None may stand for scores that are all finite and at or below it. Without one, the
        patches are probes: every score is wanted, and none is held to a range.
        """

    def known_input(self) -> InputSpec | None:
        """Its input with the halo and the stride, if it can work those out, so that they need not be measured."""
        return None

    def call_cost(self, halo: Shape, align: Shape) -> CallCost | None:
        """What a call with this halo and stride costs, or None if that follows from its detector's `voxel_ns`."""
        return None

    def largest_input(self, call: Callable[[], object], voxels: int) -> int | None:
        """The most voxels that it can take at once in a worker's memory, or None if it cannot tell.

        `call` runs it on a sample of `voxels` voxels.
        """
        return None


@dataclass(frozen=True)
class Filter(Scorer):
    """A scorer that calls a function on each patch.

    Parameters
    ----------
    input_spec : InputSpec
        The input that the function needs for a block.
    function : callable
        Maps read-only voxels of shape (channels, *axes) to scores of shape (*axes).
    """

    input_spec: InputSpec
    function: Callable[[Array], Array]

    def __post_init__(self) -> None:
        if not isinstance(self.input_spec, InputSpec) or not callable(self.function):
            raise InputError("a Filter takes an InputSpec and then a function")

    def scores(self, patches: Iterable[Patch], threshold: float | None) -> Iterator[Array]:
        return (self.function(patch.voxels) for patch in patches)


@dataclass(frozen=True, eq=False)
class Detector(ABC):
    """The base of all detectors. Each is a frozen dataclass, whose fields are its keys in a recipe.

    A subclass sets `kind` and defines `load`. A field named `path` is its model's file: a recipe gives it relative
    to its own folder, and it is sent to workers that cannot see it.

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
    voxel_ns: ClassVar[float | None] = None
    """About how many nanoseconds a voxel takes on one core, if that is known."""
    is_mask: ClassVar[bool] = False
    """Whether it marks places of one image. Calibration leaves such a gate as it is."""
    is_trained_on_labels: ClassVar[bool] = False
    """Whether `train` made it. As a gate it then knows the labelled objects, and not all that the last stage finds."""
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
    def is_built_in(self) -> bool:
        """Whether its class is part of this package."""
        return type(self).__module__.startswith("cascade_dask.")

    @property
    def suits_any_level(self) -> bool:
        """Whether calibration may move it to another level. A trained model belongs to its own."""
        return self.is_cheap

    @property
    def object_kind(self) -> str | type:
        """The kind of object that its output makes: "components", "instances", "boxes", or an `ObjectKind` class."""
        return "boxes" if self.finds_boxes else "components"

    @property
    def box_ndim(self) -> int | None:
        """The most axes that its boxes span, or None for all the spatial axes of the image."""
        return None

    @property
    def box_suppress(self) -> float | None:
        """The intersection over union above which it keeps only the better of two boxes, or None if it keeps both."""
        return None

    def large_mask(self, view: View) -> tuple[Image, Level] | None:
        """A mask whose voxels `content_digest` leaves out for their number, and how it lies over the image."""
        return None

    @property
    def model_file(self) -> str | None:
        """The local file that workers need a copy of, if there is one."""
        path = getattr(self, "path", None)
        if isinstance(path, str | os.PathLike) and os.path.isfile(path):
            return os.fspath(path)
        return None

    def use_model_copy(self, copy: str) -> None:
        """Read `copy` in place of `model_file` from now on. For a worker's own instance, before it loads."""
        object.__setattr__(self, "path", copy)

    def view_key(self, view: View) -> Hashable:
        """As much of `view` as `load` depends on. Images with equal keys share one loaded scorer."""
        scale = (*(view.voxel_size or ()), *view.level.factors)
        if self.uses_gpu:
            # A network only checks the scale, and that of one scanner's slides differs in the third digit.
            scale = tuple(round(math.log(size) / _SAME_SCALE) for size in scale)
        return view.axes, view.dtype, scale, view.channel_names, view.image.channel_names

    @abstractmethod
    def load(self, view: View, device: str) -> Scorer:
        """The scorer for `view`. Each worker calls this once, and keeps the result.

        Parameters
        ----------
        view : View
            The channels and the level that the scorer will be shown.
        device : str
            "cpu", or "cuda:N" for a detector that `uses_torch`.

        Raises
        ------
        InputError
            If the detector does not suit `view`.
        """

    def settings(self) -> dict[str, Any]:
        """The keys of this detector in a recipe."""
        settings: dict[str, Any] = {"kind": self.kind}
        for key, value in self._fields().items():
            if value is not None:
                settings[key] = os.fspath(value) if isinstance(value, os.PathLike) else value
        return settings

    def data_files(self) -> list[str]:
        """The files, folders and URLs that it reads, apart from code. By default, that is its `path`."""
        path = getattr(self, "path", None)
        return [os.fspath(path)] if isinstance(path, str | os.PathLike) else []

    def files(self) -> list[str]:
        """Every file, folder or URL that it reads, its code included. No command writes over these."""
        if self.is_built_in:
            return self.data_files()
        return [*self.data_files(), *self._class_dependencies().files()]

    def content_digest(self) -> str:
        """A digest of what it reads. By default, that is the content of the local ones among `data_files`."""
        files = [Path(file) for file in self.data_files() if "://" not in os.fspath(file)]
        return "".join(path_digest(file) if file.is_dir() else file_digest(file) for file in files)

    def fingerprint(self) -> str:
        """A digest of what it reads and, unless it is built in, of its class's code and its fields' values.

        A run resumes, or returns a finished result, only if this and `settings` are unchanged.
        """
        if self.is_built_in:
            return self.content_digest()
        return self.content_digest() + self._class_dependencies().digest()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        reduced: Any = super().__reduce_ex__(protocol)
        if self.is_built_in:
            return reduced
        # A worker may hold an older version of the class's module. Unpickling the imports first makes it forget that.
        make, arguments, *state = reduced
        return _unpickled, (Imports.of(self._class_dependencies()), make, arguments), *state

    def _fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.init}

    def _class_dependencies(self) -> Dependencies:
        return dependencies_of_class(type(self), self._fields())


def _unpickled(imports: Imports, make: Callable[..., Detector], arguments: tuple[Any, ...]) -> Detector:
    return make(*arguments)


def existing_file(key: str, path: Any) -> Path:
    """The real path of the file that the setting `key` names."""
    found = validation.path(key, path).resolve()
    if not found.is_file():
        raise InputError(f"{key} names {found}, but there is no such file")
    return found


def one_channel(kind: str, view: View) -> None:
    """Raise InputError unless a stage shows its detector exactly one channel.

    Parameters
    ----------
    kind : str
        The detector's kind, for the message.
    view : View
        What the stage shows it.
    """
    if view.channels == 1:
        return
    message = (
        f"the {kind} detector takes one channel, but the stage shows it {view.channels}. "
        f"Set the stage's channel, from 0 to {view.image.channels - 1}."
    )
    if view.channels > _MOST_COLOURS and "z" not in view.axes:
        message += " If they are planes of a stack, give axes (--axes zyx)."
    raise InputError(message)
