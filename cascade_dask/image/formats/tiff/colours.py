"""The TIFFs whose stored samples are not yet colours: those with a palette, and those in YCbCr."""

from typing import Any

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, TIFF

from cascade_dask.errors import InputError
from cascade_dask.image import Array
from cascade_dask.storage.location import Location

JPEG_2000 = (
    COMPRESSION.APERIO_JP2000_YCBC,
    COMPRESSION.JPEG_2000_LOSSY,
    COMPRESSION.APERIO_JP2000_RGB,
    COMPRESSION.JPEG2000,
)

# ITU-T T.871: the weights of Cb and Cr in red, green and blue.
_CHROMA_TO_RGB = np.array([[0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)
# ITU-T T.800, A.5.1: a codestream begins with SOC and SIZ, which has the second component's step along x at byte 46.
_CODESTREAM = b"\xff\x4f\xff\x51"
_CHROMA_STEP_AT = 46
# ImageJ's `isPseudoColorLut`: a table is for display if the steps between its entries vary by less than this.
_SMOOTH_STEPS = 20


def require_known_colours(location: Location, page: Any) -> None:
    """Refuse colours that are not converted to RGB, since a detector would take their channels for RGB."""
    is_lab = page.photometric in (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB, PHOTOMETRIC.ITULAB)
    is_interleaved = page.axes.endswith("S") and page.samplesperpixel == 3
    is_unusual_ycbcr = page.photometric == PHOTOMETRIC.YCBCR and not (is_interleaved and page.dtype == np.uint8)
    if is_lab or is_unusual_ycbcr:
        name = "Lab" if is_lab else "a kind of YCbCr that cannot be converted"
        raise InputError(f"{location} holds its colours in {name}, but they must be RGB. Save it as an RGB TIFF.")


def palette_of(file: Any, series: Any) -> Array | None:
    """The colour, or the grey value, of each index. None where the stored values are themselves the image.

    Microscopes and ImageJ store the table that they show intensities with as a palette.
    """
    page = series.keyframe
    if page.photometric != PHOTOMETRIC.PALETTE or page.colormap is None or set(series.axes) & set("CS"):
        return None
    if file.is_lsm or file.is_stk or file.is_metaseries or file.is_micromanager or file.is_fluoview:
        return None
    # The specification asks for 16 bits, but old writers give 8.
    colours = (page.colormap.T >> 8 if page.colormap.max() > 255 else page.colormap.T).astype(np.uint8)
    is_grey = not np.ptp(colours, axis=1).any()
    if page.bitspersample > 8 and is_grey:  # Eight bits of grey would lose most of the values.
        return None
    if (file.is_imagej or file.is_ome) and np.diff(colours.astype(int), axis=0).std() < _SMOOTH_STEPS:
        return None
    return np.ascontiguousarray(colours[:, 0] if is_grey else colours)


def holds_ycbcr(page: Any, data: bytes) -> bool:
    """Whether the codec leaves the segment `data` in YCbCr."""
    if page.compression not in JPEG_2000:
        return page.photometric == PHOTOMETRIC.YCBCR and page.compression not in TIFF.IMAGE_COMPRESSIONS
    # Only Aperio means YCbCr by this code: Bio-Formats writes it for any JPEG 2000.
    if page.parent.is_svs:
        is_stated = page.compression == COMPRESSION.APERIO_JP2000_YCBC and page.samplesperpixel == 3
    else:
        is_stated = page.photometric == PHOTOMETRIC.YCBCR
    # The codec converts by itself where the chroma is subsampled.
    return bool(is_stated and data.startswith(_CODESTREAM) and data[_CHROMA_STEP_AT] == 1)


def ycbcr_to_rgb(samples: Array) -> Array:
    luma = samples[..., :1]
    chroma = samples[..., 1:].astype(np.float32) - 128
    return np.asarray(np.rint(luma + chroma @ _CHROMA_TO_RGB).clip(0, 255), np.uint8)
