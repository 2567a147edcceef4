"""Chooses how the voxels of one level of a TIFF are read: straight from the file, by segments, or whole."""

import math
from typing import Any

import numpy as np
from tifffile import PHOTOMETRIC

from cascade_dask.errors import InputError
from cascade_dask.geometry import Box
from cascade_dask.image.formats.sliced import SlicedArray
from cascade_dask.image.formats.stored import StoredArray
from cascade_dask.image.formats.tiff.files import TiffSource, is_missing
from cascade_dask.image.formats.tiff.segments import Segments
from cascade_dask.image.formats.tiff.series import FILE_SETS, TiffImage
from cascade_dask.image.formats.uncompressed import uncompressed
from cascade_dask.image.source import Array


def level_array(source: TiffSource, image: TiffImage, level: int, series: Any, palette: Array | None) -> StoredArray:
    """The array of one `level` of `image`. `series` is tifffile's for that level. A `palette` is applied."""
    page = series.keyframe
    if palette is None and not image.fixed and _is_contiguous(series):
        dtype = series.dtype.newbyteorder(page.parent.byteorder)
        return uncompressed(source.file_of(page), tuple(series.shape), dtype, series.dataoffset)
    numbers = image.page_numbers(series)
    if numbers is not None and not series.is_truncated:
        return _segments(source, image, level, series, numbers, palette)
    if series.is_truncated:  # tifffile's word for a series that lists its first page only.
        voxels = series.asarray()
    else:
        pages = _segments(source, image, level, series, np.arange(len(series)), None)
        voxels = pages.read(Box.of(pages.shape)).reshape(series.shape)
    voxels = voxels[image.slices]
    if palette is not None:
        voxels = palette.take(voxels, axis=0)
    return SlicedArray(voxels.shape, voxels.dtype, (1,) * voxels.ndim, 0, voxels)


def _is_contiguous(series: Any) -> bool:
    """Whether the voxels lie one after the other in one file, and need no decoding."""
    page = series.keyframe
    if series.kind == "philips" or page.photometric == PHOTOMETRIC.YCBCR or series.dataoffset is None:
        return False
    if series.kind in FILE_SETS and any(is_missing(other) or other.parent is not page.parent for other in series):
        return False
    return bool(sum(page.databytecounts) >= page.nbytes)


def _segments(
    source: TiffSource, image: TiffImage, level: int, series: Any, numbers: Array, palette: Array | None
) -> Segments:
    """The array that the pages with these `numbers` make up."""
    page = series.keyframe
    shape = (*numbers.shape, *page.shape)
    dtype = series.dtype
    chunks = (1,) * (len(shape) - len(page.chunks)) + page.chunks
    grid = Box.of(shape).cells(chunks).hi[-page.ndim :]
    if math.prod(grid) != len(page.dataoffsets):
        raise InputError(f"{source.location} lists {len(page.dataoffsets)} tiles or strips for a grid of {grid}")
    # Scanners leave out the tiles of bare glass, which is white.
    fill = 255 if page.samplesperpixel == 3 and dtype == np.uint8 else page.nodata
    if palette is not None:
        shape += palette.shape[1:]
        chunks += palette.shape[1:]
        dtype = palette.dtype
    return Segments(
        shape,
        dtype,
        chunks,
        fill,
        source.location,
        source=source,
        series=image.series,
        level=level,
        page_numbers=numbers.ravel().tolist(),
        palette=palette,
        omits_tiles=series.kind == "philips",
    )
