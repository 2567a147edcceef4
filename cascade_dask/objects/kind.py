"""The protocol of a kind of object, such as a connected component or a box.

Each block's output is encoded as fragments, which the journal holds. The merge tree links the fragments of one
object, folds their pieces into its row of the table, and has them painted with its id.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar, cast

import numpy as np

from cascade_dask.geometry import Box, Grid, Ints, by_value
from cascade_dask.geometry.blocks import Tiling
from cascade_dask.image import Array
from cascade_dask.objects.columns import Fragments
from cascade_dask.objects.measures import INTENSITY, MEASURES, SCORE, Measure, empty_columns
from cascade_dask.objects.pieces import Pieces
from cascade_dask.objects.raster import Raster

_NO_PAIRS = (np.empty(0, np.int64), np.empty(0, np.int64))


class BlockScores(NamedTuple):
    """A detector's scores for a block, or for one plane of it if the detector takes planes.

    Parameters
    ----------
    core : Box
        Where it lies in the level, without the halo and on all axes of the image.
    scores : numpy.ndarray
        A score for each voxel of `core`, on the detector's own axes.
    threshold : float
        The score that foreground must exceed.
    intensities : numpy.ndarray or None
        The image there, with shape (channels, *scores.shape). None at a gate.
    """

    core: Box
    scores: Array
    threshold: float
    intensities: Array | None

    @property
    def values(self) -> dict[str, Array]:
        """The scores and any intensities, by the names that measures give as their source."""
        if self.intensities is None:
            return {SCORE: self.scores}
        return {SCORE: self.scores, INTENSITY: self.intensities}


class BlockBoxes(NamedTuple):
    """A detector's boxes that meet a block, or one plane of it, and score above the threshold.

    Parameters
    ----------
    block : int
        The block's id.
    corners : numpy.ndarray
        A row a box: its lower corner and its half-open upper corner in the level, on all axes of the image.
    scores : numpy.ndarray
        The score of each box.
    is_cut : numpy.ndarray of bool
        Which boxes reach a side of the detector's input, and so may be larger. That happens only at a gate.
    window : Box
        A part of the level that holds all of the boxes.
    intensities : numpy.ndarray or None
        The image in `window`, with shape (channels, *the detector's axes). None at a gate.
    """

    block: int
    corners: Array
    scores: Array
    is_cut: Array
    window: Box
    intensities: Array | None


Chunks = Iterator[tuple[int, Array]]
"""The id and the voxels of each chunk of a shard that is not all 0."""


class LabelImage(Protocol):
    """The label image that is being written. Its shards are the stage's groups of blocks."""

    @property
    def shards(self) -> Grid: ...

    @property
    def chunks(self) -> Grid:
        """The chunks of one shard."""

    @property
    def dtype(self) -> str: ...

    def painted(self, points: Ints, lengths: Ints, values: Array) -> Chunks:
        """The chunks of one shard, with `values` on the sorted runs that begin at `points`."""


Output = TypeVar("Output", BlockScores, BlockBoxes)
Rows = TypeVar("Rows", bound=Fragments)


@dataclass(frozen=True)
class ObjectKind(ABC, Generic[Output, Rows]):
    """A way to make objects from a detector's output. A detector chooses one by its `object_kind`.

    By default each fragment is a whole object of one voxel, and a kind need only define `encode`.
    `touching`, `links`, `bounds` and `paint` are given fragments without their measures.

    Parameters
    ----------
    raster : Raster
        The keys of the stage's voxels, and which voxels are neighbours.
    detector : Detector
        The stage's detector, whose settings the kind may read.
    """

    raster: Raster
    detector: Any

    fragment_type: ClassVar[type[Fragments]] = Fragments
    """The class of its fragments."""
    takes_boxes: ClassVar[bool] = False
    """Whether it is given `BlockBoxes`, from a detector that `finds_boxes`. Otherwise it is given `BlockScores`."""
    is_followed: ClassVar[bool] = False
    """Whether a block sees only its own part of an object, which is then followed into the blocks that it touches.

    The fragments must then be `Runs`. A kind that joins the fragments of different blocks without being followed can
    be the last stage only where no block is skipped.
    """
    needs_whole_groups: ClassVar[bool] = True
    """Whether one task must merge all the fragments of a group of blocks, however crowded it is."""
    divides: ClassVar[bool] = False
    """Whether merged objects are passed to `divide`. The fragments must then be `Runs` with their voxels' values."""

    @property
    def measures(self) -> Sequence[Measure]:
        """What is measured on each object. It must include `MEASURES`."""
        return MEASURES

    @property
    def could_be_cut(self) -> bool:
        """Whether an object would lose the fragments that lie in a skipped block."""
        return not (self.is_followed or self.takes_boxes) and type(self).touching is not ObjectKind.touching

    @abstractmethod
    def encode(self, outputs: Iterable[Output], tiling: Tiling) -> list[Rows]:
        """The fragments of one block, in any number of parts. There is one output for each call of the detector."""

    def empty(self, channels: int) -> Rows:
        """No fragments, with the columns that they have where so many `channels` are measured."""
        columns = {"start": np.empty(0, np.int64), **empty_columns(self.measures, channels)}
        return cast(Rows, self.fragment_type(columns))

    def pieces(self, fragments: Rows, tiling: Tiling, groups: Ints) -> Pieces:
        """What each fragment adds to its object. `fragments` are those of `groups`, in the order of `start`."""
        lo, hi = self.bounds(fragments, tiling)
        measured = {measure.name: fragments[measure.name] for measure in self.measures if measure.name in fragments}
        return Pieces.of_boxes(fragments.start, lo, hi, (hi - lo).prod(axis=1), measured)

    def bounds(self, fragments: Rows, tiling: Tiling) -> tuple[Ints, Ints]:
        """The lower and upper corners of the voxels that each fragment covers, which lie in one group."""
        return self.raster.bounds(fragments.start, fragments.start + 1)

    def reached(self, fragments: Rows, cells: Grid) -> tuple[Ints, Ints]:
        """Every pair of a fragment's row and the id of a cell in which its object may have another fragment.

        Each fragment lies in one of the `cells`, and may reach only the cells around that one.
        """
        return _NO_PAIRS

    def touching(self, fragments: Rows) -> tuple[Ints, Ints]:
        """The pairs of rows that belong to one object. `fragments` are in the order of `start`."""
        return _NO_PAIRS

    def links(self, fragments: Rows) -> tuple[Ints, Ints]:
        """Any pairs of rows that connect the same fragments as `touching` does, if some are quicker to find."""
        return self.touching(fragments)

    def paint(self, fragments: Rows, ids: Ints, labels: LabelImage) -> Iterator[tuple[int, Chunks]]:
        """The id of each shard that holds fragments, and its chunks with their objects' `ids` painted in.

        By default, each fragment is a run of its `amounts` of voxels.
        """
        points, lengths = self.raster.points(fragments.start), fragments.amounts
        for shard, rows in by_value(labels.shards.ids(points // labels.shards.cell)):
            yield shard, labels.painted(points[rows], lengths[rows], ids[rows])

    def divide(self, objects: Pieces, start: Ints, stop: Ints, scores: Array) -> tuple[Ints, Ints]:
        """Where whole objects are cut into parts, each of which becomes an object. By default, nowhere.

        `start` and `stop` are the runs of one object after another, and `scores` has an entry for each of their
        voxels. The result is the sorted indices of `scores` at which the part changes, and a number for each part.
        """
        first_voxels = np.cumsum(objects.voxels) - objects.voxels
        return first_voxels, first_voxels
