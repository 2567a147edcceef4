"""Connected components, on foreground held as runs along the last axis.

Sparse objects make few runs, so everything after the threshold costs in proportion to the objects.
"""

from cascade_dask.objects.pieces import Pieces
from cascade_dask.objects.raster import Raster, components
from cascade_dask.objects.runs import Runs, encode, paint

__all__ = ["Pieces", "Raster", "Runs", "components", "encode", "paint"]
