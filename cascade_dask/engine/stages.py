"""A stage's settings, checked against an image and counted in its voxels."""

import math
from dataclasses import dataclass, field
from typing import Any

from cascade_dask import units, validation
from cascade_dask.cascade import Cascade, Stage
from cascade_dask.detectors import Detector
from cascade_dask.errors import InputError, in_stage
from cascade_dask.geometry import Level, Shape
from cascade_dask.image import Image, Source
from cascade_dask.objects import Raster
from cascade_dask.objects.raster import MAX_VOXELS

# A level named by its voxel size may be this much coarser or finer than asked: scanners write 0.503 for 0.5.
NEAR = 1.15
_SAME_BOX = 0.5
_LEAST_DIAMETER = 2


@dataclass(frozen=True)
class ResolvedStage:
    """A stage on an image: the user's `settings`, counted in the voxels of its level.

    Tuples have an entry for each axis of the image. None is what the user left to be found.

    `split` is the objects' diameter, and 0 on axes that they do not extend along. `same_box` is given for a stage
    of boxes: two blocks' boxes can be one object if their intersection over union is above it. With a `step`, the
    stage's `level` is computed from level `level_index` by shrinking it that much.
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
    same_box: float | None = None
    step: tuple[float, ...] | None = None

    @property
    def detector(self) -> Detector:
        return self.settings.model

    @property
    def source(self) -> Source:
        """The voxels of the stage's level."""
        return self.image.source(self.level_index, self.downsample, self.step)

    @property
    def finds_boxes(self) -> bool:
        return self.same_box is not None


def resolve_stages(cascade: Cascade, image: Image) -> list[ResolvedStage]:
    spatial = image.spatial_axes
    if math.prod(n + 1 for n in image.levels[0].shape) > MAX_VOXELS:
        raise InputError(f"the image has shape {image.levels[0].shape}, past the limit of {MAX_VOXELS:.0e} voxels")
    if (cascade.connectivity or 0) > len(spatial):
        raise InputError(f"connectivity is {cascade.connectivity}, but must be from 1 to {len(spatial)} for this image")
    joined = len(spatial) - (cascade.per_plane and "z" in spatial[:-1])
    bound: list[ResolvedStage] = []
    for index, stage in enumerate(cascade.stages):
        with in_stage(index):
            bound.append(_bind(index, stage, image, joined, cascade.connectivity or joined))
            if index and cascade.stages[index - 1].model.reads_voxels and _rank(bound[-1]) > _rank(bound[-2]):
                raise InputError(
                    f"level {stage.level!r} is coarser than the stage before it, at level "
                    f"{cascade.stages[index - 1].level!r}. List the stages from coarse to fine."
                )
    return bound


def _rank(stage: ResolvedStage) -> tuple[int, float]:
    return stage.level_index, stage.level.factors[-1]


def _bind(index: int, stage: Stage, image: Image, joined: int, connectivity: int) -> ResolvedStage:
    number = _level_index(stage.level, image)
    step = _step(stage.level, image, number) if stage.model.reads_voxels else None
    level, same_box = image.level(number, step), None
    if stage.model.finds_boxes:
        ndim = min(getattr(stage.model, "ndim", None) or 3, len(image.spatial_axes))
        if ndim > joined:
            raise InputError("per_plane is set, but the detector's boxes span planes. Give it ndim = 2.")
        suppress = getattr(stage.model, "suppress", None)
        joined, same_box = ndim, _SAME_BOX if suppress is None else min(suppress, _SAME_BOX)
    margins = validation.per_axis("margin", 1 if stage.margin is None else stage.margin, image.axes, 0)
    voxel = level.voxel_size or (None,) * len(image.axes)
    margin = [math.ceil(units.in_voxels("margin", m, um) - 1e-9) for m, um in zip(margins, voxel, strict=True)]

    def sizes(key: str, time: int) -> Shape | None:
        value = getattr(stage, key)
        found = None if value is None else validation.per_axis(key, value, image.axes, time)
        if found and image.axes[0] == "t" and found[0] != time:
            raise InputError(f"{key} is {found[0]} along t, but must be {time}: detectors see one time point")
        return found

    return ResolvedStage(
        index,
        stage,
        image,
        number,
        level,
        image.channel_indices(stage.channel),
        stage.threshold,
        stage.accept,
        _min_size(stage.min_size, level, joined),
        tuple(map(min, margin, level.shape)),
        stage.downsample,
        Raster(level.shape, joined, connectivity),
        sizes("block", 1),
        sizes("halo", 0),
        sizes("align", 1),
        None if stage.split is None else _diameter(stage.split, image, level, joined),
        same_box,
        step,
    )


def _diameter(split: Any, image: Image, level: Level, joined: int) -> tuple[float, ...]:
    given = zip(validation.per_axis("split", split, image.axes, 0), level.voxel_size or [None] * 4, strict=False)
    diameter = tuple(
        float(units.in_voxels("split", *pair)) if axis >= len(image.axes) - joined and level.shape[axis] > 1 else 0.0
        for axis, pair in enumerate(given)
    )
    if max(diameter) < _LEAST_DIAMETER:
        raise InputError(
            f"split is {max(diameter):.3g} voxels, but must be an object's typical diameter, at least {_LEAST_DIAMETER}"
        )
    return diameter


def _level_index(level: int | str, image: Image) -> int:
    """The coarsest level whose pixels are no larger than a size."""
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
        else:
            step.append(float(max(round(wanted / size), 1) if name == "z" else across))
    return tuple(step)


def _min_size(size: int | str, level: Level, joined: int) -> int:
    if not isinstance(size, str):
        return size
    value, power = units.quantity("min_size", size)
    if level.voxel_size is None:
        raise units.no_voxel_size("min_size", size)
    if power != joined:
        raise InputError(
            f"min_size is {size!r}, but objects here have {joined} axes: use um{joined if joined > 1 else ''}"
        )
    return math.ceil(value / math.prod(level.voxel_size[-joined:]) - 1e-9)
