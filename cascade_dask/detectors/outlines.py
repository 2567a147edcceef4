"""A mask that is drawn as outlines: GeoJSON in level-0 pixels, as QuPath and our own export write it."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from shapely.geometry import shape

from cascade_dask import validation
from cascade_dask.detectors.base import InputSpec, Patch, Scorer, View
from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.geometry import Box, Level, Shape, map_box
from cascade_dask.image import Array, Image

_DETECTED = ("detection", "cell", "tile")
# QuPath ignores each class whose name ends in an asterisk. This one frames a part of the slide, and excludes nothing.
_FRAME_CLASS = "region*"


class _Outline(NamedTuple):
    """A feature of the file. `names` are its classes and its own name, folded."""

    geometry: dict[str, Any]
    names: list[str]
    is_detected: bool
    is_ignored: bool

    def place(self, axis: str) -> int:
        return int(self.geometry.get("plane", {}).get(axis, 0))


class _Area(NamedTuple):
    """The union of some outlines. `near` is wider, and holds the centre of each voxel with a pixel `inside`."""

    inside: Any
    near: Any


@dataclass(frozen=True)
class OutlineScorer(Scorer):
    """A scorer that gives 1 where the centre of any level-0 pixel of a voxel is inside an outline.

    The keys of `areas` are places along `plane_axes`, in level 0. An area holds all along the other leading axes.
    """

    input_spec: InputSpec
    areas: dict[Shape, _Area]
    plane_axes: Shape
    base: Level
    level: Level

    @classmethod
    def read(cls, path: str, label: int | str | None, view: View) -> "OutlineScorer":
        """The scorer of the outlines in a file that have the class or name `label`."""
        if len(view.axes) < 2:
            raise InputError(f"{path} holds outlines, but the image has one axis")
        image = view.image
        base = image.levels[0]
        with wrap_errors(f"{path} cannot be read as GeoJSON"):
            outlines = _outlines(path)
            chosen = _chosen(outlines, label, path)
            excluded = _excluded(outlines, label)
            if any(item.place(axis) for item in chosen + excluded if not item.is_detected for axis in "tz"):
                raise InputError(
                    f"{path} has annotations on single planes, which are not read. Export them as a mask image."
                )
            plane_axes: Shape = ()
            if chosen[0].is_detected:
                detections = [outline for outline in outlines if outline.is_detected]
                plane_axes = _plane_axes(_at_time(detections, outlines, image), image, path)
            planes = defaultdict(list)
            for outline in _at_time(chosen, outlines, image):
                planes[tuple(outline.place(image.axes[axis]) for axis in plane_axes)].append(outline)
            unions = {plane: _union(members) for plane, members in planes.items()}
            if excluded:
                hole = _union(excluded)
                unions = {plane: area.difference(hole) for plane, area in unions.items()}
        height, width = base.shape[-2:]
        if not shapely.intersects(list(unions.values()), shapely.box(0, 0, width, height)).any():
            raise InputError(
                f"the outlines in {path} lie outside the image, y=0:{height},x=0:{width}, or under ignored ones. "
                "Give pixels."
            )
        # From a voxel's centre to that of its farthest pixel. A buffer's round corners are polygons, so 10% is added.
        reach = float(np.hypot(*np.subtract(view.level.factors[-2:], 1))) / 2
        areas = {plane: _Area(area, area.buffer(1.1 * reach) if reach else area) for plane, area in unions.items()}
        shapely.prepare(list(itertools.chain(*areas.values())))
        return cls(InputSpec.known([0] * len(view.axes)), areas, plane_axes, base, view.level)

    def scores(self, patches: Iterable[Patch], threshold: float | None) -> Iterator[Array]:
        for patch in patches:
            if self.plane_axes:
                yield self._planes(patch.box).reshape(patch.voxels.shape[1:])
            else:
                yield np.broadcast_to(self._plane(self.areas[()], patch.box), patch.voxels.shape[1:])

    def _planes(self, box: Box) -> Array:
        inside = np.zeros(box.shape, bool)
        for part in box.tiles((*[1] * (len(box.shape) - 2), *self.level.shape[-2:])):
            fine = map_box(part, self.level, self.base)
            for plane in itertools.product(*(range(fine.lo[axis], fine.hi[axis]) for axis in self.plane_axes)):
                if plane in self.areas:
                    inside[part.within(box)] |= self._plane(self.areas[plane], box)
        return inside

    def _plane(self, area: _Area, box: Box) -> Array:
        """Which voxels of one plane of `box` are in `area`; a single value if that is all or none of them."""
        factors = self.level.factors
        offset = self.level.offset
        y, x = ((np.arange(box.lo[a], box.hi[a]) + 0.5) * factors[a] + offset[a] for a in (-2, -1))
        frame = shapely.box(x[0] - 0.5, y[0] - 0.5, x[-1] + 0.5, y[-1] + 0.5)
        if area.inside.contains(frame):
            return np.array(True)
        if not area.near.intersects(frame):
            return np.array(False)
        inside = np.asarray(shapely.contains_xy(area.inside, x, y[:, None]))
        if area.near is not area.inside:
            rows, columns = np.nonzero(shapely.contains_xy(area.near, x, y[:, None]) & ~inside)
            y, x = y[rows], x[columns]
            down, across = np.subtract(factors[-2:], 1) / 2
            inside[rows, columns] = shapely.intersects(
                area.inside, shapely.box(x - across, y - down, x + across, y + down)
            )
        return inside


def _outlines(path: str) -> list[_Outline]:
    """The features that enclose something."""
    content = json.loads(Path(path).read_bytes())
    outlines = []
    for feature in content if isinstance(content, list) else content.get("features", [content]):
        geometry = feature.get("geometry") or feature
        about = feature.get("properties") or {}
        if "type" not in geometry:
            raise InputError(f"{path} is JSON, but not GeoJSON. A mask is an image, a run's folder or GeoJSON.")
        if geometry["type"].endswith(("Polygon", "Collection")):
            kind = about.get("classification") or {}
            given = [kind] if isinstance(kind, str) else [kind.get("name"), *kind.get("names", ())]
            classes = [validation.folded(name) for name in given if name]
            names = [*classes, validation.folded(about["name"])] if about.get("name") else classes
            is_detected = about.get("objectType", about.get("object_type")) in _DETECTED
            outlines.append(_Outline(geometry, names, is_detected, any(name.endswith("*") for name in classes)))
    return outlines


def _chosen(outlines: list[_Outline], label: int | str | None, path: str) -> list[_Outline]:
    """The outlines called `label`, or all that are not ignored. Detections count only without annotations."""
    if label is None:
        has_annotations = any(not outline.is_detected for outline in outlines)
        chosen = [item for item in outlines if not item.is_ignored and item.is_detected != has_annotations]
    else:
        named = [outline for outline in outlines if validation.folded(label) in outline.names]
        annotations = [outline for outline in named if not outline.is_detected]
        chosen = annotations if annotations else named
    if chosen:
        return chosen
    known = dict.fromkeys(name for item in sorted(outlines, key=lambda item: item.is_detected) for name in item.names)
    if label is not None:
        hint = validation.nearest(str(label), itertools.islice(known, 100))
        raise InputError(f"{path} holds no polygon with the class or name {label!r}. {hint}")
    if ignored := [name for name in known if name.endswith("*")]:
        raise InputError(
            f"{path} holds only ignored annotations: {', '.join(ignored)}. To count in one, give it as label."
        )
    raise InputError(f"{path} holds no polygon, so it marks nothing")


def _excluded(outlines: list[_Outline], label: int | str | None) -> list[_Outline]:
    """The annotations whose area is left out, also where it lies within a chosen one."""
    spared = {_FRAME_CLASS} if label is None else {_FRAME_CLASS, validation.folded(label)}
    return [item for item in outlines if item.is_ignored and not item.is_detected and spared.isdisjoint(item.names)]


def _at_time(some: list[_Outline], outlines: list[_Outline], image: Image) -> list[_Outline]:
    """Those of `some` that lie at the image's time, if the file's `outlines` are of a whole series; else all."""
    time = image.options.get("time")
    if time is None or len({outline.place("t") for outline in outlines if outline.is_detected}) < 2:
        return some
    return [outline for outline in some if not outline.is_detected or outline.place("t") == time]


def _plane_axes(detections: list[_Outline], image: Image, path: str) -> Shape:
    """The axes along which each detection has its own place. An annotation holds for every plane."""
    axes = []
    lengths = dict(zip(image.axes, image.levels[0].shape, strict=True))
    for name in "tz":
        places = {outline.place(name) for outline in detections}
        if lengths.get(name, 1) == 1:
            if len(places) > 1:
                raise InputError(f"the detections in {path} differ in {name}, but the image has no such planes")
        elif places == {0}:
            raise InputError(
                f"the detections in {path} all lie at {name}=0, so they may be meant for that plane or for all. "
                "Give them as an image, or give the folder of the run that found them."
            )
        elif max(places) >= lengths[name]:
            raise InputError(
                f"{path} has detections at {name}={max(places)}, but the image has {name}=0:{lengths[name]}"
            )
        else:
            axes.append(image.axes.index(name))
    return tuple(axes)


def _union(outlines: list[_Outline]) -> Any:
    polygons = [shape(outline.geometry) for outline in outlines]
    if not np.isfinite(shapely.get_coordinates(polygons)).all():
        raise ValueError("a coordinate is not a finite number")
    return shapely.union_all(shapely.make_valid(polygons)).buffer(0)  # That drops lines and points.
