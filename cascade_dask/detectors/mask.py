"""An existing mask as a detector."""

import os
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cascade_dask import validation
from cascade_dask.detectors.base import Detector, InputSpec, Patch, Scorer, View
from cascade_dask.detectors.fingerprint.paths import content
from cascade_dask.detectors.mask_field import mask_level
from cascade_dask.errors import InputError, redact
from cascade_dask.geometry import Box, Level, map_bounds, reduce_spans
from cascade_dask.image import Array, Image, marks
from cascade_dask.image.checksums import is_digested, level_digest, values_digest

_READ_VOXELS = 2**26
"""The most voxels of a mask that are read at once."""


@dataclass(frozen=True, eq=False)
class Mask(Detector):
    """An existing mask. It scores 1 where any part of a voxel is masked, and 0 elsewhere.

    Parameters
    ----------
    path : str, path, Image, array or Result
        An image that covers the whole field of the scanned one, at any resolution. With fewer axes, it repeats
        along the leading ones. It may also be a run's output folder, or a GeoJSON file of outlines.
    label : int or str, optional
        The value that is masked; for outlines, their class or name. By default, all but 0.
    restrict : bool, default True
        Whether, as a gate, it also limits the result to the objects that touch it.
    """

    kind = "mask"
    is_mask = True
    reads_voxels = False
    path: Any
    label: int | str | None = None
    restrict: bool = True

    def __post_init__(self) -> None:
        validation.flag("restrict", self.restrict)
        if isinstance(self.label, np.integer):
            object.__setattr__(self, "label", int(self.label))
        if type(self.label) not in (int, type(None)) and not self._is_outlines:
            raise InputError(f"label is {self.label!r}, but must be a whole number")
        if isinstance(self.path, marks.RunResult):
            object.__setattr__(self, "path", self.path.path)
        if isinstance(self.path, str | os.PathLike) and "://" not in str(self.path):
            path = validation.path("the mask", self.path).resolve()
            if not path.exists():
                raise InputError(f"the mask {path} does not exist")
            object.__setattr__(self, "path", str(path))

    @property
    def _is_outlines(self) -> bool:
        return isinstance(self.path, str | os.PathLike) and Path(self.path).suffix.lower() in (".geojson", ".json")

    @property
    def restricts(self) -> bool:
        return self.restrict

    def data_files(self) -> list[str]:
        return list(self.path.paths) if isinstance(self.path, Image) else super().data_files()

    def view_key(self, view: View) -> Hashable:
        # Outlines of a whole series are picked by the time at which the image was opened.
        return view.image.axes, view.image.levels[0].shape, view.level, view.image.options.get("time")

    def load(self, view: View, device: str) -> Scorer:
        if self._is_outlines:
            from cascade_dask.detectors.outlines import OutlineScorer

            return OutlineScorer.read(self.path, self.label, view)
        picture = self._open(view)
        level = mask_level(picture, view.image)
        found = marks.MarkedImage.of(picture)
        if isinstance(self.label, int):
            found.require_value("label", self.label)
        else:
            found.require_background()
            found.require_some()
        return _Lookup(InputSpec.known([0] * len(view.axes)), found.image, level, view.level, self.label)

    def large_mask(self, view: View) -> tuple[Image, Level] | None:
        is_file = isinstance(self.path, str) and "://" not in self.path
        if is_file or isinstance(self.path, np.ndarray) or self._is_outlines:
            return None
        picture = self._open(view)
        if is_digested(picture.levels[0].shape if isinstance(self.path, str | Image) else np.shape(self.path)):
            return None
        return picture, mask_level(picture, view.image)

    def _open(self, view: View) -> Image:
        if isinstance(self.path, Image):
            return self.path
        return view.open_mask(marks.labels_if_run(self.path), axes=marks.colour_axes(self.path, view.image.axes))

    def settings(self) -> dict[str, Any]:
        return {
            **super().settings(),
            "path": redact(self.path) if isinstance(self.path, str) else "<in memory>",
        }

    def content_digest(self) -> str:
        """A digest of the mask's values. It is empty for a URL, which only the caller can open."""
        if isinstance(self.path, Image):
            return self.path.location + level_digest(self.path)
        if not isinstance(self.path, str):
            return values_digest(self.path)
        if "://" in self.path:
            return ""
        return values_digest(np.array(content(Path(marks.labels_if_run(self.path)))))


@dataclass(frozen=True)
class _Lookup(Scorer):
    """A scorer that reads the mask under each patch."""

    input_spec: InputSpec
    mask: Image
    mask_level: Level
    level: Level
    label: int | str | None

    def scores(self, patches: Iterable[Patch], threshold: float | None) -> Iterator[Array]:
        return (self._masked(patch.box).reshape(patch.voxels.shape[1:]) for patch in patches)

    def _masked(self, box: Box) -> Array:
        """Which voxels of `box` are masked."""
        # Row i has the i-th position along each axis. A shorter axis repeats its last one.
        steps: Array = np.minimum(np.arange(max(box.shape))[:, None], np.subtract(box.shape, 1)) + box.lo
        lo, hi = map_bounds(steps, steps + 1, self.level, self.mask_level)
        window = Box.between(lo[0], hi[-1])
        if window.size > _READ_VOXELS and box.size > 1:
            axis = max((a for a, n in enumerate(box.shape) if n > 1), key=lambda a: window.shape[a])
            middle = (box.lo[axis] + box.hi[axis]) // 2
            halves = box.along(axis, box.lo[axis], middle), box.along(axis, middle, box.hi[axis])
            return np.concatenate([self._masked(half) for half in halves], axis)
        count = len(self.mask.axes)
        values = self.mask.read(0, Box(window.lo[-count:], window.hi[-count:])).reshape(window.shape)
        if self.label is None:
            marks.require_whole(values, self.mask.location)
        inside = values != 0 if self.label is None else values == self.label
        if inside.all() or not inside.any():
            return np.full(box.shape, inside.flat[0])
        for axis, n in enumerate(box.shape):
            start = window.lo[axis]
            inside = reduce_spans(inside, lo[:n, axis] - start, hi[:n, axis] - start, axis, np.maximum)
        return np.asarray(inside)
