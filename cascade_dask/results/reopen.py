"""Opens the image that a result came from."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from cascade_dask.errors import InputError
from cascade_dask.formatting import cell_text
from cascade_dask.image import Image
from cascade_dask.image.formats.arrays import IN_MEMORY
from cascade_dask.image.formats.placement import is_per_level
from cascade_dask.image.opening import open_image

_REMEDY = (
    "Give it as image (--image, with --storage if it needs credentials), or leave it out: image=False (--no-image)."
)


def reopen_image(layout: Image, source: Any, options: Mapping[str, Any], storage_options: Mapping[str, Any]) -> Image:
    """The image that `layout` describes, from `source` or else from where it was. `options` are the run's own."""
    if source is None:
        if IN_MEMORY in layout.location:
            raise InputError(f"the run's image was an array in memory. {_REMEDY}")
        source = layout.location
    try:
        image = source if isinstance(source, Image) else _open(layout, source, options, storage_options)
    except InputError as error:
        raise InputError(f"the run's image cannot be opened: {str(error).rstrip('.')}. {_REMEDY}") from None
    if _describe(image) != _describe(layout):
        raise InputError(
            f"{image.location} is {_describe(image)}, but the run's image was {_describe(layout)}. {_REMEDY}"
        )
    return image


def _open(layout: Image, source: Any, options: Mapping[str, Any], storage_options: Mapping[str, Any]) -> Image:
    options = {**options, "storage_options": storage_options}
    if "axes" in options and "voxel_size" in options:
        options["voxel_size"] = _voxel_sizes_by_axis(layout, is_per_level(options["voxel_size"]))
    if "series" in options:
        with suppress(InputError):
            return open_image(source, **options)
        # Where each series has a path of its own, the run recorded that path, and there is nothing left to pick.
        del options["series"]
    return open_image(source, **options)


def _voxel_sizes_by_axis(layout: Image, per_level: bool) -> Any:
    """The run's voxel sizes by axis, since a list may be ambiguous where the axes were given in another order."""
    axes = layout.spatial_axes
    sizes = [dict(zip(axes, (level.voxel_size or ())[-len(axes) :], strict=True)) for level in layout.levels]
    return sizes if per_level else sizes[0]


def _describe(image: Image) -> str:
    """An image's axes, channels, type and shapes."""
    shapes = ", ".join(cell_text(level.shape) for level in image.levels)
    return f"{''.join(image.axes)} with {image.channels} × {image.dtype} and levels of {shapes}"
