"""The levels at which calibration tries a gate, and how a tuned recipe names them."""

from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.stages import NEAR
from cascade_dask.image import Image

_MOST_LEVELS = 4
_FEWEST_LEVELS = 2
"""Each level tried costs a survey. Levels that are not stored cost most, so they only make up the fewest. Guesses."""


def coarser_levels(last: StagePlan) -> list[int]:
    """The next few levels after the last stage's: the first of them, and those whose voxels fit in a block."""
    first = last.stage.level_index + 1
    stop = max(min(len(last.image), first + _MOST_LEVELS), first + _FEWEST_LEVELS)
    block_width = last.tiling.blocks.cell[-1] * last.stage.level.factors[-1]
    levels = list(enumerate(last.image.all_levels()))[first:stop]
    return [index for index, level in levels if index == first or level.factors[-1] <= block_width]


def level_name(image: Image, index: int) -> int | str:
    """A level's pixel size, since an index means different things in different files; or else its index.

    The size is used only where it is known, and would not be taken for another level's.
    """
    sizes = [level.voxel_size[-1] for level in image.all_levels() if level.voxel_size]
    if not sizes:
        return index
    size = sizes[index]
    has_close_coarser_level = any(other != size and other <= size * NEAR for other in sizes[index + 1 :])
    if has_close_coarser_level or sizes.index(size) != index:
        return index
    return f"{size:.6g} um"
