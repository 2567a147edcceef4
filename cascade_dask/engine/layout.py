"""Each stage's blocks and groups, and how one stage's detections flag the next one's blocks."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cascade_dask import units, validation
from cascade_dask.cascade import Cascade
from cascade_dask.detectors.cost import FILTER_VOXEL_NS, MODEL_VOXEL_NS, CallCost
from cascade_dask.engine.block_shape import choose_block, small_block
from cascade_dask.engine.groups import blocks_per_group
from cascade_dask.engine.probe.result import ProbeResult
from cascade_dask.engine.stages import ResolvedStage
from cascade_dask.engine.window import ReadWindow
from cascade_dask.errors import InputError, in_stage
from cascade_dask.geometry import Box, Grid, Ints, Level, map_bounds, map_box
from cascade_dask.geometry.blocks import BlockSet, Tiling
from cascade_dask.image import Image

MAX_GROUPS = 10**7


@dataclass(frozen=True)
class StagePlan:
    """All that a task needs to know of its stage.

    Attributes:
        area: The box of this level that is asked about, or None for all of it.
        by_chunk: Whether a gate flags all that lies under its positive blocks, as the rule "chunk" does.
        follows: Whether objects can reach skipped blocks, and are then followed into them.
        watched_stage: For a last gate that notes near misses or accepts blocks: the last stage.
        compares_faces: Whether neighbouring blocks must agree where they meet.
        masks: The last stage reports only the objects that touch all of these. They are at its own level.
    """

    stage: ResolvedStage
    window: ReadWindow
    tiling: Tiling
    cost: CallCost
    area: Box | None
    is_gate: bool
    by_chunk: bool
    follows: bool
    watched_stage: StagePlan | None
    compares_faces: bool = False
    masks: tuple[ResolvedStage, ...] = ()

    @property
    def image(self) -> Image:
        return self.stage.image

    @property
    def has_seams(self) -> bool:
        """Whether blocks divide any axis that the detector sees."""
        return max(self.tiling.blocks.shape[-self.window.ndim :]) > 1

    @property
    def extent(self) -> Box:
        return self.area or Box.of(self.stage.level.shape)

    @property
    def region_blocks(self) -> Box:
        """The indices of the blocks that meet the area."""
        return self.extent.cells(self.tiling.blocks.cell)

    def around(self, blocks: BlockSet | None) -> StagePlan:
        """This plan with its area cut to the box of `blocks`, so that following stays near them."""
        if not blocks:
            return self
        return dataclasses.replace(self, area=blocks.bounds().scale(self.tiling.blocks.cell).intersect(self.extent))

    def blocks_of(self, keys: Ints) -> Ints:
        """The block that holds each voxel."""
        grid = self.tiling.blocks
        return grid.ids(self.stage.raster.points(keys) // grid.cell)

    def footprint(self, lo: Ints, hi: Ints, after: StagePlan) -> BlockSet:
        """The blocks of the next stage that boxes of this gate's voxels flag."""
        if self.by_chunk:
            lo, hi = self.tiling.blocks.bounds(self.tiling.blocks.touched(lo, hi))
        else:
            lo, hi = lo - self.stage.margin, hi + self.stage.margin
        lo, hi = map_bounds(lo, hi, self.stage.level, after.stage.level)
        wanted = after.region_blocks.scale(after.tiling.blocks.cell)
        return BlockSet.of(
            after.tiling, after.tiling.blocks.touched(np.maximum(lo, wanted.lo), np.minimum(hi, wanted.hi))
        )


