"""The command `calibrate`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from cascade_dask.cli import options as o
from cascade_dask.cli.output import print_json, print_table, prints_to_stderr


def calibrate(
    recipe: o.Recipe,
    image: o.ImagePath,
    out: Annotated[Path, Option("--out", "-o", help="The tuned recipe to write.")],
    recall: Annotated[float, Option(help="The share of the dense run's objects to find.")] = 0.99,
    seed: Annotated[int | None, Option(help="Fixes the sample; the recipe's by default.")] = None,
    region: o.Region = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier tuned recipe.")] = False,
    workers: o.Workers = None,
    scheduler: o.Scheduler = None,
    cluster: o.Cluster = None,
    scratch: Annotated[str | None, Option(help="A folder or URL that workers on other machines reach.")] = None,
    device: o.Device = "auto",
    opening: o.ImageArguments = o.AS_STORED,
    as_json: o.Json = False,
) -> None:
    """Tune a recipe's gates for a recall, or learn a gate if it has none. Needs no labels."""
    import cascade_dask as cd
    from cascade_dask.recipe import RECIPE, cascade_files
    from cascade_dask.storage.guard import check_output

    cascade = cd.load_cascade(recipe)
    opened = opening.open(image)
    target = check_output(out, RECIPE, [recipe, cluster, *cascade_files(cascade), *opened.paths], overwrite)
    if not scratch and (scheduler or cluster):
        scratch = str(target.parent)
    with prints_to_stderr():
        tuned = cd.calibrate(
            cascade,
            opened,
            recall,
            seed=seed,
            client=scheduler,
            cluster=cluster,
            workers=workers,
            device=device,
            region=region,
            scratch=scratch or None,
            storage_options=opening.storage_options,
        )
    cd.save_cascade(tuned, target, overwrite=overwrite)
    figures = dict(tuned.calibration or {})
    if as_json:
        print_json(figures)
        return
    rows = [
        [index, stage.detector.kind, stage.level, f"{stage.threshold:.5g}", stage.margin, stage.block]
        for index, stage in enumerate(tuned.stages)
    ]
    print_table(["stage", "detector", "level", "threshold", "margin", "block"], rows)
    show_calibration(figures)
    print(f"Written to {out}")


def show_calibration(figures: Mapping[str, Any]) -> None:
    """Print what a calibration expects, and its notes."""
    if not figures["dense"]:
        print(
            f"\nCalibration: recall about {figures['recall_estimate']:.3f} ({figures['recall_asked']:g} asked), from "
            f"{figures['objects']:,} objects in {figures['blocks_sampled']:,} sampled blocks. Expected: "
            f"{figures['fine_share']:.1%} of the last stage's dense work, and {figures['speed_up']:.1f} times the "
            "dense speed on this image, with start-up and the calibration counted."
        )
    for note in figures["notes"]:
        print(note)
