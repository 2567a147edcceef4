"""The images of a cohort, and the name of each."""

import glob
import hashlib
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cascade_dask.delimited import cell_numbers, text_cells
from cascade_dask.errors import InputError, blame, redact
from cascade_dask.image import Image

MAX_IMAGES = 100_000
_IMAGE_COLUMNS = ("image", "path", "url", "file", "filename", "filepath", "imagepath", "slide")
_SUFFIXES = re.compile(r"(\.ome)?\.[a-z][a-z0-9]{1,5}$", re.IGNORECASE)


class Entry(NamedTuple):
    """An image, and the options of `open_image` that its row of a table gives."""

    source: Any
    options: dict[str, Any]


def is_listing(source: Any) -> bool:
    """Whether `source` is a table of images or a pattern, which the shells of Windows do not expand."""
    return isinstance(source, str | os.PathLike) and (_is_table(source) or _is_pattern(source))


def _is_table(source: str | os.PathLike[str]) -> bool:
    return Path(source).suffix.lower() in (".csv", ".tsv", ".txt")


def _is_pattern(source: str | os.PathLike[str]) -> bool:
    return "*" in str(source) and "://" not in str(source) and not os.path.exists(source)


def named_images(images: Any) -> dict[str, Entry]:
    """From a table, a pattern, a mapping from names, or a list. Names are safe as folders on any system."""
    if is_listing(images) and _is_pattern(pattern := images):
        images = sorted(glob.glob(os.path.expanduser(pattern), recursive=True))
        if not images:
            raise InputError(f"no image matches {pattern}")
    if is_listing(images):
        file = Path(images).expanduser()
        with blame(f'the list of images {file} cannot be read as UTF-8 text (in Excel, save it as "CSV UTF-8")'):
            pairs = _read(file.read_text("utf-8-sig"), str(file), file.parent)
    elif hasattr(images, "columns"):
        pairs = _read(images.to_csv(index=False), "the table of images", Path())
    elif isinstance(images, Mapping):
        pairs = [(str(name), Entry(image, {})) for name, image in images.items()]
    elif isinstance(images, Iterable) and not isinstance(images, str | Image):
        pairs = [("", Entry(image, {})) for image in images]
    else:
        raise InputError(f"images is {images!r}, but must be a list, a pattern, a mapping from names, or a table")
    if not 0 < len(pairs) <= MAX_IMAGES:
        raise InputError(f"the cohort has {len(pairs):,} images, but must have from 1 to {MAX_IMAGES:,}")
    places = [_place(image.source, index) for index, (_, image) in enumerate(pairs)]
    stems = [
        _safe(name or _SUFFIXES.sub("", re.split(r"[/\\]", place)[-1]))
        for (name, _), place in zip(pairs, places, strict=True)
    ]
    uses, named = Counter(stem.casefold() for stem in stems), {}
    if repeated := [place for place, count in Counter(places).items() if count > 1]:
        raise InputError(f"the cohort lists {repeated[0]} twice, so its objects would be counted twice")
    for stem, place, (given, image) in zip(stems, places, pairs, strict=True):
        if uses[stem.casefold()] > 1 and given:
            raise InputError(f"several images are named {given!r}; each needs its own name")
        is_shared = uses[stem.casefold()] > 1
        named[f"{stem}-{hashlib.sha256(place.encode()).hexdigest()[:6]}" if is_shared else stem] = image
    return named


def _place(image: Any, index: int) -> str:
    image = image.location if isinstance(image, Image) and "<" not in image.location else image
    if not isinstance(image, str | os.PathLike):
        return f"image-{index}"
    text = os.fspath(image).rstrip("/")
    return redact(text) if "://" in text else os.path.abspath(os.path.expanduser(text))


def _safe(name: str) -> str:
    """Also no formula in a spreadsheet, since it cannot begin with =, +, - or @."""
    return re.sub(r"[^\w .,()+-]", "_", unicodedata.normalize("NFKC", name)).strip(" .+-")[:100] or "image"


def _columns(cells: list[str]) -> dict[str, int] | None:
    words = [re.sub(r"[ _-]", "", cell.lower()) for cell in cells]
    image = next((words.index(word) for word in _IMAGE_COLUMNS if word in words), None)
    others: dict[str, int] = {key: words.index(key) for key in ("name", "voxelsize") if key in words}
    return None if image is None else {"image": image, **others}


def _read(text: str, name: str, folder: Path) -> list[tuple[str, Entry]]:
    """Paths are relative to `folder`."""
    if table := text_cells(text, name, _columns):
        rows = [(number, dict(zip(table[0], cells, strict=True))) for number, cells in table[1]]
    else:
        rows = [(n, {"image": line.strip().strip('"')}) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
        if not any("://" in row["image"] or (folder / row["image"]).exists() for _, row in rows):
            raise InputError(f'{name} needs a column headed "image", or else one path on each line')
    pairs = []
    for number, row in rows:
        if not (image := row["image"]):
            raise InputError(f"{name}, line {number}, names no image")
        options = {}
        if row.get("voxelsize"):
            sizes = re.split(r"\s*[x×]\s*", row["voxelsize"])
            options["voxel_size"] = cell_numbers([(number, sizes)], name, ["voxel_size"] * len(sizes))[0].tolist()
        source = image if "://" in image else str(folder / Path(image).expanduser())
        pairs.append((row.get("name", ""), Entry(source, options)))
    return pairs
