"""Opens images. Each format's module maps its metadata to a `Layout`; libraries decode the voxels."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from cascade_dask import validation
from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.image import Image
from cascade_dask.image.formats.assemble import assemble, on_disk
from cascade_dask.image.formats.levels import require_clear_factors, stack_levels
from cascade_dask.image.formats.placement import is_per_level
from cascade_dask.image.formats.registry import open_layout

__all__ = ["on_disk", "open_image", "open_marked"]

VoxelSize = float | str | Sequence[float | str] | Mapping[str, float | str]


def open_image(
    source: Any,
    *,
    axes: str | Sequence[str] | None = None,
    channel: int | str | Sequence[int | str] | None = None,
    time: int | None = None,
    series: int | str | None = None,
    voxel_size: VoxelSize | Sequence[VoxelSize] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Image:
    """Open a path, URL or array, or a list of them from fine to coarse, which may be written "fine + coarse".

    `axes` names the stored axes, as in "zyx" or "yxc", where the file does not or is wrong. `channel` keeps some
    channels, by index or name, and `time` one time point. `series` picks one image of a file that holds several.
    `voxel_size` is that of level 0, in micrometres, for z, y and x in that order or by name; or a list of those for
    every level.
    `storage_options` hold credentials and endpoints, under the names that fsspec uses.
    """
    given = {"axes": axes, "channel": channel, "time": time, "series": series, "voxel_size": voxel_size}
    return _open(source, marked=False, storage_options=storage_options, **given)


def open_marked(source: Any, **options: Any) -> Image:
    """`open_image` for a mask or labels, whose values are names and not colours: a palette's indices are read."""
    return _open(source, marked=True, **options)


def _open(source: Any, marked: bool, storage_options: Mapping[str, Any] | None = None, **given: Any) -> Image:
    given = {key: value for key, value in given.items() if value is not None}
    if isinstance(source, Image):
        if given or storage_options is not None:
            raise InputError("the image is already open; give these options where it is opened")
        return source
    source = validation.level_paths(source) if isinstance(source, str) else source
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise InputError("the list of levels is empty")
    layouts = [open_layout(item, given.get("series"), dict(storage_options or {}), marked) for item in sources]
    layout = stack_levels(layouts)
    with wrap_errors(f"{layout.location} cannot be opened with its metadata and these options"):
        image = assemble(layout, **{key: value for key, value in given.items() if key != "series"})
    if len(layouts) > 1 and not is_per_level(given.get("voxel_size")):
        require_clear_factors(image)
    return dataclasses.replace(image, options=given)
