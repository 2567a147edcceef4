"""Opens a TIFF, a set of TIFFs, or one TIFF of a folder of planes.

If `marked`, the image is a mask or labels, and a palette's indices are read and not its colours.
"""

import dataclasses
import os
from typing import Any

import numpy as np

from cascade_dask.errors import InputError
from cascade_dask.geometry import Box
from cascade_dask.image.formats.pictures import background_is_elsewhere
from cascade_dask.image.formats.stored import StoredArray
from cascade_dask.image.formats.stored_image import (
    MissingPlanes,
    Series,
    StoredImage,
    StoredLevel,
    axis_letters,
    pick_series,
)
from cascade_dask.image.formats.tiff import metadata, micro_manager
from cascade_dask.image.formats.tiff.colours import palette_of, require_known_colours
from cascade_dask.image.formats.tiff.files import TiffSource, is_missing, require_whole
from cascade_dask.image.formats.tiff.ome import OmeMetadata
from cascade_dask.image.formats.tiff.segments import Segments
from cascade_dask.image.formats.tiff.series import (
    FILE_SETS,
    TiffImage,
    axes_of,
    has_unlisted_pages,
    images_of,
    is_appended_stack,
    lost_channels_or_times,
)
from cascade_dask.image.formats.tiff.voxels import level_array
from cascade_dask.image.source import Array
from cascade_dask.storage.location import Location

_ROWS_READ_AT_ONCE = 512


def open_tiff(location: Location, series: Series, marked: bool) -> StoredImage:
    """The image in a TIFF, and in the other files of its set."""
    source = TiffSource(location)
    with source.open() as file:
        ome = OmeMetadata.parse(location, file.ome_metadata) if file.is_ome and not file.is_mmstack else None
        if ome is not None and ome.deferred_to is not None:
            return _open_member(ome, series, marked)
        is_misdescribed = has_unlisted_pages(file) or (series is None and is_appended_stack(file))
        if not is_misdescribed:
            return _stored_image(source, file, ome, series, marked)
    # Without its own descriptions, tifffile makes one series of all like pages.
    source = TiffSource(location, ignored=("shaped",))
    with source.open() as file:
        return _stored_image(source, file, None, series, marked)


def open_ome(ome: OmeMetadata, series: Series, marked: bool) -> StoredImage:
    """The OME-TIFF that `ome` describes."""
    source = ome.source()
    with source.open() as file:
        return _opened_from(ome.location, _stored_image(source, file, ome, series, marked))


def open_plane(location: Location, marked: bool) -> StoredImage:
    """One file of a folder of planes. It is read by itself, though its metadata may describe all the others."""
    source = TiffSource(location, ignored=("ome", "mmstack"))
    with source.open() as file:
        count = len(file.pages) if has_unlisted_pages(file) else len(images_of(location, file))
        if count > 1:
            raise InputError(
                f"{location} holds {count} images, but each file of a folder must be one plane. "
                "Give the path of one file."
            )
        plane = _stored_image(source, file, None, None, marked)
        if isinstance(array := plane.levels[0].array, Segments):
            array.use_pages_of(file)
        return plane


def _open_member(own: OmeMetadata, series: Series, marked: bool) -> StoredImage:
    """The OME-TIFF of a file whose `own` metadata only names the file that has the whole."""
    if (whole := own.followed()) is None:
        raise InputError(
            f"{own.location} is one file of an OME-TIFF whose metadata lies in {own.deferred_to}, which is missing. "
            "Restore it, or give the folder to read each file as a plane."
        )
    return _opened_from(own.location, open_ome(whole, series, marked))


def _opened_from(location: Location, image: StoredImage) -> StoredImage:
    """`image`, named for the file of its set that it was opened from."""
    return dataclasses.replace(image, location=str(location), paths=(str(location), *image.all_paths))


def _stored_image(source: TiffSource, file: Any, ome: OmeMetadata | None, wanted: Series, marked: bool) -> StoredImage:
    location = source.location
    images = images_of(location, file)
    image = images[pick_series(location, [image.name for image in images], wanted)]
    series = file.series[image.series]
    _require_readable(location, file, series, ome)
    palette = palette_of(file, series)
    if marked and palette is not None and _indices_are_labels(level_array(source, image, 0, series, None), palette):
        palette = None
    arrays = [level_array(source, image, index, level, palette) for index, level in enumerate(series.levels)]
    axes = "".join(image.without_fixed(axes_of(series)))
    has_colours = palette is not None and palette.ndim == 2
    letters = axis_letters(f"{axes}C" if has_colours else axes)
    if file.is_philips:
        levels = _philips_levels(arrays, metadata.philips_spacings(file), letters or "")
    else:
        levels = list(map(StoredLevel, arrays))
    pixels = ome.pixels(image.series, file.series) if ome else None
    return StoredImage(
        str(location),
        levels,
        letters,
        channel_names=metadata.channel_names(file, series, pixels),
        paths=_paths(source, series, ome),
        sizes_um=metadata.sizes_um(file, series, pixels),
        missing=_missing_planes(location, image, series, ome),
        axes_problem=_axes_problem(location, file, series),
    )


