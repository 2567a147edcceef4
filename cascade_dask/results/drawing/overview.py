"""The overview, laid out for any renderer: the image, its examined blocks and the objects, from above and the side.

Lengths are in units of the drawing, about a screen's pixel each, from a panel's top left.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cascade_dask.geometry import Box
from cascade_dask.image import Array, Image
from cascade_dask.results.drawing.backdrop import Backdrop
from cascade_dask.results.drawing.shading import is_colour
from cascade_dask.results.drawing.squares import BlockKind, Squares

GROUND_COLOUR = "#14171c"
OBJECT_COLOUR = "#ff4d4d"
MISSED_COLOUR = "#ffe14d"
# More objects than the first get small rings, and more than the second get dots.
_MOST_LARGE_RINGS = 60
_MOST_RINGS = 400
_WIDTH = 800.0
_HEIGHT = 720.0
_THINNEST = 70.0
_PROFILE_HEIGHT = 160.0
# In the profile of a 1D image, objects are marked at this share of the height.
_PROFILE_MARKS = 0.08
_UNNOTICED_STRETCH = 0.02


class ObjectExtents(NamedTuple):
    """Objects, a row each, on the spatial axes in level-0 voxels. Voxel `i` reaches from `i` to `i + 1`."""

    ids: Array
    centres: Array
    sizes: Array


class Markers(NamedTuple):
    """The markers of objects in a panel."""

    x: Array
    y: Array
    radius: Array
    ids: Array


class ScaleBar(NamedTuple):
    length: float
    text: str


class Layer(NamedTuple):
    """An RGB or RGBA picture, and its x, y, width and height."""

    picture: Array
    rectangle: Array


@dataclass(frozen=True)
class Panel:
    """One view. `blocks` has the rectangles of each kind of block, as rows of x, y, width and height."""

    width: float
    height: float
    title: str
    layers: list[Layer]
    blocks: list[tuple[BlockKind, Array]]
    objects: Markers
    missed: Markers
    bar: ScaleBar | None


@dataclass(frozen=True)
class Overview:
    """The panels, with what the legend and the caption say. `objects` is None where their number is not known."""

    panels: list[Panel]
    kinds: list[BlockKind]
    skipped: int
    objects: int | None
    missed: int
    caption: list[str]
    colour: str

    @property
    def has_rings(self) -> bool:
        return len(self.panels[0].objects.ids) <= _MOST_RINGS


def object_colour(image: Image) -> str:
    return "#00d23c" if is_colour(image) else OBJECT_COLOUR  # Red is lost on H&E.


def scale_bar(voxels: float, voxel_um: float | None) -> ScaleBar:
    """A bar of a round length, at most about `voxels`. Its own length is in voxels too."""
    if not voxel_um:
        length = _rounded_down(max(voxels, 1))
        return ScaleBar(length, f"{length:,.0f} px")
    microns = _rounded_down(voxels * voxel_um)
    if microns >= 1e3:
        text = f"{microns / 1e3:g} mm"
    elif microns >= 1:
        text = f"{microns:g} µm"
    else:
        text = f"{microns * 1e3:g} nm"
    return ScaleBar(microns / voxel_um, text)


def _rounded_down(length: float) -> float:
    """The largest of 1, 2 or 5 times a power of ten that `length` reaches."""
    power = 10.0 ** math.floor(math.log10(length))
    return power * max(step for step in (1, 2, 5) if step * power <= length * 1.001)


@dataclass(frozen=True)
class PanelLayout:
    """Places everything in the panels. `view` is what is shown, on the spatial axes in level-0 voxels.

    In every panel x runs across. A panel is known by the spatial axis that runs down it, which a 1D image lacks.
    """

    image: Image
    view: Box
    squares: Squares
    objects: ObjectExtents
    missed: ObjectExtents

    def panels(self, backdrop: Backdrop | None, labels: Backdrop | None) -> tuple[list[Panel], list[str]]:
        """The panels over `backdrop`, with the objects of `labels` outlined, and sentences for the caption."""
        layers: dict[int | None, list[Layer]] = {down: [] for down in self._downward_axes}
        sentences = []
        if backdrop:
            pictures, key = backdrop.pictures(len(layers))
            for down, picture in zip(layers, pictures, strict=True):
                layers[down].append(self._layer(picture, backdrop, down))
            sentences.append(f"{backdrop.caption}; {key}.")
        if labels:
            rgba = np.array([*bytes.fromhex(object_colour(self.image).removeprefix("#")), 255], np.uint8)
            for down, rim in zip(layers, labels.outlines(len(layers)), strict=True):
                layers[down].append(self._layer(np.where(rim[..., None], rgba, np.uint8(0)), labels, down))
            sentences.append("Objects are also outlined.")
        if stretched := self._stretched_axes():
            sentences.append(f"Not to scale along {' and '.join(stretched)}.")
        return [self._panel(down, own_layers) for down, own_layers in layers.items()], sentences

    @property
    def _ndim(self) -> int:
        return len(self.image.spatial_axes)

    @property
    def _downward_axes(self) -> list[int | None]:
        """That of the view from above, and then that of a volume's view from the side."""
        if self._ndim == 1:
            return [None]
        has_depth = self._ndim == 3 and self.view.shape[0] > 1
        return [self._ndim - 2, 0] if has_depth else [self._ndim - 2]

    @cached_property
    def _true_lengths(self) -> Array:
        """The view's sides if it is drawn to scale, as large as fits."""
        voxel_size = self.image.levels[0].voxel_size
        lengths = np.multiply(self.view.shape, voxel_size[-self._ndim :] if voxel_size else 1)
        zoom = _WIDTH / lengths[-1]
        if self._ndim > 1:
            zoom = min(zoom, _HEIGHT / lengths[-2])
        return np.asarray(lengths * zoom)

    @cached_property
    def _lengths(self) -> Array:
        """The view's sides as drawn: none too thin to see, and the side view no higher than half the page."""
        lengths = np.maximum(self._true_lengths, _THINNEST)
        if self._ndim == 3:
            lengths[0] = min(lengths[0], _HEIGHT / 2)
        return lengths

    @cached_property
    def _scale(self) -> Array:
        return np.asarray(self._lengths / self.view.shape)

    def _stretched_axes(self) -> list[str]:
        shown = sorted({self._ndim - 1, *(axis for axis in self._downward_axes if axis is not None)})
        stretch = np.abs(self._lengths / self._true_lengths - 1)
        return [self.image.spatial_axes[axis] for axis in shown if stretch[axis] > _UNNOTICED_STRETCH]

    def _shown_axes(self, down: int | None) -> list[int]:
        across = self._ndim - 1
        return [across] if down is None else [across, down]

    def _panel(self, down: int | None, layers: list[Layer]) -> Panel:
        is_first = down == self._downward_axes[0]
        # In a crowd the rings are small, and more so from the side, where they lie closer.
        largest_radius = 12
        if len(self.objects.ids) > _MOST_LARGE_RINGS:
            largest_radius = 5 if is_first else 2
        return Panel(
            width=float(self._lengths[-1]),
            height=_PROFILE_HEIGHT if down is None else float(self._lengths[down]),
            title=self._title(down),
            layers=layers,
            blocks=[(kind, self._block_rectangles(kind, down)) for kind in self.squares.kinds],
            objects=self._markers(self.objects, down, largest_radius),
            missed=self._markers(self.missed, down, largest_radius),
            bar=self._scale_bar() if is_first else None,
        )

    def _title(self, down: int | None) -> str:
        origin = self.image.origin[-self._ndim :]
        spans = []
        for axis, arrow in zip(self._shown_axes(down), "→↓", strict=False):
            lo, hi = (corner[axis] + origin[axis] for corner in self.view)
            spans.append(f"{self.image.spatial_axes[axis]} = {lo:,} to {hi:,} {arrow}")
        return ", ".join(spans)

    def _scale_bar(self) -> ScaleBar:
        voxel_size = self.image.levels[0].voxel_size
        bars_across = 5 if self._lengths[-1] > 300 else 2
        bar = scale_bar(self.view.shape[-1] / bars_across, voxel_size[-1] if voxel_size else None)
        return ScaleBar(bar.length * self._scale[-1], bar.text)

    def _in_panel(self, points: Array, down: int | None, profile_share: float) -> Array:
        """Rows of x and y. In a profile, y is `profile_share` of the height."""
        scaled = (np.atleast_2d(points) - self.view.lo) * self._scale
        y = np.full(len(scaled), profile_share * _PROFILE_HEIGHT) if down is None else scaled[:, down]
        return np.column_stack([scaled[:, -1], y])

    def _rectangles(self, lo: Array, hi: Array, down: int | None) -> Array:
        top_left = self._in_panel(lo, down, 0)
        return np.hstack([top_left, self._in_panel(hi, down, 1) - top_left])

    def _layer(self, picture: Array, source: Backdrop, down: int | None) -> Layer:
        return Layer(picture, self._rectangles(source.lo, source.hi, down)[0])

    def _block_rectangles(self, kind: BlockKind, down: int | None) -> Array:
        hidden = tuple(axis for axis in range(self._ndim) if axis not in self._shown_axes(down))
        indices = np.nonzero(self.squares.ranks.max(hidden, keepdims=True) == kind.rank)
        along_axes = list(zip(self.squares.edges, indices, strict=True))
        lo = np.column_stack([edges[index] for edges, index in along_axes])
        hi = np.column_stack([edges[index + 1] for edges, index in along_axes])
        return self._rectangles(lo, hi, down)

    def _markers(self, extents: ObjectExtents, down: int | None, largest_radius: float) -> Markers:
        """Rings that leave a little room around their objects."""
        x, y = self._in_panel(extents.centres, down, _PROFILE_MARKS).T
        diameters = (extents.sizes * self._scale)[:, self._shown_axes(down)].max(axis=1)
        return Markers(x, y, np.clip(diameters / 2 + 4, 6, largest_radius), extents.ids)
