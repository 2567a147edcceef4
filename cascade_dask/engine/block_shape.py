"""The shape of a stage's blocks."""

import math
from collections.abc import Sequence

import numpy as np

from cascade_dask.cascade import Cascade
from cascade_dask.detectors.base import InputSpec
from cascade_dask.engine.groups import thinned
from cascade_dask.engine.stages import ResolvedStage
from cascade_dask.engine.window import ReadWindow
from cascade_dask.errors import InputError
from cascade_dask.geometry import Shape

MAX_BLOCK_VOXELS = 2**31
# By the number of axes that a detector sees. A usual block is milliseconds of work for the cheapest detector.
_USUAL_SIDE = {1: 4096, 2: 256, 3: 64}
_LONGEST_SIDE = {1: 2**20, 2: 2048, 3: 256}
_MOST_PLANES = 4
"""The depth of a block for a detector that works plane by plane."""
_NEARLY_WHOLE = 1.25
"""An axis that is at most this much longer than a block is not divided, which would leave a sliver."""
_SMALL_SIDE = {1: 256, 2: 32, 3: 16}
"""The side of a block that shares its calls: about that of a cell, and long enough that few blocks are followed."""
_LEAST_SMALL_SIDE = 4
_ROUND_UP = 0.25
"""A side is rounded down to a power of two, unless it is nearly the next one."""


def choose_block(cascade: Cascade, stage: ResolvedStage, window: ReadWindow, next_block: Shape | None) -> Shape:
    """The block that the user gave, or else a default. `next_block` is that of the stage after a gate."""
    if stage.block is not None:
        block = stage.block
    elif cascade.rule == "chunk" and next_block is not None and not any(window.tile):
        block = next_block  # The paper's cascade has blocks of one shape at every level.
    else:
        block = _default_block(cascade, stage, window)
    return _checked(block, stage, window)


def suits_small_blocks(cascade: Cascade, stage: ResolvedStage) -> bool:
    """Whether a last stage behind gates gains by small blocks that share calls, and its settings allow them."""
    is_stated = stage.block is not None or cascade.rule == "chunk"
    # Which blocks are accepted depends on their size, and so would the objects.
    has_accepted_blocks = any(gate.accept is not None for gate in cascade.stages)
    # A cheap detector's time goes on decoding chunks, of which small blocks would skip no more.
    return stage.object_kind.is_followed and not (is_stated or has_accepted_blocks or stage.detector.is_cheap)


def flags_small_blocks(gates: Sequence[ResolvedStage]) -> bool:
    """Whether a last stage behind these gates should have small blocks."""
    # A gate from labels misses the last stage's other objects, unless large blocks take them in. One that has been
    # calibrated against the last stage has a margin.
    needs_large = any(gate.detector.is_trained_on_labels and gate.settings.margin is None for gate in gates)
    return any(gate.detector.reads_voxels for gate in gates) and not needs_large


def small_block(stage: ResolvedStage, window: ReadWindow, largest_call: Shape) -> tuple[Shape, Shape]:
    """A small block, and how many of those along each axis make a call area of about `largest_call`."""
    plane_axes = len(window.halo) - window.ndim
    voxel_size = np.array(stage.level.voxel_size or [1.0] * len(window.halo))
    block = [1] * plane_axes
    for axis in range(plane_axes, len(window.halo)):
        # About a cube in micrometres.
        side = _SMALL_SIDE[window.ndim] * voxel_size[plane_axes:].min() / voxel_size[axis]
        side = max(2 ** math.floor(math.log2(side) + _ROUND_UP), _LEAST_SMALL_SIDE)
        block.append(min(math.ceil(side / window.align[axis]) * window.align[axis], stage.level.shape[axis]))
    # Powers of two, as groups are.
    per_area = (
        1 << (math.ceil(length / side) - 1).bit_length() for length, side in zip(largest_call, block, strict=True)
    )
    return tuple(block), tuple(per_area)


