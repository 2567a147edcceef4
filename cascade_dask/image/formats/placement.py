"""Where an image lies in its own coordinates, and where each level lies over level 0.

`letters` name the stored axes. `names` are the image's axes, and `order` gives the stored position of each.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from cascade_dask import units, validation
from cascade_dask.errors import InputError
from cascade_dask.geometry import factor_between
from cascade_dask.image.formats.stored_image import StoredImage
from cascade_dask.image.image import CoordinateFrame

_OME_LENGTHS = {
    units.microns(name): name
    for name in ("picometer", "angstrom", "nanometer", "micrometer", "millimeter", "centimeter", "meter")
}
_OME_TIMES = {"ms": "millisecond", "s": "second", "min": "minute", "h": "hour"}
# Scales are often written to six digits, so a factor that is this near to a whole number is that number.
_SCALE_TOLERANCE = 1e-5


def frame_of(stored: StoredImage, order: tuple[int, ...], names: tuple[str, ...]) -> CoordinateFrame:
    """The coordinates of level 0. Units get OME-Zarr's names, since outputs repeat them; unknown lengths get none."""
    base = stored.levels[0]

    def pick(values: Any, default: Any) -> tuple[Any, ...]:
        return tuple(values[axis] if values else default for axis in order)

    unit_names = tuple(
        _OME_TIMES.get(unit, unit) if name == "t" else _OME_LENGTHS.get(units.microns(unit))
        for name, unit in zip(names, pick(stored.units, None), strict=True)
    )
    return CoordinateFrame(unit_names, pick(base.scale, 1.0), pick(base.translation, 0.0), pick(base.origin, 0))


def with_stated_sizes(stored: StoredImage, letters: str) -> StoredImage:
    """`stored` with its `sizes_um` as the scale of level 0, now that its axes are known to be `letters`."""
    if not stored.sizes_um:
        return stored
    default = "zyx"[-len(letters) :]
    if stored.axes:
        file_letters = stored.axes
    elif sorted(default) == sorted(letters):
        file_letters = default
    else:
        file_letters = letters
    scale = []
    unit_names = []
    for in_file, name in zip(file_letters, letters, strict=True):
        # A size stays with its stored axis. An axis that the user makes spatial takes the size of its new name.
        size = stored.sizes_um.get(in_file if in_file in "zyx" else name, 0)
        is_known = name in "zyx" and 0 < size < math.inf
        scale.append(size if is_known else 1.0)
        unit_names.append("micrometer" if is_known else None)
    base = dataclasses.replace(stored.levels[0], scale=tuple(scale))
    return dataclasses.replace(stored, levels=[base, *stored.levels[1:]], units=tuple(unit_names))


def is_per_level(voxel_size: Any) -> bool:
    """Whether `voxel_size` has an entry for each level."""
    if isinstance(voxel_size, Mapping) or not (items := validation.listed(voxel_size)):
        return False
    return all(isinstance(item, list | tuple | Mapping) or getattr(item, "ndim", 0) for item in items)


def with_voxel_size(
    stored: StoredImage, order: tuple[int, ...], names: tuple[str, ...], voxel_size: Any, is_reordered: bool
) -> StoredImage:
    """`stored` in micrometres, from level 0's voxel size or from a list with one for every level.

    `is_reordered` says that the user named the axes, and so may have meant the sizes in that order.
    """
    items = validation.listed(voxel_size)
    per_level = is_per_level(voxel_size)
    if per_level and len(items) != len(stored.levels):
        raise InputError(f"voxel_size has sizes for {len(items)} levels, but the image has {len(stored.levels)}")
    given = [_sizes_by_axis(item, order, names, is_reordered) for item in (items if per_level else [voxel_size])]
    ndim = len(stored.levels[0].array.shape)
    old_scale = stored.levels[0].scale or (1.0,) * ndim
    ratios = [given[0].get(axis, size) / size for axis, size in enumerate(old_scale)]

    def rescaled(values: tuple[float, ...] | None) -> tuple[float, ...] | None:
        return tuple(value * ratio for value, ratio in zip(values, ratios, strict=True)) if values else None

    levels = []
    for index, level in enumerate(stored.levels):
        scale = rescaled(level.scale)
        if index < len(given):
            scale = tuple(given[index].get(axis, size) for axis, size in enumerate(level.scale or old_scale))
        levels.append(dataclasses.replace(level, scale=scale, translation=rescaled(level.translation)))
    known = stored.units or (None,) * ndim
    unit_names = tuple("micrometer" if axis in given[0] else unit for axis, unit in enumerate(known))
    return dataclasses.replace(stored, levels=levels, units=unit_names)


