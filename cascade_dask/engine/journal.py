"""What an unfinished run has done, so that it can resume. The journal is removed once the summary is written."""

from __future__ import annotations

import json
import re
import time
import uuid
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cascade_dask.engine.fragment_pages import PageWriter, read_pages
from cascade_dask.engine.frontier import Outcome
from cascade_dask.engine.hints import Hints
from cascade_dask.engine.read_log import ReadLog
from cascade_dask.geometry import Ints
from cascade_dask.geometry.blocks import BlockSet, Tiling
from cascade_dask.image import Array
from cascade_dask.objects import Fragments
from cascade_dask.results.claim import Claim
from cascade_dask.results.summary import StageCounts
from cascade_dask.storage import names
from cascade_dask.storage.folder import Folder, to_json

_RECORD = re.compile(r"[\w-]+\.\d{20}-[0-9a-f]{8}\.npz")
_GATE_END = "end.npz"
DAMAGE = (zipfile.BadZipFile, EOFError, ValueError)
"""What reading a file of arrays raises if it was cut short, as by a power cut."""


class BlockDigest(NamedTuple):
    """Enough about a finished block to tell whether it still comes out the same.

    `voxels` is its amount of foreground, which for boxes is their number. `start` and `stop` are the raster keys of
    its longest run.
    """

    block: int
    voxels: int
    score_sum: float
    start: int
    stop: int


@dataclass(frozen=True)
class ScanResult:
    """All of a task's record but its fragments, which never reach the driver.

    Attributes:
        outcome: The blocks that it ran and reached.
        sizes: A row for each group with foreground: its id, its fragments, and how many of its blocks have any.
        hints: What its scores showed besides their foreground.
        digest: That of its block with most foreground.
        seconds: How long the task took.
        clock: How long the stage had run by its end, over all attempts.
        precision: The floating-point type that its network computed in, if it has one.
    """

    outcome: Outcome
    sizes: Ints
    hints: Hints
    digest: BlockDigest | None
    seconds: float
    clock: float
    precision: str | None


class FinishedStage(NamedTuple):
    """What a stage did, and a few of its blocks, by which a later attempt checks that its detector is the same."""

    counts: StageCounts
    digests: list[BlockDigest]


class StageInput(NamedTuple):
    """What a stage is given: the blocks to run, those of them that are accepted, and the near misses, nearest first.

    `within` are the last stage's blocks under the masks that the cascade begins with, if it does.
    """

    flagged: BlockSet
    accepted: BlockSet
    near: Ints
    within: BlockSet | None = None


def record_name(prefix: str) -> str:
    """A new record's name. It is unique to one execution, since a task can run twice, and sorts by time."""
    return f"{prefix}.{time.time_ns():020d}-{uuid.uuid4().hex[:8]}.npz"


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

    def records(self, prefix: str | None) -> list[str]:
        """The names of the records with one prefix, or of all of them."""
        found = [name for name in self.folder.names(self.path("scan")) if _RECORD.fullmatch(name)]
        return found if prefix is None else [name for name in found if name.startswith(f"{prefix}.")]

    def all_records(self) -> list[str]:
        """The paths in the folder of the records of all parts of this journal."""
        parts = (self.part(name) for name in self.folder.names(self.name) if "." not in name)
        return [part.path(f"scan/{record}") for part in parts for record in part.records(None)]

    def write_record(self, result: ScanResult, pages: PageWriter, reads: ReadLog) -> None:
        """Write a task's record, by which its blocks count as finished."""
        outcome = result.outcome
        notes = {name: getattr(result, name) for name in ("digest", "seconds", "clock", "precision")}
        arrays = {
            "ran": outcome.ran.packed(),
            "reached": outcome.reached.packed(),
            "seeds": outcome.seeds,
            "sizes": result.sizes,
            "notes": _json_array(notes),
            **result.hints._asdict(),
            **pages.for_record(),
            **reads.arrays(),
        }
        self.folder.write_arrays(self.path(f"scan/{outcome.record}"), arrays)

    def read_result(self, record: str, tiling: Tiling) -> ScanResult | None:
        """A record's result. That is None if it was damaged, as by a power cut, and its blocks then run again."""
        try:
            with self.folder.arrays(self.path(f"scan/{record}")) as file:
                saved = dict(file)  # Reading every array tests every checksum.
        except DAMAGE:
            return None
        notes = json.loads(saved["notes"].item())
        ran, reached = (BlockSet.unpacked(tiling, saved[key]) for key in ("ran", "reached"))
        return ScanResult(
            outcome=Outcome(record, ran, reached, saved["seeds"]),
            sizes=saved["sizes"],
            hints=Hints(*(saved[key] for key in Hints._fields)),
            digest=None if notes["digest"] is None else BlockDigest(*notes["digest"]),
            seconds=notes["seconds"],
            clock=notes["clock"],
            precision=notes["precision"],
        )

    def read_fragments(
        self, fragment_type: type[Fragments], records: Iterable[str], lo: Ints, hi: Ints
    ) -> Iterator[Fragments]:
        """The pages of `records` that may have fragments in any of the boxes from `lo` up to `hi`."""
        for record in records:
            with self.folder.arrays(self.path(f"scan/{record}")) as file:
                yield from read_pages(self.folder, self.path("pages"), file, fragment_type, lo, hi)

    def write_gate_end(self, finished: FinishedStage, output: StageInput) -> None:
        """Mark a gate as finished."""
        arrays: dict[str, Array] = {
            "notes": _json_array(finished._asdict()),
            "flagged": output.flagged.packed(),
            "accepted": output.accepted.packed(),
            "near": output.near,
        }
        if output.within is not None:
            arrays["within"] = output.within.packed()
        self.folder.write_arrays(self.path(_GATE_END), arrays, durable=True)

    def read_gate_end(self, next_stage: Tiling, last: Tiling) -> tuple[FinishedStage, StageInput] | None:
        """What a gate left, if it has finished. The tilings are those of the next stage and of the last."""
        if _GATE_END not in self.folder.names(self.name):
            return None
        with self.folder.arrays(self.path(_GATE_END)) as file:
            notes = json.loads(file["notes"].item())
            finished = FinishedStage(notes["counts"], [BlockDigest(*digest) for digest in notes["digests"]])
            flagged, accepted = (BlockSet.unpacked(next_stage, file[key]) for key in ("flagged", "accepted"))
            within = BlockSet.unpacked(last, file["within"]) if "within" in file else None
            return finished, StageInput(flagged, accepted, file["near"], within)


def _json_array(value: dict[str, Any]) -> Array:
    return np.array(to_json(value).encode())
