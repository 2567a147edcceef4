"""Close-ups of single objects: a plane through each, with its outline."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cascade_dask.geometry import Box, Grid, Level, map_box
from cascade_dask.image import Array, Image
from cascade_dask.results.drawing.backdrop import chunk_bytes
from cascade_dask.results.drawing.overview import ScaleBar, scale_bar
from cascade_dask.results.drawing.scene import Scene
from cascade_dask.results.drawing.shading import Shading, shown_channels
from cascade_dask.results.masks import Reason
from cascade_dask.results.table_reading import Rows
from cascade_dask.results.table_sample import EXTREMES, positions
from cascade_dask.storage import names
from cascade_dask.storage.threads import map_in_threads

# A close-up's side, in pixels and as a multiple of its object's.
_LEAST_SIDE = 24
_MOST_SIDE = 160
_LEAST_SURROUND = 1.1
_SURROUND = 1.6
_BAR_SHARE = 0.4
# Up to this many chunks under a close-up are accounted for one by one.
_FEW_CHUNKS = 64
# What may be decoded for the objects themselves: about a second's worth from a disk, and a few from a server.
_OBJECT_BYTES = 2**30
_REMOTE_OBJECT_BYTES = 2**28


@dataclass
class CloseUp:
    """One object's picture. `window` is what is shown of `level`, and `bounds` the object's box there.

    `parts` are the boxes of the window that may be read. `picture` has an alpha channel, which is 0 elsewhere.
    `mask` is the object's own pixels, or None if only its box is known. `gain` is how much brighter it is shown than
    the shared contrast would have it.
    """

    row: dict[str, Any]
    is_missed: bool
    level: int
    window: Box
    bounds: Box
    is_cut: bool
    aspect_ratio: float
    bar: ScaleBar
    parts: Sequence[Box] = ()
    picture: Array | None = None
    mask: Array | None = None
    gain: int = 1


class _Pixels(NamedTuple):
    """A window's `values`, channels first, and which of its pixels were read."""

    values: Array
    is_read: Array


