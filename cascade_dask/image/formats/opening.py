"""The options of `open_image` that every function which takes an image also takes."""

from cascade_dask.image.opening import Opening

__all__ = ["Opening"]
