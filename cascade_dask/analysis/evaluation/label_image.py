"""Label images that people give: opening them over an image, and visiting the parts that hold something."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cascade_dask import validation
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array, Image, Source, marks
from cascade_dask.image.opening import open_marked
from cascade_dask.image.tiles import stored_tiles, tile_shape

MAX_CLASSES = 8
"""Labels with more values than this are taken to number objects."""
_WHITE = 255
# A mask has at least this share of its marked pixels in one value on each plane; the rest are soft edges.
_PLAIN_SHARE = 0.98
# Of 255 numbered objects, the last never fills this share. The white inside of a mask with soft edges does.
_WHITE_SHARE = 0.25


def open_labels(
    source: Any,
    axes: tuple[str, ...],
    shapes: Sequence[Shape],
    storage_options: Mapping[str, Any] | None,
    label: int | None = None,
    background: int | None = None,
) -> Image:
    """A label image with one channel, `axes`, and one of `shapes`.

    `label` is the value that will be picked as the objects', and `background` the one that stands in for 0.
    """
    options = {"storage_options": storage_options} if storage_options else {}
    if isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith((".geojson", ".json")):
        raise InputError(
            f"{source} holds outlines or boxes, which do not serve here. Give a label image, a table of points, or the "
            "folder of the run that found them."
        )
    source = marks.labels_if_run(source)
    picture = source if isinstance(source, Image) else _open(source, axes, options)
    if picture.levels[0].shape not in shapes:
        raise InputError(
            f"the labels in {picture.location} have shape {picture.levels[0].shape}, but must have the image's, "
            f"{' or '.join(map(str, dict.fromkeys(shapes)))}, on axes {', '.join(axes)}"
        )
    found = marks.MarkedImage.of(picture)
    if label is not None:
        found.require_value("label", validation.whole("label", label))
    if background:
        found.require_value("background", background)
    if label is None and not background:
        found.require_background()
        if len(found.colours) > 1:
            raise InputError(
                f"the labels in {picture.location} hold {found.listed()}, and a colour may stand for one object or "
                "for many. Give the objects' value as label (--label), or save the labels as whole numbers."
            )
    return found.image


def _open(source: Any, axes: tuple[str, ...], options: dict[str, Any]) -> Image:
    if stored_axes := marks.colour_axes(source, axes):
        return open_marked(source, axes=stored_axes)
    # Label files seldom name their axes, so they get the image's unless they have another number of them.
    try:
        own = open_marked(source, **options)
    except InputError:
        return open_marked(source, axes=axes, **options)
    stored_ndim = len(own.axes) + 1 if own.channels > 1 else len(own.axes)
    if own.axes == axes or stored_ndim != len(axes):
        return own
    return open_marked(source, axes=axes, **options)


@dataclass(frozen=True)
class _Equal(Source):
    """Whether each voxel of `source` has one value."""

    source: Source
    value: int

    def read(self, box: Box, channels: Sequence[int]) -> Array:
        return np.asarray(self.source.read(box, channels) == self.value)

    def stored(self, boxes: Sequence[Box], channel: int) -> list[bool]:
        if self.source.fill == self.value:  # Absent chunks then hold the value too.
            return super().stored(boxes, channel)
        return self.source.stored(boxes, channel)


def one_class(labels: Image, label: int) -> Image:
    """The mask of one value."""
    return replace(labels, sources=(_Equal(labels.sources[0], validation.whole("label", label)),))


class LabelValues:
    """The values other than 0 in a label image, gathered tile by tile."""

    def __init__(self) -> None:
        self.values: set[int] = set()
        self._counts_by_plane: dict[Shape, Counter[int]] = defaultdict(Counter)

    def add(self, tile: Box, labels: Array) -> None:
        for index in np.ndindex(labels.shape[:-2]):
            values, counts = np.unique(labels[index][labels[index] != 0], return_counts=True)
            self.values.update(values.tolist())
            if len(values) and self.may_be_mask:
                plane = tuple(i + lo for i, lo in zip(index, tile.lo, strict=False))
                self._counts_by_plane[plane].update(dict(zip(values.tolist(), counts.tolist(), strict=True)))

    @property
    def may_be_mask(self) -> bool:
        """Whether there is one value, or only such as an 8-bit picture has."""
        return len(self.values) <= 1 or max(self.values) <= _WHITE

    @property
    def may_be_classes(self) -> bool:
        """Whether there are a few small values, which could each stand for many objects."""
        return 1 < len(self.values) <= MAX_CLASSES and self.may_be_mask and not self.is_mask

    def refuse_classes(self, pieces: int, location: str) -> None:
        """Refuse labels whose few values lie in many connected `pieces`. An object is seldom in more than two."""
        if pieces > 2 * len(self.values):
            raise InputError(
                f"the labels in {location} have only the values {', '.join(map(str, sorted(self.values)))} for "
                f"{pieces:,} separate pieces, so those are classes and not objects. Pick one as label (--label), or "
                "give each object its own number."
            )

    @property
    def is_mask(self) -> bool:
        """Whether all values mean "object". A mask painted in white often has a few grey pixels at its edges."""
        if len(self.values) <= 1:
            return True
        if max(self.values) != _WHITE:
            return False
        marked = sum(counts.total() for counts in self._counts_by_plane.values())
        white = sum(counts[_WHITE] for counts in self._counts_by_plane.values())
        if len(self.values) > MAX_CLASSES and white >= _WHITE_SHARE * marked:
            return True
        commonest = [counts.most_common(1)[0] for counts in self._counts_by_plane.values()]
        # Stacks can mix 1-bit and 8-bit planes.
        plain = sum(count for value, count in commonest if value in (1, _WHITE))
        return plain >= _PLAIN_SHARE * marked


def read_labels(labels: Image, box: Box) -> Array:
    """The labels of `box`, as whole numbers of 0 or more."""
    values: Array = labels.read(0, box)[0]
    if values.dtype == bool:
        return values.view(np.uint8)
    if values.dtype.kind == "u":
        return values
    marks.require_whole(values, labels.location)
    return values.astype(np.int64, copy=False)


def filled_tiles(labels: Image, region: Box) -> Iterator[tuple[Box, Array]]:
    """Each tile of `region` that is not all 0, with its labels."""
    level = labels.levels[0]
    for box in stored_tiles(labels.sources[0], region, tile_shape(level.chunks, level.shape)):
        if (values := read_labels(labels, box)).any():
            yield box, values
