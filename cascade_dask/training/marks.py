"""Labels of every form as marks: each voxel is unlabelled, background or object."""

from abc import ABC, abstractmethod

import numpy as np

from cascade_dask.detectors.base import View
from cascade_dask.geometry import Box, Shape, holders
from cascade_dask.image import Array

# In this order, so that the maximum over a coarse voxel keeps the smallest object.
UNLABELLED, BACKGROUND, OBJECT = 0, 1, 2

_MAX_EMPTY_CELLS = 256


class TrainingMarks(ABC):
    """Marks on level 0. `cells` are disjoint boxes, outside which all is unlabelled."""

    cells: list[Box]
    meaning: str
    """How the labels were understood, for the user."""
    assumed: bool = False
    """Whether the background may hide objects that nobody marked."""

    @abstractmethod
    def read(self, cell: Box) -> Array:
        """The marks of one of `cells`, as uint8."""

    def place(self, indices: set[Shape], cell: Shape, region: Box) -> None:
        """Set `cells` to those at these `indices` of a grid of shape `cell`, cut to `region`."""
        self.cells = [cell_box(index, cell).intersect(region) for index in sorted(indices)]


def cell_shape(axes: tuple[str, ...], depth: int = 16, side: int = 256) -> Shape:
    """The shape of a cell of the grid on which marks are read: one time, `depth` planes, and `side` pixels."""
    return tuple({"t": 1, "z": depth}.get(name, side) for name in axes)


def cell_box(index: Shape, cell: Shape) -> Box:
    """The box of the cell at `index` of a grid of shape `cell`."""
    return Box(index, tuple(i + 1 for i in index)).scale(cell)


def any_cells(region: Box, cell: Shape, seed: int) -> set[Shape]:
    """A sample of the cells of a region, for the kinds of background that lie far from any object."""
    span = region.cells(cell)
    ids = np.random.default_rng(seed).choice(span.size, min(span.size, _MAX_EMPTY_CELLS), replace=False)
    return set(map(tuple, (np.stack(np.unravel_index(ids, span.shape), 1) + span.lo).tolist()))


def parents(voxels: Array, axis: int, view: View) -> Array:
    """The voxel of the view's level that holds the centre of each level-0 voxel, along one axis."""
    return holders(voxels, view.image.levels[0], view.level, axis)


def parent_box(box: Box, view: View) -> Box:
    """The box of the view's level that holds a level-0 box."""
    ends = [parents(np.array([lo, hi - 1]), a, view) for a, (lo, hi) in enumerate(zip(*box, strict=True))]
    return Box.between((first for first, _ in ends), (last + 1 for _, last in ends))


def reduce_marks(marks: Array, box: Box, view: View) -> Array:
    """The marks of a level-0 `box`, on `parent_box(box, view)`. Any object voxel makes its parent an object."""
    for axis, (lo, hi) in enumerate(zip(*box, strict=True)):
        owners = parents(np.arange(lo, hi), axis, view)
        if owners[-1] - owners[0] + 1 < hi - lo:
            marks = np.maximum.reduceat(marks, np.unique(owners, return_index=True)[1], axis)
    return marks


def bounds(mask: Array) -> Box:
    """The least box that holds all that is set in `mask`, which is not empty."""
    spans = [np.flatnonzero(profile(mask, axis)) for axis in range(mask.ndim)]
    return Box.between((span[0] for span in spans), (span[-1] + 1 for span in spans))


def profile(mask: Array, axis: int) -> Array:
    """How many voxels are set at each place along `axis`."""
    return np.asarray(np.count_nonzero(mask, tuple(a for a in range(mask.ndim) if a != axis)))
