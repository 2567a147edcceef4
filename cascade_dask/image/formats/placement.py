"""Where an image lies in its own coordinates, and where each level lies over level 0."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from cascade_dask import units, validation
from cascade_dask.errors import InputError
from cascade_dask.geometry import factor_between
from cascade_dask.image import Frame
from cascade_dask.image.formats.layout import Layout

_OME_LENGTHS = {
    units.microns(name): name
    for name in ("picometer", "angstrom", "nanometer", "micrometer", "millimeter", "centimeter", "meter")
}
_OME_TIMES = {"ms": "millisecond", "s": "second", "min": "minute", "h": "hour"}


def frame_of(layout: Layout, order: tuple[int, ...], names: tuple[str, ...]) -> Frame:
    """Units are spelt as OME-Zarr does, since outputs repeat them. One that is no length or time is dropped."""
    base = layout.levels[0]

    def pick(values: Any, default: Any) -> tuple[Any, ...]:
        return tuple(values[axis] if values else default for axis in order)

    spelt = tuple(
        _OME_TIMES.get(unit, unit) if name == "t" else _OME_LENGTHS.get(units.microns(unit))
        for name, unit in zip(names, pick(layout.units, None), strict=True)
    )
    return Frame(spelt, pick(base.scale, 1.0), pick(base.translation, 0.0), pick(base.origin, 0))


def with_stated_sizes(layout: Layout, letters: str) -> Layout:
    """`layout` with its `sizes_um` as the scale of level 0, now that its axes are known to be `letters`."""
    if not layout.sizes_um:
        return layout
    usual = "zyx"[-len(letters) :]
    own = layout.axes or (usual if sorted(usual) == sorted(letters) else letters)
    scale, spelt = [], []
    for stated, name in zip(own, letters, strict=True):
        # A size stays with its stored axis. An axis that the user makes spatial takes the size of its new name.
        size = layout.sizes_um.get(stated if stated in "zyx" else name, 0) if name in "zyx" else 0
        is_known = 0 < size < math.inf
        scale.append(size if is_known else 1.0)
        spelt.append("micrometer" if is_known else None)
    base = dataclasses.replace(layout.levels[0], scale=tuple(scale))
    return dataclasses.replace(layout, levels=[base, *layout.levels[1:]], units=tuple(spelt))


def is_per_level(voxel_size: Any) -> bool:
    """Whether `voxel_size` has an entry for each level."""
    if isinstance(voxel_size, Mapping) or not (items := validation.listed(voxel_size)):
        return False
    return all(isinstance(item, list | tuple | Mapping) or getattr(item, "ndim", 0) for item in items)


def sized(
    layout: Layout, order: tuple[int, ...], names: tuple[str, ...], voxel_size: Any, is_reordered: bool
) -> Layout:
    """`layout` in micrometres, from level 0's voxel size or from a list with one for every level.

    `is_reordered` says that the user named the axes, and so may have meant the sizes in that order.
    """
    items = validation.listed(voxel_size)
    per_level = is_per_level(voxel_size)
    if per_level and len(items) != len(layout.levels):
        raise InputError(f"voxel_size has sizes for {len(items)} levels, but the image has {len(layout.levels)}")
    given = [_microns(item, order, names, is_reordered) for item in (items if per_level else [voxel_size])]
    ones = (1.0,) * len(layout.levels[0].array.shape)
    before = layout.levels[0].scale or ones
    ratio = [given[0].get(axis, size) / size for axis, size in enumerate(before)]
    levels = []
    for index, level in enumerate(layout.levels):
        scale, translation = (
            values and tuple(a * b for a, b in zip(values, ratio, strict=True))
            for values in (level.scale, level.translation)
        )
        if index < len(given):
            scale = tuple(given[index].get(axis, size) for axis, size in enumerate(level.scale or before))
        levels.append(dataclasses.replace(level, scale=scale, translation=translation))
    known = layout.units or (None,) * len(ones)
    spelt = tuple("micrometer" if axis in given[0] else unit for axis, unit in enumerate(known))
    return dataclasses.replace(layout, levels=levels, units=spelt)


def _microns(voxel_size: Any, order: tuple[int, ...], names: tuple[str, ...], is_reordered: bool) -> dict[int, float]:
    """The size along each spatial axis, by its stored position."""
    spatial = {axis: name for axis, name in zip(order, names, strict=True) if name != "t"}
    named = _by_name(voxel_size, list(spatial.values()))
    given = named or dict(zip(names, validation.per_axis("voxel_size", voxel_size, names, None), strict=True))
    sizes = {axis: _length_um(given[name]) for axis, name in spatial.items()}
    if is_reordered and not named and list(sizes.values()) != [sizes[axis] for axis in sorted(sizes)]:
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
        pairs = [item.partition("=")[::2] for item in text.split(",")]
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


def placement(layout: Layout, index: int, letters: str) -> tuple[list[float], list[float]]:
    """A level's factor and offset, in level-0 voxels, on each stored axis."""
    base, level = layout.levels[0], layout.levels[index]
    factors, offsets = [], []
    for axis, (fine, coarse) in enumerate(zip(base.array.shape, level.array.shape, strict=True)):
        if coarse > layout.levels[max(index - 1, 0)].array.shape[axis] or (letters[axis] == "c" and coarse != fine):
            raise InputError(
                f"level {index} of {layout.location} has shape {level.array.shape}, and level 0 has "
                f"{base.array.shape}. Levels must run from fine to coarse, with the same channels."
            )
        factor, offset = factor_between(fine, coarse), 0.0
        if base.scale and level.scale and level.scale != base.scale and letters[axis] != "c":
            factor = level.scale[axis] / base.scale[axis]
            # Scales are often written to a few digits.
            if math.isclose(factor, round(factor), rel_tol=1e-5):
                factor = float(round(factor))
            if abs(coarse - fine / factor) > max(2, 0.1 * coarse):
                raise InputError(
                    f"level {index} of {layout.location} has {coarse} voxels along {letters[axis]}, but its scale "
                    f"of {factor:g} times level 0's implies {fine / factor:.0f}. Correct the metadata, or give the "
                    "levels' arrays as a list."
                )
            offset = _offset(layout, index, axis, factor, letters[axis])
        factors.append(factor)
        offsets.append(offset)
    return factors, offsets


def _offset(layout: Layout, index: int, axis: int, factor: float, letter: str) -> float:
    base, level = layout.levels[0], layout.levels[index]
    if base.origin and level.origin:
        return round(level.origin[axis] * factor - base.origin[axis], 3) + 0.0
    start = base.translation[axis] if base.translation else 0.0
    # A translation that is missing or a copy of level 0's says only that the corners coincide.
    if not base.scale or not level.translation or level.translation[axis] == start:
        return 0.0
    offset = round((level.translation[axis] - start) / base.scale[axis] - (factor - 1) / 2, 3) + 0.0
    same_field = abs(level.array.shape[axis] - base.array.shape[axis] / factor) < 1
    if same_field and abs(offset) > 2 * factor:
        raise InputError(
            f"level {index} of {layout.location} is as long as level 0 along {letter}, but its translation puts it "
            f"{offset:g} voxels aside. Correct the metadata, or give the levels' arrays as a list."
        )
    return offset
