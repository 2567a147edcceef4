"""The command `report`."""

from typing import Annotated, Any

from typer import Option

from cascade_dask.cli import options as o
from cascade_dask.cli.output import print_json
from cascade_dask.errors import InputError


def report(
    out: o.RunFolder,
    path: Annotated[str | None, Option("--out", "-o", help="Write this file, and not OUT/report.html.")] = None,
    image: Annotated[str | None, Option(help="The run's image, if it has moved.")] = None,
    no_image: Annotated[bool, Option("--no-image", help="Draw blocks and outlines, and read no voxel.")] = False,
    time: Annotated[int | None, Option(help="The overview's time point; by default the fullest.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier report at -o.")] = False,
    storage: o.Storage = None,
    as_json: o.Json = False,
) -> None:
    """Draw a run's report.html again, reading more of the image than the run did."""
    import cascade_dask as cd
    from cascade_dask.results.cohort import as_output

    if image and no_image:
        raise InputError("--image names an image, and --no-image leaves it out. Give one of them.")
    options = o.storage_options(storage)
    result = as_output(out, options)
    source: Any = False if no_image else image
    if isinstance(result, cd.Result) and not no_image:
        source = result.open_image(image, options)
    written = cd.write_report(result, path, image=source, time=time, overwrite=overwrite)
    if as_json:
        print_json({"path": written})
    else:
        print(f"Written to {written}")
