"""A task's fragments in the journal, in pages, so that neither the task nor a reader must hold all of them.

The last page lies in the task's record. Sparse foreground fills no page, and so costs no further file.
"""

import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from cascade_dask.engine.layout import StagePlan
from cascade_dask.geometry import Ints
from cascade_dask.image import Array
from cascade_dask.objects import Fragments
from cascade_dask.storage.folder import Folder

PAGE_BYTES = 2**22

_PREFIX = "fragments."


def measured_channels(stage_plan: StagePlan) -> int:
    """How many channels a stage measures. A gate's intensities are never reported."""
    return 0 if stage_plan.is_gate else stage_plan.image.channels


def no_fragments(stage_plan: StagePlan) -> Fragments:
    """A stage's table of fragments, without rows."""
    empty: Fragments = stage_plan.stage.object_kind.empty(measured_channels(stage_plan))
    return empty


class PageWriter:
    """Takes a task's fragments, and writes each full page under `path`."""

    def __init__(self, folder: Folder, path: str, stage_plan: StagePlan) -> None:
        self._folder = folder
        self._path = path
        self._stage_plan = stage_plan
        self._token = uuid.uuid4().hex  # Unique to one execution, since a task can run twice.
        self._empty = no_fragments(stage_plan)
        self._held: list[Fragments] = []
        self._held_bytes = 0
        self._page_boxes: list[tuple[Ints, Ints]] = []
        self._rows_by_block: Counter[int] = Counter()

    def record(self, parts: Iterable[Fragments]) -> Iterator[Fragments]:
        """Take in `parts`, and give their rows back in a few batches, each of about a page at most."""
        batch: list[Fragments] = []
        for part in parts:
            batch.append(part)
            self._held_bytes += part.nbytes
            if self._held_bytes >= PAGE_BYTES:
                yield self._hold(batch)
                batch = []
                self._write_page()
        yield self._hold(batch)

    def sizes(self) -> Ints:
        """A row for each group with foreground: its id, its fragments' cost in rows, and how many blocks have any."""
        blocks = np.fromiter(self._rows_by_block, np.int64)
        group_of_block, _ = self._stage_plan.tiling.split(blocks)
        groups, member = np.unique(group_of_block, return_inverse=True)
        rows = np.bincount(member, np.fromiter(self._rows_by_block.values(), np.int64)).astype(np.int64)
        return np.stack([groups, rows, np.bincount(member)], axis=1)

    def for_record(self) -> dict[str, Array]:
        """The last page, and how to find the others."""
        index = {"page_token": np.array(self._token), "page_boxes": np.array(self._page_boxes, np.int64)}
        return index | self._joined(self._held).as_arrays(_PREFIX)

    def _joined(self, parts: list[Fragments]) -> Fragments:
        return self._empty.join([self._empty, *parts])

    def _hold(self, parts: list[Fragments]) -> Fragments:
        fragments = self._joined(parts)
        blocks, member = np.unique(self._stage_plan.blocks_of(fragments.start), return_inverse=True)
        rows = np.bincount(member, fragments.costs).astype(np.int64)
        self._rows_by_block.update(dict(zip(blocks.tolist(), rows.tolist(), strict=True)))
        self._held.append(fragments)
        return fragments

    def _write_page(self) -> None:
        fragments = self._joined(self._held)
        name = _page_name(self._path, self._token, len(self._page_boxes))
        # Durable, because resuming tests only the record for damage.
        self._folder.write_arrays(name, fragments.as_arrays(_PREFIX), durable=True)
        lo, hi = self._stage_plan.stage.object_kind.bounds(fragments, self._stage_plan.tiling)
        self._page_boxes.append((lo.min(axis=0), hi.max(axis=0)))
        self._held = []
        self._held_bytes = 0


def read_pages(
    folder: Folder, path: str, record: Mapping[str, Array], fragment_type: type[Fragments], lo: Ints, hi: Ints
) -> Iterator[Fragments]:
    """The pages of an open record that may have fragments in any of the boxes from `lo` up to `hi`."""
    for number, (page_lo, page_hi) in enumerate(record["page_boxes"]):
        if ((lo < page_hi) & (hi > page_lo)).all(axis=1).any():
            with folder.arrays(_page_name(path, record["page_token"].item(), number)) as page:
                yield fragment_type.from_arrays(page, _PREFIX)
    yield fragment_type.from_arrays(record, _PREFIX)


def _page_name(path: str, token: str, number: int) -> str:
    return f"{path}/{token}-{number}.npz"
