"""The options of `open_image` that every function which takes an image also takes."""

from collections.abc import Sequence
from typing import TypedDict

from cascade_dask.image.formats import VoxelSize


class Opening(TypedDict, total=False):
    axes: str | Sequence[str] | None
    channel: int | str | Sequence[int | str] | None
    time: int | None
    series: int | str | None
    voxel_size: VoxelSize | Sequence[VoxelSize] | None
