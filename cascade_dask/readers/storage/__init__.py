"""Where bytes come from: a disk, a web server or a bucket."""

from cascade_dask.readers.storage.location import Location, natural_order
from cascade_dask.readers.storage.threads import each

__all__ = ["Location", "each", "natural_order"]
