"""The output folder: journal, masks, labels and table."""

from cascade_dask.storage import names

__all__ = ["names"]
