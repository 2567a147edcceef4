"""A cohort's list as a table: a row an image, with its name, its mask and how to open it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cascade_dask import validation
from cascade_dask.cohort.list_voxel_size import has_unit, is_plain, size_column, voxel_size
from cascade_dask.delimited import heading_words, text_cells
from cascade_dask.errors import InputError

_IMAGE = ("image", "path", "url", "file", "filename", "filepath", "imagepath", "imagefile", "slidepath", "slide")
_USED = {
    "name": "name",
    "axes": "axes",
    "channel": "channel",
    "channelindex": "channel",
    "channelname": "channel",
    "series": "series",
    "seriesindex": "series",
    "time": "time",
    "timeindex": "time",
}
_MASK = re.compile(r"(?:tissue|roi|region|brain)?masks?(?:image)?(?:path|file|filename|filepath|url)?")
_RENAME = 'Head the column "{}" to use it'
_ONE_FOR_ALL = "A cohort has one for all its images, so run those that differ apart"
# Headings that are settings if their cells look like it. "Region" over "cortex" only describes the specimen.
_REFUSED = {
    r"regions?|rois?|crop|bbox|boundingbox|[tzyx](?:range|min|max|start|stop|end)|(?:annotation|outline)s?|geojson": (
        'To count in a part of an image, give a column "mask"; --region holds for all images'
    ),
    r"t|timepoints?|frame": _RENAME.format("time") + ", counting from 0",
    r"c|ch|channels|\w+channel|channel(?:number|no|id|names|order)": _RENAME.format("channel") + ", counting from 0",
    r"scene|series(?:number|no|id|name)": _RENAME.format("series") + ", counting from 0",
    r"axis(?:order)?|axesorder|dim(?:ension)?order|dims": _RENAME.format("axes"),
    r"mask(?:label|value|class|id)": "The mask's label is set in the recipe",
    r"\w*mask\w*": _RENAME.format("mask"),
    r"\w*threshold|minsize|maxsize|level|diameter|split|margin|halo|recipe|model|weights|recall|audit": _ONE_FOR_ALL,
}
_SETTING = re.compile(r"[\[(]?-?[\d.]+.*|.*[tzyx]\s*=.*|[tczyx]{2,5}", re.IGNORECASE)
_FILE = re.compile(r".*\S\.[a-z][a-z0-9]{1,6}/?|\w+://.*", re.IGNORECASE)
_MISSING = ("", "-", "na", "n/a", "nan", "none", "null")


class ListedImage(NamedTuple):
    """An image of a cohort, with what its row of a table gives: keywords for `open_image`, and a mask's path."""

    source: Any
    options: dict[str, Any]
    mask: str | None = None


def read_list(text: str, name: str, folder: Path) -> list[tuple[str, ListedImage]]:
    """Each row's name, which may be empty, and its entry. Paths are relative to `folder`."""
    lines = [line.strip().strip('"') for line in text.split("\n")]
    paths = [_located(line, folder) for line in lines if line and not line.startswith("#")]
    # "slide 1.tif" could pass for a header.
    table = None if paths and os.path.exists(paths[0]) and _FILE.fullmatch(paths[0]) else _cells(text, name)
    if table is None:
        if not any("://" in path or os.path.exists(path) for path in paths):
            raise InputError(f'{name} needs a column headed "image", or else one path on each line')
        return [("", ListedImage(path, {})) for path in paths]
    headings, rows = table
    used: dict[str, int] = {"image": 0}
    sizes: dict[str, int] = {}
    for place, heading in enumerate(headings[1:], 1):
        role = _role(heading, [cells[place] for _, cells in rows if not _is_missing(cells[place])], name)
        if role == "voxel_size":
            sizes[heading] = place
        elif role in used:
            raise InputError(f"{name} has the columns {headings[used[role]]!r} and {heading!r}. Keep one.")
        elif role:
            used[role] = place
    entries = []
    for line, cells in rows:
        if not cells[0]:
            raise InputError(f"{name}, line {line}, names no image")
        row = {role: cells[place] for role, place in used.items() if role == "name" or not _is_missing(cells[place])}
        options = _options(row, f"{name}, line {line}")
        if size := voxel_size({key: cells[at] for key, at in sizes.items() if not _is_missing(cells[at])}, name, line):
            options["voxel_size"] = size
        mask = _located(row["mask"], folder) if "mask" in row else None
        entries.append((row.get("name", ""), ListedImage(_located(cells[0], folder), options, mask)))
    return entries


