"""Tells an earlier export, which `overwrite` may replace, from a user's own files."""

import re
from collections.abc import Collection
from functools import partial
from pathlib import Path

from cascade_dask.errors import InputError
from cascade_dask.storage.contents import NOTHING, Contents
from cascade_dask.storage.guard import END_BYTES, OutputKind, file_contains

_TABLE_START = rb'id,voxels,score,|\xef\xbb\xbf"image","id","voxels","score",'
_OTHER_STARTS = (
    rb"index,(axis-\d,)+id,voxels,score,",  # napari
    rb'\{"type":"FeatureCollection","features":\[\r?\n(\]|.*"objectType":"detection"|.{4096})',  # QuPath
    rb'\{"info":\{"description":"Objects found by cascade-dask"\}',  # COCO
)
_is_table = file_contains(rb"\A(" + _TABLE_START + b")")
_is_other_export = file_contains(rb"\A(" + b"|".join(_OTHER_STARTS) + b")")
# What the table of another run may have, whatever its image.
_STANDARD_COLUMN = re.compile(
    r"image|id|voxels|score|mean_intensity(_\d+)?|touches_edge|[tzyx](_min|_max|_um)?|length_um|area_um2|volume_um3"
)


def file_export(columns: Collection[str]) -> OutputKind:
    """The kind of every export that is one file. `columns` are those of the table that is now exported."""
    return OutputKind("an export", partial(_is_file_export, columns))


def _is_file_export(columns: Collection[str], path: Path) -> bool:
    """Whether a file is an export. A table to which somebody has added a column is refused."""
    if not _is_table(path):
        return _is_other_export(path)
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        header = file.readline(END_BYTES)
    *headings, last = (heading.strip('"\n') for heading in header.split(","))
    if header.endswith("\n"):
        headings.append(last)
    for heading in headings:
        if heading not in columns and not _STANDARD_COLUMN.fullmatch(heading):
            raise InputError(
                f"{path} has the column {heading!r}, which this export would lose. Give another path, or move it away."
            )
    return True


_VIEWER_FILES = Contents(
    r"state\.json", r"(image|labels)/?", r"(points|boxes)/(info|by_id/([0-9a-f]+\.shard)?|spatial\d+/[\d_]*)?"
)


def _is_viewer_export(folder: Path) -> bool:
    """Whether a folder is an export for Neuroglancer. It is replaced whole, so anything else in it is refused."""
    for entry in _VIEWER_FILES.walk(folder):
        must_be_link = entry.name.rstrip("/") in ("image", "labels")
        if not entry.is_own or entry.is_link != must_be_link:
            raise InputError(f"{folder} holds {entry.name}, which is no part of an export. Give a new folder.")
    return (folder / "points/info").is_file()


VIEWER_EXPORT = OutputKind("an export for Neuroglancer", _is_viewer_export, _VIEWER_FILES)

FOLDER_OF_EXPORTS = OutputKind("a cohort's export", lambda _: True, NOTHING)
"""Any folder will do: it only gains files, each of which is checked by itself."""
