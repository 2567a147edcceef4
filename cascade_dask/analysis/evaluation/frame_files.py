"""Frames that lie in files of their own, and the names by which labels refer to them."""

import glob
import itertools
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
# A folder with one of these is Zarr, N5 or precomputed.
_ONE_IMAGE = ("zarr.json", ".zattrs", ".zarray", ".zgroup", "attributes.json", "info")
# How many of a path's last parts a name is compared with.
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
    files = [Path(name) for name in sorted(found, key=_natural_order) if name.lower().endswith(tuple(suffixes))]
    return files if files else None


def _natural_order(name: str) -> tuple[str, str]:
    """A key that sorts "frame9" before "frame10"."""
    return re.sub(r"\d+", lambda number: number[0].zfill(24), name.lower()), name


def _path_parts(name: str | Path) -> tuple[str, ...]:
    """The last parts of a path of any system, in lower case and without a picture's suffix."""
    parts = [part for part in re.split(r"[\\/]", str(name).strip().casefold()) if part not in ("", ".")]
    if parts:
        stem, suffix = os.path.splitext(parts[-1])
        if suffix in (*SUFFIXES, ".bmp"):
            parts[-1] = stem
    return tuple(parts[-_DEPTH:])


def find_frames(names: Iterable[str], files: Sequence[Path] | None, count: int) -> dict[str, int]:
    """The frame, of `count`, that each name means; those that mean none are left out.

    A name is any stretch of a file's path, in any letter case, with or without its suffix. If all names are numbers,
    they are those in the files' names, or else they count the frames from 0.
    """
    names = list(names)
    numbers = {name: int(match[1]) for name in names if (match := re.fullmatch(r"(\d+)(?:[.,]0*)?", name.strip()))}
    if len(numbers) == len(names):
        return _frames_by_number(numbers, files or (), count)
    if files is None and count == 1 and len(names) == 1:
        return {names[0]: 0}
    return _frames_by_path(names, files or ())


def _frames_by_number(numbers: dict[str, int], files: Sequence[Path], count: int) -> dict[str, int]:
    if not numbers:
        return {}
    given = set(numbers.values())
    frame_of = {_last_number(file.stem): frame for frame, file in enumerate(files)}
    cannot_be_indices = max(given) >= count and 0 not in given
    if len(frame_of) == count and (given <= frame_of.keys() or cannot_be_indices):
        return {name: frame_of[number] for name, number in numbers.items() if number in frame_of}
    if max(given) >= count:
        raise InputError(
            f"the labels name frame {max(given)}, but the {count} frame(s) are counted from 0 to {count - 1}. "
            "Number them from 0, or name their files."
        )
    return numbers


def _last_number(text: str) -> int | None:
    numbers = re.findall(r"\d+", text)
    return int(numbers[-1]) if numbers else None


def _frames_by_path(names: Sequence[str], files: Sequence[Path]) -> dict[str, int]:
    frames_with: dict[tuple[str, ...], set[int]] = defaultdict(set)
    for frame, file in enumerate(files):
        parts = _path_parts(file)
        for start, stop in itertools.combinations(range(len(parts) + 1), 2):
            frames_with[parts[start:stop]].add(frame)
    found = {}
    for name in names:
        parts = _path_parts(name)
        # The labels may have been made elsewhere, so the longest end of the name that any file has decides.
        ends = [parts[start:] for start in range(len(parts)) if parts[start:] in frames_with]
        if not ends:
            continue
        frame, *others = sorted(frames_with[ends[0]])
        if others:
            raise InputError(
                f"the labels name the frame {name!r}, which could be {files[frame]} or {files[others[0]]}. "
                'Name the files in full, or pick the frames with a pattern in quotes, as in "frames/*/raw.png".'
            )
        found[name] = frame
    return found


def pair_files(frames: Sequence[Path], masks: Sequence[Path]) -> dict[int, Path]:
    """The mask of each frame that has one: in the same folder, or with the same name but for what all masks share."""
    for keys_of in (_folders, _stems, _distinct_words):
        frame_of = {key: frame for frame, key in enumerate(keys_of(frames))}
        mask_of = dict(zip(keys_of(masks), masks, strict=True))
        shared = frame_of.keys() & mask_of.keys()
        if len(frame_of) == len(frames) and len(mask_of) == len(masks) and shared:
            return {frame_of[key]: mask_of[key] for key in shared}
    raise InputError(
        f"the masks, such as {masks[0]}, cannot be paired with the frames, such as {frames[0]}. "
        "Give each mask the name of its frame, with any prefix or ending that all masks share."
    )


def _folders(files: Sequence[Path]) -> list[Any]:
    return [file.parent for file in files]


def _stems(files: Sequence[Path]) -> list[Any]:
    return [file.stem.casefold() for file in files]


def _distinct_words(files: Sequence[Path]) -> list[Any]:
    """The numbers and words of each path, less those at either end that all share."""
    words = [re.findall(r"\d+|[^\W\d_]+", str(file.with_suffix("")).casefold()) for file in files]
    words = [[word.lstrip("0") for word in path] for path in words]
    leading = len(os.path.commonprefix(words))  # noqa: RUF071
    trailing = len(os.path.commonprefix([path[::-1] for path in words]))  # noqa: RUF071
    return [tuple(path[leading : len(path) - trailing]) for path in words]
