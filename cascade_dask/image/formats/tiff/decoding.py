"""Decodes one segment of a TIFF, which is a tile or a strip, and refuses one that is too short.

`keyframe` is the page whose tags tifffile takes for those of all the like pages of a series.
"""

import math
from typing import Any

import numpy as np
from tifffile import COMPRESSION, FILLORDER, PREDICTOR, TIFF

from cascade_dask.image.formats.pictures import require_end_marker
from cascade_dask.image.formats.tiff.colours import JPEG_2000, holds_ycbcr, ycbcr_to_rgb
from cascade_dask.image.source import Array

# These are given the shape to decode to, so their output cannot be counted.
_FAX_CODECS = (COMPRESSION.CCITTRLE, COMPRESSION.CCITTFAX3, COMPRESSION.CCITTFAX4)


def decode_segment(page: Any, number: int, data: bytes) -> Array:
    """The segment as depth, rows, columns and samples, padded to the full size of a tile or strip."""
    keyframe = page.keyframe
    if keyframe.compression in TIFF.IMAGE_COMPRESSIONS:
        # NDPI's segments are stretches of one JPEG, so they have no end marker.
        if keyframe.compression in (COMPRESSION.JPEG, *JPEG_2000) and keyframe.jpegheader is None:
            require_end_marker(data)
        samples, _, _ = keyframe.decode(data, number, jpegtables=page.jpegtables, jpegheader=keyframe.jpegheader)
    elif keyframe.compression in _FAX_CODECS:
        samples, _, _ = keyframe.decode(data, number)
    else:
        samples = _decompress(keyframe, number, data)
    if holds_ycbcr(keyframe, data):
        samples = ycbcr_to_rgb(samples)
    if keyframe.is_tiled:
        full = (keyframe.tiledepth, keyframe.tilelength, keyframe.tilewidth, samples.shape[-1])
    else:
        full = (1, keyframe.rowsperstrip, keyframe.imagewidth, samples.shape[-1])
    if samples.shape == full:
        return np.asarray(samples)
    return np.pad(samples, [(0, needed - found) for needed, found in zip(full, samples.shape, strict=True)])


def _decompress(keyframe: Any, number: int, data: bytes) -> Array:
    """A segment whose codec gives plain bytes. They are counted here, since tifffile pads short ones with zeros."""
    _, (_, _, top, _, _), (depth, rows, columns, samples_per_pixel) = keyframe.decode(None, number)
    raw = data if keyframe.fillorder == FILLORDER.MSB2LSB else _bits_reversed(data)
    is_compressed = keyframe.compression != COMPRESSION.NONE
    if is_compressed:
        most_bytes = depth * rows * columns * samples_per_pixel * keyframe.dtype.itemsize
        raw = TIFF.DECOMPRESSORS[keyframe.compression](raw, out=most_bytes)
    if depth == 1:  # Some writers leave out the rows of a tile that lie below the image.
        rows = min(rows, keyframe.imagelength - top)
    bits = keyframe.bitspersample
    pixel_bits = sum(bits) if isinstance(bits, tuple) else bits * samples_per_pixel
    needed = depth * rows * math.ceil(columns * pixel_bits / 8)
    if len(raw) < needed:
        raise OSError(f"it holds {len(raw):,} bytes of pixels, but needs {needed:,}")
    if not _has_plain_samples(keyframe):
        samples, _, _ = keyframe.decode(data, number)
        return np.asarray(samples)
    stored = keyframe.dtype.newbyteorder(keyframe.parent.byteorder)
    samples = np.frombuffer(raw, stored, needed // stored.itemsize).reshape(depth, rows, columns, samples_per_pixel)
    samples = samples.astype(keyframe.dtype, copy=False)
    if is_compressed and keyframe.predictor == PREDICTOR.HORIZONTAL:
        samples = TIFF.UNPREDICTORS[keyframe.predictor](samples, axis=-2)
    return np.asarray(samples)


def _has_plain_samples(keyframe: Any) -> bool:
    """Whether the decompressed bytes are NumPy's numbers, so that tifffile need not decompress them again."""
    fills_its_type = keyframe.bitspersample == 8 * keyframe.dtype.itemsize and keyframe.dtype.kind in "iuf"
    return bool(fills_its_type and keyframe.predictor <= PREDICTOR.HORIZONTAL and not keyframe.is_subsampled)


def _bits_reversed(data: bytes) -> bytes:
    return np.packbits(np.unpackbits(np.frombuffer(data, np.uint8)), bitorder="little").tobytes()