def whole_block(stage: ResolvedStage, input_spec: InputSpec, largest_call: int) -> Shape:
    """The one block of a detector that no halo satisfies: all of the level, or of a plane if it takes planes."""
    shape = stage.level.shape[-input_spec.ndim :]
    if input_spec.tile:
        room = tuple(np.subtract(input_spec.tile, np.multiply(input_spec.trim or 0, 2)).tolist())
        fits = np.less_equal(shape, room).all()
        limit = f"the network's fixed input of {list(room)}"
        example = f"block = {list(room)} and halo = 0"
    else:
        fits = math.prod(shape) <= largest_call
        limit = f"the limit of {largest_call:,} voxels"
        side = 2 ** ((largest_call.bit_length() - 2) // input_spec.ndim)
        example = f"block = {side} and halo = {side // 8}"
    if not fits:
        raise InputError(
            "the detector's output depends on the block shape, and no halo is enough. That comes of scaling or "
            "thresholding by the block's own statistics (Otsu, percentiles, instance or group normalisation), of "
            "working on whole objects (filling holes, hysteresis, watersheds, clearing the border), or of "
            "randomness. It could run as one "
            f"block, but level {stage.level_index} has shape {list(shape)}, past {limit}. Use fixed values in the "
            "detector or a coarser level, or accept the seams of a stated grid by giving the stage both block and "
            f"halo, such as {example}. If the detector numbers its objects, set instances = true."
        )
    return (1,) * (len(stage.level.shape) - input_spec.ndim) + shape


def _default_block(cascade: Cascade, stage: ResolvedStage, window: ReadWindow) -> Shape:
    """A block that is small enough to skip much, and large enough that the halo is not most of the work."""
    plane_axes = len(window.halo) - window.ndim
    has_stated_halo = stage.halo is not None or stage.detector.states_halo
    # Under the rule "chunk", a gate's blocks decide what it flags, so they are left as they are.
    is_free_gate = stage.index < len(cascade.stages) - 1 and cascade.rule != "chunk"
    # Networks have wide halos. A first gate runs everywhere, so small blocks would skip nothing.
    is_large = (stage.detector.uses_gpu and not has_stated_halo) or (is_free_gate and stage.index == 0)
    block = []
    for axis, extent in enumerate(stage.level.shape):
        if stage.image.axes[axis] == "t":
            block.append(1)
        elif axis < plane_axes:
            block.append(min(stage.level.chunks[axis], _MOST_PLANES))
        elif window.tile[axis]:
            block.append(max(window.largest_block(axis), window.align[axis]))
        else:
            side = _USUAL_SIDE[window.ndim] * (2 if is_large else 1)
            while side < min(_least_side(stage, window, axis), _LONGEST_SIDE[window.ndim]):
                side *= 2
            side = math.ceil(side / window.align[axis]) * window.align[axis]
            block.append(extent if extent < _NEARLY_WHOLE * side else side)
    return thinned(tuple(block), stage, window) if has_stated_halo and is_free_gate else tuple(block)


def _least_side(stage: ResolvedStage, window: ReadWindow, axis: int) -> int:
    """How long a default block must be for its halo."""
    if stage.detector.states_halo:
        return 4 * window.halo[axis]
    stated = 0 if stage.halo is None else 4 * stage.halo[axis]
    # A halo that was measured on a GPU can differ a little between devices, and must not move the blocks.
    return stated if stage.detector.uses_gpu else max(stated, 2 * window.halo[axis])


def _checked(block: Shape, stage: ResolvedStage, window: ReadWindow) -> Shape:
    """`block`, cut to the level, if the detector can take it."""
    block = tuple(map(min, block, stage.level.shape))
    read = [min(n + 2 * halo, extent) for n, halo, extent in zip(block, window.halo, stage.level.shape, strict=True)]
    if math.prod(read) > MAX_BLOCK_VOXELS:
        raise InputError(
            f"a block with its halo has shape {tuple(read)}, past the limit of {MAX_BLOCK_VOXELS:.1e} voxels. "
            "Use a smaller block or halo."
        )
    for axis, (size, tile, align) in enumerate(zip(block, window.tile, window.align, strict=True)):
        whole = stage.level.shape[axis] <= tile - 2 * window.trim[axis]
        # A block that is no whole number of strides can begin anywhere within one.
        spanned = size + align - 1 if size % align else size
        if tile and not whole and spanned > window.largest_block(axis):
            raise InputError(
                f"the network takes inputs of {tile} voxels, too few for a block of {size} with a halo of "
                f"{window.halo[axis]} on each side. "
                "Use a smaller block or halo, or export it with larger or free sizes."
            )
    return block
