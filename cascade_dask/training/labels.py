"""Opens what the user gives as labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cascade_dask import units, validation
from cascade_dask.analysis.evaluation.label_image import open_labels
from cascade_dask.analysis.evaluation.points import is_table, read_points
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box
from cascade_dask.image import Image
from cascade_dask.training.image_marks import ImageMarks
from cascade_dask.training.marks import TrainingMarks
from cascade_dask.training.spots import Spots

_MAX_DIAMETER = 1024


def open_marks(
    labels: Any,
    image: Image,
    region: Box | None,
    background: int | None,
    label: int | None,
    diameter: Any,
    seed: int,
    storage_options: Mapping[str, Any] | None,
) -> TrainingMarks:
    """The marks in `labels`, which are an image or a table of points. The options are those of `train`."""
    base = image.levels[0]
    background = None if background is None else validation.whole("background", background)
    if label is not None and validation.whole("label", label, 1) == background:
        raise InputError(f"label and background are both {label}, but must differ")
    if not is_table(labels):
        if diameter is not None:
            raise InputError("diameter is given, but the labels are an image. It applies to points only.")
        painted = open_labels(labels, image.axes, [base.shape], storage_options, label, background)
        return ImageMarks(painted, region, background, label, seed)
    if background or label is not None:
        raise InputError("points have no values, so label does not apply, and background can only be 0")
    if diameter is None:
        raise InputError('points need the objects\' diameter (--diameter), in level-0 voxels or as in "12 um"')
    diameters = validation.per_axis("diameter", diameter, image.axes, 0)
    voxel_size = base.voxel_size or (None,) * len(image.axes)
    sizes = [
        validation.number("diameter, in voxels,", units.in_voxels("diameter", given, um), 0, _MAX_DIAMETER)
        for given, um in zip(diameters, voxel_size, strict=True)
    ]
    radii = np.where(np.array(image.axes) == "t", 0, sizes) / 2
    if radii.max() < 0.5:
        raise InputError(f"diameter is {2 * radii.max():.3g} voxels, but must be at least 1")
    points = read_points(labels, image.axes, base.shape, image.origin)
    return Spots(points, radii, image, region or Box.of(base.shape), background == 0, seed)
