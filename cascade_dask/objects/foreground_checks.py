"""Refuses a user's `foreground` whose objects would depend on the blocks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cascade_dask.errors import InputError
from cascade_dask.objects.kind import BlockScores
from cascade_dask.objects.measures import Measure, with_sources
from cascade_dask.objects.runs import Foreground


def checked(
    foreground_of: Callable[[BlockScores], Foreground], output: BlockScores, measures: Sequence[Measure]
) -> Foreground:
    """The foreground of one block."""
    found = foreground_of(output)
    if not isinstance(found, Foreground):
        raise InputError(f"foreground returned a {type(found).__name__}, but must return a Foreground")
    shape = output.scores.shape
    if found.mask.shape != shape or found.mask.dtype != bool:
        raise InputError(f"the foreground's mask is {found.mask.dtype} {found.mask.shape}, but must be bool {shape}")
    if found.labels is not None and (found.labels.shape != shape or (found.labels[found.mask] % 1).any()):
        raise InputError(f"the foreground's labels must be whole numbers in an array of shape {shape}")
    for measure in with_sources(measures, output.values):
        if measure.source not in found.values:
            raise InputError(
                f"the source of {measure.name!r} is {measure.source!r}, but the foreground's values are "
                f"{list(found.values)}. Add yours to output.values."
            )
    if (found.mask & (output.scores <= output.threshold)).any():
        raise InputError("the foreground's mask has voxels that are not above the threshold. Lower the threshold.")
    if found.mask.any() and not _is_same_when_cut(foreground_of, output, found):
        raise InputError(
            "the foreground of a voxel depends on other voxels, so objects would change at the edges of blocks. "
            "Do that work in the detector, which gets a halo."
        )
    return found


def _is_same_when_cut(
    foreground_of: Callable[[BlockScores], Foreground], output: BlockScores, whole: Foreground
) -> bool:
    """Whether the block's last part, from the middle one of its foreground voxels on, has the same foreground alone."""
    voxels = np.flatnonzero(whole.mask)
    corner = np.unravel_index(voxels[len(voxels) // 2], whole.mask.shape)
    part: tuple[Any, ...] = (..., *(slice(first, None) for first in corner))
    core = output.core
    for axis, first in enumerate(corner, len(core.lo) - len(corner)):
        core = core.along(axis, core.lo[axis] + int(first), core.hi[axis])
    intensities = None if output.intensities is None else output.intensities[part]
    alone = foreground_of(BlockScores(core, output.scores[part], output.threshold, intensities))
    if not np.array_equal(alone.mask, whole.mask[part]):
        return False
    pairs = [(alone.values[source], values) for source, values in whole.values.items()]
    if alone.labels is not None and whole.labels is not None:
        pairs.append((alone.labels, whole.labels))
    return all(np.allclose(own[..., alone.mask], full[part][..., alone.mask], equal_nan=True) for own, full in pairs)
