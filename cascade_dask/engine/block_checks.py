"""Runs finished blocks again, to check that a detector is still the one that they came from.

A detector can depend on what its fingerprint does not show, such as a server or an environment variable.
"""

import math
from collections.abc import Sequence

import numpy as np

from cascade_dask.engine.detect import detection_for
from cascade_dask.engine.journal import BlockDigest
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.scorers import loaded_scorer
from cascade_dask.errors import InputError
from cascade_dask.executor.base import Executor

# Reduced precision on another device moves the voxels that lie near the threshold. Half precision keeps three digits,
# and each layer rounds to them; on a CPU only the order of sums can differ.
_GPU_TOLERANCE = 0.02
_GPU_FLIPPED_VOXELS = 3
_CPU_TOLERANCE = 1e-5


def digest_block(stage_plan: StagePlan, block: int) -> BlockDigest:
    """Run the detector on one block, and sum up its foreground."""
    with loaded_scorer(stage_plan.stage) as scorer:
        detection = detection_for(stage_plan, scorer)
        detection.fragments([np.array([block])])
    assert detection.digest is not None
    return detection.digest


def verify(executor: Executor, stage_plan: StagePlan, digests: Sequence[BlockDigest], folder: str) -> None:
    """Refuse to use the run in `folder` if the blocks of `digests` now come out differently."""
    gpu = stage_plan.stage.detector.uses_gpu
    again = executor.map(digest_block, [(stage_plan, old.block) for old in digests], gpu)
    for old, new in zip(digests, again, strict=True):
        if not _agree(old, new, gpu):
            box = stage_plan.tiling.blocks.box(old.block).describe(stage_plan.image.axes)
            raise InputError(
                f"{folder} holds another run: the detector's output has changed in stage {stage_plan.stage.index}, "
                f"block {box}. Give a new folder, or overwrite (--overwrite) to replace it."
            )


def _agree(old: BlockDigest, new: BlockDigest, gpu: bool) -> bool:
    tolerance = _GPU_TOLERANCE if gpu else _CPU_TOLERANCE
    if not math.isclose(old.voxels, new.voxels, rel_tol=tolerance, abs_tol=_GPU_FLIPPED_VOXELS if gpu else 0):
        return False
    if not old.voxels or not new.voxels:
        return True
    return math.isclose(old.score_sum / old.voxels, new.score_sum / new.voxels, rel_tol=tolerance)
