"""The size of block at which the last stage should cost least, for objects of a given size."""

import math

import numpy as np

from cascade_dask.engine.layout import StagePlan
from cascade_dask.geometry import Shape
from cascade_dask.image import Array

_CALL_VOXELS = 2**15
"""What a call of the detector costs besides its voxels, counted in voxels. A guess."""
_FACTORS = (0.25, 0.5, 2)
"""The sides that are tried, as multiples of the present block's."""
_WORTH_CHANGING = 0.8
"""Another block costs a second calibration, so it must bring the cost down to this share. A guess."""


def cost_per_voxel(stage_plan: StagePlan) -> float:
    """What the stage costs for each voxel of a block, counted in voxels read."""
    block = stage_plan.tiling.blocks.cell
    return _call_cost(stage_plan, block) / math.prod(block)


def better_block(stage_plan: StagePlan, object_size: Array) -> Shape | None:
    """A block that costs much less for each object than the plan's, if there is one.

    Small blocks fit closely round an object, and large ones spend less on halos.
    """
    present = stage_plan.tiling.blocks.cell
    level_shape = stage_plan.stage.level.shape
    align = np.array(stage_plan.window.align)
    is_scorer_axis = np.arange(len(present)) >= len(present) - stage_plan.window.ndim

    def scaled(factor: float) -> Shape:
        sides = np.minimum(np.ceil(np.multiply(present, factor) / align) * align, level_shape)
        return tuple(np.where(is_scorer_axis, sides, present).astype(int).tolist())

    def cost_per_object(block: Shape) -> float:
        # An object at a random place touches this many blocks along each axis, on average.
        touched = np.minimum(1 + object_size / block, np.ceil(np.divide(level_shape, block)))
        return float(touched.prod()) * _call_cost(stage_plan, block)

    best = min(map(scaled, _FACTORS), key=cost_per_object)
    return best if cost_per_object(best) < _WORTH_CHANGING * cost_per_object(present) else None


def _call_cost(stage_plan: StagePlan, block: Shape) -> float:
    with_halo = np.minimum(np.add(block, np.multiply(stage_plan.window.halo, 2)), stage_plan.stage.level.shape)
    return float(with_halo.prod()) + _CALL_VOXELS