def _sizes_by_axis(
    voxel_size: Any, order: tuple[int, ...], names: tuple[str, ...], is_reordered: bool
) -> dict[int, float]:
    """The size along each spatial axis, by its stored position."""
    spatial = {axis: name for axis, name in zip(order, names, strict=True) if name != "t"}
    if (named := _by_name(voxel_size, list(spatial.values()))) is not None:
        return {axis: _length_um(named[name]) for axis, name in spatial.items()}
    given = dict(zip(names, validation.per_axis("voxel_size", voxel_size, names, None), strict=True))
    sizes = {axis: _length_um(given[name]) for axis, name in spatial.items()}
    if is_reordered and list(sizes.values()) != [sizes[axis] for axis in sorted(sizes)]:
        readings = [
            ",".join(f"{spatial[axis]}={size:g}" for axis, size in zip(axes, sizes.values(), strict=True))
            for axes in (spatial, sorted(spatial))
        ]
        raise InputError(
            f"voxel_size may be in the order {', '.join(spatial.values())} or in that of axes. "
            f'Name the axes in it: "{readings[0]}" or "{readings[1]}".'
        )
    return sizes


def _by_name(voxel_size: Any, spatial: list[str]) -> dict[str, Any] | None:
    """The sizes of a mapping, or of text such as "z=5,y=2,x=2". None if they are given by position."""
    if isinstance(voxel_size, Mapping):
        pairs = list(voxel_size.items())
    elif "=" in (text := ",".join(map(str, validation.listed(voxel_size)))):
        pairs = [(name, size) for name, _, size in (item.partition("=") for item in text.split(","))]
    else:
        return None
    if sorted(validation.folded(name) for name, _ in pairs) != sorted(spatial):
        raise InputError(f"voxel_size is {voxel_size!r}, but must name each of {', '.join(spatial)} once, or none")
    return {validation.folded(name): _as_number(size) for name, size in pairs}


def _as_number(size: Any) -> Any:
    try:
        return float(size) if isinstance(size, str) else size
    except ValueError:  # It has a unit.
        return size


def _length_um(size: Any) -> float:
    return validation.number("voxel_size", units.length_um("voxel_size", size) if isinstance(size, str) else size, 1e-9)


def place_level(stored: StoredImage, index: int, letters: str) -> tuple[list[float], list[float]]:
    """A level's factor and offset, in level-0 voxels, on each stored axis."""
    base, level = stored.levels[0], stored.levels[index]
    previous = stored.levels[max(index - 1, 0)]
    factors = []
    offsets = []
    for axis, (fine, coarse) in enumerate(zip(base.array.shape, level.array.shape, strict=True)):
        if coarse > previous.array.shape[axis] or (letters[axis] == "c" and coarse != fine):
            raise InputError(
                f"level {index} of {stored.location} has shape {level.array.shape}, and level 0 has "
                f"{base.array.shape}. Levels must run from fine to coarse, with the same channels."
            )
        factor = factor_between(fine, coarse)
        offset = 0.0
        if base.scale and level.scale and level.scale != base.scale and letters[axis] != "c":
            factor = level.scale[axis] / base.scale[axis]
            if math.isclose(factor, round(factor), rel_tol=_SCALE_TOLERANCE):
                factor = float(round(factor))
            # Writers round a level's shape, pad it or crop it, but by no more than two voxels or a tenth.
            if abs(coarse - fine / factor) > max(2, 0.1 * coarse):
                raise InputError(
                    f"level {index} of {stored.location} has {coarse} voxels along {letters[axis]}, but its scale "
                    f"of {factor:g} times level 0's implies {fine / factor:.0f}. Correct the metadata, or give the "
                    "levels' arrays as a list."
                )
            offset = _offset(stored, index, axis, factor, letters[axis])
        factors.append(factor)
        offsets.append(offset)
    return factors, offsets


def _offset(stored: StoredImage, index: int, axis: int, factor: float, letter: str) -> float:
    """How far a level's corner lies from level 0's along one axis, in voxels of level 0."""
    base, level = stored.levels[0], stored.levels[index]
    if base.origin and level.origin:
        return _rounded(level.origin[axis] * factor - base.origin[axis])
    start = base.translation[axis] if base.translation else 0.0
    # A translation that is missing or a copy of level 0's says only that the corners coincide.
    if not base.scale or not level.translation or level.translation[axis] == start:
        return 0.0
    offset = _rounded((level.translation[axis] - start) / base.scale[axis] - (factor - 1) / 2)
    same_field = abs(level.array.shape[axis] - base.array.shape[axis] / factor) < 1
    if same_field and abs(offset) > 2 * factor:
        raise InputError(
            f"level {index} of {stored.location} is as long as level 0 along {letter}, but its translation puts it "
            f"{offset:g} voxels aside. Correct the metadata, or give the levels' arrays as a list."
        )
    return offset


def _rounded(offset: float) -> float:
    """`offset` to a thousandth of a voxel. Adding zero turns -0.0, which would show in outputs, into 0.0."""
    return round(offset, 3) + 0.0