def lay_out(
    cascade: Cascade,
    image: Image,
    stages: Sequence[ResolvedStage],
    probes: Sequence[ProbeResult],
    region: Box | None,
) -> list[StagePlan]:
    """A plan for each stage.

    The last stage comes first, since each gate looks only where it could flag a block of the stage after it.
    """
    plans: list[StagePlan] = []
    by_chunk = cascade.rule == "chunk"
    next_stage: StagePlan | None = None
    for stage, probed in zip(reversed(stages), reversed(probes), strict=True):
        window = ReadWindow.of(probed.input_spec, len(image.axes))
        with in_stage(stage.index):
            block = choose_block(cascade, stage, window, None if next_stage is None else next_stage.tiling.blocks.cell)
        per_area = (1,) * len(block)
        if probed.shares_calls:
            block, per_area = small_block(stage, window, block)
        area = _area(stage, region, next_stage)
        is_last = next_stage is None
        skips_blocks = stage.index > 0 or area is not None
        if is_last and skips_blocks and not by_chunk:
            require_whole_objects(stage)
        is_last_gate = next_stage is not None and not next_stage.is_gate
        needs_hints = is_last_gate and (cascade.audit_share > 0 or stage.accept is not None)
        next_stage = StagePlan(
            stage,
            window,
            Tiling(Grid(stage.level.shape, block), blocks_per_group(stage, block, per_area), per_area),
            probed.cost or _cost_by_kind(stage, window),
            area,
            is_gate=not is_last,
            by_chunk=by_chunk,
            follows=is_last and skips_blocks and not by_chunk and stage.object_kind.is_followed,
            watched_stage=next_stage if needs_hints else None,
            compares_faces=probed.has_spare_halo,
            masks=tuple(_moved(stages[index], stage.level) for index in cascade.restricting if is_last),
        )
        plans.insert(0, next_stage)
    return plans


def _cost_by_kind(stage: ResolvedStage, window: ReadWindow) -> CallCost:
    """The cost of a scorer that states none, and so is taken to compute all of its halo."""
    detector = stage.detector
    usual = FILTER_VOXEL_NS if detector.is_cheap else MODEL_VOXEL_NS
    return CallCost(window.halo[-window.ndim :], detector.voxel_ns or usual)


def require_whole_objects(stage: ResolvedStage) -> None:
    """Refuse to skip blocks of a last stage whose objects could then be cut."""
    if stage.object_kind.could_be_cut:
        raise InputError(
            f"stage {stage.index}: {type(stage.object_kind).__name__} joins fragments but is not followed, so a "
            "skipped block could cut its objects. Run it with no gate, mask, region or recall, or derive it from "
            "ComponentKind."
        )


def _area(stage: ResolvedStage, region: Box | None, next_stage: StagePlan | None) -> Box | None:
    """The box of the stage's level that bears on `region`."""
    if region is None:
        return None
    if next_stage is None:
        area = map_box(region, stage.image.levels[0], stage.level)
    else:
        wanted = next_stage.region_blocks.scale(next_stage.tiling.blocks.cell)
        area = map_box(wanted, next_stage.stage.level, stage.level).grow(stage.margin)
    return area.intersect(Box.of(stage.level.shape))


def _moved(mask: ResolvedStage, level: Level) -> ResolvedStage:
    """A mask's stage, moved to `level`. The default margin is there for a gate's coarseness, so it goes."""
    voxel_size = level.voxel_size or [None] * len(level.shape)
    margin = []
    for axis, size in enumerate(validation.per_axis("margin", mask.settings.margin or 0, mask.image.axes, 0)):
        if not isinstance(size, str):
            size = size * mask.level.factors[axis] / level.factors[axis]
        margin.append(math.ceil(units.in_voxels("margin", size, voxel_size[axis]) - 1e-9))
    return dataclasses.replace(mask, level=level, margin=tuple(margin))


def first_mask(stage_plan: StagePlan) -> BlockSet:
    """All of the first stage's blocks in the region."""
    if stage_plan.extent.cells(stage_plan.tiling.groups.cell).size > MAX_GROUPS:
        raise InputError(
            f"the first stage would run {stage_plan.region_blocks.size:.1e} blocks, past the limit of "
            f"{MAX_GROUPS * math.prod(stage_plan.tiling.per_group):.1e}. "
            "Start with a gate at a coarser level, or give a region."
        )
    return BlockSet.covering(stage_plan.tiling, stage_plan.extent)
