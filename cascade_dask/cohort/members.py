"""The images of a cohort, and the checks that compare each with those before it."""

import json
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from cascade_dask import validation
from cascade_dask.cascade import Cascade
from cascade_dask.errors import InputError
from cascade_dask.image import Image


@dataclass(frozen=True, eq=False)
class Member:
    """An image of a cohort: its place in the list from 0, its name, how to open it, and the path of its own mask."""

    index: int
    name: str
    open: Callable[[], Image]
    mask: str | None


class MemberChecks:
    """Refuses an image for what shows only once it is open. It must be given the images in the list's order."""

    def __init__(self, cascade: Cascade) -> None:
        self._cascade = cascade
        self._first: tuple[str, tuple[str, ...]] | None = None
        self._name_by_files: dict[Hashable, str] = {}

    def check(self, member: Member, image: Image) -> None:
        """Raise InputError if `image` must not be counted with the earlier ones."""
        self._require_same_markers(member, image)
        self._require_new(member, image)

    def _require_same_markers(self, member: Member, image: Image) -> None:
        """A channel's index must not pick one marker in this image, and another in the first."""
        if self._first is None:
            self._first = member.name, image.channel_names
        first_name, first_channels = self._first
        markers_there = [validation.folded(name) for name in first_channels]
        markers_here = [validation.folded(name) for name in image.channel_names]
        for index, stage in enumerate(self._cascade.stages):
            for channel in validation.listed(stage.channel):
                if not isinstance(channel, int) or not 0 <= channel < min(len(markers_there), len(markers_here)):
                    continue
                if markers_there[channel] != markers_here[channel] and markers_there[channel] in markers_here:
                    raise InputError(
                        f"stage {index}: channel {channel} is {image.channel_names[channel]} here, but "
                        f"{first_channels[channel]} in {first_name}. Give the stage's channel by name."
                    )

    def _require_new(self, member: Member, image: Image) -> None:
        """Each file of a multi-file image opens as that whole image."""
        if len(image.paths) < 2:
            return
        files = frozenset(map(os.path.realpath, image.paths))
        options = json.dumps(image.options, default=str)
        earlier = self._name_by_files.setdefault((files, options, member.mask), member.name)
        if earlier != member.name:
            raise InputError(f"it is a file of the same image as {earlier}, and would be counted twice. List one.")
