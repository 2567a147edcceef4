"""A multiresolution image, whatever its format. `opening` opens one, and `formats` has the readers."""

from cascade_dask.image.image import Image
from cascade_dask.image.source import Array, Source, reduce

__all__ = ["Array", "Image", "Source", "reduce"]
