"""Gathers a run's overview from its folder: the last mask, a sample of the objects, and a small read of the image."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cascade_dask import validation
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box
from cascade_dask.image import Image
from cascade_dask.image.opening import open_image
from cascade_dask.image.region import parse_region
from cascade_dask.results.drawing.backdrop import Backdrop, ReadBudget, read_backdrop
from cascade_dask.results.drawing.overview import ObjectExtents, Overview, PanelLayout, object_colour
from cascade_dask.results.drawing.shading import shown_channels
from cascade_dask.results.drawing.squares import read_squares
from cascade_dask.results.masks import count_masks
from cascade_dask.results.summary import Summary
from cascade_dask.results.table_reading import take_rows
from cascade_dask.results.table_sample import TableSample, positions, sample_table
from cascade_dask.storage import names
from cascade_dask.storage.folder import Folder

# How much of the image a picture may decode: as part of a run, and when the user asks for it.
RUN_BYTES = 2**25
ASKED_BYTES = 2**28
# An object that spans more than this share of the view is outlined, as a marker does not show where it lies.
_LARGE_SHARE = 0.08
_MOST_MARKED_OBJECTS = 8000
_MOST_MARKED_MISSES = 300


@dataclass
class Scene:
    """A run, to be drawn. `layout` is its image's metadata, and `image` the image itself if it can be read.

    `summary` is None before the run has finished. With `low_io` little is read, and nothing that the run skipped.
    """

    folder: Folder
    layout: Image
    region: str | None
    summary: Summary | None
    image: Image | None
    low_io: bool = False

    @cached_property
    def objects(self) -> TableSample | None:
        if self.summary is None:
            return None
        return sample_table(self.folder, names.OBJECTS, self.layout.axes, self.summary["objects"])

    @cached_property
    def missed(self) -> TableSample | None:
        audit = self.summary["audit"] if self.summary else None
        if not audit or not audit["missed_objects"]:
            return None
        return sample_table(self.folder, names.AUDIT, self.layout.axes, audit["missed_objects"])

    @property
    def decoded_bytes(self) -> int:
        return RUN_BYTES if self.low_io else ASKED_BYTES

    def open_output(self, name: str) -> Image:
        """One of the folder's OME-Zarr images, or one level of it."""
        return open_image(f"{self.folder.url}/{name}", axes=self.layout.axes, storage_options=self.folder.options)

    def overview(self, time: int | None = None) -> Overview:
        """The overview. Of a series it shows one time point, by default the one with the most objects."""
        whole = Box.of(self.layout.levels[0].shape)
        area = parse_region(self.region, self.layout) or whole
        # Objects reach past a region, so a little of its surroundings is shown.
        view = area.grow([side // 16 for side in area.shape]).intersect(whole)
        objects, missed = self.objects, self.missed
        caption = []
        time = self._time_point(time, area)
        if time is not None:
            area = area.along(0, time, time + 1)
            view = view.along(0, time, time + 1)
            objects = self._at_time(objects, names.OBJECTS, time)
            missed = self._at_time(missed, names.AUDIT, time)
            caption.append(f"Time point t = {time:,}, of 0 to {whole.hi[0] - 1:,}; the counts are of this one.")

        backdrop = read_backdrop(self.image, area, self._budget(self.image)) if self.image else None
        squares = read_squares(self.folder, self.layout, self._newest_stage(), view)
        arrangement = PanelLayout(
            self.layout,
            Box(view.lo[self._spatial], view.hi[self._spatial]),
            squares,
            self._extents(objects, _MOST_MARKED_OBJECTS),
            self._extents(missed, _MOST_MARKED_MISSES),
        )
        labels = self._read_labels(view, backdrop) if _has_large_objects(arrangement) else None
        panels, sentences = arrangement.panels(backdrop, labels)

        caption += [*sentences, squares.caption]
        if self.image and not backdrop:
            advice = "Try cascade-dask report, which reads more, or give" if self.low_io else "Give"
            caption.append(f"The image is left out, as no stored level is small enough. {advice} it a pyramid.")
        if self.region:
            caption.append(f"The region is {self.region}.")
        caption += _sampling_notes(objects, arrangement.objects, "objects")
        caption += _sampling_notes(missed, arrangement.missed, "missed objects")
        return Overview(
            panels=panels,
            kinds=squares.kinds,
            skipped=squares.skipped_blocks,
            objects=self._count(objects, time),
            missed=missed.count if missed else 0,
            caption=caption,
            colour=object_colour(self.layout),
        )

    @property
    def _spatial(self) -> slice:
        return slice(-len(self.layout.spatial_axes), None)

    def _count(self, objects: TableSample | None, time: int | None) -> int | None:
        """How many objects there are at `time`, or in all. A table that was read in part does not tell the first."""
        if self.summary is None or objects is None:
            return None
        if time is None:
            return self.summary["objects"]
        return objects.count if objects.is_whole else None

    def _newest_stage(self) -> int:
        count = len(self.summary["stages"]) if self.summary else count_masks(self.folder)
        if not count:
            raise InputError(f"the run in {self.folder} has no mask to draw yet. Run the same command again.")
        return count - 1

    def _time_point(self, asked: int | None, area: Box) -> int | None:
        """The time point to show, counted from 0, or None if the image is no series."""
        if "t" not in self.layout.axes:
            if asked is not None:
                axes = ", ".join(self.layout.axes)
                raise InputError(f"time is {asked}, but the image has the axes {axes}. Leave it out.")
            return None
        first, last = area.lo[0], area.hi[0] - 1
        if asked is not None:
            return validation.whole("time", asked, first, last)
        if self.objects is None or not len(self.objects.rows["t"]):
            return first
        times, counts = np.unique(self.objects.rows["t"], return_counts=True)
        return int(np.clip(times[counts.argmax()] - self.layout.origin[0], first, last))

    def _at_time(self, sample: TableSample | None, name: str, time: int) -> TableSample | None:
        """A sample of the table `name` at one time point, given a `sample` of all of it."""
        if sample is None:
            return None
        time += self.layout.origin[0]
        rows = take_rows(sample.rows, sample.rows["t"] == time)
        if len(sample.rows["t"]) == sample.count:
            return replace(sample, count=len(rows["t"]), rows=rows)
        expected = len(rows["t"]) * sample.count // len(sample.rows["t"])
        return sample_table(self.folder, name, self.layout.axes, expected, time)

    def _extents(self, sample: TableSample | None, most: int) -> ObjectExtents:
        if sample is None:
            nothing = np.empty((0, len(self.layout.spatial_axes)))
            return ObjectExtents(np.empty(0, np.int64), nothing, nothing)
        rows = take_rows(sample.rows, slice(most))
        centres, lo, hi = positions(rows, self.layout)
        return ObjectExtents(rows["id"], centres[:, self._spatial] + 0.5, (hi - lo)[:, self._spatial])

    def _budget(self, image: Image) -> ReadBudget:
        """What the backdrop may read. With `low_io` that is only what the first stage read everywhere, or coarser."""
        if self.summary is None:
            return ReadBudget(range(len(image)), shown_channels(image, range(image.channels)), self.decoded_bytes)
        first, last = self.summary["stages"][0], self.summary["stages"][-1]
        channels = shown_channels(image, last["channels"])
        if not self.low_io:
            return ReadBudget(range(len(image)), channels, self.decoded_bytes)
        finest = min(first["level"], len(image) - 1)
        if finest == min(last["level"], len(image) - 1):
            if self.summary["recipe"]["stage"][0]["detector"]["kind"] == "mask":
                finest += 1  # That gate read no voxel, so at this level only the examined blocks were read.
            elif not set(channels) <= set(first["channels"]):
                channels = tuple(first["channels"][: len(channels)])
        return ReadBudget(range(finest, len(image)), channels, self.decoded_bytes)

    def _read_labels(self, view: Box, backdrop: Backdrop | None) -> Backdrop | None:
        """The labels in `view`, to be projected as `backdrop` is. None if they are too large to read."""
        assert self.summary is not None
        stored = self.open_output(names.LABELS)
        last = self.summary["stages"][-1]
        finest = last["level"]
        # The labels start at the last stage's level. They get the image's finer levels too, which are never read.
        levels = self.layout.all_levels()[: finest + len(stored)]
        levels[finest] = self.layout.level(finest, last.get("step"))
        for index, own in enumerate(stored.levels, finest):
            levels[index] = replace(levels[index], chunks=own.chunks)
        labels = replace(stored, levels=tuple(levels), sources=(*stored.sources[:1] * finest, *stored.sources))
        found = read_backdrop(labels, view, ReadBudget(range(finest, len(labels)), (0,), self.decoded_bytes // 4))
        if found is None or found.is_slab:
            return None
        shows_one_plane = backdrop is not None and backdrop.is_volume and backdrop.method == "mean"
        return replace(found, method="mean" if shows_one_plane else "max")


def _has_large_objects(arrangement: PanelLayout) -> bool:
    sides = arrangement.view.shape
    return len(sides) > 1 and bool((arrangement.objects.sizes[:, -2:] > max(sides[-2:]) * _LARGE_SHARE).any())


def _sampling_notes(sample: TableSample | None, marked: ObjectExtents, what: str) -> list[str]:
    """A sentence for the caption, unless all are marked."""
    if sample is None or (sample.is_whole and len(marked.ids) == sample.count):
        return []
    source = "" if sample.is_whole else ", from evenly spaced parts of the table"
    return [f"A random {len(marked.ids):,} of the {what} are marked{source}."]
