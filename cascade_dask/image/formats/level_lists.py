"""Levels that lie in separate files or arrays, and the checks that they are levels of one image."""

import dataclasses
import itertools
import math

from cascade_dask.errors import InputError
from cascade_dask.geometry import Shape
from cascade_dask.image import Image
from cascade_dask.image.formats.stored_image import StoredImage, StoredLevel
from cascade_dask.validation import LEVEL_SEPARATOR

# Below √2, the smallest step that pyramids use, and above the few planes by which two scans of one field differ.
_LEAST_FACTOR = 1.25


def shrinks(fine: Shape, coarse: Shape) -> bool:
    """Whether an array of shape `coarse` can be the level after one of shape `fine`."""
    if len(fine) != len(coarse):
        return False
    lengths = list(zip(fine, coarse, strict=True))
    never_grows = all(before >= after for before, after in lengths)
    return never_grows and any(before >= after * _LEAST_FACTOR for before, after in lengths)


def stack_levels(images: list[StoredImage]) -> StoredImage:
    """One pyramid from files or arrays that are each a level of it."""
    if len(images) == 1:
        return images[0]
    if len(named := {image.axes for image in images} - {None}) > 1:
        raise InputError(f"the levels have the axes {' and '.join(sorted(map(str, named)))}, but need the same")
    for fine, coarse in itertools.pairwise(images):
        _require_coarser(fine, coarse)
    first = images[0]
    # Only the first level's metadata counts: tools that shrink an image often leave its pixel size as it was.
    levels = [first.levels[0], *(StoredLevel(image.levels[0].array) for image in images[1:])]
    location = LEVEL_SEPARATOR.join(dict.fromkeys(image.location for image in images))
    paths = tuple(path for image in images for path in image.all_paths)
    return dataclasses.replace(first, location=location, levels=levels, paths=paths)


def _require_coarser(fine: StoredImage, coarse: StoredImage) -> None:
    before, after = fine.levels[0].array.shape, coarse.levels[0].array.shape
    if not shrinks(before, after):
        raise InputError(
            f"{fine.location} has shape {before} and {coarse.location} has {after}, but a list, or paths with + "
            f"between them, are the levels of one image from fine to coarse: each at least {_LEAST_FACTOR} times "
            "smaller along some axis. Give channels as one file with a channel axis, or as one array: "
            'cd.open_image(dask.array.stack([cd.open_image(path)[0] for path in paths]), axes="czyx"). '
            "For several images, use a cohort (run_cohort)."
        )


def require_clear_factors(image: Image) -> None:
    """Refuse factors that are a guess: 1,050 planes projected to 11 suggest 95 where it was 100.

    A gate on such a level would flag blocks that lie beside its objects.
    """
    for index, level in enumerate(image.levels):
        axes = zip(image.axes, image.levels[0].shape, level.shape, level.factors, strict=True)
        for name, fine, coarse, factor in axes:
            is_usual = math.log2(factor).is_integer() or factor % 10 == 0
            if coarse == 1 or fine % coarse == 0 or is_usual or level.factors.count(factor) > 1:
                continue
            # Every whole factor that gives this extent, rounded up or down.
            least = fine // (coarse + 1) + 1
            most = (fine - 1) // (coarse - 1)
            if least < most:
                raise InputError(
                    f"level {index} of {image.location} has {coarse} voxels along {name} for the {fine} of level 0, "
                    f"which fits any factor from {least} to {most}. Give voxel_size (--voxel-size) for every level, "
                    "as a list or with + between."
                )
