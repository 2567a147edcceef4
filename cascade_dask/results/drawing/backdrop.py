"""The overview's background: a small picture of the whole image, read within a budget."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cascade_dask.geometry import Box, Level, map_box
from cascade_dask.image import Array, Image, reduce
from cascade_dask.results.drawing.shading import Shading

# A level with a side of the first is sharp enough for the page, and a picture is reduced to the second.
_SHARP_PIXELS = 700
_MOST_PIXELS = 1400
_LEAST_REQUEST_BYTES = 2**14
_SAMPLE_VALUES = 2**12
_PROJECTIONS = {"max": "maximum projection", "min": "minimum projection", "mean": "middle plane"}


@dataclass(frozen=True)
class ReadBudget:
    """What a picture may read: these stored levels and channels, up to `decoded_bytes`."""

    levels: Sequence[int]
    channels: Sequence[int]
    decoded_bytes: int


@dataclass(frozen=True)
class Backdrop:
    """Voxels to draw, of shape (channels, *spatial axes), which lie from `lo` to `hi` in level-0 voxels.

    `method` is how they are reduced: "max", "min" or "mean". A volume is projected by the first two, and shown by its
    middle plane with the last. `is_slab` says that only some planes were read. `caption` says all this in words.
    """

    image: Image
    channels: Sequence[int]
    voxels: Array
    lo: Array
    hi: Array
    method: str
    caption: str
    is_slab: bool

    @property
    def is_volume(self) -> bool:
        return self.voxels.ndim == 4

    def pictures(self, count: int) -> tuple[list[Array], str]:
        """The view from above, and from the side if `count` is 2, with the key to their colours."""
        views = self._views(count)
        shading = Shading.of(self.image, self.channels, views[0].reshape(len(self.channels), -1))
        return [shading.rgb(view) for view in views], shading.key

    def outlines(self, count: int) -> list[Array]:
        """The same views of labels, as masks of the pixels at the rim of the objects."""
        rims = []
        for (labels,) in self._views(count):
            inside = np.pad(np.atleast_2d(labels) > 0, 1, "edge")
            surrounded = inside[:-2, 1:-1] & inside[2:, 1:-1] & inside[1:-1, :-2] & inside[1:-1, 2:]
            rims.append(inside[1:-1, 1:-1] & ~surrounded)
        return rims

    def _views(self, count: int) -> list[Array]:
        return [self._reduced(self._projected(axis)) for axis in range(1, count + 1)]

    def _projected(self, axis: int) -> Array:
        if not self.is_volume:
            return self.voxels
        if self.method == "mean":
            return np.asarray(self.voxels.take(self.voxels.shape[axis] // 2, axis))
        extreme = np.fmax if self.method == "max" else np.fmin
        return np.asarray(extreme.reduce(self.voxels, axis))

    def _reduced(self, view: Array) -> Array:
        step = (1, *(math.ceil(side / _MOST_PIXELS) for side in view.shape[1:]))
        return view if max(step) == 1 else reduce(view, step, self.method)


def chunk_bytes(image: Image, level: Level, channels: int) -> int:
    """What reading one chunk counts for in a budget. A request to a server has a cost however small the chunk."""
    decoded = math.prod(level.chunks) * channels * image.dtype.itemsize
    return max(decoded, _LEAST_REQUEST_BYTES) if "://" in image.location else decoded


def read_backdrop(image: Image, area: Box, budget: ReadBudget) -> Backdrop | None:
    """The backdrop of `area`, level-0 voxels at one time point, or None if no level is small enough."""
    chosen = _choose_read(image, area, budget)
    if chosen is None:
        return None
    level = image.levels[chosen.level]
    spatial = slice(-len(image.spatial_axes), None)
    voxels = image.source(chosen.level).read(chosen.box, budget.channels).reshape(-1, *chosen.box.shape[spatial])
    if voxels.dtype == bool:
        voxels = voxels.view(np.uint8)
    lo, hi = (np.multiply(corner, level.factors) + level.offset for corner in chosen.box)
    method = _choose_method(voxels)
    caption = f"Level {chosen.level}"
    if len(image.spatial_axes) == 3 and chosen.box.shape[-3] > 1:
        caption += f", {_PROJECTIONS[method]}"
        if chosen.is_slab:
            first, stop = (round(corner[-3]) + image.origin[-3] for corner in (lo, hi))
            caption += f" of z = {first:,} to {stop:,} only"
    return Backdrop(image, budget.channels, voxels, lo[spatial], hi[spatial], method, caption, chosen.is_slab)


class _Read(NamedTuple):
    level: int
    box: Box
    is_slab: bool


def _choose_read(image: Image, area: Box, budget: ReadBudget) -> _Read | None:
    """The coarsest level that is sharp enough, or failing that any that fits, or else a slab of the coarsest."""
    boxes = {index: map_box(area, image.levels[0], image.levels[index]) for index in budget.levels}
    if not boxes:
        return None

    def affordable_chunks(index: int) -> int:
        return budget.decoded_bytes // chunk_bytes(image, image.levels[index], len(budget.channels))

    shown_axes = min(len(image.spatial_axes), 2)
    sharp = [index for index, box in boxes.items() if max(box.shape[-shown_axes:]) >= _SHARP_PIXELS]
    coarsest = max(boxes)
    for index in range(max(sharp, default=min(boxes)), coarsest + 1):
        if boxes[index].cells(image.levels[index].chunks).size <= affordable_chunks(index):
            return _Read(index, boxes[index], is_slab=False)
    if len(image.spatial_axes) < 3:
        return None
    z_axis = image.axes.index("z")
    chunk_shape = image.levels[coarsest].chunks
    chunks = boxes[coarsest].cells(chunk_shape)
    layers = affordable_chunks(coarsest) * chunks.shape[z_axis] // chunks.size
    if not layers:
        return None
    start = chunks.lo[z_axis] + (chunks.shape[z_axis] - layers) // 2
    slab = chunks.along(z_axis, start, start + layers).scale(chunk_shape)
    return _Read(coarsest, slab.intersect(boxes[coarsest]), is_slab=True)


def _choose_method(voxels: Array) -> str:
    """The reduction that keeps what stands out, bright or dark. Dense texture, as in EM, is lost in any projection."""
    values = voxels[0].reshape(-1)
    sample = np.nan_to_num(values[:: len(values) // _SAMPLE_VALUES + 1].astype(float))
    median = float(np.sort(sample)[len(sample) // 2])
    above = float(np.fmax.reduce(values)) - median
    below = median - float(np.fmin.reduce(values))
    if above > 2 * below:
        return "max"
    # The minimum of each of three channels would give colours that the image does not have.
    if below > 2 * above and len(voxels) < 3:
        return "min"
    return "mean"
