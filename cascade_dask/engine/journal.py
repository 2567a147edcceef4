"""What an unfinished run has done, so that it can resume. The journal is removed once the summary is written."""

from __future__ import annotations

import json
import re
import time
import uuid
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cascade_dask.engine.frontier import Outcome
from cascade_dask.engine.hints import Hints
from cascade_dask.engine.read_log import ReadLog
from cascade_dask.engine.run_pages import PageWriter, read_pages
from cascade_dask.geometry import Ints
from cascade_dask.geometry.blocks import BlockSet, Tiling
from cascade_dask.objects import Runs
from cascade_dask.results.claim import Claim
from cascade_dask.storage import names
from cascade_dask.storage.folder import Folder, to_json

_RECORD = re.compile(r"[\w-]+\.\d{20}-[0-9a-f]{8}\.npz")
DAMAGE = (zipfile.BadZipFile, EOFError, ValueError)
"""What reading a file of arrays raises if it was cut short, as by a power cut."""


class BlockDigest(NamedTuple):
    """A finished block, with enough about it to tell whether it still comes out the same.

    `start` and `stop` are its longest run of foreground.
    """

    block: int
    voxels: int
    score_sum: float
    start: int
    stop: int


@dataclass(frozen=True)
class ScanResult:
    """All of a job's record but its runs, which never reach the driver.

    `sizes` has a row of group, runs, and blocks with foreground, for each group that has any. `clock`
    is how long the stage had run, over all attempts.
    """

    outcome: Outcome
    sizes: Ints
    hints: Hints
    witness: BlockDigest | None
    seconds: float
    clock: float


class GateOutput(NamedTuple):
    """What a gate leaves the next stage: its mask, the part of it to fill, and the near misses, nearest first.

    `within` are the last stage's blocks under the masks that the cascade begins with, if it does.
    """

    flagged: BlockSet
    filled: BlockSet
    near: Ints
    within: BlockSet | None = None


def record_name(label: str) -> str:
    """Unique to one execution, since a task can run twice; names with one label sort by time."""
    return f"{label}.{time.time_ns():020d}-{uuid.uuid4().hex[:8]}.npz"


@dataclass(frozen=True)
class Journal:
    """The files of one run, or of a part of it such as a stage."""

    folder: Folder
    name: str

    @classmethod
    def of(cls, claim: Claim) -> Journal:
        """A run's journal. It is named for the run, so that late tasks of an overwritten run cannot add to it."""
        return cls(claim.folder, f"{names.JOURNAL}/{claim.run_id}")

    def last_stage(self) -> Journal:
        """Where the last stage's records go, whatever gates calibration comes to put before it."""
        return self.part("last")

    def part(self, name: str) -> Journal:
        return Journal(self.folder, self.path(name))

    def path(self, name: str) -> str:
        return f"{self.name}/{name}"

    def records(self, label: str | None) -> list[str]:
        """The records with one label, or all of them."""
        found = (name for name in self.folder.names(self.path("scan")) if _RECORD.fullmatch(name))
        return [name for name in found if label in (None, name.split(".")[0])]

    def all_records(self) -> list[str]:
        """The paths in the folder of the records of all parts of this journal."""
        parts = (self.part(name) for name in self.folder.names(self.name) if "." not in name)
        return [part.path(f"scan/{record}") for part in parts for record in part.records(None)]

    def write_record(self, report: ScanResult, pages: PageWriter, reads: ReadLog) -> None:
        outcome = report.outcome
        notes = {"witness": report.witness, "seconds": report.seconds, "clock": report.clock}
        arrays: dict[str, Any] = {
            "ran": outcome.ran.packed(),
            "reached": outcome.reached.packed(),
            "seeds": outcome.seeds,
        }
        arrays |= {"sizes": report.sizes, **report.hints._asdict(), "notes": np.array(to_json(notes).encode())}
        self.folder.write_arrays(self.path(f"scan/{outcome.record}"), arrays | pages.for_record() | reads.arrays())

    def read_report(self, record: str, tiling: Tiling) -> ScanResult | None:
        """None if the record was damaged, as by a power cut; its blocks then run again."""
        try:
            with self.folder.arrays(self.path(f"scan/{record}")) as file:
                saved = dict(file)
        except DAMAGE:
            return None
        notes = json.loads(saved["notes"].item())
        ran, reached = (BlockSet.unpacked(tiling, saved[key]) for key in ("ran", "reached"))
        outcome = Outcome(record, ran, reached, saved["seeds"])
        witness = notes["witness"] and BlockDigest(*notes["witness"])
        return ScanResult(
            outcome,
            saved["sizes"],
            Hints(*(saved[key] for key in Hints._fields)),
            witness,
            notes["seconds"],
            notes["clock"],
        )

    def read_runs(self, records: Iterable[str], lo: Ints, hi: Ints) -> Iterable[Runs]:
        """The pages of `records` that may have runs in any of the boxes from `lo` up to `hi`."""
        for record in records:
            with self.folder.arrays(self.path(f"scan/{record}")) as file:
                yield from read_pages(self.folder, self.path("pages"), file, lo, hi)

    def write_end(self, notes: dict[str, Any], handover: GateOutput) -> None:
        """Mark a gate as finished."""
        masks: dict[str, Any] = {
            "flagged": handover.flagged.packed(),
            "filled": handover.filled.packed(),
            "near": handover.near,
        }
        masks |= {} if handover.within is None else {"within": handover.within.packed()}
        self.folder.write_arrays(self.path("end.npz"), {"notes": np.array(to_json(notes).encode()), **masks}, True)

    def read_end(self, tiling: Tiling, last: Tiling) -> tuple[dict[str, Any], GateOutput] | None:
        if "end.npz" not in self.folder.names(self.name):
            return None
        with self.folder.arrays(self.path("end.npz")) as file:
            flagged, filled = (BlockSet.unpacked(tiling, file[key]) for key in ("flagged", "filled"))
            within = BlockSet.unpacked(last, file["within"]) if "within" in file else None
            return json.loads(file["notes"].item()), GateOutput(flagged, filled, file["near"], within)
