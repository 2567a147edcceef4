"""A folder with a file for each plane."""

import dataclasses
import fnmatch
import functools
import os
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from cascade_dask.errors import InputError
from cascade_dask.geometry import Box
from cascade_dask.image import Array
from cascade_dask.image.formats.plane_names import PlaneSeries, find_series, what_is_counted
from cascade_dask.image.formats.stored import ChunkCache, ChunkedArray, StoredArray
from cascade_dask.image.formats.stored_image import Series, StoredImage, StoredLevel, pick_series
from cascade_dask.storage.location import Location
from cascade_dask.storage.threads import map_in_threads

if TYPE_CHECKING:
    from cascade_dask.image.formats.tiff.ome import OmeMetadata

TIFFS = (".tif", ".tiff")
PICTURES = (".png", ".jpg", ".jpeg", ".jp2", ".j2k")

_WITH_GAPS = " with gaps"
_MOST_OPEN_PLANES = 512


@dataclass(eq=False)
class Planes(StoredArray):
    """A stack of the files `names`. Each is opened when it is first read, and must then match the first."""

    folder: Location
    names: list[str]
    marked: bool

    @cached_property
    def _plane(self) -> Callable[[int], StoredArray]:
        """A function that gives the array of a plane by its index. All of them share one cache."""
        cache = ChunkCache(self.cache_bytes(self.folder))

        @functools.lru_cache(_MOST_OPEN_PLANES)
        def plane(index: int) -> StoredArray:
            array = _open_plane(self.folder / self.names[index], cache, self.marked).levels[0].array
            if array.shape != self.shape[1:] or array.dtype.name != self.dtype.name:
                raise InputError(
                    f"{self.folder / self.names[index]} is {array.dtype.name} of shape {array.shape}, but "
                    f"{self.names[0]} is {self.dtype.name} of shape {self.shape[1:]}. All planes must be alike."
                )
            return array

        return plane

    def read(self, box: Box) -> Array:
        out = np.empty(box.shape, self.dtype)
        part = Box(box.lo[1:], box.hi[1:])
        plane = self._plane

        def fill(index: int) -> None:
            out[index - box.lo[0]] = plane(index).read(part)

        map_in_threads(fill, range(box.lo[0], box.hi[0]), not self.folder.is_local)
        return out

    def read_many(self, boxes: Sequence[Box]) -> list[Array]:
        def read(box: Box) -> Array:
            if box.shape[0] > 1:
                return self.read(box)
            # A whole plane may be too large to copy. Its own chunks need not be those of the first plane.
            (pixels,) = self._plane(box.lo[0]).read_many([Box(box.lo[1:], box.hi[1:])])
            return pixels[np.newaxis]

        return list(map(read, boxes))

    def digest(self) -> str:
        return str(zlib.crc32(ascii(self.names).encode()))


def _open_plane(file: Location, cache: ChunkCache, marked: bool) -> StoredImage:
    if file.suffix in TIFFS:
        from cascade_dask.image.formats.tiff.reader import open_plane

        plane = open_plane(file, marked)
    else:
        from cascade_dask.image.formats.pictures import open_picture

        plane, pixels = open_picture(file, marked)
        cache.put((file.url, (0,) * pixels.ndim), pixels)
    if isinstance(array := plane.levels[0].array, ChunkedArray):
        array.cache = cache
    return plane


def plane_names(names: list[str]) -> list[str]:
    """Those of a folder's `names` that can be planes."""
    return [name for name in names if os.path.splitext(name)[1].lower() in TIFFS + PICTURES]


def open_planes(folder: Location, names: list[str], series: Series, marked: bool) -> StoredImage:
    """The planes `names` as a stack. `series` is one of the folder's series of planes, or any pattern of names."""
    is_pattern = isinstance(series, str) and not series.isdecimal() and set(series) & set("*?[.")
    if not is_pattern and (ome := _ome_metadata(folder / names[0])) and _needs_ome_reader(ome, names):
        from cascade_dask.image.formats.tiff.reader import open_ome

        return dataclasses.replace(open_ome(ome, series, marked), location=str(folder))
    chosen = _chosen_planes(folder, names, series)
    first = _open_plane(folder / chosen[0], ChunkCache(0), marked)
    array = first.levels[0].array
    if first.axes not in ("yx", "yxc", "cyx"):
        raise InputError(
            f"{folder / chosen[0]} has shape {array.shape}, but each file of a folder must be one plane. "
            "Give the path of one file."
        )
    sizes = _sizes_um(folder / chosen[0], first)
    if not _are_neighbours(chosen, names):
        sizes.pop("z", None)
    dtype = array.dtype.newbyteorder("=")
    stack = Planes((len(chosen), *array.shape), dtype, (1, *array.chunks), array.fill, folder, chosen, marked)
    paths = folder.with_outside(chosen)
    problem = _axes_problem(folder, chosen, first.axes)
    return StoredImage(
        str(folder), [StoredLevel(stack)], f"z{first.axes}", paths=paths, sizes_um=sizes, axes_problem=problem
    )


