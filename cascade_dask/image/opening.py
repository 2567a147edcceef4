"""`open_image`, which makes an `Image` from a path, a URL, an array, or a list of those."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from cascade_dask import validation
from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.image.formats.assemble import assemble
from cascade_dask.image.formats.level_lists import require_clear_factors, stack_levels
from cascade_dask.image.formats.placement import is_per_level
from cascade_dask.image.formats.protocol import Format
from cascade_dask.image.formats.registry import open_stored, registered_formats
from cascade_dask.image.image import Image

VoxelSize = float | str | Sequence[float | str] | Mapping[str, float | str]


class ImageOptions(TypedDict, total=False):
    """The options of `open_image` that every function which takes an image also takes."""

    axes: str | Sequence[str] | None
    channel: int | str | Sequence[int | str] | None
    time: int | None
    series: int | str | None
    voxel_size: VoxelSize | Sequence[VoxelSize] | None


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
    """Open an image in any format that can be read. Its voxels are read later, as they are needed.

    Parameters
    ----------
    source : path, URL, array, Image, or list
        The image. A list holds its levels from fine to coarse, and may be written "fine + coarse". An `Image` is
        returned as it is, and takes no other option.
    axes : str or sequence of str, optional
        The stored axes, as in "zyx" or "yxc". Needed where the file does not name them, or names them wrongly.
    channel : int, str, or a sequence of those, optional
        The channels to keep, by index or by name. By default, all.
    time : int, optional
        The one time point to keep. By default, all.
    series : int or str, optional
        Which image of a file or folder that holds several, by position or by name.
    voxel_size : float, str, sequence or mapping, optional
        The size of a voxel of level 0, for z, y and x in that order or by name. A number is in micrometres, and
        text may have a unit, as in "40 nm". A list of such sizes has one for every level. It replaces the file's.
    storage_options : mapping, optional
        Credentials and endpoints, under the names that fsspec uses.

    Returns
    -------
    Image

    Raises
    ------
    InputError
        If the image cannot be read, or if an option is needed or does not fit it.
    """
    options = {"axes": axes, "channel": channel, "time": time, "series": series, "voxel_size": voxel_size}
    return _open(source, options, storage_options, registered_formats(), marked=False)


def open_marked(
    source: Any,
    *,
    formats: tuple[Format, ...] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Image:
    """Open a mask or a label image. It differs from `open_image` in reading a palette's indices, not its colours.

    A worker has not run the user's script, so it must pass on the `formats` of the image that it was sent.
    """
    return _open(source, options, storage_options, registered_formats() if formats is None else formats, marked=True)


def _open(
    source: Any,
    options: dict[str, Any],
    storage_options: Mapping[str, Any] | None,
    formats: tuple[Format, ...],
    marked: bool,
) -> Image:
    given = {key: value for key, value in options.items() if value is not None}
    if isinstance(source, Image):
        if given or storage_options is not None:
            raise InputError("the image is already open; give these options where it is opened")
        return source if source.formats == formats else dataclasses.replace(source, formats=formats)
    levels = [
        open_stored(level, given.get("series"), dict(storage_options or {}), marked, formats)
        for level in _level_sources(source)
    ]
    stored = stack_levels(levels)
    with wrap_errors(f"{stored.location} cannot be opened with its metadata and these options"):
        image = assemble(stored, **{key: value for key, value in given.items() if key != "series"})
    if len(levels) > 1 and not is_per_level(given.get("voxel_size")):
        require_clear_factors(image)
    return dataclasses.replace(image, options=given, formats=formats)


def _level_sources(source: Any) -> list[Any]:
    """The path or array of each level that was given apart. Most images have just one."""
    if isinstance(source, str):
        source = validation.level_paths(source)
    if not isinstance(source, list | tuple):
        return [source]
    if not source:
        raise InputError("the list of levels is empty")
    return list(source)
