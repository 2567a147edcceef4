"""The command `plan`."""

from cascade_dask.cli import options as o
from cascade_dask.cli.output import print_json, print_table, prints_to_stderr


def plan(
    recipe: o.Recipe,
    image: o.ImagePath,
    dense: o.Dense = False,
    region: o.Region = None,
    opening: o.ImageArguments = o.AS_STORED,
    as_json: o.Json = False,
) -> None:
    """Check a recipe against an image, and show what a run would do."""
    from rich.filesize import decimal

    import cascade_dask as cd

    cascade = cd.load_cascade(recipe)
    opened = opening.open(image)
    with prints_to_stderr():
        forecast = cd.plan(cascade.dense() if dense else cascade, opened, region=region)
    if as_json:
        print_json(forecast.to_dict())
        return
    print_table(*forecast.table())
    tried = " + ".join(str(stage.blocks_tried) for stage in forecast.stages)
    print(
        f"\nA worker needs about {decimal(forecast.worker_bytes)}. Estimates rest on {tried} blocks.",
        *forecast.notes,
        sep="\n",
    )
