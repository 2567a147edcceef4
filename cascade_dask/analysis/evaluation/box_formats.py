"""Files of boxes: a table, COCO's JSON, or Pascal VOC's XML."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from cascade_dask import validation
from cascade_dask.analysis.evaluation.frame_files import frame_files
from cascade_dask.analysis.evaluation.points import is_table
from cascade_dask.delimited import cell_numbers, text_cells
from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.image import Array

_FRAME = ("filename", "file", "imagepath", "path", "imagename", "image", "frame", "imageid", "t", "time")
_WORDS = {"x": ("left", "right", "width"), "y": ("top", "bottom", "height"), "z": ("front", "back", "depth")}


class Listed(NamedTuple):
    """Rows of `boxes` are the lower and half-open upper corner on `axes`, and `frames` names each one's frame.

    `labelled` names all frames that were labelled, where the format says. `vague` boxes are crowds or difficult.
    A list that `has_origin` counts from the volume's own, as our tables do; pictures count from 0.
    """

    meaning: str
    axes: str
    boxes: Array
    vague: Array
    frames: list[str] | None
    labelled: list[str] | None = None
    has_origin: bool = False


def read_listed(source: Any) -> Listed | None:
    """The boxes of a file or a folder, or None if it is in no format of boxes."""
    is_path = isinstance(source, str | os.PathLike)
    name = os.fspath(source) if is_path else "the table"
    suffix = Path(name).suffix.lower()
    with wrap_errors(f"{name} cannot be read"):
        if suffix == ".json":
            return _coco(validation.path("the labels", name))
        if files := frame_files(source, [".xml"]) if is_path else None:
            return _voc(files)
        if suffix == ".xml":
            path = validation.path("the labels", name)
            return _voc([path]) if ElementTree.parse(path).getroot().tag == "annotation" else None
        return _table(source, name, suffix) if is_table(source) else None


def _coco(path: Path) -> Listed:
    content = json.loads(path.read_bytes())
    if not isinstance(content, dict) or not {"images", "annotations"} <= content.keys():
        raise InputError(f'{path} is not a COCO file, which holds "images" and "annotations"')
    names = {image["id"]: str(image.get("file_name", image["id"])) for image in content["images"]}
    for item in content["annotations"]:
        if item.get("image_id") not in names or len(item.get("bbox") or ()) != 4:
            raise InputError(f"{path}: annotation {item.get('id')} needs a bbox of four numbers and a listed image_id")
    x, y, width, height = np.array([item["bbox"] for item in content["annotations"]], float).reshape(-1, 4).T
    return Listed(
        "COCO",
        "yx",
        np.stack([y, x, y + height, x + width], 1),
        np.array([bool(item.get("iscrowd")) for item in content["annotations"]], bool),
        [names[item["image_id"]] for item in content["annotations"]],
        list(names.values()),
    )


def _voc(files: Sequence[Path]) -> Listed:
    boxes, vague, frames = [], [], []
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
    return Listed("Pascal VOC", "yx", np.reshape(boxes, (-1, 4)) - [1, 1, 0, 0], np.array(vague, bool), frames, names)


def _table(source: Any, name: str, suffix: str) -> Listed | None:
    if suffix in (".xlsx", ".xls"):
        raise InputError(f"{name} is a spreadsheet, which is not read. Save it as CSV.")
    if isinstance(source, str | os.PathLike) and suffix != ".parquet":
        text = validation.path("the labels", source).read_text("utf-8-sig", errors="replace")
        found = text_cells(text, name, lambda cells: _header(cells, name))
    else:
        import pandas

        table = (pandas.read_parquet(source) if suffix else source).dropna(how="all")
        places = _header(list(map(str, table.columns)), name) or {}
        cells = table.iloc[:, list(places.values())].astype(object).fillna("").astype(str).to_numpy().tolist()
        found = (list(places), list(enumerate(cells, 2))) if places else None
    if found is None:
        return None
    keys, rows = found
    has_frame = keys[0] == "frame"
    # A row with a frame and no box says that the frame is empty.
    rows = [(line, cells) for line, cells in rows if any(cells[has_frame:])]
    keys = keys[has_frame:]
    numbers = cell_numbers([(line, cells[has_frame:]) for line, cells in rows], name, keys)
    columns = dict(zip(keys, numbers.T, strict=True))
    axes = "".join(dict.fromkeys(key[0] for key in keys))
    lo, hi = np.stack([_bounds(columns, axis) for axis in axes], 2)
    frames = [cells[0] for _, cells in rows] if has_frame else None
    if frames and "" in frames:
        raise InputError(f"{name}, line {rows[frames.index('')][0]} names no frame. Fill it in, or delete the row.")
    return Listed("a table of boxes", axes, np.c_[lo, hi], np.zeros(len(rows), bool), frames, has_origin=True)


def _header(cells: Sequence[str], name: str) -> dict[str, int] | None:
    """The columns of the frame and of each axis, named as in "x min", if these cells give a box."""
    words = [re.sub(r"[\W_]|(?<=[\W_])(?:px|pixels?)\W*$", "", cell.lower()) for cell in cells]
    count = sum(word in words for word in ("bbox3", "bbox5")) + 1
    places = dict([("frame", word) for word in _FRAME if word in words][:1])
    for number, axis in enumerate("zyx", count - 3):
        low, high, size = _WORDS[axis]
        forms = [
            *({"min": a, "max": b} for a, b in [(f"{axis}min", f"{axis}max"), (f"min{axis}", f"max{axis}")]),
            *({"min": f"{axis}{a}", "max": f"{axis}{b}"} for a, b in ["01", "12", ("start", "end")]),
            *([{"min": f"bbox{number}", "max": f"bbox{number + count}"}] if number >= 0 else []),
            {"min": low, "max": high},
            *({"min": a, "size": b} for a in (f"{axis}min", f"b{axis}", f"bbox{axis}", low) for b in _sizes(size)),
            *({"centre": a, "size": b} for a in _centres(axis) for b in _sizes(size)),
            *({"min": axis, "size": b} for b in _sizes(size)),
            *([{"plane": "z"}] if axis == "z" else []),
        ]
        form = next((form for form in forms if set(form.values()) <= set(words)), None)
        if form is None and axis != "z":
            return None
        places |= {f"{axis} {role}": word for role, word in (form or {}).items()}
    for word in places.values():
        if words.count(word) > 1:
            raise InputError(f"{name} has {words.count(word)} columns named {word}. Keep one.")
    return {key: words.index(word) for key, word in places.items()}


def _sizes(word: str) -> list[str]:
    return [f"bbox{word}", f"bbox{word[0]}", word, word[0]]


def _centres(axis: str) -> list[str]:
    return [name for word in ("c", "center", "centre") for name in (word + axis, axis + word)]


def _bounds(columns: dict[str, Array], axis: str) -> tuple[Array, Array]:
    given = {key[2:]: values for key, values in columns.items() if key[0] == axis}
    if "plane" in given:
        return given["plane"], given["plane"] + 1
    lo = given["min"] if "min" in given else given["centre"] - given["size"] / 2
    return lo, given["max"] if "max" in given else lo + given["size"]
