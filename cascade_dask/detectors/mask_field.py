"""How a mask lies over an image. It must cover the whole field, so one that looks like a crop is refused."""

import math
from typing import NamedTuple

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
    own = mask.levels[0]
    base = image.levels[0]
    lead = len(base.shape) - len(own.shape)
    shape = (1,) * lead + own.shape
    factors = [a / b if a % b == 0 else factor_between(a, b) for a, b in zip(base.shape, shape, strict=True)]
    if "t" in image.axes and shape[0] not in (1, base.shape[0]):
        raise InputError(f"the mask has {shape[0]} time points, but needs 1 or the image's {base.shape[0]}")
    offset = [0.0] * len(shape)
    if level := _level_like(own, image):
        factors[lead:] = level.factors[lead:]
        offset[lead:] = level.offset[lead:]
    elif own.voxel_size and base.voxel_size:
        for axis, size in enumerate(own.voxel_size, lead):
            if shape[axis] in (1, base.shape[axis]):
                continue
            if (stated := _stated_factor(image, axis, shape[axis], size)) is not None:
                factors[axis] = stated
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
    gap = abs(length * factor - base.shape[axis])
    voxel = max(factor, 1)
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


class _Factors(NamedTuple):
    """The least and the greatest factor by which a side may have been shrunk."""

    least: float
    most: float

    @classmethod
    def of(cls, extent: int, length: int) -> "_Factors":
        return cls(extent / (length + _SIDE_ROUNDING), extent / (length - _SIDE_ROUNDING))

    def overlaps(self, other: "_Factors") -> bool:
        return max(self.least, other.least) <= min(self.most, other.most)

    def lies_between(self, low: float, high: float) -> bool:
        return low < self.least and self.most < high


def _check_proportions(shape: Shape, image: Image) -> None:
    """Refuse a mask without voxel sizes unless it could be a resized copy of the whole field."""
    extent = image.levels[0].shape
    sizes = image.levels[0].voxel_size
    if len(image.spatial_axes) < 2 or min(shape[-2:]) == 1:
        return
    down = _Factors.of(extent[-2], shape[-2])
    across = _Factors.of(extent[-1], shape[-1])
    aspect = sizes[-2] / sizes[-1] if sizes else 1
    down_if_square = _Factors(down.least * aspect, down.most * aspect)  # Resizing may have made the pixels square.
    if not across.overlaps(down) and not across.overlaps(down_if_square):
        if _Factors.of(extent[-2], shape[-1]).overlaps(_Factors.of(extent[-1], shape[-2])):
            raise InputError(f"the mask's shape {shape[-2:]} fits the image's {extent[-2:]} only with x and y swapped")
        raise _crop(shape, extent, "has other proportions")
    # A mask is shrunk to save space, which less than halving hardly does.
    if across.lies_between(1, 2) or across.lies_between(0.5, 1):
        raise _crop(shape, extent, "is too near in size to be a thumbnail")
    if len(image.spatial_axes) == 3 and shape[-3] > 1:
        # Planes lie at least as far apart as pixels, so they are never shrunk more, unless the image says otherwise.
        most = max(across.most, 1)
        if sizes:
            most *= max(sizes[-1] / sizes[-3], 1)
        differs_in_planes_only = shape[-2:] == extent[-2:] and shape[-3] != extent[-3]
        if _Factors.of(extent[-3], shape[-3]).least > most or differs_in_planes_only:
            raise _crop(shape, extent, "has another number of planes")


def _crop(shape: Shape, extent: Shape, why: str) -> InputError:
    return InputError(
        f"the mask, of shape {shape}, may be a crop of the image, of shape {extent}, as it {why}. {_PAD} If it does "
        "cover the field, resize it to the shape of one of the image's levels, or state the voxel size of both."
    )
