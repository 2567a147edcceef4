"""Files of boxes: a table, COCO's JSON, or Pascal VOC's XML."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from cascade_dask import validation
from cascade_dask.analysis.evaluation.frame_files import frame_files
from cascade_dask.analysis.evaluation.points import is_table
from cascade_dask.delimited import find_column, heading_words, read_user_table, table_name
from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.image import Array

_FRAME_HEADINGS = ("filename", "file", "imagepath", "path", "imagename", "image", "frame", "imageid", "t", "time")
# What tables call a box's lower side, upper side and size along each axis.
_SIDE_WORDS = {"x": ("left", "right", "width"), "y": ("top", "bottom", "height"), "z": ("front", "back", "depth")}


class BoxList(NamedTuple):
    """Boxes as a file lists them. Rows of `boxes` are the lower and the half-open upper corner on `axes`.

    `meaning` names the format, and `frames` each box's frame. `labelled` names all frames that were labelled, where
    the format says. `vague` boxes are crowds or difficult. A list that `has_origin` counts from the volume's own, as
    our tables do; pictures count from 0.
    """

    meaning: str
    axes: str
    boxes: Array
    vague: Array
    frames: list[str] | None
    labelled: list[str] | None = None
    has_origin: bool = False


def read_boxes(source: Any) -> BoxList | None:
    """The boxes of a file, a folder or a pandas table, or None if it is in no format of boxes."""
    name = table_name(source)
    suffix = Path(name).suffix.lower()
    with wrap_errors(f"{name} cannot be read"):
        if suffix == ".json":
            return _coco(validation.path("the labels", name))
        if isinstance(source, str | os.PathLike) and (files := frame_files(source, [".xml"])):
            return _voc(files)
        if suffix == ".xml":
            path = validation.path("the labels", name)
            return _voc([path]) if ElementTree.parse(path).getroot().tag == "annotation" else None
        return _table(source) if is_table(source) else None


def _coco(path: Path) -> BoxList:
    content = json.loads(path.read_bytes())
    if not isinstance(content, dict) or not {"images", "annotations"} <= content.keys():
        raise InputError(f'{path} is not a COCO file, which holds "images" and "annotations"')
    names = {image["id"]: str(image.get("file_name", image["id"])) for image in content["images"]}
    for item in content["annotations"]:
        if item.get("image_id") not in names or len(item.get("bbox") or ()) != 4:
            raise InputError(f"{path}: annotation {item.get('id')} needs a bbox of four numbers and a listed image_id")
    x, y, width, height = np.array([item["bbox"] for item in content["annotations"]], float).reshape(-1, 4).T
    return BoxList(
        "COCO",
        "yx",
        np.stack([y, x, y + height, x + width], 1),
        np.array([bool(item.get("iscrowd")) for item in content["annotations"]], bool),
        [names[item["image_id"]] for item in content["annotations"]],
        list(names.values()),
    )


def _voc(files: Sequence[Path]) -> BoxList:
    boxes = []
    vague = []
    frames = []
    # A file's own name is surer than the <filename> inside, which renaming leaves behind.
    names = [str(file.with_suffix("")) for file in files]
    for file, name in zip(files, names, strict=True):
        with wrap_errors(f"{file} is not a Pascal VOC annotation"):
            root = ElementTree.parse(file).getroot()
            if root.tag != "annotation":
                raise ValueError(f"it holds <{root.tag}>")
            for item in root.findall("object"):
                boxes.append([float(item.findtext(f"bndbox/{key}", "")) for key in ("ymin", "xmin", "ymax", "xmax")])
                vague.append(item.findtext("difficult", "").strip().lower() in ("1", "true"))
                frames.append(name)
    # Pixels count from 1, and a box includes its last.
    return BoxList("Pascal VOC", "yx", np.reshape(boxes, (-1, 4)) - [1, 1, 0, 0], np.array(vague, bool), frames, names)


def _table(source: Any) -> BoxList | None:
    name = table_name(source)
    table = read_user_table(source, lambda headings: _choose_columns(headings, name))
    if table is None:
        return None
    keys = [key for key in table.columns if key != "frame"]
    # A row with a frame and no box says that the frame is empty.
    table = table.without_empty(keys)
    by_axis: dict[str, dict[str, Array]] = {}
    for key, values in table.numbers(keys).items():
        axis, role = key.split()
        by_axis.setdefault(axis, {})[role] = values
    lo, hi = zip(*map(_bounds, by_axis.values()), strict=True)
    frames = table.columns.get("frame")
    if frames and "" in frames:
        raise InputError(f"{name}, line {table.lines[frames.index('')]} names no frame. Fill it in, or delete the row.")
    boxes = np.column_stack([*lo, *hi])
    return BoxList("a table of boxes", "".join(by_axis), boxes, np.zeros(len(boxes), bool), frames, has_origin=True)


def _choose_columns(headings: Sequence[str], name: str) -> dict[str, int] | None:
    """The column of the "frame", and those of each axis under names such as "x min". None if they give no box."""
    keys = [_key_without_unit(heading) for heading in headings]
    places = {}
    if (frame := find_column(keys, _FRAME_HEADINGS)) is not None:
        places["frame"] = frame
    # scikit-image numbers a box's lower sides and then its upper ones, so the highest number tells the axes.
    numbered_axes = "zyx" if "bbox5" in keys else "yx"
    for axis in "zyx":
        form = next((form for form in _forms(axis, numbered_axes) if set(form.values()) <= set(keys)), None)
        if form is not None:
            places |= {f"{axis} {role}": keys.index(key) for role, key in form.items()}
        elif axis != "z":
            return None
    for key in (keys[place] for place in places.values()):
        if keys.count(key) > 1:
            raise InputError(f"{name} has {keys.count(key)} columns named {key}. Keep one.")
    return places


def _key_without_unit(heading: str) -> str:
    words = heading_words(heading)
    if len(words) > 1 and words[-1] in ("px", "pixel", "pixels"):
        words.pop()
    return "".join(words)


def _forms(axis: str, numbered_axes: str) -> list[dict[str, str]]:
    """The ways in which a table can give a box's extent along `axis`, surest first: a heading for each role."""
    low, high, size = _SIDE_WORDS[axis]
    sides = [
        (f"{axis}min", f"{axis}max"),
        (f"min{axis}", f"max{axis}"),
        (f"{axis}0", f"{axis}1"),
        (f"{axis}1", f"{axis}2"),
        (f"{axis}start", f"{axis}end"),
    ]
    if axis in numbered_axes:
        number = numbered_axes.index(axis)
        sides.append((f"bbox{number}", f"bbox{number + len(numbered_axes)}"))
    sides.append((low, high))
    starts = [f"{axis}min", f"b{axis}", f"bbox{axis}", low]
    centres = [heading for word in ("c", "center", "centre") for heading in (word + axis, axis + word)]
    sizes = [f"bbox{size}", f"bbox{size[0]}", size, size[0]]
    forms = [{"min": lower, "max": upper} for lower, upper in sides]
    forms += [{"min": start, "size": length} for start in starts for length in sizes]
    forms += [{"centre": centre, "size": length} for centre in centres for length in sizes]
    forms += [{"min": axis, "size": length} for length in sizes]
    if axis == "z":
        forms.append({"plane": "z"})
    return forms


def _bounds(columns: dict[str, Array]) -> tuple[Array, Array]:
    """The lower and the upper side along one axis, from its columns by role."""
    if "plane" in columns:
        return columns["plane"], columns["plane"] + 1
    lo = columns["min"] if "min" in columns else columns["centre"] - columns["size"] / 2
    hi = columns["max"] if "max" in columns else lo + columns["size"]
    return lo, hi
