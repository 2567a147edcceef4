"""Split components: each connected component is divided into the round objects that touch in it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cascade_dask.geometry import Ints
from cascade_dask.image import Array
from cascade_dask.objects.kind import BlockScores
from cascade_dask.objects.kinds.components import ComponentKind
from cascade_dask.objects.measures import Measure
from cascade_dask.objects.pieces import Pieces
from cascade_dask.objects.runs import Foreground


@dataclass(frozen=True)
class SplitKind(ComponentKind):
    """The objects of the kind `whole`, divided by a watershed.

    `diameter` is a typical part's, in voxels on each axis. It is 0 on the axes that objects do not extend along.
    """

    whole: ComponentKind
    diameter: tuple[float, ...]

    divides = True

    @property
    def measures(self) -> Sequence[Measure]:
        return self.whole.measures

    def foreground(self, output: BlockScores) -> Foreground:
        return self.whole.checked_foreground(output)

    def divide(self, objects: Pieces, start: Ints, stop: Ints, scores: Array) -> tuple[Ints, Ints]:
        # Only the tasks that divide need Numba.
        from cascade_dask.objects.watershed.solid import Solid
        from cascade_dask.objects.watershed.splitter import Splitter

        splitter = Splitter(self.raster, self.diameter)
        first_voxel = np.append(0, np.cumsum(objects.voxels))
        first_run = np.searchsorted(np.append(0, np.cumsum(stop - start)), first_voxel)
        extents = objects.hi - objects.lo
        has_room = splitter.has_room(extents)
        # An object has fewer parts than voxels, so numbers that count from its first voxel are its own.
        undivided = first_voxel[:-1][~has_room]
        changes, parts = [undivided], [undivided]
        for row in np.flatnonzero(has_room).tolist():
            runs = slice(first_run[row], first_run[row + 1])
            voxels = slice(first_voxel[row], first_voxel[row + 1])
            change, part = splitter.parts(Solid.of(start[runs], stop[runs]), extents[row], scores[voxels])
            changes.append(first_voxel[row] + change)
            parts.append(first_voxel[row] + part)
        change = np.concatenate(changes)
        order = np.argsort(change, kind="stable")
        return change[order], np.concatenate(parts)[order]
