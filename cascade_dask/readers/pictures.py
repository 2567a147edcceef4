"""PNG, JPEG and JPEG 2000 pictures, which are decoded whole."""

from dataclasses import dataclass

import imagecodecs
import numpy as np

from cascade_dask.errors import cause
from cascade_dask.geometry import Shape
from cascade_dask.image import Array
from cascade_dask.readers.layout import Layout, StoredLevel
from cascade_dask.readers.storage import Location
from cascade_dask.readers.stored import Chunked


@dataclass(eq=False)
class Picture(Chunked):
    def chunk(self, index: Shape) -> Array:
        return _decoded(self.location)


def decode_picture(data: bytes) -> Array:
    if data.startswith(b"\x89PNG"):
        return imagecodecs.png_decode(data)
    # Both JPEG decoders make up whatever is missing. An end marker must follow the last scan.
    is_jpeg = data.startswith(b"\xff\xd8")
    if not data.endswith(b"\xff\xd9") and data.rfind(b"\xff\xd9") < data.rfind(b"\xff\xda" if is_jpeg else b"\xff\x93"):
        raise EOFError("it is truncated")
    return imagecodecs.jpeg8_decode(data) if is_jpeg else imagecodecs.jpeg2k_decode(data)


def palette_values(path: str) -> Array | None:
    """The indices of a PNG with a palette of colours, or its values if they are all grey. None if it has no palette."""
    from PIL.PngImagePlugin import PngImageFile

    with PngImageFile(path) as picture:
        if picture.mode != "P":
            return None
        indices, palette = np.asarray(picture), np.reshape(picture.getpalette() or (), (-1, 3)).astype(np.uint8)
    return indices if np.ptp(palette[np.unique(indices)], axis=1).any() else palette[indices, 0]


def _decoded(location: Location) -> Array:
    if (data := location.content()) is None:
        raise FileNotFoundError(f"{location} does not exist")
    try:
        return decode_picture(data)
    except Exception as error:
        raise OSError(f"{location} cannot be decoded: {cause(error)}") from None


def open_picture(location: Location) -> tuple[Layout, Array]:
    """Also gives the pixels, since finding the shape has decoded them."""
    pixels = _decoded(location)
    stored = Picture(pixels.shape, pixels.dtype, pixels.shape, 0, location)
    return Layout(str(location), [StoredLevel(stored)], "yxc"[: pixels.ndim]), pixels
