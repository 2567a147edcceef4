"""TIFF and the formats built on it: which image of a file is meant, and how its levels are stored."""

import dataclasses
import itertools
import math
import os
import re
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from tifffile import PHOTOMETRIC, TIFF

from cascade_dask.errors import InputError
from cascade_dask.geometry import Box
from cascade_dask.image import Array
from cascade_dask.image.formats import micro_manager, tiff_metadata
from cascade_dask.image.formats.arrays import Sliced, uncompressed
from cascade_dask.image.formats.layout import Layout, Missing, Series, StoredLevel, axis_letters, pick_series
from cascade_dask.image.formats.ome_tiff import OmeMetadata
from cascade_dask.image.formats.pictures import background_is_elsewhere
from cascade_dask.image.formats.stored import Stored
from cascade_dask.image.formats.tiff_colours import palette_of, require_known_colours
from cascade_dask.image.formats.tiff_segments import Segments, TiffSource, is_missing, require_whole
from cascade_dask.storage.location import Location, natural_order

_NOT_IMAGES = {"thumbnail", "label", "macro", "overview", "other"}
_SURVEYED_ROWS = 512
_FILE_SETS = ("ome", "mmstack", "ndtiff")
"""tifffile's kinds of series that list their planes, which may lie in several files."""


class _Choice(NamedTuple):
    """An image: one of tifffile's series, at one index of each axis that runs over images, such as stage positions."""

    name: str
    series: int
    held: dict[int, int]

    @property
    def slices(self) -> tuple[int | slice, ...]:
        return tuple(self.held.get(axis, slice(None)) for axis in range(max(self.held, default=-1) + 1))

    def without_held(self, values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(value for axis, value in enumerate(values) if axis not in self.held)


def open_tiff(location: Location, series: Series, marked: bool) -> Layout:
    """A TIFF, with the other files of its set. If `marked`, a palette's indices are read and not its colours."""
    source = TiffSource(location)
    with source.open() as file:
        ome = OmeMetadata(location, file.ome_metadata) if file.is_ome and not file.is_mmstack else None
        if ome is None or ome.deferred_to is None:
            if series is not None or not _is_appended(file):
                return _layout(source, file, ome, series, marked)
            source = TiffSource(location, ignored=("shaped",))
            with source.open() as stack:
                return _layout(source, stack, None, series, marked)
    if (whole := ome.followed()) is None:
        raise InputError(
            f"{location} is one file of an OME-TIFF whose metadata lies in {ome.deferred_to}, which is missing. "
            "Restore it, or give the folder to read each file as a plane."
        )
    layout = open_ome(whole, series, marked)
    return dataclasses.replace(layout, location=str(location), paths=(str(location), *layout.all_paths))


def open_ome(ome: OmeMetadata, series: Series, marked: bool) -> Layout:
    """The OME-TIFF that `ome` describes."""
    source = ome.source()
    with source.open() as file:
        layout = _layout(source, file, ome, series, marked)
    return dataclasses.replace(layout, location=str(ome.location), paths=(str(ome.location), *layout.all_paths))


def open_plane(location: Location, marked: bool) -> Layout:
    """One file of a folder of planes. It is read by itself, though its metadata may describe all the others."""
    source = TiffSource(location, ignored=("ome", "mmstack"))
    with source.open() as file:
        if len(choices := _choices(location, file)) > 1:
            raise InputError(
                f"{location} holds {len(choices)} images, but each file of a folder must be one plane. "
                "Give the path of one file."
            )
        layout = _layout(source, file, None, None, marked)
        if isinstance(array := layout.levels[0].array, Segments):  # Spares opening the file again.
            array.pages = threading.Lock(), file.series[array.series]
        return layout


def _is_appended(file: Any) -> bool:
    """tifffile makes a series of each plane of a stack that was written one plane at a time."""
    if not file.is_shaped or len(file.series) < 2:
        return False
    return len({(item.shape, item.dtype, item.name, len(item)) for item in file.series}) == 1 == len(file.series[0])


def _choices(location: Location, file: Any) -> list[_Choice]:
    """The images of a file, without its thumbnails and its pictures of the slide."""

    def is_picture(item: Any) -> bool:
        name = item.name.lower()
        return bool(name in _NOT_IMAGES or (item.kind == "ndpi" and name == "map"))

    every = range(len(file.series))
    if not every:
        raise InputError(f"{location} holds no image; it may be truncated or damaged")
    images = [index for index in every if not is_picture(file.series[index])] or list(every)
    images = [index for index in images if not file.series[index].keyframe.is_reduced] or images
    return [choice for index in images for choice in _positions(file, index)]


def _positions(file: Any, index: int) -> list[_Choice]:
    """A choice for each stage position, tile or angle of a series: stacked as z, their objects would merge."""
    series = file.series[index]
    names: dict[int, list[str]] = {}
    for axis, (letter, count) in enumerate(zip(_axes(series), series.shape, strict=True)):
        if letter not in "TCZYX" and count > 1:
            word = "position" if letter == "R" or series.kind == "lsm" else TIFF.AXES_NAMES.get(letter, letter)
            stated = micro_manager.position_names(file, series) if letter == "R" and file.is_micromanager else []
            is_named = len(set(stated)) == len(stated) == count
            names[axis] = stated if is_named else [f"{word} {at}" for at in range(count)]
    choices = []
    for place in itertools.product(*(range(len(along)) for along in names.values())):
        held = dict(zip(names, place, strict=True))
        parts = [series.name, *(names[axis][at] for axis, at in held.items())]
        choices.append(_Choice(" ".join(filter(None, parts)), index, held))
    # An NDTiff index lists the positions as they were visited.
    return sorted(choices, key=lambda choice: natural_order(choice.name)) if series.kind == "ndtiff" else choices


def _axes(series: Any) -> str:
    """tifffile's letters, with C for colour samples and spectra, and Z for a run of unnamed planes."""
    axes = str(series.axes).replace("S", "C")
    if "C" not in axes:
        axes = re.sub("[EH]", "C", axes, count=1)
    # In a set of files, Q is an axis whose name tifffile does not know.
    return re.sub("I" if series.kind in _FILE_SETS else "[IQ]", "Z", axes)


def _layout(source: TiffSource, file: Any, ome: OmeMetadata | None, series: Series, marked: bool) -> Layout:
    location = source.location
    choices = _choices(location, file)
    choice = choices[pick_series(location, [choice.name for choice in choices], series)]
    chosen = file.series[choice.series]
    _require_readable(location, file, chosen, ome)
    palette = palette_of(file, chosen)
    if marked and palette is not None and _indices_are_marks(_stored(source, choice, 0, chosen, None), palette):
        palette = None
    arrays = [_stored(source, choice, level, item, palette) for level, item in enumerate(chosen.levels)]
    axes = "".join(choice.without_held(_axes(chosen)))
    letters = axis_letters(f"{axes}C" if palette is not None and palette.ndim == 2 else axes)
    levels = list(map(StoredLevel, arrays))
    if file.is_philips:
        levels = _philips_levels(arrays, tiff_metadata.philips_spacings(file), letters or "")
    pixels = ome.pixels(choice.series, file.series) if ome else None
    return Layout(
        str(location),
        levels,
        letters,
        channel_names=tiff_metadata.channel_names(file, chosen, pixels),
        paths=_paths(source, chosen, ome),
        sizes_um=tiff_metadata.sizes_um(file, chosen, pixels),
        missing=_missing(location, choice, chosen, ome),
    )


def _indices_are_marks(indices: Stored, palette: Array) -> bool:
    is_black = palette.reshape(len(palette), -1).max(axis=1) == 0
    if is_black[0] or not is_black.any():
        return True
    # Unused entries are black too, so only the pixels can tell.
    piece = (*(1,) * (len(indices.shape) - 2), max(_SURVEYED_ROWS, indices.chunks[-2]), indices.shape[-1])
    pieces = Box.of(indices.shape).tiles(piece)
    return not any(background_is_elsewhere(is_black, np.unique(indices.read(box))) for box in pieces)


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
    files = [source.location]
    if series.kind in _FILE_SETS:
        files += [source.file_of(page) for page in series if page is not None]
    if series.kind == "ndtiff":
        files.append(source.location.beside(micro_manager.NDTIFF_INDEX))
    if ome and source.location.is_local:
        files += [member for member in ome.members if os.path.isfile(member.url)]
    return tuple(dict.fromkeys(map(str, files)))


def _page_numbers(choice: _Choice, series: Any) -> Array | None:
    """The number of the page at each index of the axes that run over pages. None if the axes cut across pages."""
    page, shape = series.keyframe, tuple(series.shape)
    outer = shape[: -page.ndim]
    if shape[-page.ndim :] != page.shape or len(choice.slices) > len(outer):
        return None
    return np.asarray(np.arange(math.prod(outer)).reshape(outer)[choice.slices])


def _missing(location: Location, choice: _Choice, series: Any, ome: OmeMetadata | None) -> Missing | None:
    if series.kind not in _FILE_SETS or (numbers := _page_numbers(choice, series)) is None:
        return None
    planes = [index for index, number in np.ndenumerate(numbers) if is_missing(series[int(number)])]
    if not planes:
        return None
    if not location.is_local:
        return Missing(planes, "The other files of a set are read only from a disk, so copy their folder to one")
    if absent := [member for member in (ome.members if ome else ()) if not os.path.isfile(member.url)]:
        return Missing(planes, f"The file {absent[0]} is missing. Restore it")
    return Missing(planes, "A file of the set is missing or damaged, or the acquisition was cut short. Restore it")


def _philips_levels(arrays: list[Stored], spacings: list[list[float]], letters: str) -> list[StoredLevel]:
    """Levels are padded to whole tiles, so their shapes do not give the factors."""
    levels = []
    for array, spacing in zip(arrays, spacings, strict=True):
        sizes, base = (dict(zip("yx", item, strict=True)) for item in (spacing, spacings[0]))
        factors = tuple(round(sizes.get(name, 1) / base.get(name, 1)) for name in letters)
        array.shape = Box.of(arrays[0].shape).cells(factors).intersect(Box.of(array.shape)).hi
        levels.append(StoredLevel(array, tuple(sizes.get(name, 1.0) for name in letters)))
    return levels


def _stored(source: TiffSource, choice: _Choice, level: int, series: Any, palette: Array | None) -> Stored:
    page = series.keyframe
    if palette is None and not choice.held and _is_one_run_of_bytes(series):
        dtype = series.dtype.newbyteorder(page.parent.byteorder)
        return uncompressed(source.file_of(page), tuple(series.shape), dtype, series.dataoffset)
    numbers = _page_numbers(choice, series)
    if numbers is not None and not series.is_truncated:
        return _segments(source, choice, level, series, numbers, palette)
    if series.is_truncated:  # One page stands for all.
        voxels = series.asarray()
    else:
        pages = _segments(source, choice, level, series, np.arange(len(series)), None)
        voxels = pages.read(Box.of(pages.shape)).reshape(series.shape)
    voxels = voxels[choice.slices] if palette is None else palette[voxels[choice.slices]]
    return Sliced(voxels.shape, voxels.dtype, (1,) * voxels.ndim, 0, voxels)


def _is_one_run_of_bytes(series: Any) -> bool:
    """Whether the voxels can be read straight from the file."""
    page = series.keyframe
    if series.kind == "philips" or page.photometric == PHOTOMETRIC.YCBCR or series.dataoffset is None:
        return False
    if series.kind in _FILE_SETS and any(is_missing(other) or other.parent is not page.parent for other in series):
        return False
    return bool(sum(page.databytecounts) >= page.nbytes)


def _segments(
    source: TiffSource, choice: _Choice, level: int, series: Any, numbers: Array, palette: Array | None
) -> Segments:
    page = series.keyframe
    shape, dtype = (*numbers.shape, *page.shape), series.dtype
    chunks = (1,) * (len(shape) - len(page.chunks)) + page.chunks
    grid = Box.of(shape).cells(chunks).hi[-page.ndim :]
    if math.prod(grid) != len(page.dataoffsets):
        raise InputError(f"{source.location} lists {len(page.dataoffsets)} tiles or strips for a grid of {grid}")
    # Scanners leave out the tiles of bare glass, which is white.
    fill = 255 if page.samplesperpixel == 3 and dtype == np.uint8 else page.nodata
    if palette is not None:
        shape, chunks, dtype = shape + palette.shape[1:], chunks + palette.shape[1:], palette.dtype
    return Segments(
        shape,
        dtype,
        chunks,
        fill,
        source.location,
        source,
        choice.series,
        level,
        numbers.ravel().tolist(),
        palette,
        sparse=series.kind == "philips",
    )
