"""Label images that people give: opening them over an image, and visiting the parts that hold something."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cascade_dask import checks
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array, Image, Source
from cascade_dask.readers import open_marked

_TILE_VOXELS = 2**22
_PLAIN_SHARE = 0.98


def open_labels(
    source: Any, axes: tuple[str, ...], shapes: Sequence[Shape], storage_options: Mapping[str, Any] | None
) -> Image:
    """A label image with one channel, `axes`, and one of `shapes`."""
    options = {"storage_options": storage_options} if storage_options else {}
    labels = source if isinstance(source, Image) else _open(source, axes, options)
    if labels.channels != 1:
        raise InputError(
            f"the labels in {labels.location} have {labels.channels} channels, but must have one. "
            "Save them as whole numbers, not as colours or probabilities."
        )
    if labels.levels[0].shape not in shapes:
        raise InputError(
            f"the labels in {labels.location} have shape {labels.levels[0].shape}, but must have the image's, "
            f"{' or '.join(map(str, dict.fromkeys(shapes)))}, on axes {', '.join(axes)}"
        )
    return labels


def _open(source: Any, axes: tuple[str, ...], options: dict[str, Any]) -> Image:
    # Label files seldom name their axes, so the image's are tried first.
    try:
        own = open_marked(source, **options)
    except InputError:
        return open_marked(source, axes=axes, **options)
    if own.axes == axes or len(own.axes) + (own.channels > 1) != len(axes):
        return own
    return open_marked(source, axes=axes, **options)


@dataclass(frozen=True)
class _Equal(Source):
    source: Source
    value: int

    def read(self, box: Box, channels: Sequence[int]) -> Array:
        return np.asarray(self.source.read(box, channels) == self.value)

    def stored(self, boxes: Sequence[Box], channel: int) -> list[bool]:
        return self.source.stored(boxes, channel) if self.source.fill != self.value else super().stored(boxes, channel)


def one_class(labels: Image, label: int) -> Image:
    """The mask of one value."""
    return replace(labels, sources=(_Equal(labels.sources[0], checks.whole("label", label)),))


class Census:
    """The values other than 0 in a label image, gathered tile by tile."""

    def __init__(self) -> None:
        self.values: set[int] = set()
        self.planes: dict[Shape, Counter[int]] = defaultdict(Counter)

    def add(self, tile: Box, labels: Array) -> None:
        for index in np.ndindex(labels.shape[:-2]):
            values, counts = np.unique(labels[index][labels[index] != 0], return_counts=True)
            self.values.update(values.tolist())
            if len(values) and self.may_be_mask:
                plane = tuple(i + lo for i, lo in zip(index, tile.lo, strict=False))
                self.planes[plane].update(dict(zip(values.tolist(), counts.tolist(), strict=True)))

    @property
    def may_be_mask(self) -> bool:
        return len(self.values) <= 1 or (len(self.values) <= 255 and max(self.values) <= 255)

    @property
    def is_mask(self) -> bool:
        """Whether all values mean "object". A mask painted in white often has a few grey pixels at its edges."""
        if len(self.values) <= 1 or max(self.values) != 255:
            return len(self.values) <= 1
        commonest = [counts.most_common(1)[0] for counts in self.planes.values()]
        plain = sum(count for value, count in commonest if value in (1, 255))  # Stacks can mix 1-bit and 8-bit planes.
        return plain >= _PLAIN_SHARE * sum(counts.total() for counts in self.planes.values())


def tile_shape(chunks: Shape, extent: Shape) -> Shape:
    """Whole chunks, a few million voxels of them; or a part of one that is much larger."""
    tile = list(map(min, chunks, extent))
    while math.prod(tile) > 16 * _TILE_VOXELS:
        axis = int(np.argmax(tile))
        tile[axis] = -(-tile[axis] // 2)
    while 2 * math.prod(tile) <= _TILE_VOXELS and (short := [a for a, n in enumerate(tile) if n < extent[a]]):
        tile[min(short, key=tile.__getitem__)] *= 2
    return tuple(tile)


def stored_tiles(labels: Image, region: Box, tile: Shape) -> list[Box]:
    """The tiles of `region` that may hold a label. Absent parts are ruled out by halves, not chunk by chunk."""
    source = labels.sources[0]
    if source.fill:
        return list(region.tiles(tile))
    found, spans = [], [region.cells(tile)]
    while spans:
        boxes = [span.scale(tile).meet(region) for span in spans]
        halves = []
        for span, box, stored in zip(spans, boxes, source.stored(boxes, 0), strict=True):
            if stored and span.size == 1:
                found.append(box)
            elif stored:
                axis = next(a for a, n in enumerate(span.shape) if n > 1)
                lo, hi = span.lo[axis], span.hi[axis]
                halves += [span.along(axis, lo, (lo + hi) // 2), span.along(axis, (lo + hi) // 2, hi)]
        spans = halves
    return sorted(found)


def read_labels(labels: Image, box: Box) -> Array:
    """The labels of `box`, as whole numbers of 0 or more."""
    values: Array = labels.read(0, box)[0]
    if values.dtype.kind in "bu":
        return values.view(np.uint8) if values.dtype.kind == "b" else values
    wrong = ~(values >= 0) | (np.floor(values) != values) | np.isinf(values)
    if wrong.any():
        raise InputError(
            f"the labels in {labels.location} hold {values[wrong][0]:g}, but must be whole numbers of 0 or "
            "more. Threshold them first if they are probabilities."
        )
    return values.astype(np.int64, copy=False)


def filled_tiles(labels: Image, region: Box) -> Iterator[tuple[Box, Array]]:
    """Each tile of `region` that is not all 0, with its labels."""
    level = labels.levels[0]
    for box in stored_tiles(labels, region, tile_shape(level.chunks, level.shape)):
        if (values := read_labels(labels, box)).any():
            yield box, values
