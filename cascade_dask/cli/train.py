"""The command `train`."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from cascade_dask.cli import options as o
from cascade_dask.cli.calibrate import show_calibration
from cascade_dask.cli.output import print_json, print_table, rate_text
from cascade_dask.errors import redact


def train(
    kind: Annotated[str, Argument(metavar="forest|unet|ssd", show_default=False)],
    image: o.ImagePath,
    labels: Annotated[str, Argument(help="On level 0: a mask, strokes or points; for an SSD, masks or boxes.")],
    out: Annotated[str, Option("--out", "-o", help="A new folder for the models and their recipe.")],
    levels: Annotated[str | None, Option(help="A detector is trained for each: 2,0 by default, 0 for an SSD.")] = None,
    background: Annotated[
        int | None, Option(help="The value of background strokes; 0 says that every object is labelled.")
    ] = None,
    label: Annotated[int | None, Option(help="The objects' value, where the labels have several classes.")] = None,
    diameter: Annotated[str | None, Option(help="For points: the objects' size, as in 12um, or 3,8,8 voxels.")] = None,
    region: Annotated[str | None, Option(help="Use the labels in these level-0 voxels, as in z=0:64.")] = None,
    holdout: Annotated[float, Option(help="The share of the labels that is kept for scoring.")] = 0.2,
    recall: Annotated[
        float | None, Option(help="Learn the gate from the trained model's answers, to keep this share of them.")
    ] = None,
    seed: Annotated[int, Option(help="The same seed gives the same models.")] = 0,
    trees: Annotated[int | None, Option(help="Forest: 100 by default.")] = None,
    scales: Annotated[
        str | None,
        Option(
            help="Forest: the filters' sigmas in voxels, as in 0.7,1.6,3.5. SSD: fit, paper, or as in 0.07,0.15,0.33."
        ),
    ] = None,
    ndim: Annotated[int | None, Option(help="Forest: 2 filters each plane alone, 3 across planes.")] = None,
    steps: Annotated[int | None, Option(help="U-Net: 800 by default; a gate takes half. SSD: 6000.")] = None,
    encoder: Annotated[str | None, Option(help="U-Net: resnet18 (the default), resnet34 or resnet50.")] = None,
    depth: Annotated[int | None, Option(help="U-Net: halvings, 2 to 5; 4 by default, and 3 for a gate.")] = None,
    backbone: Annotated[str | None, Option(help="SSD: resnet18 (the default), or the paper's vgg16.")] = None,
    shrink: Annotated[int | None, Option(help="SSD: how much frames are reduced; by default, to suit cells.")] = None,
    no_pretrained: Annotated[bool, Option("--no-pretrained", help="Download no pretrained weights.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier training in the folder.")] = False,
    opening: o.ImageArguments = o.AS_STORED,
    as_json: o.Json = False,
) -> None:
    """Train a detector for each level from one set of labels, and write a recipe."""
    import cascade_dask as cd

    is_ssd = kind.strip().lower() == "ssd"
    layout = {"axes": opening.axes, "time": opening.time, "series": opening.series, "voxel_size": opening.voxel_size}
    source: Any = image
    open_options: dict[str, Any] = {}
    if is_ssd:  # Its frames can be many files, which it opens itself.
        open_options = layout | {"voxel_size": o.comma_list(opening.voxel_size)}
    else:
        source = replace(opening, channel=None).open(image)
    trained = cd.train(
        kind,
        source,
        labels,
        out,
        levels=o.comma_list(levels),
        channel=o.comma_list(opening.channel),
        background=background,
        label=label,
        diameter=o.comma_list(diameter),
        region=region,
        holdout=holdout,
        recall=recall,
        seed=seed,
        overwrite=overwrite,
        storage_options=opening.storage_options if "://" in labels or is_ssd else None,
        trees=trees,
        scales=o.comma_list(scales),
        ndim=ndim,
        steps=steps,
        encoder=encoder,
        depth=depth,
        pretrained=False if no_pretrained else None,
        backbone=backbone,
        shrink=shrink,
        **open_options,
    )
    if as_json:
        print_json({**trained.report, "recipe": str(trained.recipe)})
        return
    recipe = str(Path(out, trained.recipe.name))
    if is_ssd:
        _show_ssd(trained.report)
        command = shlex.join(["cascade-dask", "run", recipe, "IMAGE", "-o", "found"])
        print(f"\nTo run it: {command}\nFor a folder of frames, add --axes tyx.")
        return
    _show_levels(trained.report)
    if trained.report["calibration"]:
        show_calibration(trained.report["calibration"])
    flags = []
    for key, value in layout.items():
        if value is not None:
            flags += [f"--{key.replace('_', '-')}", str(value)]
    command = shlex.join(["cascade-dask", "run", recipe, redact(image), *flags, "-o", "found"])
    print(f"\nTo run it: {command}")


def _show_levels(report: dict[str, Any]) -> None:
    """Print the scores of a forest or a U-Net at each level."""
    held_out = report["held_out"]
    print(f"Scores on the labels held out at {held_out}\n" if held_out else "No labels were held out.\n")
    rows = []
    for level in report["levels"]:
        settings = [level[key] for key in ("level", "threshold", "min_size")]
        rates = [rate_text(level["held_out_voxels"][key]) for key in ("recall", "precision", "f1")]
        objects = level["held_out_objects"]
        rows.append([*settings, *rates, f"{objects['matched']:,} of {objects['true']:,}"])
    print_table(["level", "threshold", "min_size", "voxel recall", "precision", "F1", "objects touched"], rows)
    print("An object is touched if any of it is found, in each plane for a 2D model. evaluate pairs them one to one.")


def _show_ssd(report: dict[str, Any]) -> None:
    """Print what an SSD was trained on, and its scores."""
    print("Trained on {frames:,} frame(s) with {cells:,} cells.".format(**report["train"]), end=" ")
    scores = report["scores"]
    if not scores:
        print("None was held out.")
        return
    print("Scores at IoU 0.5 on {frames:,} more, with {cells:,} cells:\n".format(**report["validation"]))
    rates = [rate_text(scores[key]) for key in ("recall", "precision", "f1", "average_precision")]
    header = ["threshold", "suppress", "recall", "precision", "F1", "average precision"]
    print_table(header, [[scores["threshold"], scores["suppress"], *rates]])
