"""The images of a cohort, and the name of each."""

import hashlib
import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from cascade_dask import file_patterns, validation
from cascade_dask.cohort.list_table import ListedImage, read_list
from cascade_dask.errors import InputError, redact, wrap_errors
from cascade_dask.image import Image
from cascade_dask.storage.location import Location

__all__ = ["ListedImage", "is_listing", "named_images"]

MAX_IMAGES = 100_000
_SUFFIXES = re.compile(r"(\.ome)?\.[a-z][a-z0-9]{1,5}$", re.IGNORECASE)


def is_listing(source: Any) -> bool:
    """Whether `source` is a table of images or a pattern, which the shells of Windows do not expand."""
    return isinstance(source, str | os.PathLike) and (_is_table(source) or _is_pattern(source))


def _is_table(source: str | os.PathLike[str]) -> bool:
    return Path(source).suffix.lower() in (".csv", ".tsv", ".txt")


def _is_pattern(source: str | os.PathLike[str]) -> bool:
    return "*" in str(source) and "://" not in str(source) and not os.path.exists(source)


def named_images(images: Any) -> dict[str, ListedImage]:
    """From a table, a pattern, a mapping from names, or a list. Names are safe as folders on any system."""
    pairs = _listed(images)
    if not 0 < len(pairs) <= MAX_IMAGES:
        raise InputError(f"the cohort has {len(pairs):,} images, but must have from 1 to {MAX_IMAGES:,}")
    entries = [entry for _, entry in pairs]
    places = [_place(entry.source, index) for index, entry in enumerate(entries)]
    _refuse_repeats(entries, places)
    stems = [
        _safe(name or _SUFFIXES.sub("", re.split(r"[/\\]", place)[-1]))
        for (name, _), place in zip(pairs, places, strict=True)
    ]
    stem_uses = Counter(stem.casefold() for stem in stems)
    place_uses = Counter(places)
    named = {}
    for stem, place, (given, entry) in zip(stems, places, pairs, strict=True):
        if stem_uses[stem.casefold()] == 1:
            named[stem] = entry
        elif given:
            raise InputError(f"several images are named {given!r}; each needs its own name")
        else:
            apart = place if place_uses[place] == 1 else f"{place} {_part(entry)}"
            named[f"{stem}-{hashlib.sha256(apart.encode()).hexdigest()[:6]}"] = entry
    return named


def _listed(images: Any) -> list[tuple[str, ListedImage]]:
    """Each image's given name, which may be empty, and its entry."""
    if is_listing(images) and _is_pattern(images):
        if not (paths := file_patterns.matches(images)):
            raise InputError(f"no image matches {images}")
        return [("", ListedImage(path, {})) for path in paths]
    if is_listing(images):
        file = validation.path("the list of images", images)
        with wrap_errors(f'the list of images {file} cannot be read as UTF-8 text (in Excel, save it as "CSV UTF-8")'):
            return read_list(file.read_text("utf-8-sig"), str(file), file.parent)
    if hasattr(images, "columns"):
        return read_list(images.to_csv(index=False), "the table of images", Path())
    if isinstance(images, Mapping):
        return [(str(name), ListedImage(image, {})) for name, image in images.items()]
    if isinstance(images, Iterable) and not isinstance(images, str | Image):
        return [("", ListedImage(image, {})) for image in images]
    raise InputError(f"images is {images!r}, but must be a list, a pattern, a mapping from names, or a table")


def _place(image: Any, index: int) -> str:
    image = image.location if isinstance(image, Image) and "<" not in image.location else image
    if not isinstance(image, str | os.PathLike):
        return f"image-{index}"
    text = os.fspath(image).rstrip("/")
    return redact(text) if "://" in text else os.path.abspath(os.path.expanduser(text))


def _part(entry: ListedImage) -> dict[str, str]:
    """The settings that pick a part of a file, by which several rows may share one."""
    options = entry.source.options if isinstance(entry.source, Image) else entry.options
    part: dict[str, str] = {key: str(options[key]) for key in ("series", "time", "channel") if key in options}
    if entry.mask is not None:
        part["mask"] = entry.mask if "://" in entry.mask else os.path.realpath(entry.mask)
    return part


def _refuse_repeats(entries: Sequence[ListedImage], places: Sequence[str]) -> None:
    """One image may come under several paths: a link, another spelling, or a level of it."""
    files = [_canonical(entry.source, place) for entry, place in zip(entries, places, strict=True)]
    rows_of: dict[Hashable, list[int]] = defaultdict(list)
    for row, file in enumerate(files):
        rows_of[_identity(file)].append(row)
    for rows in rows_of.values():
        parts = [_part(entries[row]) for row in rows]
        # A row that leaves a setting out covers what another picks with it.
        keys = [key for key in parts[0] if all(key in part for part in parts)]
        seen: dict[tuple[str, ...], int] = {}
        for row, part in zip(rows, parts, strict=True):
            if (first := seen.setdefault(tuple(part[key] for key in keys), row)) != row:
                again = "" if places[first] == places[row] else f", also as {places[row]}"
                raise InputError(
                    f"the cohort lists {places[first]} twice{again}, so its objects would be counted twice. "
                    "Leave one out."
                )
    row_of = {file: row for row, file in enumerate(files)}
    for file, place in zip(files, places, strict=True):
        if (outer := row_of.get(os.path.dirname(file))) is not None and files[outer] != file:
            raise InputError(
                f"the cohort lists {places[outer]} and {place}, which is a part of it, so its objects would be "
                "counted twice. Leave one out."
            )


def _canonical(source: Any, place: str) -> str:
    """One spelling for the path or URL of an image's finest level."""
    if isinstance(source, Image) and "<" not in source.location:
        source = source.location
    if isinstance(source, list | tuple) and source:
        source = source[0]
    if not isinstance(source, str | os.PathLike):
        return place
    text = validation.level_paths(os.fspath(source))[0]
    try:
        text = str(Location.of(text, {}))
    except InputError:  # A missing image fails alone, when its turn comes.
        text = redact(text)
    scheme, separator, rest = text.partition("://")
    if not separator:
        return os.path.realpath(text)
    host, _, path = rest.partition("/")
    scheme = {"https": "http", "gcs": "gs"}.get(scheme.lower(), scheme.lower())
    return f"{scheme}://{host.lower()}{posixpath.normpath('/' + unquote(path).lstrip('/'))}"


def _identity(file: str) -> Hashable:
    """The inode, which hard links share, as do spellings that differ in case where a disk ignores that."""
    if not os.path.isabs(file) or not os.path.exists(file):
        return file
    status = os.stat(file)
    return (status.st_dev, status.st_ino) if status.st_ino else file  # Some network drives give 0 for all.


def _safe(name: str) -> str:
    """Also no formula in a spreadsheet, since it cannot begin with =, +, - or @."""
    return re.sub(r"[^\w .,()+-]", "_", unicodedata.normalize("NFKC", name)).strip(" .+-")[:100] or "image"
