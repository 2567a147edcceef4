"""The overview, laid out for any renderer: the image, its examined blocks and the objects, from above and the side."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cascade_dask.geometry import Box
from cascade_dask.image import Array, Image
from cascade_dask.results.drawing.backdrop import Backdrop
from cascade_dask.results.drawing.shading import is_colour

GROUND, OBJECT, MISSED = "#14171c", "#ff4d4d", "#ffe14d"
RINGS = 400
"""More objects than this are drawn as dots."""
_CROWD = 60
_WIDTH, _HEIGHT, _THINNEST = 800.0, 720.0, 70.0


class Kind(NamedTuple):
    """An entry of the legend."""

    name: str
    colour: str
    blocks: int


class Cells(NamedTuple):
    """A grid over the spatial axes, with `edges` in level-0 voxels. `ranks` is 0, or 1 plus an index into `kinds`."""

    ranks: Array
    edges: list[Array]
    kinds: list[Kind]


class Marks(NamedTuple):
    """Objects, a row each, on the spatial axes in level-0 voxels. Voxel `i` reaches from `i` to `i + 1`."""

    ids: Array
    centres: Array
    sizes: Array


@dataclass(frozen=True)
class Panel:
    """One view. Lengths are in units of the drawing, from its top left; rectangles are rows of x, y, width, height.

    `layers` are pictures and their rectangles.
    `objects` and `missed` have rows of x, y, radius and id. `bar` is the scale bar's length and its text.
    """

    width: float
    height: float
    title: str
    layers: list[tuple[Array, Array]]
    blocks: list[tuple[Kind, Array]]
    objects: Array
    missed: Array
    bar: tuple[float, str] | None


@dataclass(frozen=True)
class Overview:
    """`caption` is a list of sentences, and `colour` that of the objects."""

    panels: list[Panel]
    kinds: list[Kind]
    skipped: int
    objects: int | None
    missed: int
    caption: list[str]
    colour: str

    @property
    def has_rings(self) -> bool:
        return len(self.panels[0].objects) <= RINGS


def object_colour(image: Image) -> str:
    return "#00d23c" if is_colour(image) else OBJECT  # Red is lost on H&E.


def scale_bar(voxels: float, voxel_um: float | None) -> tuple[float, str]:
    """A round length of at most about `voxels`, in voxels and in words."""
    length = voxels * voxel_um if voxel_um else max(voxels, 1)
    power = 10.0 ** math.floor(math.log10(length))
    length = power * max(step for step in (1, 2, 5) if step * power <= length * 1.001)
    if not voxel_um:
        return length, f"{length:,.0f} px"
    size, unit = (1e3, "mm") if length >= 1e3 else (1, "µm") if length >= 1 else (1e-3, "nm")
    return length / voxel_um, f"{length / size:g} {unit}"


def lay_out(
    image: Image, view: Box, backdrop: Backdrop | None, labels: Backdrop | None, cells: Cells, marks: Sequence[Marks]
) -> tuple[list[Panel], list[str]]:
    """The panels, and sentences on them. `view` is on the spatial axes. `marks` are the objects and the missed ones."""
    names, ndim = image.spatial_axes, len(image.spatial_axes)
    voxel, origin = image.levels[0].voxel_size, image.origin[-ndim:]
    lengths = np.multiply(view.shape, voxel[-ndim:] if voxel else 1)
    zoom = min(_WIDTH / lengths[-1], _HEIGHT / lengths[-2] if ndim > 1 else math.inf)
    true = lengths * zoom
    drawn = np.maximum(true, _THINNEST)
    drawn[:-2] = np.minimum(drawn[:-2], _HEIGHT / 2)
    upright: list[int | None] = [None] if ndim == 1 else [ndim - 2, *[0] * (ndim == 3 and view.shape[0] > 1)]
    pictures, key = backdrop.pictures(len(upright)) if backdrop else ([np.empty(0)] * len(upright), "")
    layers = [[(picture, backdrop)] if backdrop else [] for picture in pictures]
    colour = bytes.fromhex(object_colour(image)[1:])
    if labels:
        for stack, rim in zip(layers, labels.outlines(len(upright)), strict=True):
            stack.append((rim[..., None] * np.array([*colour, 255], np.uint8), labels))
    sentences = [f"{backdrop.about}; {key}."] if backdrop else []
    sentences += ["Objects are also outlined."] * bool(labels)
    if stretched := [names[a] for a in {ndim - 1, *upright} if a is not None and abs(drawn[a] / true[a] - 1) > 0.02]:
        sentences.append(f"Not to scale along {' and '.join(stretched)}.")
    scale = drawn / view.shape

    def panel(axis: int | None, stack: list[tuple[Array, Backdrop]]) -> Panel:
        height = 160.0 if axis is None else float(drawn[axis])

        def flat(points: Array, level: float) -> Array:
            """Rows of x and y. Without an upright axis, y is `level` of the height."""
            at = (np.atleast_2d(points) - view.lo) * scale
            return np.column_stack([at[:, -1], np.full(len(at), level * height) if axis is None else at[:, axis]])

        def rectangles(lo: Array, hi: Array) -> Array:
            return np.hstack([flat(lo, 0), flat(hi, 1) - flat(lo, 0)])

        hidden = tuple(a for a in range(ndim - 1) if a != axis)
        ranks, blocks = cells.ranks.max(hidden, keepdims=True), []
        for rank, kind in enumerate(cells.kinds, 1):
            where = np.nonzero(ranks == rank)
            lo, hi = (np.column_stack([e[i + n] for e, i in zip(cells.edges, where, strict=True)]) for n in (0, 1))
            blocks.append((kind, rectangles(lo, hi)))
        shown = [ndim - 1] if axis is None else [ndim - 1, axis]
        # In a crowd the marks are small, and more so from the side, where they lie closer.
        largest = 12 if len(marks[0].ids) <= _CROWD else 5 if axis == upright[0] else 2
        radii = (np.clip((m.sizes * scale)[:, shown].max(1) / 2 + 4, 6, largest) for m in marks)
        objects, missed = (
            np.column_stack([flat(m.centres, 0.08), r, m.ids]) for m, r in zip(marks, radii, strict=True)
        )
        spans = (f"{names[a]} = {view.lo[a] + origin[a]:,} to {view.hi[a] + origin[a]:,}" for a in shown)
        bar, text = scale_bar(view.shape[-1] / (5 if drawn[-1] > 300 else 2), voxel[-1] if voxel else None)
        return Panel(
            width=float(drawn[-1]),
            height=height,
            title=", ".join(f"{span} {arrow}" for span, arrow in zip(spans, "→↓", strict=False)),
            layers=[(picture, rectangles(source.lo, source.hi)[0]) for picture, source in stack],
            blocks=blocks,
            objects=objects,
            missed=missed,
            bar=(bar * scale[-1], text) if axis == upright[0] else None,
        )

    return [panel(*pair) for pair in zip(upright, layers, strict=True)], sentences
