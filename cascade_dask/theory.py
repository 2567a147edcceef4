"""What a cascade of independent detectors achieves: Proposition 1 of Athey, Sawmya and Shavit, for any pyramid.

Blocks of the finest level are positive independently. A coarser block is positive if any block under it is, and a
positive answer sends all of its children.
"""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cascade_dask import validation
from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.storage.atomic import atomic_output
from cascade_dask.storage.guard import OutputKind, check_output, file_contains

_FORMATS = ("png", "svg", "pdf")
_CREATOR = "cascade-dask theory"


def _is_plot(path: Path) -> bool:
    """Whether `plot` drew a file. PNG and SVG name their creator near the start, and PDF near the end."""
    return any(file_contains(_CREATOR.encode(), at_end)(path) for at_end in (False, True))


_PLOT = OutputKind("a plot that this command drew", _is_plot)


@dataclass(frozen=True)
class Prediction:
    """What a cascade is expected to achieve. Rates are over the finest blocks.

    Attributes
    ----------
    tpr, fpr, specificity : float
        The true positive rate (also `sensitivity`), the false positive rate, and 1 less that.
    precision : float or None
        None if nothing is ever called positive.
    calls : tuple of float
        Each level's expected calls for each finest block, from coarse to fine.
    fine_calls, total_calls : float
        The last of `calls`, and their sum.
    """

    tpr: float
    fpr: float
    specificity: float
    precision: float | None
    calls: tuple[float, ...]
    fine_calls: float
    total_calls: float

    @property
    def sensitivity(self) -> float:
        return self.tpr

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def predict(
    prevalence: float,
    tpr: Sequence[float],
    fpr: Sequence[float],
    ndim: int = 3,
    factors: float | Sequence[float | Sequence[float]] = 2,
) -> Prediction:
    """Predict a cascade's rates and calls from those of its detectors.

    Parameters
    ----------
    prevalence : float
        The share of the finest blocks that hold an object.
    tpr, fpr : sequence of float
        Each level's true and false positive rate, from coarse to fine.
    ndim : int
        The image's number of axes.
    factors : float or sequence
        How much each level is finer than the one before. It is one number, or an entry for each step from coarse to
        fine, which is a number or has one for each axis.

    Returns
    -------
    Prediction
    """
    negative_share = 1 - validation.number("prevalence", prevalence, 0, 1)
    tprs = [validation.number("tpr", rate, 0, 1) for rate in validation.listed(tpr)]
    fprs = [validation.number("fpr", rate, 0, 1) for rate in validation.listed(fpr)]
    if len(tprs) != len(fprs) or not tprs:
        raise InputError(f"tpr has {len(tprs)} rates and fpr {len(fprs)}, but each needs one for every level")
    finest = len(tprs) - 1
    children = _children(factors, validation.whole("ndim", ndim, 1, 16), finest)
    finest_under = [math.prod(children[level:]) for level in range(len(tprs))]

    def chance_of_call(level: int, known_negative: int) -> float:
        """The chance that all coarser levels say yes over a block, with `known_negative` finest blocks under it."""
        # The blocks above it are positive down to some level `k`, and negative from there on.
        is_negative = [0.0, *(negative_share ** (count - known_negative) for count in finest_under[:level]), 1.0]
        return sum(
            (is_negative[k + 1] - is_negative[k]) * math.prod(tprs[:k]) * math.prod(fprs[k:level])
            for k in range(level + 1)
        )

    cascade_tpr = math.prod(tprs)
    cascade_fpr = chance_of_call(finest, known_negative=1) * fprs[-1]
    calls = tuple(chance_of_call(level, known_negative=0) / count for level, count in enumerate(finest_under))
    positives = prevalence * cascade_tpr + negative_share * cascade_fpr
    precision = prevalence * cascade_tpr / positives if positives else None
    return Prediction(cascade_tpr, cascade_fpr, 1 - cascade_fpr, precision, calls, calls[-1], sum(calls))


def _children(factors: Any, ndim: int, steps: int) -> list[float]:
    """How many blocks of the next level lie under one block, at each step."""
    entries = validation.listed(factors)
    if len(entries) not in (1, steps):
        raise InputError(f"factors has {len(entries)} entries, but needs one, or one for each of {steps} step(s)")
    if len(entries) == 1:
        entries *= steps
    children = []
    for entry in entries:
        per_axis = [validation.number("a factor", factor, 1, 1e6) for factor in validation.listed(entry)]
        if len(per_axis) not in (1, ndim):
            raise InputError(f"a step has {len(per_axis)} factors, but needs one, or one for each of {ndim} axes")
        if len(per_axis) == 1:
            per_axis *= ndim
        children.append(math.prod(per_axis))
    return children


def plot(
    path: str | os.PathLike[str],
    prevalence: float = 0.1,
    tpr: Sequence[float] = (0.8, 0.85),
    fpr: Sequence[float] = (0.1, 0.05),
    ndim: int = 3,
    factors: float | Sequence[float | Sequence[float]] = 2,
) -> None:
    """Draw the paper's Figure 2: each measure as the prevalence, or the coarsest detector's rates, vary alone.

    Parameters
    ----------
    path : str or path
        A file whose name ends in .png, .svg or .pdf. An earlier plot there is replaced, and any other file is refused.
    prevalence : float
        The share of the finest blocks that hold an object.
    tpr, fpr : sequence of float
        Each level's true and false positive rate, from coarse to fine.
    ndim : int
        The image's number of axes.
    factors : float or sequence
        How much each level is finer than the one before. It is one number, or an entry for each step from coarse to
        fine, which is a number or has one for each axis.
    """
    from matplotlib.figure import Figure

    predict(prevalence, tpr, fpr, ndim, factors)  # Checks the values.
    target = check_output(path, _PLOT, (), overwrite=True)
    file_format = Path(path).suffix.lower().removeprefix(".")
    if file_format not in _FORMATS:
        raise InputError(f"the plot is {Path(path).name}, but its name must end in .png, .svg or .pdf")
    tpr, fpr = validation.listed(tpr), validation.listed(fpr)
    steps = [step / 200 for step in range(201)]
    # For each row of panels: the value that was given, and the prevalence and the rates at each step.
    sweeps = {
        "prevalence": (prevalence, [(x, tpr, fpr) for x in steps]),
        "first gate's sensitivity": (tpr[0], [(prevalence, [x, *tpr[1:]], fpr) for x in steps]),
        "first gate's specificity": (1 - fpr[0], [(prevalence, tpr, [1 - x, *fpr[1:]]) for x in steps]),
    }
    measures = {
        "tpr": "sensitivity",
        "specificity": "specificity",
        "precision": "precision",
        "total_calls": "calls per fine block",
    }
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    panels = figure.subplots(len(sweeps), len(measures), sharex=True, sharey="col")
    for row, (name, (given, cases)) in zip(panels, sweeps.items(), strict=True):
        cascade = [predict(*case, ndim, factors) for case in cases]
        single = [predict(share, tprs[-1:], fprs[-1:]) for share, tprs, fprs in cases]
        for panel, (key, label) in zip(row, measures.items(), strict=True):
            panel.plot(steps, [getattr(item, key) for item in cascade], label="cascade")
            panel.plot(steps, [getattr(item, key) for item in single], "--", label="single level")
            panel.axvline(given, color="0.8", zorder=0)
            panel.set(xlabel=name, ylabel=label)
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    with wrap_errors(f"{target} cannot be written"), atomic_output(target) as temporary:
        figure.savefig(temporary, format=file_format, dpi=150, metadata={"Creator": _CREATOR})
