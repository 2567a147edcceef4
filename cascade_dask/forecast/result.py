"""What `plan` returns."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from cascade_dask.formatting import duration, html_table
from cascade_dask.geometry import Shape

SECONDS_PER_HOUR = 3600
_HEADER = ("stage", "detector", "level", "shape", "block", "halo", "blocks", "read", "time on a worker", "GPU time")


@dataclass(frozen=True)
class StageForecast:
    """How one stage is laid out, and what it should cost. Sizes are in voxels of the stage's level.

    Attributes:
        halo: The halo that the run begins with. It grows if the real objects show that it must.
        blocks_total: All the blocks of the level.
        blocks_at_most: Those in the region.
        blocks_tried: Those that were run on this machine, from which the estimates come.
        blocks: Those that should run. This is exact for the first stage, and leaves out following for later ones.
        bytes_read: Decoded bytes, with halos.
        hours: The time on one worker like this process.
        gpu_hours: Measured if this machine has a GPU, and otherwise from the network's arithmetic.
    """

    detector: str
    level: int
    shape: Shape
    voxel_size: tuple[float, ...] | None
    block: Shape
    halo: Shape
    align: Shape
    min_size: int
    blocks_total: int
    blocks_at_most: int
    blocks_tried: int
    blocks: int
    bytes_read: int
    seconds_per_block: float
    hours: float
    gpu_hours: float | None


@dataclass(frozen=True)
class Forecast:
    """The stages that a run would have, and their estimated cost.

    Attributes:
        worker_bytes: An estimate of one worker's memory.
        notes: What the user should know before running it.
    """

    axes: tuple[str, ...]
    stages: list[StageForecast]
    worker_bytes: int
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """All the figures, as plain values."""
        return dataclasses.asdict(self)

    def table(self) -> tuple[list[str], list[list[Any]]]:
        """A header, and a row for each stage."""
        return list(_HEADER), [_row(index, stage) for index, stage in enumerate(self.stages)]

    def _repr_html_(self) -> str:
        return html_table("Plan", *self.table(), self.notes)


def _row(index: int, stage: StageForecast) -> list[Any]:
    from rich.filesize import decimal

    return [
        index,
        stage.detector,
        stage.level,
        stage.shape,
        stage.block,
        stage.halo,
        stage.blocks if index == 0 else f"about {stage.blocks:,} of {stage.blocks_at_most:,}",
        decimal(stage.bytes_read),
        duration(stage.hours * SECONDS_PER_HOUR),
        None if stage.gpu_hours is None else duration(stage.gpu_hours * SECONDS_PER_HOUR),
    ]
