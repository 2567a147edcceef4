"""A small picture of a whole image, read within a budget."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cascade_dask.geometry import Box, Level, map_box
from cascade_dask.image import Array, Image, reduce
from cascade_dask.results.drawing.shading import Shading

_PIXELS = (700, 1400)
_LEAST_CHUNK_BYTES = 2**14


@dataclass(frozen=True)
class Allowance:
    """What a picture may read: these stored levels and channels, up to `decoded_bytes`."""

    levels: Sequence[int]
    channels: Sequence[int]
    decoded_bytes: int


@dataclass(frozen=True)
class Backdrop:
    """`voxels` has the shape (channels, *spatial axes), and lies from `lo` to `hi` in level-0 voxels."""

    image: Image
    channels: Sequence[int]
    voxels: Array
    lo: Array
    hi: Array
    method: str
    about: str
    is_slab: bool

    def pictures(self, count: int) -> tuple[list[Array], str]:
        """The view from above, and from the side if `count` is 2, with the key to their colours."""
        flat = [self._small(self._along(axis)) for axis in range(1, count + 1)]
        shading = Shading.of(self.image, self.channels, flat[0].reshape(len(self.channels), -1))
        return [shading.rgb(view) for view in flat], shading.key

    def outlines(self, count: int) -> list[Array]:
        """The same views of labels, as the pixels at the rim of the objects."""
        rims = []
        for axis in range(1, count + 1):
            inside = np.pad(np.atleast_2d(self._small(self._along(axis))[0]) > 0, 1, "edge")
            around = inside[:-2, 1:-1] & inside[2:, 1:-1] & inside[1:-1, :-2] & inside[1:-1, 2:]
            rims.append(inside[1:-1, 1:-1] & ~around)
        return rims

    def _along(self, axis: int) -> Array:
        if self.voxels.ndim < 4:
            return self.voxels
        if self.method == "mean":
            return np.asarray(self.voxels.take(self.voxels.shape[axis] // 2, axis))
        return np.asarray((np.fmax if self.method == "max" else np.fmin).reduce(self.voxels, axis))

    def _small(self, view: Array) -> Array:
        step = (1, *(-(-n // _PIXELS[1]) for n in view.shape[1:]))
        return view if max(step) == 1 else reduce(view, step, self.method)


def chunk_bytes(image: Image, level: Level, channels: int) -> int:
    """What reading a chunk counts for. A request has its cost however small; an array in memory needs none."""
    voxels = math.prod(level.chunks)
    return max(voxels * channels * image.dtype.itemsize, _LEAST_CHUNK_BYTES * ("://" in image.location))


def read_backdrop(image: Image, area: Box, allowance: Allowance) -> Backdrop | None:
    """`area` is in level-0 voxels, at one time point. None if no level is small enough."""
    found = _choose(image, area, allowance)
    if found is None:
        return None
    index, box, is_slab = found
    level, lead = image.levels[index], len(image.axes) - len(image.spatial_axes)
    voxels = image.source(index).read(box, allowance.channels).reshape(-1, *box.shape[lead:])
    voxels = voxels.view(np.uint8) if voxels.dtype == bool else voxels
    lo, hi = (np.multiply(corner, level.factors) + level.offset for corner in box)
    method, about = _method(voxels), f"Level {index}"
    if voxels.ndim == 4 and voxels.shape[1] > 1:
        about += {"max": ", maximum projection", "min": ", minimum projection", "mean": ", middle plane"}[method]
        if is_slab:
            first, stop = (round(corner[-3]) + image.origin[-3] for corner in (lo, hi))
            about += f" of z = {first:,} to {stop:,} only"
    return Backdrop(image, allowance.channels, voxels, lo[lead:], hi[lead:], method, about, is_slab)


def _choose(image: Image, area: Box, allowance: Allowance) -> tuple[int, Box, bool] | None:
    """The coarsest level that is sharp enough, or failing that any that fits, or else a slab of the coarsest."""
    boxes = {index: map_box(area, image.levels[0], image.levels[index]) for index in allowance.levels}
    if not boxes:
        return None
    shown = min(len(image.spatial_axes), 2)
    first = max((i for i, box in boxes.items() if max(box.shape[-shown:]) >= _PIXELS[0]), default=min(boxes))
    for index in range(first, max(boxes) + 1):
        level, box = image.levels[index], boxes[index]
        room = allowance.decoded_bytes // chunk_bytes(image, level, len(allowance.channels))
        cells = box.cells(level.chunks)
        if cells.size <= room:
            return index, box, False
    if len(image.spatial_axes) < 3 or not (layers := room * cells.shape[-3] // cells.size):
        return None
    start = cells.lo[-3] + (cells.shape[-3] - layers) // 2
    return index, cells.along(len(box.lo) - 3, start, start + layers).scale(level.chunks).intersect(box), True


def _method(voxels: Array) -> str:
    """Keep what stands out, be it bright or dark. A projection of dense texture, as in EM, would show nothing."""
    flat = voxels[0].reshape(-1)
    sample = np.nan_to_num(flat[:: len(flat) // 2**12 + 1].astype(float))
    middle = float(np.sort(sample)[len(sample) // 2])
    above, below = float(np.fmax.reduce(flat)) - middle, middle - float(np.fmin.reduce(flat))
    return "max" if above > 2 * below else "min" if below > 2 * above and len(voxels) < 3 else "mean"
