"""Measurements of parts of objects, which fold into those of whole ones."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from cascade_dask.geometry import Ints
from cascade_dask.image import Array
from cascade_dask.objects.columns import Table
from cascade_dask.objects.measures import ANY, MAX, MIN, SUM, Measure

IS_CUT = "is_cut"
"""It may go on where the stage has not looked, so it is kept however small it seems."""
IS_WANTED = "is_wanted"
"""It touches the region and the masks. Where there is this column, other objects are dropped."""
IS_DUPLICATE = "is_duplicate"
"""Another block reports the same object, so this one is dropped."""
IS_REPORTED = "is_reported"
"""The run that is being audited has it already, so the audit drops it."""
FLAGS = (IS_CUT, IS_WANTED, IS_DUPLICATE, IS_REPORTED)

_FOLDS = {"key": MIN, "voxels": SUM, "moments": SUM, "lo": MIN, "hi": MAX} | dict.fromkeys(FLAGS, ANY)


class Pieces(Table):
    """Parts of objects, or whole ones, a row each and in voxels of their level.

    `key` is the raster key of the first voxel, `moments` are the sums of the voxels' coordinates, and `lo` and `hi`
    are the bounding box. There is a column for each measure, and for those of `FLAGS` that the stage needs. A flag on
    any part of an object is a flag on the whole.
    """

    @classmethod
    def of_boxes(cls, key: Ints, lo: Ints, hi: Ints, voxels: Ints, measured: Mapping[str, Array]) -> Pieces:
        """Pieces that each have so many `voxels`, centred in the box from `lo` up to `hi`."""
        moments = (lo + hi - 1) * (voxels[:, None] / 2)
        return cls({"key": key, "voxels": voxels, "moments": moments, "lo": lo, "hi": hi, **measured})

    @classmethod
    def empty(cls, ndim: int, measured: Mapping[str, Array]) -> Pieces:
        none = np.empty(0, np.int64)
        corners = np.empty((0, ndim), np.int64)
        return cls.of_boxes(none, corners, corners, none, measured)

    @property
    def key(self) -> Ints:
        return self["key"]

    @property
    def voxels(self) -> Ints:
        return self["voxels"]

    @property
    def moments(self) -> Array:
        return self["moments"]

    @property
    def lo(self) -> Ints:
        return self["lo"]

    @property
    def hi(self) -> Ints:
        return self["hi"]

    def flagged(self, flag: str, values: Array) -> Pieces:
        """These pieces, with a column for one of `FLAGS`."""
        return self.with_columns(**{flag: values})

    def combine(self, owners: Ints, measures: Iterable[Measure]) -> Pieces:
        """One row for each owner, folded from its pieces in their order. Every owner from 0 up must have one."""
        folds = _FOLDS | {measure.name: measure.fold for measure in measures}
        order = np.argsort(owners, kind="stable")
        firsts = np.flatnonzero(np.diff(owners[order], prepend=-1))
        return Pieces({name: folds[name].reduceat(column[order], firsts) for name, column in self.columns.items()})

    def are_kept(self, min_size: int) -> Array:
        """Which of these whole objects the stage keeps."""
        kept = self.voxels >= min_size
        if IS_CUT in self:
            kept |= self[IS_CUT]
        if IS_WANTED in self:
            kept &= self[IS_WANTED]
        for flag in (IS_DUPLICATE, IS_REPORTED):
            if flag in self:
                kept &= ~self[flag]
        return kept

    def raster_order(self) -> Ints:
        """The rows by their first voxel. Objects that overlap can share it: then the last voxel and score decide."""
        order = np.argsort(self.key)
        if np.diff(self.key[order]).all():
            return order
        return np.lexsort((self["score"], *self.hi.T[::-1], self.key))
