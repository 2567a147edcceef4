"""What a call of a detector is expected to cost.

Costs are counted and not timed, so that one image and one seed always give the same calls and the same calibration.
They are in nanoseconds of one core of a recent processor, and only their ratios matter.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cascade_dask.image import Array

CALL_NS = 30_000.0
"""What the engine spends on any call."""
MULTIPLICATION_NS = 0.018
"""Of a convolution. It was measured on a small 3D U-Net and a ResNet U-Net, which agree to within a third."""
FILTER_VOXEL_NS = 10.0
MODEL_VOXEL_NS = 200.0
"""A voxel of a detector whose cost is not known is taken to cost as much as one of a small 3D U-Net."""


@dataclass(frozen=True)
class CallCost:
    """The cost of a call: `call_ns`, and `voxel_ns` for each voxel of its core grown by `paid_halo`.

    `paid_halo` has an entry for each of the scorer's axes. It is less than the halo if later layers need less of that.
    """

    paid_halo: tuple[float, ...]
    voxel_ns: float = MODEL_VOXEL_NS
    call_ns: float = CALL_NS

    def of(self, shapes: Array) -> Array:
        """The cost of calls whose cores have the shapes in the rows of `shapes`."""
        return np.asarray(self.call_ns + self.voxel_ns * (shapes + np.multiply(self.paid_halo, 2)).prod(axis=-1))
