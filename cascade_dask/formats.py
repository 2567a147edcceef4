"""What another package, or a script, needs in order to add a format of image files."""

from cascade_dask.image.formats.library_array import library_array
from cascade_dask.image.formats.protocol import Format, OpenRequest
from cascade_dask.image.formats.registry import register_format
from cascade_dask.image.formats.stored_image import StoredImage, StoredLevel

__all__ = ["Format", "OpenRequest", "StoredImage", "StoredLevel", "library_array", "register_format"]
