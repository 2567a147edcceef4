"""The command `theory`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from cascade_dask.cli import options as o
from cascade_dask.cli.output import print_json, print_table, rate_text


def theory(
    prevalence: Annotated[float, Option(help="The share of the finest blocks that hold an object.")] = 0.1,
    tpr: Annotated[str, Option(help="Each detector's true positive rate, from coarse to fine.")] = "0.8,0.85",
    fpr: Annotated[str, Option(help="Each detector's false positive rate, from coarse to fine.")] = "0.1,0.05",
    ndim: Annotated[int, Option(help="The image's dimension.")] = 3,
    factors: Annotated[str, Option(help="For every step, or for each from coarse to fine: 2, 4,2 or 1x2x2.")] = "2",
    plot: Annotated[Path | None, Option(help="Draw the sensitivity curves to a PNG, SVG or PDF file.")] = None,
    as_json: o.Json = False,
) -> None:
    """Predict a cascade's accuracy and calls from those of its detectors."""
    from cascade_dask import theory

    steps: Any = [o.comma_list(step.lower().replace("x", ",")) for step in factors.split(",")]
    tprs: Any = o.comma_list(tpr)
    fprs: Any = o.comma_list(fpr)
    cascade = theory.predict(prevalence, tprs, fprs, ndim, steps)
    if plot is not None:
        theory.plot(plot, prevalence, tprs, fprs, ndim, steps)
    if as_json:
        print_json(cascade.to_dict())
        return
    rows = []
    for name, found in (("cascade", cascade), ("single level", theory.predict(prevalence, tprs[-1:], fprs[-1:]))):
        rates = [rate_text(rate, 4) for rate in (found.tpr, found.specificity, found.precision)]
        rows.append([name, *rates, " + ".join(f"{calls:.4f}" for calls in found.calls), f"{found.total_calls:.4f}"])
    print_table(["", "sensitivity", "specificity", "precision", "calls per fine block", "in all"], rows)
