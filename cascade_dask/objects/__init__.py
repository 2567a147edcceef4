"""What an object is, and how the parts of it that blocks find add up to the whole.

`kind.ObjectKind` is all that the engine knows of objects, and `kinds/` has a file for each built-in kind. Most kinds
hold their foreground as runs along the last axis. Sparse objects make few runs, so everything after the threshold
costs in proportion to the objects.
"""

from cascade_dask.objects.columns import Fragments
from cascade_dask.objects.kind import BlockBoxes, BlockScores, ObjectKind
from cascade_dask.objects.kinds.components import ComponentKind
from cascade_dask.objects.measures import ANY, MAX, MEASURES, MIN, SUM, Measure
from cascade_dask.objects.pieces import Pieces
from cascade_dask.objects.raster import Raster, components
from cascade_dask.objects.runs import Foreground, Runs, paint, voxel_fragments

__all__ = [
    "ANY",
    "MAX",
    "MEASURES",
    "MIN",
    "SUM",
    "BlockBoxes",
    "BlockScores",
    "ComponentKind",
    "Foreground",
    "Fragments",
    "Measure",
    "ObjectKind",
    "Pieces",
    "Raster",
    "Runs",
    "components",
    "paint",
    "voxel_fragments",
]
