"""The part of an image that a run is asked about."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from cascade_dask import validation
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box
from cascade_dask.image import Image


def parse_region(region: Any, image: Image) -> Box | None:
    """A box of level 0 from "z=0:64,y=0:2048", a mapping from axes to ranges, or a range per axis.

    A range is a slice or a pair, in the volume's own coordinates; the box counts from 0. It is None where the
    region is the whole image.
    """
    if region is None:
        return None
    try:
        ranges = _ranges(region, image.axes)
    except (TypeError, ValueError):
        ranges = []
    axes = [image.axes.index(validation.choice("the region's axis", name, image.axes)) for name, _, _ in ranges]
    if not axes or len(set(axes)) < len(axes):
        raise InputError(
            f"region is {region!r}, but must give one range of level-0 voxels for some of the axes "
            f'{", ".join(image.axes)}, as in "{image.axes[-1]}=0:64"'
        )
    whole = own_coordinates(Box.of(image.levels[0].shape), image)
    box = whole
    for axis, (_, start, stop) in zip(axes, ranges, strict=True):
        least = min(whole.lo[axis], 0)
        lo = whole.lo[axis] if start is None else validation.whole("the region's start", start, least)
        hi = whole.hi[axis] if stop is None else validation.whole("the region's end", stop, least)
        if max(lo, whole.lo[axis]) >= min(hi, whole.hi[axis]):
            raise InputError(f"the region {image.axes[axis]}={lo}:{hi} holds no voxel of {whole.describe(image.axes)}")
        box = box.along(axis, lo, hi).intersect(whole)
    return None if box == whole else Box.between(*np.subtract(box, image.origin))


def own_coordinates(box: Box, image: Image) -> Box:
    """A box of level 0 as the volume's viewers number it."""
    return Box.between(*np.add(box, image.origin))


def _ranges(region: Any, axes: tuple[str, ...]) -> list[tuple[str, Any, Any]]:
    """The name, start and end of each range. Raises TypeError or ValueError if `region` has none of the forms."""
    spans: Iterable[tuple[str, Any]]
    if isinstance(region, str):
        parts = [part.split("=") for part in region.split(",") if part.strip()]
        spans = [(name, [int(end) if end.strip() else None for end in span.split(":")]) for name, span in parts]
    elif isinstance(region, Mapping):
        spans = region.items()
    else:
        spans = zip(axes, region, strict=True)
    ranges = []
    for name, span in spans:
        start, stop = (span.start, span.stop) if isinstance(span, slice) and span.step in (None, 1) else span
        ranges.append((name, start, stop))
    return ranges
