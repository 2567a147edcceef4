"""Opens images. Each format's module maps its metadata to a `Layout`; libraries decode the voxels."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from cascade_dask.errors import InputError, blame
from cascade_dask.image import Image
from cascade_dask.readers import arrays
from cascade_dask.readers.assemble import assemble, on_disk, stack_levels
from cascade_dask.readers.formats import open_layout

__all__ = ["LEVEL_SEPARATOR", "on_disk", "open_image", "open_marked"]

LEVEL_SEPARATOR = " + "


def open_image(
    source: Any,
    *,
    axes: str | Sequence[str] | None = None,
    channel: int | str | Sequence[int | str] | None = None,
    time: int | None = None,
    series: int | str | None = None,
    voxel_size: float | str | Sequence[float | str] | Sequence[Sequence[float | str]] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Image:
    """Open a path, URL or array, or a list of them from fine to coarse, which may be written "fine + coarse".

    `axes` names the stored axes, as in "zyx" or "yxc", where the file does not or is wrong. `channel` keeps some
    channels, by index or name, and `time` one time point. `series` picks one image of a file that holds several.
    `voxel_size` is that of level 0, in micrometres, for each spatial axis, or a list of those for every level.
    `storage_options` hold credentials and endpoints, under the names that fsspec uses.
    """
    if isinstance(source, Image):
        if any(option is not None for option in (axes, channel, time, series, voxel_size, storage_options)):
            raise InputError("the image is already open; give these options where it is opened")
        return source
    if isinstance(source, str) and LEVEL_SEPARATOR in source and not os.path.exists(source):
        source = [part.strip() for part in source.split(LEVEL_SEPARATOR)]
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise InputError("the list of levels is empty")
    options = dict(storage_options or {})
    layouts = [
        open_layout(item, series, options) if isinstance(item, str | os.PathLike) else arrays.in_memory(item)
        for item in sources
    ]
    given = {"axes": axes, "channel": channel, "time": time, "series": series, "voxel_size": voxel_size}
    image = assemble(stack_levels(layouts), axes, channel, time, voxel_size)
    return dataclasses.replace(image, options={key: value for key, value in given.items() if value is not None})


def open_marked(source: Any, **options: Any) -> Image:
    """`open_image` for a mask or labels, whose values are names and not colours."""
    suffix = os.path.splitext(source)[1].lower() if isinstance(source, str | os.PathLike) else ""
    if suffix in (".jpg", ".jpeg"):
        raise InputError(f"{source} is a JPEG, which blurs the values of a mask or labels. Save it as PNG or TIFF.")
    if suffix == ".png" and os.path.isfile(source):
        from cascade_dask.readers.pictures import palette_values

        with blame(f"{source} cannot be read"):
            source = source if (values := palette_values(source)) is None else values
    return open_image(source, **options)