def _axes_problem(folder: Location, names: list[str], plane_axes: str) -> str | None:
    """Why these files may be no stack in z, if so. Stacked, objects that lie over each other would be joined."""
    pattern, *others = find_series(names)
    if len(names) == 1 or others or not (what := what_is_counted(pattern)):
        return None
    remedy = {"channels": f'Give axes (--axes) "c{plane_axes}"', "times": f'Give axes (--axes) "t{plane_axes}"'}
    return (
        f"{folder} holds {pattern}, whose numbers count {what} and not depth. "
        f"{remedy.get(what, 'Give the files as a cohort')}, or, if they are planes after all, "
        f'axes "z{plane_axes}".'
    )


def _chosen_planes(folder: Location, names: list[str], series: Series) -> list[str]:
    """The names that `series` picks, in the order of their planes."""
    allows_gaps = isinstance(series, str) and series.endswith(_WITH_GAPS)
    if isinstance(series, str):
        series = series.removesuffix(_WITH_GAPS)
    by_pattern = find_series(names)
    if isinstance(series, str) and series not in by_pattern and (matching := fnmatch.filter(names, series)):
        pattern = series
        picked = list(find_series(matching).values())
        chosen = picked[0].names if len(picked) == 1 else matching
    else:
        patterns = list(by_pattern)
        pattern = patterns[pick_series(folder, patterns, series)]
        picked = [by_pattern[pattern]]
        chosen = by_pattern[pattern].names
    if not allows_gaps:
        for stack in picked:
            _require_every_plane(folder, stack, pattern)
    return chosen


def _require_every_plane(folder: Location, stack: PlaneSeries, pattern: str) -> None:
    """Refuse uneven numbering: a plane that failed to copy would join the objects on either side of it."""
    as_they_are = f'To stack the files as they are, give series (--series) "{pattern}{_WITH_GAPS}".'
    if repeats := stack.repeats():
        raise InputError(
            f"{folder} holds {' and '.join(repeats[0])}, which have the same number. Remove one. {as_they_are}"
        )
    if gaps := stack.gaps():
        raise InputError(
            f"{folder} lacks planes in {len(gaps)} place(s), the first between {' and '.join(gaps[0])}. "
            f"Restore them. {as_they_are}"
        )


def _are_neighbours(chosen: list[str], names: list[str]) -> bool:
    """Whether `chosen` follow each other in one of the folder's series, so that the files' own spacing holds."""
    for stack in find_series(names).values():
        if chosen[0] in stack.names:
            start = stack.names.index(chosen[0])
            return stack.names[start : start + len(chosen)] == chosen and not stack.gaps()
    return False


def _ome_metadata(plane: Location) -> "OmeMetadata | None":
    if plane.suffix not in TIFFS:
        return None
    from cascade_dask.image.formats.tiff.files import TiffSource
    from cascade_dask.image.formats.tiff.ome import OmeMetadata

    with TiffSource(plane).open() as file:
        return OmeMetadata.parse(plane, file.ome_metadata).followed() if file.is_ome else None


def _needs_ome_reader(ome: "OmeMetadata", names: list[str]) -> bool:
    """Whether the files are one OME-TIFF that is more than their names show: with channels, say, or further planes.

    A plain stack is read as planes, since that opens only the files that are needed.
    """
    members = ome.member_names
    if len(members) < 2 or not set(names) <= set(members):
        return False
    return not (ome.is_one_z_stack and [stack.names for stack in find_series(names).values()] == [members])


def _sizes_um(plane: Location, opened: StoredImage) -> dict[str, float]:
    """The voxel size that a plane states. Its OME metadata was passed over when it was `opened`."""
    if (ome := _ome_metadata(plane)) and (pixels := ome.pixels_in(os.path.basename(str(plane)))) is not None:
        from cascade_dask.image.formats.tiff.ome import physical_sizes

        return physical_sizes(pixels)
    return dict(opened.sizes_um)
