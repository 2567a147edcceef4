"""What the last stage did and left, which is all that an audit needs. It is kept, so that an audit can be enlarged."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from cascade_dask.engine.calls import Cover
from cascade_dask.engine.layout import StagePlan
from cascade_dask.errors import wrap_errors
from cascade_dask.geometry import Ints
from cascade_dask.geometry.blocks import BlockSet, Tiling
from cascade_dask.results.masks import Reason
from cascade_dask.storage import names
from cascade_dask.storage.folder import Folder

_REASONS = (Reason.FLAGGED, Reason.FOLLOWED, Reason.SAMPLED, Reason.ACCEPTED)


@dataclass(frozen=True)
class Coverage:
    """`blocks` are disjoint, and `near` are the gate's near misses, nearest first.

    `crowding` is how many of the `objects` begin in an object's block, on average. `within` are the blocks under
    the cascade's masks, where those are known.
    """

    blocks: dict[Reason, BlockSet]
    near: Ints
    objects: int
    crowding: float
    within: BlockSet | None

    @property
    def accepted(self) -> BlockSet:
        return self.blocks[Reason.ACCEPTED]

    def work(self, stage_plan: StagePlan) -> float:
        """The detector's work, counted in blocks that each have a call of their own, as an audit's do."""
        return Cover(stage_plan).lone_blocks_worth(self.covered() - self.accepted)

    def covered(self) -> BlockSet:
        every = BlockSet(self.accepted.tiling)
        for part in self.blocks.values():
            every.add(part)
        return every

    def write(self, folder: Folder) -> None:
        arrays: dict[str, Any] = {reason.name: self.blocks[reason].packed() for reason in _REASONS}
        arrays |= {"near": self.near, "objects": np.array(self.objects), "crowding": np.array(self.crowding)}
        arrays |= {} if self.within is None else {"within": self.within.packed()}
        folder.write_arrays(names.COVERAGE, arrays, durable=True)

    @classmethod
    def read(cls, folder: Folder, tiling: Tiling) -> Coverage:
        lost = f"a larger audit needs the run's {names.COVERAGE}; without it, give a new folder or overwrite"
        with wrap_errors(lost), folder.arrays(names.COVERAGE) as file:
            blocks = {reason: BlockSet.unpacked(tiling, file[reason.name]) for reason in _REASONS}
            within = BlockSet.unpacked(tiling, file["within"]) if "within" in file else None
            return cls(blocks, file["near"], int(file["objects"]), float(file["crowding"]), within)
