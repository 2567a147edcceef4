"""Each stage's blocks and groups, and how one stage's detections flag the next one's blocks."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from cascade_dask import units, validation
from cascade_dask.cascade import Cascade, Stage
from cascade_dask.detectors.base import InputSpec
from cascade_dask.engine.groups import blocks_per_group, thinned
from cascade_dask.engine.stages import ResolvedStage
from cascade_dask.engine.window import ReadWindow
from cascade_dask.errors import InputError, in_stage
from cascade_dask.geometry import Box, Grid, Ints, Level, Shape, map_bounds, map_box
from cascade_dask.geometry.blocks import BlockSet, Tiling
from cascade_dask.image import Image

MAX_GROUPS = 10**7
MAX_BLOCK_VOXELS = 2**31
_SIDE = {1: 4096, 2: 256, 3: 64}
_LONGEST_SIDE = {1: 2**20, 2: 2048, 3: 256}


@dataclass(frozen=True)
class StagePlan:
    """All that a task needs to know of its stage.

    `area` is the box of this level that is asked about, or None for all of it. `follows` says whether objects can
    reach skipped blocks and are then followed; a box is whole as its block reports it. The last gate scores the
    blocks of `watched_stage` for `Hints`. If it `compares_faces`, neighbouring blocks must agree where they meet.
    The last stage reports only the objects that touch all of its `masks`, which are at its own level.
    """

    stage: ResolvedStage
    window: ReadWindow
    tiling: Tiling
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
        home = after.region_blocks.scale(after.tiling.blocks.cell)
        return BlockSet.of(after.tiling, after.tiling.blocks.touched(np.maximum(lo, home.lo), np.minimum(hi, home.hi)))


def lay_out(
    cascade: Cascade,
    image: Image,
    stages: Sequence[ResolvedStage],
    input_specs: Sequence[InputSpec],
    region: Box | None,
    compared: Collection[int] = (),
) -> list[StagePlan]:
    """A plan for each stage. Those whose index is in `compared` compare their blocks' faces."""
    plans: list[StagePlan] = []
    area, level = region, image.levels[0]
    for bound, input_spec in zip(reversed(stages), reversed(input_specs), strict=True):
        with in_stage(bound.index):
            window = ReadWindow.of(input_spec, len(image.axes))
            by_chunk = cascade.rule == "chunk"
            inherited = plans[0].tiling.blocks.cell if by_chunk and plans and not any(window.tile) else None
            block = _checked(bound.block or inherited or _block(bound, cascade, image, window), bound, window)
            if area is not None:
                # A gate looks wherever a detection could flag a block of the next stage's area.
                area = map_box(area, level, bound.level).grow(bound.margin if plans else [0])
                area = area.intersect(Box.of(bound.level.shape))
            tiling = Tiling(Grid(bound.level.shape, block), blocks_per_group(bound, block, image))
            follows = not (plans or by_chunk or bound.finds_boxes) and (bound.index > 0 or area is not None)
            watched_stage = plans[0] if len(plans) == 1 and (cascade.audit_share or bound.accept is not None) else None
            compares = bound.index in compared
            masks = () if plans else tuple(_moved(stages[index], bound.level) for index in cascade.restricting)
            plans.insert(
                0,
                StagePlan(bound, window, tiling, area, bool(plans), by_chunk, follows, watched_stage, compares, masks),
            )
            area, level = area and plans[0].region_blocks.scale(block), bound.level
    return plans


def _moved(mask: ResolvedStage, level: Level) -> ResolvedStage:
    """A mask's stage, moved to `level`. The default margin is there for a gate's coarseness, so it goes."""
    voxel_size = level.voxel_size or [None] * len(level.shape)
    margin = []
    for axis, size in enumerate(validation.per_axis("margin", mask.settings.margin or 0, mask.image.axes, 0)):
        if not isinstance(size, str):
            size = size * mask.level.factors[axis] / level.factors[axis]
        margin.append(math.ceil(units.in_voxels("margin", size, voxel_size[axis]) - 1e-9))
    return dataclasses.replace(mask, level=level, margin=tuple(margin))


def first_mask(plan: StagePlan) -> BlockSet:
    if plan.extent.cells(plan.tiling.groups.cell).size > MAX_GROUPS:
        raise InputError(
            f"the first stage would run {plan.region_blocks.size:.1e} blocks, past the limit of "
            f"{MAX_GROUPS * math.prod(plan.tiling.per_group):.1e}. "
            "Start with a gate at a coarser level, or give a region."
        )
    return BlockSet.covering(plan.tiling, plan.extent)


