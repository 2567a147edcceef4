"""Tables of points: delimited text, Parquet, or the XML of ImageJ's Cell Counter."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from cascade_dask import validation
from cascade_dask.delimited import cell_numbers, text_cells
from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array

_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".parquet", ".xml")
_IMAGE = ("image", "imagename", "file", "filename", "slide", "frame", "slice")
_NAME = re.compile(r"(?:marker|centroid|position)?([tzyx])(?:px|pixels?|voxels?)?|(?:axis|centroid)(\d)")


def is_table(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return Path(source).suffix.lower() in (*_SUFFIXES, ".xlsx", ".xls")
    return "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame)


def read_points(source: Any, axes: tuple[str, ...], shape: Shape, origin: Shape | None = None) -> Array:
    """A row a point, a column for each of `axes`, in level-0 voxels counted from 0. All lie inside `shape`.

    Columns named after axes count from `origin`, as the volume itself does. Numbered ones index the array.
    """
    start = np.array(origin or (0,) * len(axes))
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the table"
    # An axis one voxel long needs no column.
    needed = [axis for axis, n in zip(axes, shape, strict=True) if n > 1]
    with wrap_errors(f"{name} cannot be read"):
        columns = _columns(source, name, axes, needed)
    columns = _in_voxels(columns, axes, start)
    for axis in columns.keys() - set(axes):
        if len(set(columns[axis].tolist())) > 1:
            raise InputError(f"the points in {name} differ in {axis}, but the image has axes {', '.join(axes)} only")
    count = len(next(iter(columns.values())))
    points = np.stack([columns.get(axis, np.full(count, n)) for axis, n in zip(axes, start, strict=True)], 1) - start
    outside = ~((points >= -0.5) & (points <= shape)).all(1)
    if outside.any():
        first = ",".join(f"{axis}={value:g}" for axis, value in zip(axes, points[outside][0] + start, strict=True))
        span = Box.between(start, start + shape).describe(axes)
        raise InputError(
            f"{outside.sum()} of the {count} points in {name} lie outside the image, {span}; "
            f"the first is {first}. Points are in level-0 voxels."
        )
    return np.asarray(np.clip(points, 0, np.subtract(shape, 1)))


def _in_voxels(columns: dict[str, Array], axes: tuple[str, ...], origin: Array) -> dict[str, Array]:
    """The columns under the names of axes. Those of `export --physical` come with the scale that they are in."""
    named = {key: values for key, values in columns.items() if len(key) == 1}
    for number, axis in enumerate(axes, int(len(axes) == 1 and "axis-1" in columns)):
        if (values := columns.get(f"axis-{number}")) is not None:
            indices = (values - columns.get(f"translate-{number}", 0)) / columns.get(f"scale-{number}", 1)
            named[axis] = indices + origin[axes.index(axis)]
    return named


def _is_leading(key: str, columns: dict[str, Array]) -> bool:
    """Whether `key` is a numbered axis before the last two."""
    return key.startswith("axis-") and f"axis-{int(key.removeprefix('axis-')) + 2}" in columns


def _one_image(columns: dict[str, Array], images: Sequence[str], name: str) -> dict[str, Array]:
    """`columns`, unless the rows' `images` say that one plane's points come from several, as in a cohort's table."""
    planes = [values.tolist() for key, values in columns.items() if key in ("t", "z") or _is_leading(key, columns)]
    first: dict[tuple[float, ...], str] = {}
    for image, *plane in zip(images, *planes, strict=False):
        if image and first.setdefault(tuple(plane), image) != image:
            raise InputError(
                f"{name} has points of several images, such as {first[tuple(plane)]!r} and {image!r}. "
                "Keep the rows of this one."
            )
    return columns


