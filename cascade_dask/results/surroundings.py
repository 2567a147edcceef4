"""What lies outside a result: the image that it came from, and the places where files made from it may go."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from cascade_dask.errors import InputError, redact
from cascade_dask.image import Image
from cascade_dask.readers import LEVEL_SEPARATOR, open_image
from cascade_dask.readers.arrays import IN_MEMORY
from cascade_dask.results import names
from cascade_dask.results.folder import Folder

_REMEDY = (
    "Give it as image (--image, with --storage if it needs credentials), or leave it out: image=False (--no-image)."
)


def reopen(layout: Image, source: Any, options: Mapping[str, Any], storage_options: Mapping[str, Any]) -> Image:
    """The image that `layout` describes, from `source` or else from where it was."""
    if source is None and IN_MEMORY in layout.location:
        raise InputError(f"the run's image was an array in memory. {_REMEDY}")
    try:
        found = source if isinstance(source, Image) else _open(layout, source, options, storage_options)
    except InputError as error:
        raise InputError(f"the run's image cannot be opened: {str(error).rstrip('.')}. {_REMEDY}") from None
    if _kind(found) != _kind(layout):
        raise InputError(f"{found.location} is {_kind(found)}, but the run's image was {_kind(layout)}. {_REMEDY}")
    return found


def _open(layout: Image, source: Any, options: Mapping[str, Any], storage_options: Mapping[str, Any]) -> Image:
    source, options = layout.location if source is None else source, {**options, "storage_options": storage_options}
    # Where each series has a path of its own, the run recorded that path, and there is nothing left to pick.
    with suppress(*[InputError] * ("series" in options)):
        return open_image(source, **options)
    return open_image(source, **{**options, "series": None})


def _kind(image: Image) -> str:
    shapes = ", ".join("×".join(map(str, level.shape)) for level in image.levels)
    return f"{''.join(image.axes)} with {image.channels} × {image.dtype} and levels of {shapes}"


def free_place(path: str | os.PathLike[str], run: Folder, locations: Sequence[str], overwrite: bool) -> Path:
    """`path` made absolute. It must be local, apart from a run's files and from the images at `locations`, and free."""
    if "://" in os.fspath(path):
        raise InputError(f"the output is {redact(os.fspath(path))}, but must be a path on this machine")
    target = Path(path).expanduser().resolve()
    owned = [f"{run.url}/{name}" for name in (*names.PRODUCTS, names.RUN, names.IMAGES, names.IMAGES_TABLE)]
    inputs = [level for location in locations for level in location.split(LEVEL_SEPARATOR)]
    for kept in (Path(os.path.realpath(item)) for item in (*inputs, *owned)):
        if target.is_relative_to(kept):
            raise InputError(f"the output {target} would change {kept}, which belongs to the run. Give another path.")
    if target.exists() and not overwrite:
        raise InputError(f"{target} exists. Give another path, or overwrite (--overwrite) to replace it.")
    return target