class Gallery:
    """The close-ups of a report. They share one budget for reading, and one contrast but for a stated gain.

    `add` chooses the objects, and `read` then gives them their pictures.
    """

    def __init__(self, scene: Scene) -> None:
        assert scene.summary is not None
        self._scene = scene
        self._layout = scene.layout
        self._stage = scene.summary["stages"][-1]
        self._mask_name = names.mask(len(scene.summary["stages"]) - 1)
        self._channels = shown_channels(scene.layout, self._stage["channels"])
        self._shown = slice(-min(len(scene.layout.spatial_axes), 2), None)
        # The last stage's level stands in for the one that it may have been computed from.
        self._levels = scene.layout.all_levels()
        self._levels[self._stage["level"]] = scene.layout.level(self._stage["level"], self._stage.get("step"))
        self._close_ups: dict[tuple[bool, int], CloseUp] = {}
        self._paid_chunks: set[tuple[int, ...]] = set()

    @property
    def close_ups(self) -> list[CloseUp]:
        return list(self._close_ups.values())

    def add(self, rows: Rows, is_missed: bool = False) -> list[CloseUp]:
        """The close-up of each row. An object that was added before keeps the one that it has."""
        added = []
        for index, (centre, lo, hi) in enumerate(zip(*positions(rows, self._layout), strict=True)):
            row = {name: column.item(index) for name, column in rows.items()}
            key = (is_missed, row["id"])
            if key not in self._close_ups:
                self._close_ups[key] = self._frame(row, is_missed, centre, Box.between(lo, hi))
            added.append(self._close_ups[key])
        return added

    def read(self) -> str:
        """Read every close-up's outline and picture. Returns the key to their colours, if any has a picture."""
        if not self._stage["boxes"]:
            self._read_masks()
        image = self._scene.image
        if image is None:
            return ""
        is_remote = "://" in image.location
        self._choose_parts(_REMOTE_OBJECT_BYTES if is_remote else _OBJECT_BYTES)
        close_ups = [close_up for close_up in self.close_ups if close_up.parts]
        if not close_ups:
            return ""
        windows = map_in_threads(lambda close_up: self._read_pixels(image, close_up), close_ups, is_remote)
        shading = Shading.of(image, self._channels, np.hstack([values[:, is_read] for values, is_read in windows]))
        for close_up, (values, is_read) in zip(close_ups, windows, strict=True):
            close_up.gain = shading.gain(values[:, is_read & self._own_pixels(close_up)], values[:, is_read])
            rgb = shading.brightened(close_up.gain).rgb(values)
            alpha = np.where(is_read, np.uint8(255), np.uint8(0))
            close_up.picture = np.dstack([rgb, np.broadcast_to(alpha, rgb.shape[:2])])
        return shading.key

    def _frame(self, row: dict[str, Any], is_missed: bool, centre: Array, box: Box) -> CloseUp:
        """A square around the object, at the finest level that shows it whole."""
        finest = self._stage["level"]
        for index in range(finest, max(len(self._layout), finest + 1)):
            level = self._levels[index]
            bounds = map_box(box, self._layout.levels[0], level)
            longest = max(bounds.shape[self._shown])
            if longest * _LEAST_SURROUND <= _MOST_SIDE:
                break
        side = min(max(round(longest * _SURROUND), _LEAST_SIDE), _MOST_SIDE)
        shape = np.ones(len(centre), np.int64)
        shape[self._shown] = np.minimum(side, level.shape[self._shown])
        middle = (centre + 0.5 - level.offset) / level.factors
        if longest <= side:
            middle[self._shown] = np.mean(bounds, axis=0)[self._shown]
        lo = np.clip(np.floor(middle - shape // 2), 0, level.shape - shape)
        window = Box.between(lo, lo + shape)
        aspect_ratio = self._aspect_ratio(window, level)
        return CloseUp(row, is_missed, index, window, bounds, longest > side, aspect_ratio, _bar(window, level))

    def _aspect_ratio(self, window: Box, level: Level) -> float:
        """The window's width over its height, within what fits the gallery's grid."""
        if len(self._layout.spatial_axes) == 1:
            return 1
        ratio = window.shape[-1] / window.shape[-2]
        if level.voxel_size:
            ratio *= level.voxel_size[-1] / level.voxel_size[-2]
        return min(max(ratio, 0.5), 3)

    def _read_masks(self) -> None:
        """Missed objects get none, since they are not in the labels."""
        labels: dict[int, Image] = {}
        for close_up in self.close_ups:
            if close_up.is_missed:
                continue
            number = close_up.level - self._stage["level"]
            if number not in labels:
                labels[number] = self._scene.open_output(f"{names.LABELS}/{number}")
            close_up.mask = self._as_plane(labels[number].read(0, close_up.window)[0]) == close_up.row["id"]

    def _own_pixels(self, close_up: CloseUp) -> Array:
        """The object's pixels in the window, or failing that its box."""
        if close_up.mask is not None and close_up.mask.any():
            return close_up.mask
        inside = np.zeros(close_up.window.shape, bool)
        inside[close_up.bounds.intersect(close_up.window).within(close_up.window)] = True
        return self._as_plane(inside)

    def _choose_parts(self, object_bytes: int) -> None:
        """Give each close-up the `parts` that the budgets allow: first every object itself, then its surroundings."""
        # The audit's finds come first, and then the groups take turns, so that a small budget leaves out none whole.
        close_ups = self.close_ups
        order = sorted(range(len(close_ups)), key=lambda index: (not close_ups[index].is_missed, index % EXTREMES))
        surroundings = []
        for close_up in (close_ups[index] for index in order):
            readable = self._readable_parts(close_up)
            own = [part for part in readable if part.intersect(close_up.bounds).size]
            object_bytes -= self._take_if_affordable(close_up, own, object_bytes)
            if close_up.parts:
                surroundings.append((close_up, [part for part in readable if part not in own]))
        bytes_left = self._scene.decoded_bytes
        for close_up, parts in surroundings:
            bytes_left -= self._take_if_affordable(close_up, parts, bytes_left)

    def _take_if_affordable(self, close_up: CloseUp, parts: list[Box], bytes_left: int) -> int:
        """Add all of `parts` to those that will be read, or none. Returns the decoded bytes that this adds."""
        index = min(close_up.level, len(self._layout) - 1)
        stored = self._layout.levels[index]
        new_chunks: set[tuple[int, ...]] = set()
        uncounted = 0
        for part in parts:
            chunks = map_box(part, self._levels[close_up.level], stored).cells(stored.chunks)
            # Large chunks are shared between close-ups, and cached. Where there are many they are small, or too many.
            if chunks.size <= _FEW_CHUNKS:
                new_chunks.update((index, *chunk) for chunk in chunks.points())
            else:
                uncounted += chunks.size
        new_chunks -= self._paid_chunks
        cost = (len(new_chunks) + uncounted) * chunk_bytes(self._layout, stored, len(self._channels))
        if cost > bytes_left:
            return 0
        self._paid_chunks |= new_chunks
        close_up.parts = [*close_up.parts, *parts]
        return cost

    def _readable_parts(self, close_up: CloseUp) -> list[Box]:
        """What may be read of the window, cut where large chunks meet."""
        parts = [close_up.window]
        if self._scene.low_io and close_up.level == self._stage["level"]:
            parts = self._examined_parts(close_up)
        chunks = self._levels[close_up.level].chunks
        if not self._is_stored(close_up.level) or close_up.window.cells(chunks).size > _FEW_CHUNKS:
            return parts
        return sorted({piece for part in parts for piece in part.tiles(chunks)})

    def _examined_parts(self, close_up: CloseUp) -> list[Box]:
        """The parts of the window that lie in chunks which the last stage has read."""
        level = self._levels[close_up.level]
        halo = self._stage["halo"]
        blocks = Grid(level.shape, tuple(self._stage["block"]))
        near = close_up.window.grow(halo).intersect(Box.of(level.shape)).cells(blocks.cell)
        was_run = ~np.isin(self._reasons.read(0, near)[0], (Reason.SKIPPED, Reason.ACCEPTED))
        if was_run.all():
            return [close_up.window]
        chunk = level.chunks if self._is_stored(close_up.level) else (1,) * len(halo)
        parts = set()
        for block in np.argwhere(was_run) + near.lo:
            read = Box.between(block, block + 1).scale(blocks.cell).grow(halo)
            parts.add(read.cells(chunk).scale(chunk).intersect(close_up.window))
        return [part for part in parts if part.size]

    @cached_property
    def _reasons(self) -> Image:
        return self._scene.open_output(f"{self._mask_name}/0")

    def _step(self, index: int) -> Sequence[float] | None:
        """How the last stage's level was computed from a stored one, if `index` is that level and it was."""
        return self._stage.get("step") if index == self._stage["level"] else None

    def _is_stored(self, index: int) -> bool:
        return index < len(self._layout) and self._step(index) is None

    def _read_pixels(self, image: Image, close_up: CloseUp) -> _Pixels:
        window = close_up.window
        values = np.zeros((len(self._channels), *window.shape), image.dtype)
        is_read = np.zeros(window.shape, bool)
        source = image.source(close_up.level, step=self._step(close_up.level))
        for part in close_up.parts:
            values[:, *part.within(window)] = source.read(part, self._channels)
            is_read[part.within(window)] = True
        return _Pixels(values.reshape(len(values), *window.shape[self._shown]), self._as_plane(is_read))

    def _as_plane(self, window: Array) -> Array:
        """A window without the axes along which it is one voxel thick."""
        return window.reshape(window.shape[self._shown])


def _bar(window: Box, level: Level) -> ScaleBar:
    """A scale bar, whose length is in the window's pixels. Without a voxel size its text counts level-0 pixels."""
    pixels = window.shape[-1] * _BAR_SHARE
    if level.voxel_size:
        return scale_bar(pixels, level.voxel_size[-1])
    bar = scale_bar(pixels * level.factors[-1], None)
    return ScaleBar(bar.length / level.factors[-1], bar.text)
