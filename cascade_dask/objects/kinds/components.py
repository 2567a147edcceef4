"""Connected components: an object is a set of touching voxels that score above the threshold."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from cascade_dask.geometry import Grid, Ints
from cascade_dask.geometry.blocks import Tiling
from cascade_dask.objects.foreground_checks import checked
from cascade_dask.objects.kind import BlockScores, ObjectKind
from cascade_dask.objects.measures import empty_columns
from cascade_dask.objects.pieces import Pieces
from cascade_dask.objects.runs import Foreground, Runs, encode


class ComponentKind(ObjectKind[BlockScores, Runs]):
    """Connected components, held as runs. Another kind that is made of voxels need only override `foreground`."""

    fragment_type = Runs
    is_followed = True
    needs_whole_groups = False

    def foreground(self, output: BlockScores) -> Foreground:
        """The voxels of a block that belong to objects, with the values to measure and any labels."""
        return Foreground(output.scores > output.threshold, output.values)

    def checked_foreground(self, output: BlockScores) -> Foreground:
        """`foreground`, which is first tested if the kind is the user's own."""
        if type(self).__module__.startswith("cascade_dask."):
            return self.foreground(output)
        return checked(self.foreground, output, self.measures)

    def encode(self, outputs: Iterable[BlockScores], tiling: Tiling) -> list[Runs]:
        parts = []
        for output in outputs:
            foreground = self.checked_foreground(output)
            parts += encode(foreground, output.core.lo, self.raster, self.measures, self.divides)
        return parts

    def empty(self, channels: int) -> Runs:
        keys = np.empty(0, np.int64)
        return Runs({"start": keys, "stop": keys, **empty_columns(self.measures, channels)})

    def pieces(self, fragments: Runs, tiling: Tiling, groups: Ints) -> Pieces:
        return fragments.pieces(self.raster, self.measures)

    def bounds(self, fragments: Runs, tiling: Tiling) -> tuple[Ints, Ints]:
        return self.raster.bounds(fragments.start, fragments.stop)

    def reached(self, fragments: Runs, cells: Grid) -> tuple[Ints, Ints]:
        return self.raster.reached(fragments.start, fragments.stop, cells)

    def touching(self, fragments: Runs) -> tuple[Ints, Ints]:
        return self.raster.touching(fragments.start, fragments.stop, fragments.label)

    def links(self, fragments: Runs) -> tuple[Ints, Ints]:
        return self.raster.links(fragments.start, fragments.stop, fragments.label)
