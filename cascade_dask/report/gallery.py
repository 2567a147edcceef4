"""Close-ups of single objects: a plane through each, with its outline."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cascade_dask.geometry import Box, Grid, map_box
from cascade_dask.image import Array, Image
from cascade_dask.image.formats import open_image
from cascade_dask.results import names
from cascade_dask.results.drawing.backdrop import chunk_bytes
from cascade_dask.results.drawing.overview import scale_bar
from cascade_dask.results.drawing.scene import Scene
from cascade_dask.results.drawing.shading import Shading, shown_channels
from cascade_dask.results.masks import Reason
from cascade_dask.results.table_reading import Rows
from cascade_dask.results.table_sample import EXTREMES, positions
from cascade_dask.storage.threads import each

_LEAST_SIDE, _MOST_SIDE, _SURROUND = 24, 160, 1.6
_FEW_CHUNKS = 64
# What may be decoded for the objects themselves: about a second's worth from a disk, and a few from a server.
_OBJECT_BYTES, _REMOTE_OBJECT_BYTES = 2**30, 2**28


@dataclass
class CloseUp:
    """`window` is what is shown of `level`, and `bounds` the object's box there.

    `parts` are the boxes of the window that may be read. `picture` has an alpha channel, which is 0 elsewhere.
    `mask` is the object's own pixels, or None if only its box is known. `gain` is how much brighter it is shown than
    the shared contrast would have it.
    """

    row: dict[str, float]
    level: int
    voxel_size: tuple[float, ...] | None
    window: Box
    bounds: Box
    is_cut: bool
    bar: tuple[float, str]
    parts: Sequence[Box] = ()
    picture: Array | None = None
    mask: Array | None = None
    gain: int = 1


class Gallery:
    """Close-ups share one budget, and one contrast but for a stated gain. `fill` reads them."""

    def __init__(self, scene: Scene) -> None:
        assert scene.summary is not None
        self.scene, self.layout, self.stage = scene, scene.layout, scene.summary["stages"][-1]
        self.mask_name = names.mask(len(scene.summary["stages"]) - 1)
        self.channels = shown_channels(self.layout, self.stage["channels"])
        self.shown = min(len(self.layout.spatial_axes), 2)
        # The last stage's level stands in for the one that it may have been computed from.
        self.all_levels = self.layout.all_levels()
        self.all_levels[self.stage["level"]] = self.layout.level(self.stage["level"], self.stage.get("step"))
        self.items: dict[tuple[bool, float], CloseUp] = {}
        self._read: set[tuple[int, ...]] = set()
        self._labels: dict[int, Image] = {}

    def add(self, rows: Rows, is_missed: bool = False) -> list[CloseUp]:
        found = []
        for index, (centre, lo, hi) in enumerate(zip(*positions(rows, self.layout), strict=True)):
            row = {key: column[index].item() for key, column in rows.items()}
            if (key := (is_missed, row["id"])) not in self.items:
                self.items[key] = self._framed(row, centre, Box.between(lo, hi))
            found.append(self.items[key])
        return found

    def fill(self) -> str:
        """Gives the key to the colours."""
        for (is_missed, _), item in self.items.items():
            if not (is_missed or self.stage["boxes"]):
                labels = self._label_level(item.level - self.stage["level"]).read(0, item.window)
                item.mask = self._flat(labels)[0] == item.row["id"]
        if (image := self.scene.image) is None:
            return ""
        # The audit's finds come first, and then the groups take turns, so that a small budget leaves out none whole.
        turns = sorted(enumerate(self.items.items()), key=lambda pair: (not pair[1][0][0], pair[0] % EXTREMES))
        items = [item for _, (_, item) in turns]
        is_remote = "://" in image.location
        self._choose_parts(items, _REMOTE_OBJECT_BYTES if is_remote else _OBJECT_BYTES)
        items = [item for item in items if item.parts]
        read = each(lambda item: self._voxels(image, item), items, is_remote)
        if not read:
            return ""
        shading = Shading.of(image, self.channels, np.hstack([voxels[:, seen] for voxels, seen in read]))
        for item, (voxels, seen) in zip(items, read, strict=True):
            item.gain = shading.gain(voxels[:, seen & self._own_pixels(item)], voxels[:, seen])
            rgb = shading.brightened(item.gain).rgb(voxels)
            item.picture = np.dstack([rgb, np.broadcast_to(seen * np.uint8(255), rgb.shape[:2])])
        return shading.key

    def _own_pixels(self, item: CloseUp) -> Array:
        """The object's pixels in the window, or failing that its box."""
        if item.mask is not None and item.mask.any():
            return item.mask
        inside = np.zeros((1, *item.window.shape), bool)
        inside[:, *item.bounds.intersect(item.window).within(item.window)] = True
        return np.asarray(self._flat(inside)[0])

    def _framed(self, row: dict[str, float], centre: Array, box: Box) -> CloseUp:
        """A square around the object, at the finest level that shows it whole."""
        for index in range(self.stage["level"], max(len(self.layout), self.stage["level"] + 1)):
            level = self.all_levels[index]
            bounds = map_box(box, self.layout.levels[0], level)
            if max(bounds.shape[-self.shown :]) * 1.1 <= _MOST_SIDE:
                break
        longest = max(bounds.shape[-self.shown :])
        side = min(max(round(longest * _SURROUND), _LEAST_SIDE), _MOST_SIDE)
        shape = np.minimum([*[1] * (len(centre) - self.shown), *[side] * self.shown], level.shape)
        middle = (centre + 0.5 - level.offset) / level.factors
        if longest <= side:
            middle[-self.shown :] = np.mean(bounds, axis=0)[-self.shown :]
        lo = np.clip(np.floor(middle - shape // 2), 0, level.shape - shape)
        voxel = level.voxel_size[-1] if level.voxel_size else None
        step = 1 if voxel else level.factors[-1]
        length, text = scale_bar(shape[-1] * step * 0.4, voxel)
        return CloseUp(
            row, index, level.voxel_size, Box.between(lo, lo + shape), bounds, longest > side, (length / step, text)
        )

    def _choose_parts(self, items: list[CloseUp], object_bytes: int) -> None:
        """Every object itself is paid for before the surroundings of any."""
        pieces = [self._pieces(item) for item in items]
        for is_object, room in ((True, object_bytes), (False, self.scene.decoded_bytes)):
            for item, own in zip(items, pieces, strict=True):
                parts = [part for part in own if bool(part.intersect(item.bounds).size) == is_object]
                fresh, cost = self._cost(item, parts)
                if cost <= room and (is_object or item.parts):
                    room -= cost
                    self._read |= fresh
                    item.parts = [*item.parts, *parts]

    def _pieces(self, item: CloseUp) -> list[Box]:
        """What may be read of the window, cut where large chunks meet."""
        parts = self._examined(item) if self.scene.frugal and item.level == self.stage["level"] else [item.window]
        chunks = self.all_levels[item.level].chunks
        if not self._is_stored(item.level) or item.window.cells(chunks).size > _FEW_CHUNKS:
            return parts
        return sorted({piece for part in parts for piece in part.tiles(chunks)})

    def _cost(self, item: CloseUp, parts: list[Box]) -> tuple[set[tuple[int, ...]], int]:
        """The chunks that `parts` add to those read, and their decoded bytes."""
        index = min(item.level, len(self.layout) - 1)
        stored = self.layout.levels[index]
        spans = [map_box(part, self.all_levels[item.level], stored).cells(stored.chunks) for part in parts]
        # Large chunks are shared between close-ups, and cached. Where there are many they are small, or too many.
        fresh = {(index, *at) for span in spans if span.size <= _FEW_CHUNKS for at in span.points()} - self._read
        count = len(fresh) + sum(span.size for span in spans if span.size > _FEW_CHUNKS)
        return fresh, count * chunk_bytes(self.layout, stored, len(self.channels))

    def _step(self, index: int) -> Sequence[float] | None:
        step: Sequence[float] | None = self.stage.get("step")
        return step if index == self.stage["level"] else None

    def _is_stored(self, index: int) -> bool:
        return index < len(self.layout) and self._step(index) is None

    def _examined(self, item: CloseUp) -> list[Box]:
        """The parts of the window that lie in chunks which the last stage has read."""
        level, halo = self.all_levels[item.level], self.stage["halo"]
        blocks = Grid(level.shape, tuple(self.stage["block"]))
        near = item.window.grow(halo).intersect(Box.of(level.shape)).cells(blocks.cell)
        ran = ~np.isin(self._reasons.read(0, near)[0], (Reason.SKIPPED, Reason.ACCEPTED))
        if ran.all():
            return [item.window]
        unit = level.chunks if self._is_stored(item.level) else (1,) * len(halo)
        read = (Box.between(at, at + 1).scale(blocks.cell).grow(halo) for at in np.argwhere(ran) + near.lo)
        return [part for part in {box.cells(unit).scale(unit).intersect(item.window) for box in read} if part.size]

    def _voxels(self, image: Image, item: CloseUp) -> tuple[Array, Array]:
        """The window's voxels, and which of them were read."""
        voxels = np.zeros((len(self.channels), *item.window.shape), image.dtype)
        seen = np.zeros((1, *item.window.shape), bool)
        source = image.source(item.level, step=self._step(item.level))
        for part in item.parts:
            voxels[:, *part.within(item.window)] = source.read(part, self.channels)
            seen[:, *part.within(item.window)] = True
        return self._flat(voxels), self._flat(seen)[0]

    def _flat(self, voxels: Array) -> Array:
        return voxels.reshape(len(voxels), *voxels.shape[-self.shown :])

    @cached_property
    def _reasons(self) -> Image:
        return self._open(f"{self.mask_name}/0")

    def _label_level(self, number: int) -> Image:
        if number not in self._labels:
            self._labels[number] = self._open(f"{names.LABELS}/{number}")
        return self._labels[number]

    def _open(self, name: str) -> Image:
        folder = self.scene.folder
        return open_image(f"{folder.url}/{name}", axes=self.layout.axes, storage_options=folder.options)
