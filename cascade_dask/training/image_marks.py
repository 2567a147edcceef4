"""Marks from a label image: a mask, or strokes."""

from collections import defaultdict

import numpy as np

from cascade_dask.analysis.evaluation.label_image import MAX_CLASSES, LabelValues, filled_tiles, read_labels
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array, Image
from cascade_dask.training.marks import BACKGROUND, OBJECT, UNLABELLED, TrainingMarks, any_cells, cell_box, cell_shape


class ImageMarks(TrainingMarks):
    """The marks in a label image. `label` is the objects' value.

    `background` is the value that marks background; unless it is 0, 0 is unlabelled. Left out, the labels are a mask
    that is trusted near its objects only.
    """

    def __init__(self, image: Image, region: Box | None, background: int | None, label: int | None, seed: int) -> None:
        self.image = image
        self.background = background
        self.label = label
        self.whole = region or Box.of(image.levels[0].shape)
        self.cell = cell_shape(image.axes)
        self.planes: dict[Shape, set[Shape]] = defaultdict(set)
        self._check(self._scan())
        self.complete = background == 0
        indices = set(self.planes)
        objects = f"{label} is" if label is not None else "other values are"
        if background:
            self.meaning = f"strokes: 0 is unlabelled, {background} is background, {objects} object"
        elif self.complete:
            self.meaning = f"a complete mask: 0 is background, {objects} object"
            indices |= self._neighbours().keys() | any_cells(self.whole, self.cell, seed)
        else:
            self.meaning = f"a mask: 0 is background near an object and in its planes, {objects} object"
            self.planes = self._neighbours()
            indices = set(self.planes)
        self.place(indices, self.cell, self.whole)

    def read(self, cell: Box) -> Array:
        values = read_labels(self.image, cell)
        if self.label is not None:
            wanted = values == self.label
        elif self.background:
            wanted = (values != 0) & (values != self.background)
        else:
            wanted = values != 0
        marks = np.where(wanted, np.uint8(OBJECT), np.uint8(BACKGROUND))
        if self.background:
            marks[values == 0] = UNLABELLED
        elif not self.complete:
            trusted = self.planes[cell.cells(self.cell).lo]
            for plane in np.ndindex(marks.shape[:-2]):
                if tuple(np.add(plane, cell.lo[:-2]).tolist()) not in trusted:
                    marks[plane] = UNLABELLED
        return marks

    def _scan(self) -> LabelValues:
        """Note the painted planes of each cell."""
        census = LabelValues()
        for tile, voxels in filled_tiles(self.image, self.whole):
            census.add(tile, voxels)
            for part in tile.tiles(self.cell):
                painted = voxels[part.within(tile)].any(axis=tuple(range(voxels.ndim))[-2:])
                if painted.any():
                    planes = np.argwhere(painted) + np.array(part.lo[:-2], np.int64)
                    self.planes[part.cells(self.cell).lo].update(map(tuple, planes.tolist()))
        return census

    def _check(self, census: LabelValues) -> None:
        values = census.values
        name = self.image.location
        shown = ", ".join(map(str, sorted(values)[:MAX_CLASSES]))
        if not values:
            raise InputError(f"the labels in {name} are 0 in all of {self.whole.describe(self.image.axes)}")
        for key, value in (("background", self.background), ("label", self.label)):
            if value and value not in values:
                raise InputError(f"{key} is {value}, but the labels in {name} hold only 0, {shown}")
        if self.background is None and len(values) <= MAX_CLASSES and not census.is_mask:
            raise InputError(
                f"the labels in {name} hold 0, {shown}, which could be strokes or a mask. For strokes, give "
                "the value of the background strokes, as in --background 1; 0 is then unlabelled. "
                "For a mask, give --background 0."
            )

    def _neighbours(self) -> dict[Shape, set[Shape]]:
        """The painted planes of each cell and of those beside it in the plane."""
        near: dict[Shape, set[Shape]] = defaultdict(set)
        step = [1 if name in "yx" else 0 for name in self.image.axes]
        for index, planes in self.planes.items():
            around = cell_box(index, (1,) * len(step)).grow(step).intersect(self.whole.cells(self.cell))
            for other in around.points():
                near[other] |= planes
        return near
