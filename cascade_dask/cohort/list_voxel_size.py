"""The voxel size in a cohort's list: one column or one for each axis, with a unit in the heading or in the cells."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from cascade_dask import units
from cascade_dask.delimited import cell_numbers, heading_words
from cascade_dask.errors import InputError

_ELEMENTS = {"voxel", "voxels", "pixel", "pixels", "px", "physical"}
_AXES = {"x", "y", "z", "xy", "yx", "xyz", "zyx"}
_DIRECTIONS = {"width": "x", "height": "y", "depth": "z", "lateral": "yx", "axial": "z", "slice": "z", "plane": "z"}
_SIZES = {"size", "sizes", "dimension", "dimensions", "width", "height", "depth"}
_SPACINGS = {"spacing", "resolution", "res", "scale", "step", "pitch", "calibration", "interval"}
_FILLERS = {"per", "in", "of", "image", "slide", "scan", "unit", "units", "aperio", "openslide"}
_RUN_TOGETHER = re.compile(r"(voxel|pixel|physical|mpp|[xyz]+(?=step|size|res|spacing))(size(?=[xyz]+$))?(.+)")
_NAMED = re.compile(r"(\w+)\s*=\s*(.*?)[\s,;]*(?=\b[a-z]\w*\s*=|$)", re.IGNORECASE)
_LENGTH = re.compile(r"(.*?[\d.])\s*([^\W\d_]+)(?:\s*(?:/|per)\s*(?:px|pixel|voxel))?", re.IGNORECASE)


class SizeColumn(NamedTuple):
    """What a heading says of its cells. `axes` are in the cells' order. Either field is empty where it is not said."""

    axes: str
    unit: str
    is_pixel: bool
    """Whether it speaks of pixels, whose size says nothing of the distance between planes."""
    holds_unit: bool
    """Whether the cells name the unit of the other columns, and are no sizes."""


def size_column(heading: str) -> SizeColumn | None:
    """What `heading` says, if it is one of a voxel size: "Voxel size (nm)", "PhysicalSizeX", "z step", "mpp"."""
    words = _words(heading)
    unit = next((word for word in words if units.microns(word)), "")
    rest = {word for word in words if not units.microns(word)}
    if not rest <= _ELEMENTS | _AXES | _DIRECTIONS.keys() | _SIZES | _SPACINGS | _FILLERS | {"mpp"}:
        return None
    holds_unit = bool(rest & {"unit", "units"}) and not unit
    of_element = (_leads_with_element(words) and len(rest) > 1) or (rest & _ELEMENTS and unit)
    if not (of_element or rest & _SPACINGS or "mpp" in rest or rest in ({"unit"}, {"units"})):
        return None
    if rest <= {"step", "interval", "calibration"} and not unit:  # As likely of the protocol.
        return None
    axes = "".join(_DIRECTIONS.get(word, word) for word in words if word in _AXES or word in _DIRECTIONS)
    if not axes and rest & {"step", "interval"}:
        axes = "z"
    is_pixel = bool(rest & {"pixel", "pixels", "px", "mpp"})
    return SizeColumn(axes, unit or ("um" if "mpp" in rest else ""), is_pixel, holds_unit)


def is_plain(heading: str) -> bool:
    """Whether a `size_column` can only be a length. A bare "resolution" may be 1024, and a "scale" 0.5 or 20x."""
    words = _words(heading)
    if any(map(units.microns, words)) or {"mpp", "spacing", "step"}.intersection(words):
        return True
    return _leads_with_element(words) and not {"dimensions", "resolution"}.intersection(words)


def has_unit(cell: str) -> bool:
    match = _LENGTH.fullmatch(cell)
    return bool(match and units.microns(match[2]))


def _words(heading: str) -> list[str]:
    words = []
    for word in heading_words(heading):
        if re.fullmatch("[xyz]unit", word):
            words += [word[0], "unit"]
        elif word in ("dx", "dy", "dz"):
            words += [word[1], "spacing"]
        elif word not in _ELEMENTS and (match := _RUN_TOGETHER.fullmatch(word)):
            words += filter(None, match.groups())
        else:
            words.append(word)
    return words


