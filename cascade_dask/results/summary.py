"""The content of summary.json. docs/results.md says what each figure means."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

from cascade_dask.cascade import CalibrationSummary


class StageCounts(TypedDict):
    """What a stage did."""

    blocks_run: int
    blocks_followed: int
    blocks_sampled: int
    blocks_accepted: int
    objects: int
    seam_error: float | None
    stated_grid: bool
    precision: NotRequired[str | None]
    seconds: float
    worker_seconds: float


class StageLayout(TypedDict):
    """How a stage was laid out. Sizes are in voxels of its level, with an entry for each axis."""

    level: int
    block: Sequence[int]
    largest_call: NotRequired[Sequence[int]]
    halo: Sequence[int]
    align: Sequence[int]
    step: NotRequired[Sequence[float]]
    channels: Sequence[int]
    boxes: bool
    object_axes: int
    blocks_total: int


class StageSummary(StageLayout, StageCounts):
    """An entry of the summary's `stages`."""


class AuditSummary(TypedDict):
    """What the last stage found in a sample of the skipped blocks, and the recall that follows."""

    blocks: int
    blocks_followed: int
    blocks_skipped: int
    objects: int
    missed_objects: int
    missed_estimate: float
    recall: float
    recall_low: float
    recall_high: float
    notes: list[str]
    accepted_blocks: NotRequired[int]
    accepted_agreement: NotRequired[float]
    seconds: float


class Summary(TypedDict):
    """A finished run on one image. `recipe` has the keys of a recipe, and `image` those of `Image.describe`."""

    format_version: int
    objects: int
    seconds: float
    stages: list[StageSummary]
    audit: AuditSummary | None
    calibration: CalibrationSummary | None
    warnings: list[str]
    region: str | None
    recipe: dict[str, Any]
    image: dict[str, Any]
    versions: dict[str, str]
    files: NotRequired[dict[str, int]]
