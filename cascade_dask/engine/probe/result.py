"""What the tests of a stage's detector have shown."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cascade_dask.detectors.base import InputSpec
from cascade_dask.detectors.cost import CallCost
from cascade_dask.engine.stages import ResolvedStage
from cascade_dask.geometry import Shape

MAX_WHOLE_VOXELS = 2**24
"""The most that a function is given unasked in one call: 64 bytes a voxel of the 1 GiB that a worker is sized for."""

_SEAM_SHARE_TO_WARN = 1e-3
"""The user is warned of a seam that changes scores by more than this share of their range."""


@dataclass(frozen=True)
class ProbeResult:
    """The halo and alignment that a stage runs with, and how far the tests vouch for them.

    Attributes:
        seam_error: The largest change in a score that the halo was seen to leave. None if the tests give no figure.
        spread: The range of the scores in those tests.
        is_global: No halo is enough. Unless it has a stated grid, the stage runs as one block or not at all.
        doubtful: Synthetic patches may not have shown the detector's whole reach, so real objects must confirm it.
        untried: Synthetic patches gave no measurement: the detector failed on them, or it finds boxes.
        notes: What the detector had to tell the user when it was loaded.
        stated_grid: Blocks and halo were given, and are used whatever seams they leave.
        has_spare_halo: The halo, where there is one, is longer than the reach, so neighbouring blocks must agree
            where they meet.
        largest_call: The most voxels that the detector is given as one block.
        suspect_threshold: A sample of the image scored far above the default threshold everywhere.
        cost: What a call costs, for a last stage that gates may skip.
        has_small_blocks: Its blocks are small and share calls, for as long as its halo is not in doubt.
    """

    input_spec: InputSpec
    seam_error: float | None = None
    spread: float = 0.0
    is_global: bool = False
    doubtful: bool = False
    untried: bool = False
    notes: Sequence[str] = ()
    stated_grid: bool = False
    has_spare_halo: bool = False
    largest_call: int = MAX_WHOLE_VOXELS
    suspect_threshold: bool = False
    cost: CallCost | None = None
    has_small_blocks: bool = False

    @classmethod
    def restored(cls, saved: Mapping[str, Any]) -> ProbeResult:
        """The result that `dataclasses.asdict` saved as JSON, which turned its tuples into lists."""
        input_spec: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in saved["input_spec"].items()
        }
        cost = saved["cost"] and CallCost(**saved["cost"] | {"paid_halo": tuple(saved["cost"]["paid_halo"])})
        return cls(**{**saved, "input_spec": InputSpec(**input_spec), "cost": cost})

    @property
    def halo(self) -> Shape:
        """The halo along each of the scorer's axes, which a probe never leaves open."""
        assert self.input_spec.halo is not None
        return self.input_spec.halo

    @property
    def align(self) -> Shape:
        """The stride along each of the scorer's axes, which a probe never leaves open."""
        assert self.input_spec.align is not None
        return self.input_spec.align

    @property
    def runs_whole(self) -> bool:
        """Whether the stage must run as one block."""
        return self.is_global and not self.stated_grid

    @property
    def shares_calls(self) -> bool:
        """Whether neighbouring blocks run in one call. That changes no score only if the halo is enough."""
        return self.has_small_blocks and not (self.doubtful or self.is_global or self.input_spec.tile)

    def fits_whole(self, stage: ResolvedStage) -> bool:
        """Whether the stage's level is small enough to run as one block."""
        return math.prod(stage.level.shape[-self.input_spec.ndim :]) <= self.largest_call

    def with_input_spec(self, **changes: Any) -> ProbeResult:
        return dataclasses.replace(self, input_spec=dataclasses.replace(self.input_spec, **changes))

    def warnings(self, index: int) -> list[str]:
        """What the user should know of this result, as that of stage `index`."""
        texts = list(self.notes)
        if self.stated_grid and self.is_global:
            texts.append(
                "the detector's output depends on the block shape, so this result belongs to the block and halo that "
                "you gave. Another grid gives another result."
            )
        elif self.seam_error is not None and self.seam_error > _SEAM_SHARE_TO_WARN * self.spread:
            texts.append(
                f"a halo of {list(self.halo)} leaves seams, where scores change by up to "
                f"{self.seam_error:.3g}, so this result belongs to the block and halo that you gave. "
                "Leave the halo out to have it measured."
            )
        return [f"stage {index}: {text}" for text in texts]
