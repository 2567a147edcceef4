"""A stage's settings, checked against an image and counted in its voxels."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from cascade_dask import units, validation
from cascade_dask.cascade import Cascade, Stage
from cascade_dask.detectors import Detector
from cascade_dask.errors import InputError, in_stage
from cascade_dask.geometry import Level, Shape
from cascade_dask.image import Image, Source
from cascade_dask.objects import ComponentKind, ObjectKind, Raster
from cascade_dask.objects.kinds.boxes import BoxKind
from cascade_dask.objects.kinds.instances import InstanceKind
from cascade_dask.objects.kinds.split import SplitKind
from cascade_dask.objects.measures import check_measures
from cascade_dask.objects.raster import MAX_VOXELS

NEAR = 1.15
"""A level named by its voxel size may be this much coarser or finer than asked: scanners write 0.503 for 0.5."""

_LEAST_DIAMETER = 2
_ROUNDING = 1e-9
"""A size in voxels that is this little above a whole number is that number."""
_KINDS: dict[str, type[ObjectKind[Any, Any]]] = {
    "components": ComponentKind,
    "instances": InstanceKind,
    "boxes": BoxKind,
}


@dataclass(frozen=True)
class ResolvedStage:
    """A stage on an image: the user's `settings`, counted in the voxels of its level.

    Tuples have an entry for each axis of the image. None is what the user left to be found.

    `split` is the objects' diameter, and 0 on axes that they do not extend along. With a `step`, the stage's `level`
    is computed from level `level_index` by shrinking it that much.
    """

    index: int
    settings: Stage = field(compare=False, repr=False)
    image: Image = field(compare=False, repr=False)
    level_index: int
    level: Level
    channels: tuple[int, ...]
    threshold: float
    accept: float | None
    min_size: int
    margin: Shape
    downsample: str
    raster: Raster
    block: Shape | None
    halo: Shape | None
    align: Shape | None
    split: tuple[float, ...] | None = None
    step: tuple[float, ...] | None = None

    @property
    def detector(self) -> Detector:
        return self.settings.detector

    @property
    def source(self) -> Source:
        """The voxels of the stage's level."""
        return self.image.source(self.level_index, self.downsample, self.step)

    @property
    def object_kind(self) -> ObjectKind[Any, Any]:
        """The kind of object that the stage makes.

        It is made on each use, so that a user's own class reaches the workers with the detector and not in each task.
        """
        kind = _declared_kind(self.detector)(self.raster, self.detector)
        if self.split is None:
            return kind
        assert isinstance(kind, ComponentKind)
        return SplitKind(self.raster, self.detector, kind, self.split)


def resolve_stages(cascade: Cascade, image: Image) -> list[ResolvedStage]:
    """The cascade's stages on `image`. Raises InputError if one does not suit it."""
    spatial = image.spatial_axes
    if math.prod(length + 1 for length in image.levels[0].shape) > MAX_VOXELS:
        raise InputError(f"the image has shape {image.levels[0].shape}, past the limit of {MAX_VOXELS:.0e} voxels")
    if cascade.connectivity is not None and cascade.connectivity > len(spatial):
        raise InputError(f"connectivity is {cascade.connectivity}, but must be from 1 to {len(spatial)} for this image")
    joined = len(spatial)
    if cascade.per_plane and "z" in spatial[:-1]:
        joined -= 1
    connectivity = joined if cascade.connectivity is None else cascade.connectivity
    stages: list[ResolvedStage] = []
    for index, settings in enumerate(cascade.stages):
        with in_stage(index):
            stage = _resolve(index, settings, image, joined, connectivity)
            check_measures(stage.object_kind.measures)
            if stages and stages[-1].detector.reads_voxels and _coarseness(stage) > _coarseness(stages[-1]):
                raise InputError(
                    f"level {settings.level!r} is coarser than the stage before it, at level "
                    f"{stages[-1].settings.level!r}. List the stages from coarse to fine."
                )
            stages.append(stage)
    return stages


def _coarseness(stage: ResolvedStage) -> tuple[int, float]:
    return stage.level_index, stage.level.factors[-1]


def _resolve(index: int, stage: Stage, image: Image, joined: int, connectivity: int) -> ResolvedStage:
    detector = stage.detector
    _check_kind(stage)
    level_index = _level_index(stage.level, image)
    step = _step(stage.level, image, level_index) if detector.reads_voxels else None
    level = image.level(level_index, step)
    if detector.finds_boxes:
        joined = _box_axes(detector, image, joined)
    return ResolvedStage(
        index=index,
        settings=stage,
        image=image,
        level_index=level_index,
        level=level,
        margin=_margin(stage.margin, image, level),
        channels=image.channel_indices(stage.channel),
        threshold=stage.threshold,
        accept=stage.accept,
        min_size=_min_size(stage.min_size, level, joined),
        downsample=stage.downsample,
        raster=Raster(level.shape, joined, connectivity),
        block=_lengths("block", stage.block, image, along_t=1),
        halo=_lengths("halo", stage.halo, image, along_t=0),
        align=_lengths("align", stage.align, image, along_t=1),
        split=None if stage.split is None else _diameter(stage.split, image, level, joined),
        step=step,
    )


