"""A job's runs in the journal, in pages, so that neither the job nor a reader must hold all of them.

The last page lies in the job's record. Sparse foreground fills no page, and so costs no further file.
"""

import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from cascade_dask.engine.layout import StagePlan
from cascade_dask.geometry import Ints
from cascade_dask.image import Array
from cascade_dask.objects import Runs
from cascade_dask.storage.folder import Folder

PAGE_BYTES = 2**22


class PageWriter:
    """Takes a job's runs, and writes each full page under `path`."""

    def __init__(self, folder: Folder, path: str, plan: StagePlan, columns: int) -> None:
        self.folder, self.path, self.plan, self.columns = folder, path, plan, columns
        self._token = uuid.uuid4().hex  # Unique to one execution, since a task can run twice.
        self._held: list[Runs] = []
        self._held_bytes = 0
        self._boxes: list[tuple[Ints, Ints]] = []
        self._loads: Counter[int] = Counter()

    def record(self, parts: Iterable[Runs]) -> Iterator[Runs]:
        """Take in `parts`, and give their runs back in a few batches, each of about a page at most."""
        fresh: list[Runs] = []
        for part in parts:
            fresh.append(part)
            self._held_bytes += part.nbytes
            if self._held_bytes >= PAGE_BYTES:
                yield self._hold(fresh)
                fresh = []
                self._write_page()
        yield self._hold(fresh)

    def sizes(self) -> Ints:
        """A row of group, runs, and blocks with foreground, for each group that has any.

        Where runs keep their values, each voxel counts as a run.
        """
        blocks = np.fromiter(self._loads, np.int64)
        groups, member = np.unique(self.plan.tiling.split(blocks)[0], return_inverse=True)
        runs = np.bincount(member, np.fromiter(self._loads.values(), np.int64)).astype(np.int64)
        return np.stack([groups, runs, np.bincount(member)], axis=1)

    def for_record(self) -> dict[str, Array]:
        """The last page, and how to find the others."""
        index = {"page_token": np.array(self._token), "page_boxes": np.array(self._boxes, np.int64)}
        return index | Runs.join(self._held, self.columns)._asdict()

    def _hold(self, parts: list[Runs]) -> Runs:
        runs = Runs.join(parts, self.columns)
        blocks, member = np.unique(self.plan.blocks_of(runs.start), return_inverse=True)
        loads = np.bincount(member, runs.lengths if runs.values.size else None).astype(np.int64)
        self._loads.update(dict(zip(blocks.tolist(), loads.tolist(), strict=True)))
        self._held.append(runs)
        return runs

    def _write_page(self) -> None:
        runs = Runs.join(self._held, self.columns)
        # Durable, because resuming tests only the record for damage.
        self.folder.write_arrays(f"{self.path}/{self._token}-{len(self._boxes)}.npz", runs._asdict(), durable=True)
        lo, hi = self.plan.stage.raster.bounds(runs.start, runs.stop)
        self._boxes.append((lo.min(axis=0), hi.max(axis=0)))
        self._held = []
        self._held_bytes = 0


def read_pages(folder: Folder, path: str, record: Mapping[str, Array], lo: Ints, hi: Ints) -> Iterator[Runs]:
    """The pages of an open record that may have runs in any of the boxes from `lo` up to `hi`."""
    for number, (page_lo, page_hi) in enumerate(record["page_boxes"]):
        if ((lo < page_hi) & (hi > page_lo)).all(axis=1).any():
            with folder.arrays(f"{path}/{record['page_token'].item()}-{number}.npz") as page:
                yield Runs(*(page[field] for field in Runs._fields))
    yield Runs(*(record[field] for field in Runs._fields))
