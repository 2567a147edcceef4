"""Tables of points: delimited text, Parquet, or the XML of ImageJ's Cell Counter."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from cascade_dask import validation
from cascade_dask.delimited import (
    SPREADSHEET_SUFFIXES,
    TEXT_SUFFIXES,
    find_column,
    heading_key,
    is_data_frame,
    read_user_table,
    table_name,
)
from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array

_SUFFIXES = (*TEXT_SUFFIXES, *SPREADSHEET_SUFFIXES, ".parquet", ".xml")
_IMAGE_HEADINGS = ("image", "imagename", "file", "filename", "slide", "frame", "slice")
_NAMED_AXIS = re.compile(r"(?:marker|centroid|position)?(?P<axis>[tzyx])(?:px|pixels?|voxels?)?")
# As napari and scikit-image write them.
_NUMBERED_AXIS = re.compile(r"(?:axis|centroid)(?P<number>\d)")


def is_table(source: Any) -> bool:
    """Whether `source` is a pandas table, or a file whose name says that it is a table."""
    if isinstance(source, str | os.PathLike):
        return Path(source).suffix.lower() in _SUFFIXES
    return is_data_frame(source)


def read_points(source: Any, axes: tuple[str, ...], shape: Shape, origin: Shape | None = None) -> Array:
    """A row for each point and a column for each of `axes`, in level-0 voxels from 0. All lie inside `shape`.

    In the table, columns that are named after axes count from `origin`, as the volume itself does. Numbered ones
    index the array.
    """
    start = np.array(origin or (0,) * len(axes))
    name = table_name(source)
    with wrap_errors(f"{name} cannot be read"):
        if name.lower().endswith(".xml"):
            columns = _read_markers(validation.path("the table", source))
        else:
            # An axis one voxel long needs no column.
            columns = _read_columns(source, axes, [axis for axis, n in zip(axes, shape, strict=True) if n > 1])
    columns = _by_axis(columns, axes, start)
    for axis in columns.keys() - set(axes):
        if len(np.unique(columns[axis])) > 1:
            raise InputError(f"the points in {name} differ in {axis}, but the image has axes {', '.join(axes)} only")
    count = len(next(iter(columns.values())))
    given = np.column_stack([columns.get(axis, np.full(count, n)) for axis, n in zip(axes, start, strict=True)])
    points = given - start
    # Some tools put a voxel's centre at its index, and others its corner.
    outside = ~((points >= -0.5) & (points <= shape)).all(axis=1)
    if outside.any():
        first = ",".join(f"{axis}={value:g}" for axis, value in zip(axes, given[outside][0], strict=True))
        span = Box.between(start, start + shape).describe(axes)
        raise InputError(
            f"{outside.sum()} of the {count} points in {name} lie outside the image, {span}; "
            f"the first is {first}. Points are in level-0 voxels."
        )
    return np.asarray(np.clip(points, 0, np.subtract(shape, 1)))


def _by_axis(columns: dict[str, Array], axes: tuple[str, ...], origin: Array) -> dict[str, Array]:
    """The columns under the names of axes, in voxels. Those of `export --physical` come with their scale."""
    named = {key: values for key, values in columns.items() if _NAMED_AXIS.fullmatch(key)}
    # napari shows an image of one axis as a row, so there its axis is the second.
    first_number = 1 if len(axes) == 1 and "axis-1" in columns else 0
    for index, axis in enumerate(axes):
        number = first_number + index
        if f"axis-{number}" in columns:
            shifted = columns[f"axis-{number}"] - columns.get(f"translate-{number}", 0)
            named[axis] = shifted / columns.get(f"scale-{number}", 1) + origin[index]
    return named


def _read_columns(source: Any, axes: tuple[str, ...], needed: list[str]) -> dict[str, Array]:
    name = table_name(source)
    table = read_user_table(source, lambda headings: _choose_columns(headings, name, axes, needed))
    if table is None:
        raise InputError(
            f"{name} needs a header row that names the columns {', '.join(needed)}, which hold level-0 voxels counted "
            "from 0, and not micrometres. Text must be UTF-8. To score against a table of boxes, give iou (--iou 0.5)."
        )
    columns = table.numbers([key for key in table.columns if key != "image"])
    if "image" in table.columns:
        _require_one_image(columns, table.columns["image"], name)
    return columns


def _choose_columns(
    headings: Sequence[str], name: str, axes: tuple[str, ...], needed: list[str]
) -> dict[str, int] | None:
    """The column of each axis, and that of the "image" if there is one. None unless all needed axes are there."""
    keys = [heading_key(heading) for heading in headings]
    named = [(match["axis"], place) for place, key in enumerate(keys) if (match := _NAMED_AXIS.fullmatch(key))]
    numbered = [(match["number"], place) for place, key in enumerate(keys) if (match := _NUMBERED_AXIS.fullmatch(key))]
    if named and set(needed) <= dict(named).keys():
        places = dict(named)
        if len(places) < len(named):
            found = ", ".join(headings[place] for _, place in named)
            raise InputError(f"{name} has the columns {found}. Keep one for each axis.")
    elif len(numbered) in (len(axes), max(len(axes), 2)):
        places = {}
        for index, (number, place) in enumerate(sorted(numbered)):
            places[f"axis-{index}"] = place
            for word in ("scale", "translate"):
                if word + number in keys:
                    places[f"{word}-{index}"] = keys.index(word + number)
    else:
        return None
    if (image := find_column(keys, _IMAGE_HEADINGS)) is not None:
        places["image"] = image
    return places


def _require_one_image(columns: dict[str, Array], images: Sequence[str], name: str) -> None:
    """Refuse points of one plane that come from several images, as in a cohort's table.

    Each plane may name a file of its own.
    """
    numbered = [key for key in columns if key.startswith("axis-")]
    plane_keys = [key for key in ("t", "z") if key in columns] + numbered[:-2]
    planes = [np.rint(columns[key]).tolist() for key in plane_keys]
    image_of: dict[tuple[float, ...], str] = {}
    for image, *plane in zip(images, *planes, strict=True):
        if image and (first := image_of.setdefault(tuple(plane), image)) != image:
            raise InputError(
                f"{name} has points of several images, such as {first!r} and {image!r}. Keep the rows of this one."
            )


def _read_markers(path: Path) -> dict[str, Array]:
    """The points of a Cell Counter file, as ImageJ or cellfinder writes it."""
    root = ElementTree.parse(path).getroot()
    if root.tag != "CellCounter_Marker_File":
        raise InputError(f"{path} holds <{root.tag}>, but must be a Cell Counter marker file")
    image = root.findtext("Image_Properties/Image_Filename")
    markers = list(root.iter("Marker"))
    # cellfinder names no real image. Its type 2 is a cell, and type 1 a candidate, rejected if any is classified.
    is_cellfinder = image == "placeholder.tif"
    if is_cellfinder and (cells := root.findall(".//Marker_Type[Type='2']/Marker")):
        markers = cells
    columns = {axis: np.array([m.findtext(f"Marker{axis.upper()}") for m in markers], float) for axis in "zyx"}
    if image and not is_cellfinder and (columns["z"] >= 1).all():
        columns["z"] -= 1  # ImageJ counts slices from 1.
    return columns
