from __future__ import annotations

from typing import TYPE_CHECKING

from cascade_dask.cli import options as o
from cascade_dask.cli.output import print_json, print_table

if TYPE_CHECKING:
    from cascade_dask.image import Image


def info(
    image: o.ImagePath,
    opening: o.Opening = o.AS_STORED,
    as_json: o.Json = False,
) -> None:
    """Show an image's axes, channels and levels."""
    show_image(opening.open(image), as_json)


def show_image(found: Image, as_json: bool) -> None:
    from cascade_dask.geometry import Box
    from cascade_dask.image.region import own_coordinates

    if as_json:
        print_json(found.describe())
        return
    named = f"s: {', '.join(found.channel_names)}" if found.channels > 1 else ""
    print(found.location)
    print(f"axes {', '.join(found.axes)}; {found.dtype}; {found.channels} channel{named}")
    if any(found.origin):
        extent = own_coordinates(Box.of(found.levels[0].shape), found).describe(found.axes)
        print(f"level 0 spans {extent}; --region and the table of objects use these coordinates")
    print()
    count = min(max(len(found), 4), len(found.all_levels()))
    print_table(
        ["level", "shape", "factors", "voxel size (um)", "chunks"],
        map(found.level_cells, range(count)),
    )
