"""The command `export`."""

from typing import Annotated

from typer import Option

from cascade_dask.cli import options as o
from cascade_dask.cli.output import print_json
from cascade_dask.formatting import counted


def export(
    out: o.RunFolder,
    to: Annotated[str, Option(metavar="FORMAT", help="csv, napari, qupath, neuroglancer or coco.")],
    path: Annotated[
        str,
        Option(
            "--out", "-o", metavar="PATH", help="A file; for neuroglancer, or a cohort in any format but csv, a folder."
        ),
    ],
    physical: Annotated[bool, Option("--physical", help="napari: in the image's own units, not voxels.")] = False,
    url: Annotated[str | None, Option(help="neuroglancer: where PATH will be served, if not on port 9000.")] = None,
    skip_failed: Annotated[
        bool, Option("--skip-failed", help="Export a cohort without the images that failed.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier export at PATH.")] = False,
    storage: o.Storage = None,
    as_json: o.Json = False,
) -> None:
    """Write a run's or a cohort's objects for a spreadsheet, napari, QuPath, Neuroglancer or a reader of COCO."""
    from cascade_dask.export.write import DEFAULT_URL, export_objects
    from cascade_dask.results.cohort import Cohort, as_output

    result = as_output(out, o.storage_options(storage))
    written = export_objects(result, to, path, physical=physical, url=url, skip_failed=skip_failed, overwrite=overwrite)
    failed = list(result.failed) if isinstance(result, Cohort) else []
    if as_json:
        outcome = {"path": str(written), "objects": result.count}
        print_json(outcome | {"failed": failed} if failed else outcome)
        return
    without = f", without {counted(len(failed), 'failed image')}" if failed else ""
    print(f"{result.count:,} objects written to {written}{without}")
    if to.strip().lower() == "neuroglancer":
        address = url or DEFAULT_URL
        print(f"Serve that folder at {address} with CORS, and paste its state.json into Neuroglancer's editor {{}}.")
