"""A mask that is drawn as outlines: GeoJSON in level-0 pixels, as QuPath exports it."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from shapely.geometry import shape

from cascade_dask import checks
from cascade_dask.detectors.base import Context, Patch, Scorer, View
from cascade_dask.errors import InputError, blame
from cascade_dask.geometry import Box, Level
from cascade_dask.image import Array

_NOT_DRAWN = ("detection", "cell", "tile")


@dataclass(frozen=True)
class Outlined(Scorer):
    """Scores 1, on each plane, where the centre of any level-0 pixel of a voxel is inside `area`.

    `near` is wider, and holds the centres of all such voxels.
    """

    context: Context
    area: Any
    near: Any
    level: Level

    @classmethod
    def read(cls, path: str, label: int | str | None, view: View) -> "Outlined":
        if len(view.axes) < 2:
            raise InputError(f"{path} holds outlines, but the image has one axis")
        height, width = view.image.levels[0].shape[-2:]
        with blame(f"{path} cannot be read as GeoJSON"):
            polygons = [shape(item) for item in _chosen(path, label)]
            if not np.isfinite(shapely.get_coordinates(polygons)).all():
                raise ValueError("a coordinate is not a finite number")
            area = shapely.union_all(shapely.make_valid(polygons)).buffer(0)  # That drops lines and points.
        if not area.intersects(shapely.box(0, 0, width, height)):
            raise InputError(f"the outlines in {path} lie outside the image, y=0:{height},x=0:{width}. Give pixels.")
        reach = float(np.hypot(*np.subtract(view.level.factors[-2:], 1))) / 2
        near = area.buffer(1.1 * reach) if reach else area
        shapely.prepare([area, near])
        return cls(Context.known([0] * len(view.axes)), area, near, view.level)

    def scores(self, patches: Iterable[Patch], threshold: float | None) -> Iterator[Array]:
        return (np.broadcast_to(self._plane(patch.box), patch.voxels.shape[1:]) for patch in patches)

    def _plane(self, box: Box) -> Array:
        factors, offset = self.level.factors, self.level.offset
        y, x = ((np.arange(box.lo[a], box.hi[a]) + 0.5) * factors[a] + offset[a] for a in (-2, -1))
        frame = shapely.box(x[0] - 0.5, y[0] - 0.5, x[-1] + 0.5, y[-1] + 0.5)
        if (is_inside := self.area.contains(frame)) or not self.near.intersects(frame):
            return np.array(is_inside)
        inside = np.asarray(shapely.contains_xy(self.area, x, y[:, None]))
        if self.near is not self.area:
            rows, columns = np.nonzero(shapely.contains_xy(self.near, x, y[:, None]) & ~inside)
            y, x, (down, across) = y[rows], x[columns], np.subtract(factors[-2:], 1) / 2
            inside[rows, columns] = shapely.intersects(
                self.area, shapely.box(x - across, y - down, x + across, y + down)
            )
        return inside


def _chosen(path: str, label: int | str | None) -> list[dict[str, Any]]:
    """The polygons of the features that have the class or the name `label`, or of all that are not detections."""
    content = json.loads(Path(path).read_bytes())
    polygons, known = [], dict[str, None]()
    for feature in content if isinstance(content, list) else content.get("features", [content]):
        geometry, about = feature.get("geometry") or feature, feature.get("properties") or {}
        if not geometry["type"].endswith(("Polygon", "Collection")) or about.get("objectType") in _NOT_DRAWN:
            continue
        if any(geometry.get("plane", {}).get(axis) for axis in "zt"):
            raise InputError(f"{path} has outlines on single planes, which are not read. Export them as a mask image.")
        kind = about.get("classification") or {}
        names = [kind] if isinstance(kind, str) else [kind.get("name"), *kind.get("names", ())]
        names = [checks.folded(name) for name in (*names, about.get("name")) if name]
        known |= dict.fromkeys(names)
        polygons += [geometry] * (label is None or checks.folded(label) in names)
    if not polygons:
        which = "" if label is None else f" with the class or name {label!r}. {checks.nearest(str(label), known)}"
        raise InputError(f"{path} holds no annotation that is a polygon{which}")
    return polygons
