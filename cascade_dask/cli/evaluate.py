from typing import Annotated

from typer import Option

from cascade_dask.cli import options as o
from cascade_dask.cli.output import print_json, print_table


def evaluate(
    out: o.RunFolder,
    truth: Annotated[
        str, Option(help="A label image, a table of points or boxes, COCO, VOC, or another run's folder.")
    ],
    dense: Annotated[str | None, Option(help="The dense run's folder, to set the theory beside the cascade.")] = None,
    region: o.Region = None,
    iou: Annotated[float, Option(help="The least IoU of a pair; by default any overlap, or 0.5 for boxes.")] = 0.0,
    tolerance: Annotated[str, Option(help="How far a point may lie from its object: voxels, or as in 5um.")] = "0",
    partial: Annotated[bool, Option("--partial", help="The truth leaves objects out, so give recall only.")] = False,
    label: Annotated[int | None, Option(help="The objects' value, in a mask of several classes.")] = None,
    storage: o.Storage = None,
    as_json: o.Json = False,
) -> None:
    """Score a run against the truth: recall, precision and F1, by object and by voxel."""
    import cascade_dask as cd

    reach = o.comma_list(tolerance) or []
    found = cd.evaluate(
        out,
        truth,
        dense=dense,
        region=region,
        iou=iou,
        tolerance=reach[0] if len(reach) == 1 else tolerance,
        partial=partial,
        label=label,
        progress=True,
        storage_options=o.storage_options(storage),
    )
    if as_json:
        print_json(found.to_dict())
        return
    scope = [found.truth, found.region and f"in {found.region}", found.is_masked and "under the run's mask"]
    print(f"The truth was read as {', '.join(str(part) for part in scope if part)}.\n")
    scores = {"objects": found.objects, "voxels": found.voxels}
    print_table(
        ["", "recall", "precision", "F1", "matched", "true", "found"],
        [
            [name, rate(s.recall), rate(s.precision), rate(s.f1), s.matched, s.true, s.found]
            for name, s in scores.items()
            if s is not None
        ],
    )
    if found.average_precision is not None:
        print(f"\nAverage precision: {rate(found.average_precision)}")
    if found.truth == "points" and reach == [0] and found.objects.matched + found.merged < found.objects.true:
        print("\nA point must lie inside its object. To allow for clicks beside one, give --tolerance.")
    if "each value" in found.truth and 4 * found.objects.true < (found.objects.found or 0):
        print("\nIf the truth's values are classes, and not objects, pick one with --label.")
    if found.merged:
        print(f"\n{found.merged:,} of the missed objects were detected, but joined to a neighbour.")
    if rates := found.rates:
        print(
            f"\nBy block: {rates.prevalence:.1%} of {rates.blocks:,} are positive; a gate decides for {rates.children}."
        )
        rows = {
            "gates": (*rates.gate, None),
            "last stage": (*rates.fine, None),
            "cascade, predicted": (*rates.predicted, rates.predicted_fine_calls),
            "correlation of errors": (*rates.correlation, None),
            "predicted with it": (*rates.corrected, rates.predicted_fine_calls),
            "observed": (*rates.observed, rates.observed_fine_calls),
            "observed with following": (*rates.followed, None),
        }
        cells = [[name, *(None if n is None else f"{n:.4f}" for n in row)] for name, row in rows.items()]
        print_table(["", "true positive rate", "false positive rate", "fine calls"], cells)


def rate(value: float | None) -> str | None:
    return None if value is None else f"{value:.3f}"
