"""An existing mask as a detector."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cascade_dask import checks
from cascade_dask.detectors.base import Context, Detector, Patch, Scorer, View, file_digest
from cascade_dask.errors import InputError, redact
from cascade_dask.geometry import Box, Level, factor_between, map_bounds, reduce_spans
from cascade_dask.image import Array, Image, array_digest

_READ_VOXELS = 2**26


@dataclass(frozen=True, eq=False)
class Mask(Detector):
    """Scores 1 where a mask is not zero, or where it equals `label`, and 0 elsewhere.

    `path` is an image or array that covers the whole field of the scanned image, at any resolution. A voxel
    scores 1 if any part of it is masked. A mask with fewer axes repeats along the leading ones. `path` may also be
    a GeoJSON file of outlines, and `label` then a class or a name.

    As a gate it also limits the result to the objects that touch it, unless `restrict` is false.
    """

    kind = "mask"
    reads_voxels = False
    path: Any
    label: int | str | None = None
    restrict: bool = True

    def __post_init__(self) -> None:
        checks.flag("restrict", self.restrict)
        if type(self.label) not in (int, type(None)) and not self._is_outlines:
            raise InputError(f"label is {self.label!r}, but must be a whole number")
        if isinstance(self.path, str | os.PathLike) and "://" not in str(self.path):
            path = Path(self.path).expanduser().resolve()
            if not path.exists():
                raise InputError(f"the mask {path} does not exist")
            object.__setattr__(self, "path", str(path))

    @property
    def _is_outlines(self) -> bool:
        return isinstance(self.path, str | os.PathLike) and Path(self.path).suffix.lower() in (".geojson", ".json")

    def load(self, view: View, device: str) -> Scorer:
        if self._is_outlines:
            from cascade_dask.detectors.outlines import Outlined

            return Outlined.read(self.path, self.label, view)
        mask = self.path if isinstance(self.path, Image) else view.open_mask(self.path)
        extent = view.image.levels[0].shape
        if mask.axes != view.image.axes[-len(mask.axes) :]:
            raise InputError(
                f"the mask has axes {', '.join(mask.axes)}, but needs the image's last ones, "
                f"of {', '.join(view.image.axes)}"
            )
        lead = len(extent) - len(mask.axes)
        shape = (1,) * lead + mask.levels[0].shape
        factors = tuple(a / b if a % b == 0 else factor_between(a, b) for a, b in zip(extent, shape, strict=True))
        if len(mask.axes) > 1 and min(shape[-2:]) > 16 and not 0.9 < factors[-1] / factors[-2] < 1.11:
            turned = extent[-1] / shape[-2] / (extent[-2] / shape[-1])
            if 0.95 < turned < 1.05:
                raise InputError(
                    f"the mask's shape {shape[-2:]} fits the image's {extent[-2:]} only with x and y swapped"
                )
            if not all(factor.is_integer() for factor in factors[-2:]):
                view.notes.append(
                    f"the mask's shape {shape[-2:]} is stretched unevenly over the image's {extent[-2:]}. "
                    "A mask must cover the whole field, and cannot be a crop."
                )
        own, scanned = (item.levels[0].voxel_size for item in (mask, view.image))
        if own and scanned and own[-1] != scanned[-1] and not 0.8 < own[-1] / scanned[-1] / factors[-1] < 1.25:
            view.notes.append(
                f"the mask is {own[-1] * shape[-1]:.4g} um wide, and the image {scanned[-1] * extent[-1]:.4g} um. "
                "It is stretched over the whole field, and cannot be a crop."
            )
        level = Level(shape, factors, (0.0,) * len(shape), None, shape)
        return _Lookup(Context.known([0] * len(view.axes)), mask, level, view.level, self.label)

    def settings(self) -> dict[str, Any]:
        return {
            **super().settings(),
            "path": redact(self.path) if isinstance(self.path, str) else "<in memory>",
        }

    def fingerprint(self) -> str:
        if isinstance(self.path, str):
            return file_digest(self.path) if os.path.isfile(self.path) else ""
        if isinstance(self.path, Image):
            return self.path.location + self.path.sources[0].digest()
        return array_digest(self.path)


@dataclass(frozen=True)
class _Lookup(Scorer):
    context: Context
    mask: Image
    mask_level: Level
    level: Level
    label: int | str | None

    def scores(self, patches: Iterable[Patch], threshold: float | None) -> Iterator[Array]:
        return (self._masked(patch.box).reshape(patch.voxels.shape[1:]) for patch in patches)

    def _masked(self, box: Box) -> Array:
        steps: Array = np.minimum(np.arange(max(box.shape))[:, None], np.subtract(box.shape, 1)) + box.lo
        lo, hi = map_bounds(steps, steps + 1, self.level, self.mask_level)
        window = Box.between(lo[0], hi[-1])
        if window.size > _READ_VOXELS and box.size > 1:
            axis = max((a for a, n in enumerate(box.shape) if n > 1), key=lambda a: window.shape[a])
            cuts = box.lo[axis], (box.lo[axis] + box.hi[axis]) // 2, box.hi[axis]
            return np.concatenate([self._masked(box.along(axis, *cuts[i : i + 2])) for i in (0, 1)], axis)
        count = len(self.mask.axes)
        # A picture's alpha channel is opaque everywhere, and says nothing about the mask.
        values = self.mask.read(0, Box(window.lo[-count:], window.hi[-count:]))[: 1 if self.mask.channels == 2 else 3]
        inside = (values != 0 if self.label is None else values == self.label).any(axis=0).reshape(window.shape)
        if inside.all() or not inside.any():
            return np.full(box.shape, inside.flat[0])
        for axis, n in enumerate(box.shape):
            start = window.lo[axis]
            inside = reduce_spans(inside, lo[:n, axis] - start, hi[:n, axis] - start, axis, np.maximum)
        return np.asarray(inside)