def whole_block(bound: ResolvedStage, input_spec: InputSpec, largest_call: int) -> Shape:
    """The one block of a detector that no halo satisfies: all of the level, or of a plane if it takes planes."""
    shape = bound.level.shape[-input_spec.ndim :]
    if input_spec.tile:
        room = tuple(np.subtract(input_spec.tile, np.multiply(input_spec.trim or 0, 2)).tolist())
        fits, limit = np.less_equal(shape, room).all(), f"the network's fixed input of {list(room)}"
        example = f"block = {list(room)} and halo = 0"
    else:
        fits, limit = math.prod(shape) <= largest_call, f"the limit of {largest_call:,} voxels"
        side = 2 ** ((largest_call.bit_length() - 2) // input_spec.ndim)
        example = f"block = {side} and halo = {side // 8}"
    if not fits:
        raise InputError(
            "the detector's output depends on the block shape, and no halo is enough. That comes of scaling or "
            "thresholding by the block's own statistics (Otsu, percentiles, instance or group normalisation), of "
            "working on whole objects (filling holes, hysteresis, watersheds, clearing the border), or of "
            "randomness. It could run as one "
            f"block, but level {bound.level_index} has shape {list(shape)}, past {limit}. Use fixed values in the "
            "detector or a coarser level, or accept the seams of a stated grid by giving the stage both block and "
            f"halo, such as {example}. If the detector numbers its objects, set instances = true."
        )
    return (1,) * (len(bound.level.shape) - input_spec.ndim) + shape


def _block(bound: ResolvedStage, cascade: Cascade, image: Image, window: ReadWindow) -> Shape:
    """Small enough to skip much, and large enough that the halo is not most of the work."""
    stage = cascade.stages[bound.index]
    lead = len(window.halo) - window.ndim
    stated = stage.halo is not None or stage.model.states_halo
    # Networks have wide halos. A first gate runs everywhere, so small blocks would skip nothing.
    roomy = stage.model.uses_gpu and not stated
    roomy |= bound.index == 0 and len(cascade.stages) > 1 and cascade.rule != "chunk"
    block = []
    for axis, extent in enumerate(bound.level.shape):
        if axis < lead:
            block.append(1 if image.axes[axis] == "t" else min(bound.level.chunks[axis], 4))
        elif window.tile[axis]:
            block.append(max(window.largest_block(axis), window.align[axis]))
        else:
            side = _SIDE[window.ndim] * (2 if roomy else 1)
            while side < min(_least_side(stage, bound, window, axis), _LONGEST_SIDE[window.ndim]):
                side *= 2
            side = -(-side // window.align[axis]) * window.align[axis]
            block.append(extent if extent < 1.25 * side else side)
    # Under the rule "chunk", a gate's blocks decide what it flags.
    may_thin = stated and bound.index < len(cascade.stages) - 1 and cascade.rule != "chunk"
    return thinned(tuple(block), bound, image, window) if may_thin else tuple(block)


def _least_side(stage: Stage, bound: ResolvedStage, window: ReadWindow, axis: int) -> int:
    """How long a default block must be for its halo."""
    if stage.model.states_halo:
        return 4 * window.halo[axis]
    stated = 0 if bound.halo is None else 4 * bound.halo[axis]
    # A halo that was measured on a GPU can differ a little between devices, and must not move the blocks.
    return stated if stage.model.uses_gpu else max(stated, 2 * window.halo[axis])


def _checked(block: Shape, bound: ResolvedStage, window: ReadWindow) -> Shape:
    block = tuple(map(min, block, bound.level.shape))
    read = [min(n + 2 * halo, extent) for n, halo, extent in zip(block, window.halo, bound.level.shape, strict=True)]
    if math.prod(read) > MAX_BLOCK_VOXELS:
        raise InputError(
            f"a block with its halo has shape {tuple(read)}, past the limit of {MAX_BLOCK_VOXELS:.1e} voxels. "
            "Use a smaller block or halo."
        )
    for axis, (size, tile, align) in enumerate(zip(block, window.tile, window.align, strict=True)):
        whole = bound.level.shape[axis] <= tile - 2 * window.trim[axis]
        if tile and not whole and size + (align - 1 if size % align else 0) > window.largest_block(axis):
            raise InputError(
                f"the network takes inputs of {tile} voxels, too few for a block of {size} with a halo of "
                f"{window.halo[axis]} on each side. "
                "Use a smaller block or halo, or export it with larger or free sizes."
            )
    return block