def _declared_kind(detector: Detector) -> type[ObjectKind[Any, Any]]:
    declared = detector.object_kind
    kind = _KINDS.get(declared) if isinstance(declared, str) else declared
    if not (isinstance(kind, type) and issubclass(kind, ObjectKind)):
        raise InputError(
            f"the detector's object_kind is {declared!r}, but must be one of {', '.join(_KINDS)}, or a subclass of "
            "cascade_dask.objects.ObjectKind"
        )
    return kind


def _check_kind(stage: Stage) -> None:
    kind = _declared_kind(stage.detector)
    if kind.takes_boxes != stage.detector.finds_boxes:
        takes, gives = ("boxes", "scores") if kind.takes_boxes else ("scores", "boxes")
        raise InputError(f"the detector gives {gives}, but its object_kind, {kind.__name__}, takes {takes}")
    if stage.split is not None and not issubclass(kind, ComponentKind):
        raise InputError(f"split divides components, but the detector's objects are {kind.__name__}. Leave split out.")


def _box_axes(detector: Detector, image: Image, joined: int) -> int:
    """How many axes a detector's boxes span."""
    ndim = len(image.spatial_axes)
    if detector.box_ndim is not None:
        ndim = min(ndim, detector.box_ndim)
    if ndim > joined:
        raise InputError("per_plane is set, but the detector's boxes span planes. Give it ndim = 2.")
    return ndim


def _in_voxels(key: str, sizes: Any, image: Image, level: Level, axes: Iterable[int]) -> dict[int, float]:
    """A setting that gives a size for each axis, in voxels or in units of length, as voxels along some `axes`."""
    per_axis = validation.per_axis(key, sizes, image.axes, 0)
    voxel_size = (None,) * len(image.axes) if level.voxel_size is None else level.voxel_size
    return {axis: float(units.in_voxels(key, per_axis[axis], voxel_size[axis])) for axis in axes}


def _margin(margin: Any, image: Image, level: Level) -> Shape:
    voxels = _in_voxels("margin", 1 if margin is None else margin, image, level, range(len(image.axes)))
    return tuple(min(math.ceil(voxels[axis] - _ROUNDING), length) for axis, length in enumerate(level.shape))


def _lengths(key: str, value: Any, image: Image, along_t: int) -> Shape | None:
    if value is None:
        return None
    lengths = validation.per_axis(key, value, image.axes, along_t)
    if image.axes[0] == "t" and lengths[0] != along_t:
        raise InputError(f"{key} is {lengths[0]} along t, but must be {along_t}: detectors see one time point")
    return lengths


def _diameter(split: Any, image: Image, level: Level, joined: int) -> tuple[float, ...]:
    axes = range(len(image.axes))
    voxels = _in_voxels("split", split, image, level, [axis for axis in axes[-joined:] if level.shape[axis] > 1])
    diameter = tuple(voxels.get(axis, 0.0) for axis in axes)
    if max(diameter) < _LEAST_DIAMETER:
        raise InputError(
            f"split is {max(diameter):.3g} voxels, but must be an object's typical diameter, at least {_LEAST_DIAMETER}"
        )
    return diameter


def _level_index(level: int | str, image: Image) -> int:
    """The index of a level. One that is named by a size is the coarsest whose pixels are no larger than that."""
    if not isinstance(level, str):
        return level
    wanted = units.length_um("level", level)
    sizes = [item.voxel_size[-1] for item in image.all_levels() if item.voxel_size]
    if not sizes:
        raise units.no_voxel_size("level", level)
    fine = [size for size in sizes if size <= wanted * NEAR]
    if not fine:
        raise InputError(f"level is {level!r}, but the image's finest pixels are {sizes[0]:g} um. Use level 0.")
    return sizes.index(max(fine))


def _step(level: int | str, image: Image, index: int) -> tuple[float, ...] | None:
    """How much level `index` must shrink along each axis to have pixels of the size `level`; None if it has them."""
    finer = image.level(index)
    if not isinstance(level, str) or finer.voxel_size is None or index == len(image.all_levels()) - 1:
        return None
    wanted = units.length_um("level", level)
    ratio = wanted / finer.voxel_size[-1]
    if ratio <= NEAR:
        return None
    # Whole voxels are averaged where that is near enough, since it is faster and blurs less.
    across = round(ratio) if 1 / NEAR <= round(ratio) / ratio <= NEAR else ratio
    step = []
    for name, size, length in zip(image.axes, finer.voxel_size, finer.shape, strict=True):
        if name == "t" or length == 1:
            step.append(1.0)
        elif name == "z":
            step.append(float(max(round(wanted / size), 1)))
        else:
            step.append(float(across))
    return tuple(step)


def _min_size(size: int | str, level: Level, joined: int) -> int:
    """A size in voxels, of objects that extend along `joined` axes."""
    if not isinstance(size, str):
        return size
    value, power = units.quantity("min_size", size)
    if level.voxel_size is None:
        raise units.no_voxel_size("min_size", size)
    if power != joined:
        raise InputError(
            f"min_size is {size!r}, but objects here have {joined} axes: use um{joined if joined > 1 else ''}"
        )
    return math.ceil(value / math.prod(level.voxel_size[-joined:]) - _ROUNDING)
