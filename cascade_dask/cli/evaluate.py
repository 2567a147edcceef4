"""The command `evaluate`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Option

from cascade_dask.cli import options as o
from cascade_dask.cli.output import print_json, print_table, rate_text

if TYPE_CHECKING:
    from cascade_dask.analysis.evaluation.compare import Evaluation
    from cascade_dask.analysis.evaluation.rates import Rates

# A run with this many objects for each true one suggests that the truth's values are classes.
_SUSPECT_RATIO = 4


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

    reach = o.parse_value(tolerance)
    found = cd.evaluate(
        out,
        truth,
        dense=dense,
        region=region,
        iou=iou,
        tolerance=reach,
        partial=partial,
        label=label,
        progress=True,
        storage_options=o.storage_options(storage),
    )
    if as_json:
        print_json(found.to_dict())
        return
    _show_scores(found)
    _show_hints(found, has_tolerance=reach != 0)
    if found.rates:
        _show_rates(found.rates)


def _show_scores(found: Evaluation) -> None:
    scope = [found.truth]
    if found.region:
        scope.append(f"in {found.region}")
    if found.is_masked:
        scope.append("under the run's mask")
    print(f"The truth was read as {', '.join(scope)}.\n")
    rows = []
    for name, score in (("objects", found.objects), ("voxels", found.voxels)):
        if score is not None:
            rates = [rate_text(rate) for rate in (score.recall, score.precision, score.f1)]
            rows.append([name, *rates, score.matched, score.true, score.found])
    print_table(["", "recall", "precision", "F1", "matched", "true", "found"], rows)
    if found.average_precision is not None:
        print(f"\nAverage precision: {rate_text(found.average_precision)}")


def _show_hints(found: Evaluation, has_tolerance: bool) -> None:
    objects = found.objects
    if found.truth_kind == "points" and not has_tolerance and objects.matched + found.merged < objects.true:
        print("\nA point must lie inside its object. To allow for clicks beside one, give --tolerance.")
    if found.truth_kind == "labels" and objects.found is not None and objects.found > _SUSPECT_RATIO * objects.true:
        print("\nIf the truth's values are classes, and not objects, pick one with --label.")
    if found.merged:
        print(f"\n{found.merged:,} of the missed objects were detected, but joined to a neighbour.")


def _show_rates(rates: Rates) -> None:
    print("\nThe rest sets the theory of cascades beside this run. It counts blocks, so it is not the run's recall.")
    print(f"By block: {rates.prevalence:.1%} of {rates.blocks:,} are positive; a gate decides for {rates.children}.")
    rows = {
        "gates": (*rates.gate, None),
        "last stage": (*rates.fine, None),
        "cascade, predicted": (*rates.predicted, rates.predicted_fine_calls),
        "correlation of errors": (*rates.correlation, None),
        "predicted with it": (*rates.corrected, rates.predicted_fine_calls),
        "observed": (*rates.observed, rates.observed_fine_calls),
        "observed with following": (*rates.followed, None),
    }
    cells = [[name, *(rate_text(value, 4) for value in row)] for name, row in rows.items()]
    print_table(["", "true positive rate", "false positive rate", "fine calls"], cells)
