"""The command `info`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cascade_dask.cli import options as o
from cascade_dask.cli.output import print_json, print_table

if TYPE_CHECKING:
    from cascade_dask.image import Image

# An image with fewer stored levels is shown with some that a gate could have computed.
_FEWEST_LEVELS = 4


def info(
    image: o.ImagePath,
    opening: o.ImageArguments = o.AS_STORED,
    as_json: o.Json = False,
) -> None:
    """Show an image's axes, channels and levels."""
    show_image(opening.open(image), as_json)


def show_image(image: Image, as_json: bool) -> None:
    """Print an image's axes, channels and levels."""
    from cascade_dask.geometry import Box
    from cascade_dask.image.region import own_coordinates

    if as_json:
        print_json(image.describe())
        return
    channels = f"{image.channels} channels: {', '.join(image.channel_names)}" if image.channels > 1 else "1 channel"
    print(image.location)
    print(f"axes {', '.join(image.axes)}; {image.dtype}; {channels}")
    if any(image.origin):
        extent = own_coordinates(Box.of(image.levels[0].shape), image).describe(image.axes)
        print(f"level 0 spans {extent}; --region and the table of objects use these coordinates")
    print()
    count = min(max(len(image), _FEWEST_LEVELS), len(image.all_levels()))
    print_table(["level", "shape", "factors", "voxel size (um)", "chunks"], map(image.level_cells, range(count)))
