"""Instances: the detector returns a label image, and an object is a set of touching voxels with one label."""

from cascade_dask.objects.kind import BlockScores
from cascade_dask.objects.kinds.components import ComponentKind
from cascade_dask.objects.measures import SCORE
from cascade_dask.objects.runs import Foreground


class InstanceKind(ComponentKind):
    """The objects of a label image. Every voxel scores 1, since a label's number says nothing of its object.

    Labels are compared as they are across the faces of blocks. A function that numbers each block anew therefore
    first opens a gap between its objects, and gives them all one label.
    """

    def foreground(self, output: BlockScores) -> Foreground:
        mask, values, _ = super().foreground(output)
        return Foreground(mask, {**values, SCORE: mask}, labels=output.scores)
