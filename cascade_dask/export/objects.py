"""A result's objects as the exports need them: a batch at a time, and plane by plane."""

from collections.abc import Iterable, Iterator

import numpy as np

from cascade_dask.image import Array, Image
from cascade_dask.results.result import Result
from cascade_dask.results.table_reading import Rows, part_names, read_batches
from cascade_dask.results.table_sample import positions
from cascade_dask.storage import names

PlaneBox = tuple[int, int, int, int, int, int, int]
"""An object's row in its batch, a plane's t and z, and its left, top, right and bottom there in level-0 pixels."""


def batches(result: Result, columns: list[str] | None = None) -> Iterator[Rows]:
    """All rows of the table, in order of id, a bounded number at a time."""
    return read_batches(result.folder, part_names(result.folder, names.OBJECTS), columns)


def feature_names(columns: Iterable[str], image: Image) -> list[str]:
    """The columns that describe an object, and not its position."""
    return [name for name in columns if name.partition("_")[0] not in image.axes]


def as_tzyx(values: Array, image: Image, missing: int) -> Array:
    """Rows with a value for each of the image's axes, as rows of t, z, y, x. Absent axes get `missing`.

    This is for tools that know only planes, so a 1D image becomes one row of pixels.
    """
    full = np.full((len(values), 4), missing, values.dtype)
    spatial = len(image.spatial_axes)
    full[:, -spatial:] = values[:, -spatial:]
    if "t" in image.axes:
        full[:, 0] = values[:, 0]
    return full


def plane_boxes(rows: Rows, image: Image) -> Iterator[PlaneBox]:
    """The half-open box of each object on each plane that it meets."""
    where = positions(rows, image)
    corners = np.hstack([as_tzyx(where.lo, image, 0), as_tzyx(where.hi, image, 1)])
    for row, (t_start, z_start, top, left, t_stop, z_stop, bottom, right) in enumerate(corners.tolist()):
        for t in range(t_start, t_stop):
            for z in range(z_start, z_stop):
                yield row, t, z, left, top, right, bottom
