"""An image's own mask in a cohort, which takes the place of the recipe's."""

import dataclasses
import math
from typing import cast

from cascade_dask.calibration.decision import Decision, without_first_gate
from cascade_dask.cascade import Cascade, Stage
from cascade_dask.detectors import Mask
from cascade_dask.errors import InputError
from cascade_dask.image import Image

# A mask's level changes only the time, and this many voxels are looked up in a moment.
_GATE_VOXELS = 2**24


def _mask_gates(cascade: Cascade) -> list[int]:
    return [index for index, gate in enumerate(cascade.stages[:-1]) if gate.detector.is_mask]


def require_one_mask(cascade: Cascade) -> None:
    """Refuse a recipe in which it is unclear which mask an image's own replaces."""
    if len(found := _mask_gates(cascade)) > 1:
        raise InputError(
            f"the list of images has a column of masks, and the recipe has {len(found)} mask gates that they could "
            "replace. Leave one mask gate in the recipe, or none."
        )


def with_own_mask(cascade: Cascade, path: str | None, image: Image) -> Cascade:
    """`cascade` with the mask at `path`. It takes the other keys of the recipe's mask gate, if there is one."""
    if path is None:
        return cascade
    stages = list(cascade.stages)
    if found := _mask_gates(cascade):
        gate = stages[found[0]]
        stages[found[0]] = dataclasses.replace(gate, detector=dataclasses.replace(cast(Mask, gate.detector), path=path))
    else:
        levels = image.all_levels()
        small = (index for index, level in enumerate(levels) if math.prod(level.shape) <= _GATE_VOXELS)
        stages.insert(0, Stage(Mask(path), next(small, len(levels) - 1)))
    return dataclasses.replace(cascade, stages=stages)


def without_own_mask(decision: Decision, cascade: Cascade, path: str | None) -> Decision:
    """A calibration of `with_own_mask(cascade, path)`, as one of `cascade` itself."""
    if path is None or _mask_gates(cascade):
        return decision
    return without_first_gate(decision)