def _cells(text: str, name: str) -> tuple[list[str], list[tuple[int, list[str]]]] | None:
    """The image's column, and then each that may be a setting."""

    def columns(cells: list[str]) -> dict[str, int] | None:
        keys = [_key(cell) for cell in cells]
        image = next((keys.index(key) for key in _IMAGE if key in keys), None)
        # A row of data can hold the word "slide", but a header names no file.
        if image is None or any(_FILE.fullmatch(cell) and not _may_be_setting(cell) for cell in cells):
            return None
        places = {cells[image]: image}
        for place, cell in enumerate(cells):
            if place != image and (keys[place] == keys[image] or _may_be_setting(cell)):
                if cell in places or keys[place] == keys[image]:
                    raise InputError(f"{name} has two columns headed {cell!r}. Keep one.")
                places[cell] = place
        return places

    return text_cells(text, name, columns)


def _key(heading: str) -> str:
    return "".join(heading_words(heading))


def _may_be_setting(heading: str) -> bool:
    return bool(_key(heading) in _USED or size_column(heading) or _remedy(heading))


def _remedy(heading: str) -> str | None:
    """What to do about a setting that a list cannot give. A remark in brackets, such as a unit, changes nothing."""
    key = _key(re.sub(r"[(\[].*", "", heading))
    if key in _USED:
        return _RENAME.format(_USED[key])
    return next((remedy for pattern, remedy in _REFUSED.items() if re.fullmatch(pattern, key)), None)


def _role(heading: str, cells: Sequence[str], name: str) -> str | None:
    """The setting that a column gives, or None if it only describes the images. `cells` are its filled ones."""
    key = _key(heading)
    if key == "time" and not any(_whole(cell) is not None for cell in cells):  # As in "24 h" or "10:32".
        return None
    if key in _USED:
        return _USED[key]
    if _MASK.fullmatch(key):
        return "mask"
    remedy = _remedy(heading)
    if column := size_column(heading):
        if column.holds_unit or is_plain(heading) or (cells and all(map(has_unit, cells))):
            return "voxel_size"
        remedy = _RENAME.format("voxel size (um)")
    settings = [cell for cell in cells if _SETTING.fullmatch(cell) or _FILE.fullmatch(cell) or "channel" in key]
    if settings:
        raise InputError(
            f"the column {heading!r} of {name} holds {settings[0]!r}, which looks like a setting, but would be "
            f'ignored. {remedy}. If it only describes the images, head it "note" or the like.'
        )
    return None


def _options(row: dict[str, str], where: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if "axes" in row:
        options["axes"] = row["axes"]
    if "series" in row:
        options["series"] = str(_number_or_name(row["series"]))
    if "channel" in row:
        channels = re.split(r"[,;]", row["channel"].strip("[]"))
        options["channel"] = [_number_or_name(channel.strip(" '")) for channel in channels]
    if "time" in row:
        if _whole(row["time"]) is None:
            raise InputError(f"{where}: time is {row['time']!r}, but must be a time point, counted from 0")
        options["time"] = _whole(row["time"])
    return options


def _whole(cell: str) -> int | None:
    """pandas writes 2 as 2.0 in a column with gaps."""
    match = re.fullmatch(r"(\d+)(?:[.,]0+)?", cell)
    return int(match[1]) if match else None


def _number_or_name(cell: str) -> int | str:
    number = _whole(cell)
    return cell if number is None else number


def _is_missing(cell: str) -> bool:
    return validation.folded(cell) in _MISSING


def _located(path: str, folder: Path) -> str:
    return path if "://" in path else str(folder / os.path.expanduser(path))
