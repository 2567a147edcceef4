"""A multiresolution image, whatever its format."""

from cascade_dask.image.image import Frame, Image, pick_channels
from cascade_dask.image.source import Array, Source, array_digest, reduce

__all__ = ["Array", "Frame", "Image", "Source", "array_digest", "pick_channels", "reduce"]
