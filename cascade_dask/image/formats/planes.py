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
from cascade_dask.image.formats.layout import Layout, Series, StoredLevel, pick_series
from cascade_dask.image.formats.plane_names import Stack, counted, find_stacks
from cascade_dask.image.formats.stored import ChunkCache, Chunked, Stored
from cascade_dask.storage.location import Location
from cascade_dask.storage.threads import each

if TYPE_CHECKING:
    from cascade_dask.image.formats.ome_tiff import OmeMetadata

TIFFS = (".tif", ".tiff")
PICTURES = (".png", ".jpg", ".jpeg", ".jp2", ".j2k")

_WITH_GAPS = " with gaps"
_PLANES_KEPT = 512


@dataclass(eq=False)
class Planes(Stored):
    """Each file is opened when it is first read, and must then match the first."""

    folder: Location
    names: list[str]
    marked: bool

    @cached_property
    def _plane(self) -> Callable[[int], Stored]:
        cache = ChunkCache(self.cache_bytes(self.folder))

        @functools.lru_cache(_PLANES_KEPT)
        def plane(index: int) -> Stored:
            array = _open_plane(self.folder / self.names[index], cache, self.marked).levels[0].array
            if array.shape != self.shape[1:] or array.dtype.name != self.dtype.name:
                raise InputError(
                    f"{self.folder / self.names[index]} is {array.dtype.name} of shape {array.shape}, but "
                    f"{self.names[0]} is {self.dtype.name} of shape {self.shape[1:]}. All planes must be alike."
                )
            return array

        return plane

    def read(self, box: Box) -> Array:
        out, part, plane = np.empty(box.shape, self.dtype), Box(box.lo[1:], box.hi[1:]), self._plane

        def fill(index: int) -> None:
            out[index - box.lo[0]] = plane(index).read(part)

        each(fill, range(box.lo[0], box.hi[0]), not self.folder.is_local)
        return out

    def read_many(self, boxes: Sequence[Box]) -> list[Array]:
        def read(box: Box) -> Array:
            if box.shape[0] > 1:
                return self.read(box)
            # A whole plane may be too large to copy.
            return self._plane(box.lo[0]).read_many([Box(box.lo[1:], box.hi[1:])])[0][None]

        return list(map(read, boxes))

    def digest(self) -> str:
        return str(zlib.crc32(ascii(self.names).encode()))


def _open_plane(file: Location, cache: ChunkCache, marked: bool) -> Layout:
    if file.suffix in TIFFS:
        from cascade_dask.image.formats.tiff import open_plane

        layout = open_plane(file, marked)
    else:
        from cascade_dask.image.formats.pictures import open_picture

        layout, pixels = open_picture(file, marked)
        cache.put((file.url, (0,) * pixels.ndim), pixels)
    if isinstance(array := layout.levels[0].array, Chunked):
        array.cache = cache
    return layout


def plane_names(names: list[str]) -> list[str]:
    return [name for name in names if os.path.splitext(name)[1].lower() in TIFFS + PICTURES]


def open_planes(folder: Location, names: list[str], series: Series, marked: bool) -> Layout:
    """The planes `names` as a stack. `series` is one of the folder's runs of planes, or any pattern of names."""
    is_pattern = isinstance(series, str) and not series.isdecimal() and set(series) & set("*?[.")
    if not is_pattern and (ome := _ome_metadata(folder / names[0])) and _needs_ome_reader(ome, names):
        from cascade_dask.image.formats.tiff import open_ome

        return dataclasses.replace(open_ome(ome, series, marked), location=str(folder))
    chosen = _chosen(folder, names, series)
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
    doubt = _doubt(folder, chosen, first.axes)
    return Layout(str(folder), [StoredLevel(stack)], f"z{first.axes}", paths=paths, sizes_um=sizes, doubt=doubt)


def _doubt(folder: Location, names: list[str], plane_axes: str) -> str | None:
    """Why these files may be no stack in z, in which objects that lie over each other are joined."""
    pattern, *others = find_stacks(names)
    if len(names) == 1 or others or not (what := counted(pattern)):
        return None
    remedy = {"channels": f'Give axes (--axes) "c{plane_axes}"', "times": f'Give axes (--axes) "t{plane_axes}"'}
    return (
        f"{folder} holds {pattern}, whose numbers count {what} and not depth. "
        f"{remedy.get(what, 'Give the files as a cohort')}, or, if they are planes after all, "
        f'axes "z{plane_axes}".'
    )


def _chosen(folder: Location, names: list[str], series: Series) -> list[str]:
    """The names that `series` picks, in the order of their planes."""
    allows_gaps = isinstance(series, str) and series.endswith(_WITH_GAPS)
    if isinstance(series, str):
        series = series.removesuffix(_WITH_GAPS)
    stacks = find_stacks(names)
    if isinstance(series, str) and series not in stacks and (matching := fnmatch.filter(names, series)):
        pattern, picked = series, list(find_stacks(matching).values())
        chosen = picked[0].names if len(picked) == 1 else matching
    else:
        pattern = list(stacks)[pick_series(folder, list(stacks), series)]
        picked, chosen = [stacks[pattern]], stacks[pattern].names
    if not allows_gaps:
        for stack in picked:
            _require_every_plane(folder, stack, pattern)
    return chosen


def _require_every_plane(folder: Location, stack: Stack, pattern: str) -> None:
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
    """Whether `chosen` follow each other in one of the folder's runs, so that the files' own spacing holds."""
    for stack in find_stacks(names).values():
        if chosen[0] in stack.names:
            start = stack.names.index(chosen[0])
            return stack.names[start : start + len(chosen)] == chosen and not stack.gaps()
    return False


def _ome_metadata(plane: Location) -> "OmeMetadata | None":
    if plane.suffix not in TIFFS:
        return None
    from cascade_dask.image.formats.ome_tiff import OmeMetadata
    from cascade_dask.image.formats.tiff_segments import TiffSource

    with TiffSource(plane).open() as file:
        return OmeMetadata(plane, file.ome_metadata).followed() if file.is_ome else None


def _needs_ome_reader(ome: "OmeMetadata", names: list[str]) -> bool:
    """Whether the files are one OME-TIFF that is more than their names show: with channels, say, or further planes.

    A plain stack is read as planes, since that opens only the files that are needed.
    """
    members = ome.member_names
    if len(members) < 2 or not set(names) <= set(members):
        return False
    return not (ome.is_one_z_stack and [stack.names for stack in find_stacks(names).values()] == [members])


def _sizes_um(plane: Location, layout: Layout) -> dict[str, float]:
    if (ome := _ome_metadata(plane)) and (pixels := ome.pixels_in(os.path.basename(str(plane)))) is not None:
        from cascade_dask.image.formats.ome_tiff import physical_sizes

        return physical_sizes(pixels)
    return dict(layout.sizes_um)
