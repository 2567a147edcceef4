"""The options of `open_image` that every function which takes an image also takes."""

from collections.abc import Sequence
from typing import TypedDict


class Opening(TypedDict, total=False):
    axes: str | Sequence[str] | None
    channel: int | str | Sequence[int | str] | None
    time: int | None
    series: int | str | None
    voxel_size: float | str | Sequence[float | str] | Sequence[Sequence[float | str]] | None
