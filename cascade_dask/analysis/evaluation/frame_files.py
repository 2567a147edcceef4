"""Frames that lie in files of their own, and the names by which labels refer to them."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from cascade_dask import file_patterns, validation
from cascade_dask.errors import InputError
from cascade_dask.image.formats.planes import PICTURES, TIFFS

SUFFIXES = TIFFS + PICTURES
_ONE_IMAGE = ("zarr.json", ".zattrs", ".zarray", ".zgroup", "attributes.json", "info")
_DEPTH = 4


def frame_files(source: Any, suffixes: Sequence[str] = SUFFIXES) -> list[Path] | None:
    """The files of a list, a pattern, or a folder and those within it. None if `source` is one image."""
    if isinstance(source, list | tuple) and source and all(isinstance(item, str | os.PathLike) for item in source):
        return [validation.path("a file", item) for item in source]
    if not isinstance(source, str | os.PathLike) or "://" in str(source):
        return None
    path = validation.path("the path", source)
    if path.is_dir() and not any((path / name).exists() for name in _ONE_IMAGE):
        found = glob.glob(f"{glob.escape(str(path))}/**", recursive=True)
    elif not path.exists() and glob.has_magic(str(source)):
        if not (found := file_patterns.matches(path)):
            raise InputError(f"no file matches {source}")
    else:
        return None
    found.sort(key=lambda name: (re.sub(r"\d+", lambda number: number[0].zfill(24), name.lower()), name))
    return [Path(name) for name in found if name.lower().endswith(tuple(suffixes))] or None


def _parts(name: str | Path) -> tuple[str, ...]:
    parts = [part for part in re.split(r"[\\/]", str(name).strip().casefold()) if part not in ("", ".")] or [""]
    stem, suffix = os.path.splitext(parts[-1])
    return (*parts[:-1], stem if suffix in (*SUFFIXES, ".bmp") else parts[-1])[-_DEPTH:]


def find_frames(names: Iterable[str], files: Sequence[Path] | None, count: int) -> dict[str, int]:
    """The frame, of `count`, that each name means; those that mean none are left out.

    A name is any stretch of a file's path, in any letter case, with or without its suffix. Failing that, numbers are
    those in the files' names if all of them are, or else they count the frames from 0.
    """
    names, index = list(names), defaultdict(set)
    for frame, file in enumerate(files or ()):
        parts = _parts(file)
        for stop in range(1, len(parts) + 1):
            for start in range(stop):
                index[parts[start:stop]].add(frame)
    whole = {name: int(match[1]) for name in names if (match := re.fullmatch(r"(\d+)(?:[.,]0*)?", name.strip()))}
    if len(whole) == len(names):
        numbered = [int(([-1, *re.findall(r"\d+", file.stem)])[-1]) for file in files or ()]
        known = {number: frame for frame, number in enumerate(numbered)}
        numbers = set(whole.values())
        if len(known) == count and (numbers <= known.keys() or (max(numbers) >= count and 0 not in numbers)):
            return {name: known[number] for name, number in whole.items() if number in known}
        if numbers and max(numbers) >= count:
            raise InputError(
                f"the labels name frame {max(numbers)}, but the {count} frame(s) are counted from 0 to {count - 1}. "
                "Number them from 0, or name their files."
            )
        return whole
    if files is None and count == 1 and len(names) == 1:
        return {names[0]: 0}
    found = {}
    for name in names:
        parts = _parts(name)
        frames = sorted(next((index[parts[at:]] for at in range(len(parts)) if parts[at:] in index), ()))
        if len(frames) > 1 and files:
            raise InputError(
                f"the labels name the frame {name!r}, which could be {files[frames[0]]} or {files[frames[1]]}. "
                'Name the files in full, or pick the frames with a pattern in quotes, as in "frames/*/raw.png".'
            )
        if frames:
            found[name] = frames[0]
    return found


def pair_files(frames: Sequence[Path], masks: Sequence[Path]) -> dict[int, Path]:
    """The mask of each frame that has one: in the same folder, or with the same name but for what all masks share."""
    for key in (_folders, _stems, _distinct):
        ours, theirs = ({name: at for at, name in enumerate(key(files))} for files in (frames, masks))
        shared = ours.keys() & theirs.keys()
        if len(ours) == len(frames) and len(theirs) == len(masks) and shared:
            return {ours[name]: masks[theirs[name]] for name in shared}
    raise InputError(
        f"the masks, such as {masks[0]}, cannot be paired with the frames, such as {frames[0]}. "
        "Give each mask the name of its frame, with any prefix or ending that all masks share."
    )


def _folders(files: Sequence[Path]) -> list[Any]:
    return [file.parent for file in files]


def _stems(files: Sequence[Path]) -> list[Any]:
    return [file.stem.casefold() for file in files]


def _distinct(files: Sequence[Path]) -> list[Any]:
    """The numbers and words of each path, less those at either end that all share."""
    words = [re.findall(r"\d+|[^\W\d_]+", str(file.with_suffix("")).casefold()) for file in files]
    words = [[word.lstrip("0") for word in path] for path in words]
    first, last = (len(os.path.commonprefix([path[::step] for path in words])) for step in (1, -1))  # noqa: RUF071
    return [tuple(path[first : len(path) - last]) for path in words]
