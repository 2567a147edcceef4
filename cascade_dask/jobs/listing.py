"""The images of a cohort, and the name of each."""

import hashlib
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from cascade_dask.delimited import text_cells
from cascade_dask.errors import InputError, blame, redact
from cascade_dask.image import Image

MAX_IMAGES = 100_000
_IMAGE_COLUMNS = ("image", "path", "url", "file", "filename", "filepath", "imagepath", "slide")
_SUFFIXES = re.compile(r"(\.ome)?\.[a-z][a-z0-9]{1,5}$", re.IGNORECASE)


def is_listing(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in (".csv", ".tsv", ".txt")


def named_images(images: Any) -> dict[str, Any]:
    """From a table, a mapping from names, or a list. Names are safe as folders on any system."""
    if is_listing(images):
        pairs = _read(Path(images).expanduser())
    elif isinstance(images, Mapping):
        pairs = [(str(name), image) for name, image in images.items()]
    elif isinstance(images, Iterable) and not isinstance(images, str | Image):
        pairs = [("", image) for image in images]
    else:
        raise InputError(f"images is {images!r}, but must be a list, a mapping from names, or a CSV file")
    if not 0 < len(pairs) <= MAX_IMAGES:
        raise InputError(f"the cohort has {len(pairs):,} images, but must have from 1 to {MAX_IMAGES:,}")
    places = [_place(image, index) for index, (_, image) in enumerate(pairs)]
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
    return None if image is None else {"image": image} | ({"name": words.index("name")} if "name" in words else {})


def _read(file: Path) -> list[tuple[str, Any]]:
    """Paths are relative to the table."""
    with blame(f"the list of images {file} cannot be read as UTF-8 text"):
        text = file.read_text("utf-8-sig")
    if table := text_cells(text, str(file), _columns):
        rows = table[1]
    else:
        rows = [(number, [line.strip().strip('"')]) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        if not any("://" in cells[0] or (file.parent / cells[0]).exists() for _, cells in rows):
            raise InputError(f'{file} needs a column headed "image", or else one path on each line')
    pairs = []
    for number, (image, *name) in rows:
        if not image:
            raise InputError(f"{file}, line {number}, names no image")
        pairs.append(("".join(name), image if "://" in image else str(file.parent / Path(image).expanduser())))
    return pairs