def _leads_with_element(words: list[str]) -> bool:
    """Tells "pixel width", a pixel's, from "width (pixels)", the image's."""
    return next((word for word in words if word not in _AXES | _FILLERS), "") in ("pixel", "voxel", "physical")


def voxel_size(cells: Mapping[str, str], name: str, line: int) -> list[float] | dict[str, float] | None:
    """Micrometres, from a row's filled cells under each `size_column`: by axis, or a list if no axis is named."""
    columns = {heading: column for heading in cells if (column := size_column(heading))}
    named_units = {column.axes: cells[heading] for heading, column in columns.items() if column.holds_unit}
    columns = {heading: column for heading, column in columns.items() if not column.holds_unit}
    sizes: dict[str, float] = {}
    where = f"{name}, line {line}"
    for heading, column in columns.items():
        unit = column.unit or named_units.get(column.axes) or named_units.get("") or "um"
        cell = cells[heading]
        if pairs := _NAMED.findall(cell):
            cell = ";".join(length for _, length in pairs)
            column = column._replace(axes="".join(axis for axis, _ in pairs).lower())
        lengths = _lengths(cell, heading, unit, name, line)
        found = _by_axis(lengths, column, f"{where}: {heading} is {cells[heading]!r}")
        if len(columns) == 1 and not column.axes and not column.is_pixel:
            return lengths
        for axis, size in found.items():
            if sizes.setdefault(axis, size) != size:
                raise InputError(f"{where} gives two voxel sizes, {sizes[axis]:g} and {size:g} um. Keep one column.")
    if "" in sizes:
        others = sizes.pop("")
        sizes = {"y": others, "x": others} | sizes
    if sizes and not {"y", "x"} <= sizes.keys():
        raise InputError(
            f"{where} gives the voxel size along {' and '.join(sizes)} only. Give it along y and x too, or leave "
            "it empty to use the file's own."
        )
    return {axis: sizes[axis] for axis in "zyx" if axis in sizes} or None


def _lengths(cell: str, heading: str, unit: str, name: str, line: int) -> list[float]:
    """The micrometres of "0.5", "0,5 um", "5 x 2 x 2 um" or "(5, 2, 2)"."""
    parts = re.split(r"(?<![iIoOpP])[xX×*;]|,\s+", cell.strip("()[] "))
    if len(parts) == 1 and (cell.count(",") > 1 or ("," in cell and "." in cell)):
        parts = parts[0].split(",")
    matches = [_LENGTH.fullmatch(part.strip()) for part in parts]
    numbers = [match[1] if match else part.strip() for part, match in zip(parts, matches, strict=True)]
    if matches[-1] and not any(matches[:-1]):
        unit = matches[-1][2]
    lengths = []
    for value, match in zip(cell_numbers([(line, numbers)], name, [heading] * len(parts))[0], matches, strict=True):
        microns = units.microns(match[2] if match else unit)
        if microns is None or value <= 0:
            raise InputError(f'{name}, line {line}: {heading} is {cell!r}, but must be a length, such as "0.5 um"')
        lengths.append(float(f"{value * microns:.12g}"))
    return lengths


def _by_axis(lengths: list[float], column: SizeColumn, told: str) -> dict[str, float]:
    """The key is empty for a size that holds along every axis."""
    if len(lengths) == 1:
        return dict.fromkeys(column.axes or ("yx" if column.is_pixel else [""]), lengths[0])
    if not column.axes and len(lengths) == 3 and lengths[0] == lengths[1] != lengths[2]:
        raise InputError(
            f"{told}, which looks like x, y, z, but is read as z, y, x. "
            'Put the order in the heading, as in "voxel size (xyz)".'
        )
    axes = column.axes or "zyx"[-len(lengths) :]
    if len(set(axes) & set("zyx")) != len(lengths) or len(axes) != len(lengths):
        raise InputError(f"{told}, but must be one length, or one for each axis, as in z=5,y=2,x=2")
    return dict(zip(axes, lengths, strict=True))
