"""The command `pyramid`."""

from typing import Annotated

from typer import Option

from cascade_dask.cli import options as o
from cascade_dask.cli.info import show_image


def pyramid(
    image: o.ImagePath,
    out: Annotated[str, Option("--out", "-o", help="The OME-Zarr folder to write, local or a URL.")],
    method: Annotated[str, Option(help="mean, or max, which keeps small bright objects visible.")] = "mean",
    levels: Annotated[int | None, Option(help="How many; by default, until no side is longer than 256.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the pyramid in the output folder.")] = False,
    workers: o.Workers = None,
    scheduler: o.Scheduler = None,
    opening: o.ImageArguments = o.AS_STORED,
    as_json: o.Json = False,
) -> None:
    """Write an image as a sharded OME-Zarr pyramid. The same command resumes it."""
    import cascade_dask as cd

    written = cd.write_pyramid(
        opening.open(image),
        out,
        method=method,
        levels=levels,
        client=scheduler,
        workers=workers,
        overwrite=overwrite,
        storage_options=opening.storage_options,
    )
    show_image(written, as_json)
