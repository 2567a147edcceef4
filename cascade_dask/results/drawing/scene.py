"""Gathers a run's overview from its folder: the last mask, a sample of the objects, and a small read of the image."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from cascade_dask import validation
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box
from cascade_dask.image import Array, Image
from cascade_dask.image.formats import open_image
from cascade_dask.image.region import parse_region
from cascade_dask.results import names
from cascade_dask.results.drawing.backdrop import Allowance, Backdrop, read_backdrop
from cascade_dask.results.drawing.overview import Cells, Kind, Marks, Overview, lay_out, object_colour
from cascade_dask.results.drawing.shading import shown_channels
from cascade_dask.results.masks import Reason, count_masks
from cascade_dask.results.sparse_reading import open_sparse, stored_chunks, stored_shards
from cascade_dask.results.table_reading import Rows, take_rows
from cascade_dask.results.table_sample import Digest, digest, positions
from cascade_dask.storage.folder import Folder

RUN_BYTES, ASKED_BYTES = 2**25, 2**28
_LARGE = 0.08
_CELLS, _DOTS, _MISSED = 96, 8000, 300
# Where one square stands for several blocks, the last of these that it holds gives its colour.
_COLOURS = {
    Reason.AUDITED: "#e69f00",
    Reason.SAMPLED: "#cc79a7",
    Reason.ACCEPTED: "#9d8cff",
    Reason.FOLLOWED: "#19c795",
    Reason.FLAGGED: "#56b4e9",
}


@dataclass
class Scene:
    """A run, to be drawn. `layout` is its image's metadata, and `image` the image itself if it can be read.

    `summary` is None before the run has finished. A `frugal` scene reads little, and nothing that the run skipped.
    """

    folder: Folder
    layout: Image
    region: str | None
    summary: dict[str, Any] | None
    image: Image | None
    frugal: bool = False

    @cached_property
    def objects(self) -> Digest | None:
        return digest(self.folder, names.OBJECTS, self.layout.axes, self.summary["objects"]) if self.summary else None

    @cached_property
    def missed(self) -> Digest | None:
        count = ((self.summary or {}).get("audit") or {}).get("missed_objects")
        return digest(self.folder, names.AUDIT, self.layout.axes, count) if count else None

    @property
    def decoded_bytes(self) -> int:
        return RUN_BYTES if self.frugal else ASKED_BYTES

    def overview(self, time: int | None = None) -> Overview:
        """Of one time point, if there are several: by default the one with the most objects."""
        layout, whole = self.layout, Box.of(self.layout.levels[0].shape)
        area, lead = parse_region(self.region, layout) or whole, int("t" in layout.axes)
        view = area.grow([n // 16 for n in area.shape]).intersect(whole)
        caption, objects, missed = [], self.objects, self.missed
        if lead:
            time = self._busiest(area) if time is None else validation.whole("time", time, area.lo[0], area.hi[0] - 1)
            area, view = (box.along(0, time, time + 1) for box in (area, view))
            objects, missed = self._at(objects, names.OBJECTS, time), self._at(missed, names.AUDIT, time)
            caption.append(f"Time point t = {time:,}, of 0 to {whole.hi[0] - 1:,}; the counts are of this one.")
        elif time is not None:
            raise InputError(f"time is {time}, but the image has the axes {', '.join(layout.axes)}. Leave it out.")
        backdrop = read_backdrop(self.image, area, self._allowance(self.image)) if self.image else None
        cells, skipped, about_cells = self._cells(view, lead)
        marks = [self._marks(found, most, lead) for found, most in ((objects, _DOTS), (missed, _MISSED))]
        spatial = Box(view.lo[lead:], view.hi[lead:])
        is_large = (marks[0].sizes[:, -2:] > max(spatial.shape[-2:]) * _LARGE).any() and len(spatial.lo) > 1
        labels = self._labels(view, backdrop) if is_large else None
        panels, sentences = lay_out(layout, spatial, backdrop, labels, cells, marks)
        caption += [*sentences, about_cells]
        if self.image and not backdrop:
            again = "Try cascade-dask report, which reads more, or give" if self.frugal else "Give"
            caption.append(f"The image is left out, as no stored level is small enough. {again} it a pyramid.")
        if self.region:
            caption.append(f"The region is {self.region}.")
        for found, drawn, what in ((objects, marks[0], "objects"), (missed, marks[1], "missed objects")):
            if found and len(drawn.ids) < found.count:
                where = "" if found.is_whole else ", from evenly spaced parts of the table"
                caption.append(f"A random {len(drawn.ids):,} of the {what} are marked{where}.")
        count = None if not objects else objects.count if lead or not self.summary else self.summary["objects"]
        return Overview(
            panels, cells.kinds, skipped, count, missed.count if missed else 0, caption, object_colour(layout)
        )

    def _labels(self, view: Box, backdrop: Backdrop | None) -> Backdrop | None:
        """For objects so large that a mark does not show where they lie."""
        assert self.summary is not None
        stored = open_image(
            f"{self.folder.url}/{names.LABELS}", axes=self.layout.axes, storage_options=self.folder.options
        )
        last = self.summary["stages"][-1]
        finest = last["level"]
        # Seen as levels of the image, with nothing to read at the finer ones.
        levels = self.layout.all_levels()[: finest + len(stored)]
        levels[finest] = self.layout.level(finest, last.get("step"))
        sources = (*stored.sources[:1] * finest, *stored.sources)
        levels[finest:] = [
            replace(lv, chunks=own.chunks) for lv, own in zip(levels[finest:], stored.levels, strict=True)
        ]
        labels = replace(stored, levels=tuple(levels), sources=sources)
        found = read_backdrop(labels, view, Allowance(range(finest, len(labels)), (0,), self.decoded_bytes // 4))
        is_plane = backdrop and backdrop.method == "mean" and backdrop.voxels.ndim == 4
        return replace(found, method="mean" if is_plane else "max") if found and not found.is_slab else None

    def _busiest(self, area: Box) -> int:
        times = self.objects.sample["t"] if self.objects else ()
        if not len(times):
            return area.lo[0]
        found, counts = np.unique(times, return_counts=True)
        return int(np.clip(found[counts.argmax()] - self.layout.origin[0], area.lo[0], area.hi[0] - 1))

    def _at(self, found: Digest | None, name: str, time: int) -> Digest | None:
        if found is None:
            return None
        time += self.layout.origin[0]
        sample = take_rows(found.sample, found.sample["t"] == time)
        if len(found.sample["t"]) == found.count:
            return Digest(len(sample["t"]), True, sample, found.best, found.worst)
        return digest(
            self.folder, name, self.layout.axes, len(sample["t"]) * found.count // len(found.sample["t"]), time
        )

    def _marks(self, found: Digest | None, most: int, lead: int) -> Marks:
        if found is None:
            return Marks(np.empty(0), *np.empty((2, 0, len(self.layout.spatial_axes))))
        rows: Rows = take_rows(found.sample, slice(most))
        centre, lo, hi = positions(rows, self.layout)
        return Marks(rows["id"], centre[:, lead:] + 0.5, (hi - lo)[:, lead:])

    def _allowance(self, image: Image) -> Allowance:
        if self.summary is None:
            return Allowance(range(len(image)), shown_channels(image, range(image.channels)), self.decoded_bytes)
        first, last = self.summary["stages"][0], self.summary["stages"][-1]
        start, finest = (min(stage["level"], len(image) - 1) for stage in (first, last))
        channels = shown_channels(image, last["channels"])
        if not self.frugal:
            start = 0
        elif start == finest and self.summary["recipe"]["stage"][0]["detector"]["kind"] == "mask":
            start += 1  # That gate read no voxel, so at this level only the examined blocks were read.
        elif start == finest and not set(channels) <= set(first["channels"]):
            channels = tuple(first["channels"][: len(channels)])
        return Allowance(range(start, len(image)), channels, self.decoded_bytes)

    def _cells(self, view: Box, lead: int) -> tuple[Cells, int, str]:
        """The newest mask within `view`, how many blocks it skips there, and a sentence on it."""
        stage = (len(self.summary["stages"]) if self.summary else count_masks(self.folder)) - 1
        if stage < 0:
            raise InputError(f"the run in {self.folder} has no mask to draw yet. Run the same command again.")
        mask, fill = open_sparse(self.folder, names.mask(stage))
        size, start = self._block_size(names.mask(stage))
        first = np.clip(np.floor((view.lo - start) / size + 1e-6), 0, np.subtract(mask.shards.extent, 1))
        blocks = Box.between(first, np.clip(np.ceil((view.hi - start) / size - 1e-6), first + 1, mask.shards.extent))
        per = -(-np.array(blocks.shape) // _CELLS)
        rank_of = np.zeros(len(Reason), np.uint8)
        rank_of[list(_COLOURS)] = np.arange(1, len(_COLOURS) + 1)
        ranks = np.full(Box.of(blocks.shape).cells(tuple(per)).hi, rank_of[fill])
        counts = np.zeros(len(_COLOURS) + 1, np.int64)
        for box, reasons in stored_chunks(mask, stored_shards(mask).tolist()):
            if (inside := box.intersect(blocks)).size:
                reasons = reasons[inside.within(box)]
                where = np.unravel_index(np.flatnonzero(reasons != 0), reasons.shape)
                cell = (np.column_stack(where) + inside.lo - blocks.lo) // per
                np.maximum.at(ranks, tuple(cell.T), rank_of[reasons[where]])
                counts += np.bincount(rank_of[reasons[where]], minlength=len(counts))
        counts[rank_of[fill]] += blocks.size - counts.sum()
        edges = [
            np.clip(np.minimum(blocks.lo[a] + np.arange(n + 1) * per[a], blocks.hi[a]) * size[a] + start[a], lo, hi)
            for a, (n, lo, hi) in enumerate(zip(ranks.shape, *view, strict=True))
        ]
        kinds = [
            Kind(r.name.lower(), colour, int(n)) for (r, colour), n in zip(_COLOURS.items(), counts[1:], strict=True)
        ]
        ranks = np.cumsum([0, *(kind.blocks > 0 for kind in kinds)]).astype(np.uint8)[ranks[(0,) * lead]]
        about = f"Squares are the blocks of stage {stage}"
        if math.prod(per) > 1:
            about += f", up to {'×'.join(map(str, per[lead:]))} to a square"
        about += ", projected along the hidden axis." if ranks.ndim == 3 and len(ranks) > 1 else "."
        return Cells(ranks, edges[lead:], [kind for kind in kinds if kind.blocks]), int(counts[0]), about

    def _block_size(self, mask: str) -> tuple[Array, Array]:
        """A block's size and the first one's corner, in level-0 voxels."""
        (multiscale,) = self.folder.read_json(f"{mask}/zarr.json")["attributes"]["ome"]["multiscales"]
        scale, shift = multiscale["datasets"][0]["coordinateTransformations"]
        frame = self.layout.frame
        size = np.divide(scale["scale"], frame.scale)
        return size, np.subtract(shift["translation"], frame.translation) / frame.scale - (size - 1) / 2