def _axes_problem(location: Location, file: Any, series: Any) -> str | None:
    if not lost_channels_or_times(file, series):
        return None
    return (
        f"{location} has metadata with channels or times that does not match its {series.shape[0]} pages, so they "
        'may be no stack in z. Save it again, or give axes (--axes), such as "zyx", "cyx" or "tyx".'
    )


def _indices_are_labels(indices: StoredArray, palette: Array) -> bool:
    """Whether a palette's indices can be read as labels. They cannot if the black background is not index 0."""
    is_black = palette.reshape(len(palette), -1).max(axis=1) == 0
    if is_black[0] or not is_black.any():
        return True
    # Unused entries are black too, so only the pixels can tell.
    *leading, _, width = indices.shape
    band = (*(1,) * len(leading), max(_ROWS_READ_AT_ONCE, indices.chunks[-2]), width)
    bands = Box.of(indices.shape).tiles(band)
    return not any(background_is_elsewhere(is_black, np.unique(indices.read(box))) for box in bands)


def _require_readable(location: Location, file: Any, series: Any, ome: OmeMetadata | None) -> None:
    problem = None
    if file.is_bif or series.keyframe.software.startswith("MedScan"):
        problem = f"the overlapping tiles of {'Ventana' if file.is_bif else 'Trestle'}, which cannot be placed"
    elif file.is_philips and series.kind != "philips":
        problem = "Philips metadata that does not match its levels"
    elif ome and series.kind not in ("ome", "imagej", "shaped") and (len(series) > 1 or len(ome.member_names) > 1):
        problem = "OME metadata that does not match its pages, so their channels, slices and times are unknown"
    if problem:
        raise InputError(f"{location} has {problem}. Convert it to OME-TIFF or OME-Zarr.")
    require_known_colours(location, series.keyframe)
    if file.is_micromanager:
        micro_manager.require_complete(location, file, series)
    require_whole(location, file, series)


def _paths(source: TiffSource, series: Any, ome: OmeMetadata | None) -> tuple[str, ...]:
    """All the files that an image is made of."""
    files = [source.location]
    if series.kind in FILE_SETS:
        files += [source.file_of(page) for page in series if page is not None]
    if series.kind == "ndtiff":
        files.append(source.location.beside(micro_manager.NDTIFF_INDEX))
    if ome and source.location.is_local:
        files += [member for member in ome.members if os.path.isfile(member.url)]
    return tuple(dict.fromkeys(map(str, files)))


def _missing_planes(location: Location, image: TiffImage, series: Any, ome: OmeMetadata | None) -> MissingPlanes | None:
    if series.kind not in FILE_SETS or (numbers := image.page_numbers(series)) is None:
        return None
    planes = [index for index, number in np.ndenumerate(numbers) if is_missing(series[int(number)])]
    if not planes:
        return None
    if not location.is_local:
        remedy = "The other files of a set are read only from a disk, so copy their folder to one"
    elif ome and (absent := [member for member in ome.members if not os.path.isfile(member.url)]):
        remedy = f"The file {absent[0]} is missing. Restore it"
    else:
        remedy = "A file of the set is missing or damaged, or the acquisition was cut short. Restore it"
    return MissingPlanes(planes, remedy)


def _philips_levels(arrays: list[StoredArray], spacings: list[list[float]], letters: str) -> list[StoredLevel]:
    """The levels of a Philips slide. They are padded to whole tiles, so their shapes do not give the factors."""
    levels = []
    finest = dict(zip("yx", spacings[0], strict=True))
    for array, spacing in zip(arrays, spacings, strict=True):
        sizes = dict(zip("yx", spacing, strict=True))
        factors = tuple(round(sizes.get(name, 1) / finest.get(name, 1)) for name in letters)
        array.shape = Box.of(arrays[0].shape).cells(factors).intersect(Box.of(array.shape)).hi
        levels.append(StoredLevel(array, tuple(sizes.get(name, 1.0) for name in letters)))
    return levels
