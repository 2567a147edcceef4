"""Opens the image that a result came from."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from cascade_dask.errors import InputError
from cascade_dask.image import Image
from cascade_dask.image.formats import open_image
from cascade_dask.image.formats.arrays import IN_MEMORY
from cascade_dask.image.formats.placement import is_per_level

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
    source = layout.location if source is None else source
    options = {**options, "storage_options": storage_options}
    if "axes" in options and "voxel_size" in options:
        options["voxel_size"] = _named_sizes(layout, is_per_level(options["voxel_size"]))
    if "series" not in options:
        return open_image(source, **options)
    # Where each series has a path of its own, the run recorded that path, and there is nothing left to pick.
    with suppress(InputError):
        return open_image(source, **options)
    return open_image(source, **{**options, "series": None})


def _named_sizes(layout: Image, per_level: bool) -> Any:
    """The run's voxel sizes by axis, since a list may be ambiguous where the axes were given in another order."""
    axes = layout.spatial_axes
    sizes = [dict(zip(axes, (level.voxel_size or ())[-len(axes) :], strict=True)) for level in layout.levels]
    return sizes if per_level else sizes[0]


def _kind(image: Image) -> str:
    shapes = ", ".join("×".join(map(str, level.shape)) for level in image.levels)
    return f"{''.join(image.axes)} with {image.channels} × {image.dtype} and levels of {shapes}"
