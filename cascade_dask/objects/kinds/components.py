"""Connected components: an object is a set of touching voxels that score above the threshold."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from cascade_dask.geometry import Grid, Ints, by_value
from cascade_dask.geometry.blocks import Tiling
from cascade_dask.objects.kind import BlockScores, Chunks, LabelImage, ObjectKind
from cascade_dask.objects.measures import INTENSITY, SCORE, empty_columns
from cascade_dask.objects.pieces import Pieces
from cascade_dask.objects.runs import Foreground, Runs, encode


class ComponentKind(ObjectKind[BlockScores, Runs]):
    """Connected components, held as runs. Another kind that is made of voxels need only override `foreground`."""

    fragment_type = Runs
    is_followed = True
    needs_whole_groups = False

    def foreground(self, output: BlockScores) -> Foreground:
        """The voxels of a block that belong to objects, with the values to measure and any labels."""
        values = {SCORE: output.scores}
        if output.intensities is not None:
            values[INTENSITY] = output.intensities
        return Foreground(output.scores > output.threshold, values)

    def encode(self, outputs: Iterable[BlockScores], tiling: Tiling) -> list[Runs]:
        parts = []
        for output in outputs:
            parts += encode(self.foreground(output), output.core.lo, self.raster, self.measures, self.divides)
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

    def paint(self, fragments: Runs, ids: Ints, labels: LabelImage) -> Iterator[tuple[int, Chunks]]:
        points, lengths = self.raster.points(fragments.start), fragments.lengths
        for shard, rows in by_value(labels.shards.ids(points // labels.shards.cell)):
            yield shard, labels.painted(points[rows], lengths[rows], ids[rows])
