"""PNG, JPEG and JPEG 2000 pictures, which are decoded whole."""

import io
from dataclasses import dataclass

import imagecodecs
import numpy as np

from cascade_dask.errors import InputError, cause
from cascade_dask.geometry import Shape
from cascade_dask.image import Array
from cascade_dask.image.formats.stored import ChunkedArray
from cascade_dask.image.formats.stored_image import StoredImage, StoredLevel
from cascade_dask.storage.location import Location

_PNG = b"\x89PNG"
_JPEG = b"\xff\xd8"
_END_OF_IMAGE = b"\xff\xd9"


@dataclass(eq=False)
class Picture(ChunkedArray):
    """A picture as an array of one chunk."""

    marked: bool

    def chunk(self, index: Shape) -> Array:
        return _decoded(self.location, self.marked)


def require_end_marker(data: bytes) -> None:
    """Refuse a JPEG or JPEG 2000 whose last scan has no end. Both decoders make up whatever is missing."""
    start_of_scan = b"\xff\xda" if data.startswith(_JPEG) else b"\xff\x93"
    if not data.endswith(_END_OF_IMAGE) and data.rfind(_END_OF_IMAGE) <= data.rfind(start_of_scan):
        raise EOFError("it is truncated")


def decode_picture(data: bytes) -> Array:
    """The pixels of a PNG, a JPEG or a JPEG 2000, with any channels last."""
    if data.startswith(_PNG):
        return imagecodecs.png_decode(data)
    require_end_marker(data)
    return imagecodecs.jpeg8_decode(data) if data.startswith(_JPEG) else imagecodecs.jpeg2k_decode(data)


def background_is_elsewhere(is_blank: Array, used: Array) -> bool:
    """Whether a palette's background is one of the `used` indices other than 0. `is_blank` has a flag an entry.

    Tools that reduce a picture to a palette number its colours in any order, so those indices name nothing.
    """
    return bool(not is_blank[0] and is_blank.take(used).any())


def _palette_values(data: bytes) -> Array | None:
    """The labels in a PNG with a palette: its indices, or its grey values. None if only its colours tell them."""
    from PIL.PngImagePlugin import PngImageFile

    with PngImageFile(io.BytesIO(data)) as picture:
        if picture.mode != "P":
            return None
        indices = np.asarray(picture)
        picture.apply_transparency()
        palette = np.reshape(picture.getpalette("RGBA") or (), (-1, 4)).astype(np.uint8)
    colours = palette[:, :3]
    is_clear = palette[:, 3] == 0
    used = np.unique(indices)
    is_layer = is_clear[used].any()
    is_grey = not np.ptp(colours, axis=1).any()
    if is_grey:
        # ImageJ shows its masks through a table that runs from white to black.
        if np.array_equal(colours[::-1, 0], np.arange(256)):
            return indices
        return None if is_layer else colours[indices, 0]
    is_blank = is_clear if is_layer else colours.max(axis=1) == 0
    return None if background_is_elsewhere(is_blank, used) else indices


def _decoded(location: Location, marked: bool) -> Array:
    if (data := location.content()) is None:
        raise FileNotFoundError(f"{location} does not exist")
    if marked and data.startswith(_JPEG):
        raise InputError(f"{location} is a JPEG, which blurs the values of a mask or labels. Save it as PNG or TIFF.")
    # The chunk that announces an animation has 8 bytes, and comes before the first frame.
    if data.startswith(_PNG) and data.find(b"\0\0\0\x08acTL", 0, data.find(b"IDAT")) > 0:
        raise InputError(f"{location} is an animated PNG, whose frames cannot be read. Save it as a TIFF stack.")
    try:
        values = _palette_values(data) if marked and data.startswith(_PNG) else None
        return decode_picture(data) if values is None else values
    except Exception as error:
        raise OSError(f"{location} cannot be decoded: {cause(error)}") from None


def open_picture(location: Location, marked: bool) -> tuple[StoredImage, Array]:
    """The picture, and its pixels, which were decoded to find its shape. If `marked`, a palette is not applied."""
    pixels = _decoded(location, marked)
    stored = Picture(pixels.shape, pixels.dtype, pixels.shape, 0, location, marked)
    return StoredImage(str(location), [StoredLevel(stored)], "yxc"[: pixels.ndim]), pixels
