"""How a mask lies over an image. It must cover the whole field, so one that looks like a crop is refused."""

import math

from cascade_dask.errors import InputError
from cascade_dask.geometry import Level, Shape, factor_between
from cascade_dask.image import Image

# Voxel sizes are often written to three digits.
_SIZE_ROUNDING = 0.01
# A side that is halved and rounded several times over can end up a little more than one voxel off.
_SIDE_ROUNDING = 1.5
_PAD = "A mask must cover the whole field: pad a crop with 0 to the image's shape."


def mask_level(mask: Image, image: Image) -> Level:
    """The mask as a level of `image`, one voxel long on the leading axes that it lacks."""
    if mask.axes != image.axes[-len(mask.axes) :]:
        raise InputError(
            f"the mask has axes {', '.join(mask.axes)}, but needs the image's last ones, of {', '.join(image.axes)}"
        )
    own, base = mask.levels[0], image.levels[0]
    lead = len(base.shape) - len(own.shape)
    shape = (1,) * lead + own.shape
    factors = [a / b if a % b == 0 else factor_between(a, b) for a, b in zip(base.shape, shape, strict=True)]
    if "t" in image.axes and shape[0] not in (1, base.shape[0]):
        raise InputError(f"the mask has {shape[0]} time points, but needs 1 or the image's {base.shape[0]}")
    offset = [0.0] * len(shape)
    if level := _level_like(own, image):
        factors[lead:], offset[lead:] = level.factors[lead:], level.offset[lead:]
    elif own.voxel_size and base.voxel_size:
        for axis, size in enumerate(own.voxel_size, lead):
            if shape[axis] not in (1, base.shape[axis]):
                factors[axis] = _stated_factor(image, axis, shape[axis], size) or factors[axis]
    else:
        _check_proportions(shape, image)
    return Level(shape, tuple(factors), tuple(offset), None, shape)


def _level_like(own: Level, image: Image) -> Level | None:
    """The image's level that the mask was drawn on, if one has its shape and the mask states no other voxel size."""
    count = len(own.shape)
    for level in image.all_levels():
        sizes = zip(own.voxel_size or (), (level.voxel_size or ())[-count:], strict=False)
        if level.shape[-count:] == own.shape and all(math.isclose(a, b, rel_tol=_SIZE_ROUNDING) for a, b in sizes):
            return level
    return None


def _stated_factor(image: Image, axis: int, length: int, size: float) -> float | None:
    """The factor that the voxel sizes give along an axis, or None if they were rounded too much to place the mask."""
    base = image.levels[0]
    assert base.voxel_size is not None
    factor = size / base.voxel_size[axis]
    gap, voxel = abs(length * factor - base.shape[axis]), max(factor, 1)
    if gap < voxel:
        return factor
    is_resampled = not math.isclose(factor, 1, rel_tol=_SIZE_ROUNDING)
    if is_resampled and gap < _SIDE_ROUNDING * voxel + _SIZE_ROUNDING * base.shape[axis]:
        return None
    raise InputError(
        f"along {image.axes[axis]} the mask spans {length * size:.4g} um, in {length} voxels of {size:.4g} um, but the "
        f"image spans {base.shape[axis] * base.voxel_size[axis]:.4g} um. {_PAD} If the mask was resized, correct its "
        "voxel size, or save it without one."
    )


def _check_proportions(shape: Shape, image: Image) -> None:
    """Without voxel sizes, a mask is taken for the whole field only if it could be a resized copy of it."""
    base = image.levels[0]
    extent, sizes = base.shape, base.voxel_size
    if len(image.spatial_axes) < 2 or min(shape[-2:]) == 1:
        return
    down, across = (_factors(extent[axis], shape[axis]) for axis in (-2, -1))
    squared = sizes[-2] / sizes[-1] if sizes else 1  # Resizing may have made the pixels square.
    if not _overlap(down, across) and not _overlap((down[0] * squared, down[1] * squared), across):
        if _overlap(_factors(extent[-2], shape[-1]), _factors(extent[-1], shape[-2])):
            raise InputError(f"the mask's shape {shape[-2:]} fits the image's {extent[-2:]} only with x and y swapped")
        raise _crop(shape, extent, "has other proportions")
    # A mask is shrunk to save space, which less than halving hardly does.
    if (across[0] > 1 and across[1] < 2) or (across[0] > 0.5 and across[1] < 1):
        raise _crop(shape, extent, "is too near in size to be a thumbnail")
    if len(image.spatial_axes) == 3 and shape[-3] > 1:
        # Planes lie at least as far apart as pixels, so they are never shrunk more, unless the image says otherwise.
        most = max(across[1], 1) * (max(sizes[-1] / sizes[-3], 1) if sizes else 1)
        if _factors(extent[-3], shape[-3])[0] > most or (shape[-2:] == extent[-2:] and shape[-3] != extent[-3]):
            raise _crop(shape, extent, "has another number of planes")


def _factors(extent: int, length: int) -> tuple[float, float]:
    """The least and the greatest factor by which `extent` may have become `length`."""
    return extent / (length + _SIDE_ROUNDING), extent / (length - _SIDE_ROUNDING)


def _overlap(first: tuple[float, float], second: tuple[float, float]) -> bool:
    return max(first[0], second[0]) <= min(first[1], second[1])


def _crop(shape: Shape, extent: Shape, why: str) -> InputError:
    return InputError(
        f"the mask, of shape {shape}, may be a crop of the image, of shape {extent}, as it {why}. {_PAD} If it does "
        "cover the field, resize it to the shape of one of the image's levels, or state the voxel size of both."
    )
