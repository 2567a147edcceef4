"""An image's own mask in a cohort, which takes the place of the recipe's."""

import dataclasses
import math
from typing import Any, cast

from cascade_dask.cascade import Cascade, Stage
from cascade_dask.detectors import Mask
from cascade_dask.errors import InputError
from cascade_dask.image import Image

# A mask's level changes only the time, and this many voxels are looked up in a moment.
_GATE_VOXELS = 2**24


def _masks(cascade: Cascade) -> list[int]:
    return [index for index, gate in enumerate(cascade.stages[:-1]) if gate.model.is_mask]


def require_one_mask(cascade: Cascade) -> None:
    if len(found := _masks(cascade)) > 1:
        raise InputError(
            f"the list of images has a column of masks, and the recipe has {len(found)} mask gates that they could "
            "replace. Leave one mask gate in the recipe, or none."
        )


def with_own_mask(cascade: Cascade, path: str | None, image: Image) -> Cascade:
    """`cascade` with the mask at `path`. It takes the other keys of the recipe's mask gate, if there is one."""
    if path is None:
        return cascade
    stages = list(cascade.stages)
    if found := _masks(cascade):
        gate = stages[found[0]]
        stages[found[0]] = dataclasses.replace(gate, detector=dataclasses.replace(cast(Mask, gate.model), path=path))
    else:
        ladder = image.all_levels()
        small = (index for index, level in enumerate(ladder) if math.prod(level.shape) <= _GATE_VOXELS)
        stages.insert(0, Stage(Mask(path), next(small, len(ladder) - 1)))
    return dataclasses.replace(cascade, stages=stages)


def without_own_mask(decision: dict[str, Any], cascade: Cascade, path: str | None) -> dict[str, Any]:
    """A calibration of `with_own_mask(cascade, path)`, as one of `cascade` itself."""
    if path is None or _masks(cascade):
        return decision
    gates = [gate | {"source": gate["source"] - 1} if "source" in gate else gate for gate in decision["gates"][1:]]
    return decision | {"gates": gates}
