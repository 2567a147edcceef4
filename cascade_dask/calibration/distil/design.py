"""Whether a distilled gate could pay, and at which level."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from cascade_dask.calibration.budget import Budget
from cascade_dask.detectors.cost import MULTIPLICATION_NS
from cascade_dask.detectors.distilled.layers import halo_of, multiplications
from cascade_dask.geometry import Shape
from cascade_dask.image import Array

BATCH = 16
FOLDS = 3
"""Beside the gate itself, so many networks are each fitted without a part of the image, and are judged on that."""

# All of these are guesses, which were tried on real somas, synapses and mitochondria.
_LARGEST_CROP = {1: (258,), 2: (50, 50), 3: (12, 18, 18)}
_FEWEST_STEPS = 600
"""With 200, a gate for a composed brain missed more of its rare objects than were allowed."""
_MOST_STEPS = {1: 600, 2: 1200, 3: 800}
_STEP_NS = 1.5e6
_PASSES_PER_STEP = 3
_OTHER_VOXEL_NS = 8.0
"""What a gate spends on a voxel besides its convolutions."""
_GATE_SHARE = 0.25
_LEAST_GATE_COST = 0.012
"""The gate may cost this much, and this share of the objects' own work, or if less, of what it could save."""
_LEAST_SAVING_ON_TRIAL = 0.1


class Design(NamedTuple):
    """A network with `stride` at `level`, whose `cost` is a share of the dense run. It learns from crops of `crop`."""

    level: int
    stride: Shape
    crop: Shape
    cost: float
    step_ns: float

    def training_cost(self, budget: Budget, steps: int) -> float:
        return (FOLDS + 1) * steps * self.step_ns / budget.dense_ns

    def steps(self, budget: Budget, share: float) -> int:
        """How many steps of training cost `share` of the dense run, within limits."""
        affordable = int(share / self.training_cost(budget, 1))
        return min(max(affordable, _FEWEST_STEPS), _MOST_STEPS[len(self.stride)])


def choose_design(budget: Budget, surveyed_share: float, floor: float, object_size: Array) -> Design | None:
    """The finest level whose network is cheap enough, and sees a whole object from its edge. None if none would pay.

    `floor` is the work behind a perfect gate, and `object_size` is in voxels of the last stage.
    """
    last = budget.last
    could_save = budget.best_work - floor
    for index in range(last.stage.level_index, len(last.image.all_levels())):
        design = _design_at(budget, index)
        if design is None:
            return None
        scale = np.divide(last.image.level(index).factors, last.stage.level.factors)
        sees_objects = object_size[-1] <= scale[-1] * (halo_of(design.stride)[-1] + 1)
        is_coarsest = _design_at(budget, index + 1) is None
        if not is_coarsest and not (
            sees_objects and design.cost <= _GATE_SHARE * min(floor, could_save) + _LEAST_GATE_COST
        ):
            continue
        price = design.training_cost(budget, _FEWEST_STEPS) + design.cost * surveyed_share
        # It is expected to gain half of what it could. In a single run, that must pay for it at once.
        gain = could_save / 2 - design.cost
        least_gain = _LEAST_SAVING_ON_TRIAL if budget.is_trial else 0
        return design if gain > (least_gain if budget.is_reused else price) and price < budget.left else None
    return None


def _design_at(budget: Budget, index: int) -> Design | None:
    """None if the level's voxels are wider than a block, or it has no room for a crop."""
    last = budget.last
    if index >= len(last.image.all_levels()):
        return None
    level = last.image.level(index)
    ndim = last.window.ndim
    block = (np.multiply(last.tiling.blocks.cell, last.stage.level.factors) / level.factors)[-ndim:]
    shape = level.shape[-ndim:]
    if block[-1] < 1 or shape[-1] < _LARGEST_CROP[ndim][-1]:
        return None
    # A score stands for no more than half a block, or it would flag the neighbours too.
    stride = np.where(np.minimum(block, shape) >= 4, 2, 1)
    with_halo = np.ceil(block).astype(int) + np.multiply(halo_of(tuple(stride)), 2) + stride
    crop = np.min([with_halo, _LARGEST_CROP[ndim], shape], axis=0) // stride * stride
    return _costed(budget, index, tuple(stride.tolist()), tuple(crop.tolist()))


def _costed(budget: Budget, index: int, stride: Shape, crop: Shape) -> Design:
    last = budget.last
    channels = len(last.stage.channels)
    voxel_ns = MULTIPLICATION_NS * multiplications(stride, channels)
    step_ns = _STEP_NS + _PASSES_PER_STEP * BATCH * math.prod(crop) * voxel_ns
    return Design(index, stride, crop, budget.of_gate(index, voxel_ns + _OTHER_VOXEL_NS, channels), step_ns)