def _columns(source: Any, name: str, axes: tuple[str, ...], needed: list[str]) -> dict[str, Array]:
    if isinstance(source, str | os.PathLike):
        path = validation.path("the table", source)
        if path.suffix.lower() not in _SUFFIXES:
            raise InputError(f"{name} is a spreadsheet, which is not read. Save it as CSV.")
        if path.suffix.lower() == ".xml":
            return _markers(path)
        if path.suffix.lower() != ".parquet":
            return _text(path.read_text("utf-8-sig", errors="replace"), name, axes, needed)
        import pandas

        source = pandas.read_parquet(path)
    places = _header(list(map(str, source.columns)), name, axes, needed)
    if places is None:
        raise _no_header(name, needed)
    table = source.dropna(how="all")
    images = table.iloc[:, places.pop("image")].dropna().astype(str).tolist() if "image" in places else []
    return _one_image({key: table.iloc[:, place].to_numpy(float) for key, place in places.items()}, images, name)


def _markers(path: Path) -> dict[str, Array]:
    root = ElementTree.parse(path).getroot()
    if root.tag != "CellCounter_Marker_File":
        raise InputError(f"{path} holds <{root.tag}>, but must be a Cell Counter marker file")
    image, markers = root.findtext("Image_Properties/Image_Filename"), list(root.iter("Marker"))
    # cellfinder names no real image. Its type 2 is a cell, and type 1 a candidate, rejected if any is classified.
    is_cellfinder = image == "placeholder.tif"
    if is_cellfinder:
        markers = root.findall(".//Marker_Type[Type='2']/Marker") or markers
    columns = {axis: np.array([m.findtext(f"Marker{axis.upper()}") for m in markers], float) for axis in "zyx"}
    if image and not is_cellfinder and (columns["z"] >= 1).all():
        columns["z"] -= 1  # ImageJ counts slices from 1.
    return columns


def _header(cells: Sequence[str], name: str, axes: tuple[str, ...], needed: list[str]) -> dict[str, int] | None:
    """The column of each axis, if these cells name all that are needed, and last that of the "image", if any.

    Numbered axes count as in napari, which shows an image of one axis as a row.
    """
    words = [re.sub(r"[ ()\[\]_.#'-]", "", cell.lower()) for cell in cells]
    found = [(place, match) for place, word in enumerate(words) if (match := _NAME.fullmatch(word))]
    named = [(match[1], place) for place, match in found if match[1]]
    numbered = sorted((match[2], place) for place, match in found if match[2])
    if named and set(needed) <= dict(named).keys():
        if len(dict(named)) < len(named):
            raise InputError(f"{name} has the columns {', '.join(cells[p] for _, p in named)}. Keep one for each axis.")
        places = dict(named)
    elif len(numbered) in (len(axes), max(len(axes), 2)):
        places = {}
        for number, (digit, place) in enumerate(numbered):
            places[f"axis-{number}"] = place
            for key in ("scale", "translate"):
                if key + digit in words:
                    places[f"{key}-{number}"] = words.index(key + digit)
    else:
        return None
    if image := next((word for word in _IMAGE if word in words), None):
        places["image"] = words.index(image)
    return places


def _no_header(name: str, needed: list[str]) -> InputError:
    return InputError(
        f"{name} needs a header row that names the columns {', '.join(needed)}, which hold level-0 voxels counted "
        "from 0, and not micrometres. Text must be UTF-8. To score against a table of boxes, give iou (--iou 0.5)."
    )


def _text(text: str, name: str, axes: tuple[str, ...], needed: list[str]) -> dict[str, Array]:
    found = text_cells(text, name, lambda cells: _header(cells, name, axes, needed))
    if found is None:
        raise _no_header(name, needed)
    keys, rows = found
    images = [cells[-1] for _, cells in rows] if "image" in keys else []
    keys = [key for key in keys if key != "image"]
    numbers = cell_numbers([(line, cells[: len(keys)]) for line, cells in rows], name, keys)
    return _one_image(dict(zip(keys, numbers.T, strict=True)), images, name)
