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
from cascade_dask.storage.guard import Kind, check_output, marked

_FORMATS = ("png", "svg", "pdf")
_CREATOR = "cascade-dask theory"


def _is_plot(path: Path) -> bool:
    """PNG and SVG name their creator near the start, and PDF near the end."""
    return any(marked(_CREATOR.encode(), at_end)(path) for at_end in (False, True))


_PLOT = Kind("a plot that this command drew", _is_plot)


@dataclass(frozen=True)
class Prediction:
    """Rates are over the finest blocks. `calls` has each level's expected calls per finest block, coarse to fine.

    `precision` is None if nothing is ever called positive.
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
    """`tpr` and `fpr` have a rate for each level, from coarse to fine. `prevalence` is that of the finest blocks.

    `factors` is one number, or an entry for each step from coarse to fine: a number, or one for each of `ndim` axes.
    """
    negative = 1 - validation.number("prevalence", prevalence, 0, 1)
    hits, alarms = (
        [validation.number(key, rate, 0, 1) for rate in validation.listed(rates)]
        for key, rates in (("tpr", tpr), ("fpr", fpr))
    )
    if len(hits) != len(alarms) or not hits:
        raise InputError(f"tpr has {len(hits)} rates and fpr {len(alarms)}, but each needs one for every level")
    children = _children(factors, validation.whole("ndim", ndim, 1, 16), len(hits) - 1)
    under = [math.prod(children[level:]) for level in range(len(hits))]

    def sent(level: int, known_negative: int) -> float:
        """The chance that all the levels above say yes over one block, of which some finest blocks are negative."""
        # The blocks above are positive down to some level, and negative from there on.
        clear = [0.0, *(negative ** (count - known_negative) for count in under[:level]), 1.0]
        return sum(
            (clear[k + 1] - clear[k]) * math.prod(hits[:k]) * math.prod(alarms[k:level]) for k in range(level + 1)
        )

    found, false = math.prod(hits), sent(len(hits) - 1, 1) * alarms[-1]
    calls = tuple(sent(level, 0) / count for level, count in enumerate(under))
    positives = prevalence * found + negative * false
    precision = prevalence * found / positives if positives else None
    return Prediction(found, false, 1 - false, precision, calls, calls[-1], sum(calls))


def _children(factors: Any, ndim: int, steps: int) -> list[float]:
    entries = validation.listed(factors)
    if len(entries) not in (1, steps):
        raise InputError(f"factors has {len(entries)} entries, but needs one, or one for each of {steps} step(s)")
    children = []
    for entry in entries * steps if len(entries) == 1 else entries:
        axes = [validation.number("a factor", factor, 1, 1e6) for factor in validation.listed(entry)]
        if len(axes) not in (1, ndim):
            raise InputError(f"a step has {len(axes)} factors, but needs one, or one for each of {ndim} axes")
        children.append(math.prod(axes * ndim if len(axes) == 1 else axes))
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

    `path` ends in .png, .svg or .pdf. An earlier plot there is replaced, and any other file is refused.
    """
    from matplotlib.figure import Figure

    predict(prevalence, tpr, fpr, ndim, factors)
    target = check_output(path, _PLOT, (), overwrite=True)
    file_format = Path(path).suffix.lower().removeprefix(".")
    if file_format not in _FORMATS:
        raise InputError(f"the plot is {Path(path).name}, but its name must end in .png, .svg or .pdf")
    tpr, fpr, steps = validation.listed(tpr), validation.listed(fpr), [step / 200 for step in range(201)]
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
        single = [predict(p, hits[-1:], alarms[-1:]) for p, hits, alarms in cases]
        for panel, (key, label) in zip(row, measures.items(), strict=True):
            panel.plot(steps, [getattr(item, key) for item in cascade], label="cascade")
            panel.plot(steps, [getattr(item, key) for item in single], "--", label="single level")
            panel.axvline(given, color="0.8", zorder=0)
            panel.set(xlabel=name, ylabel=label)
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    with wrap_errors(f"{target} cannot be written"), atomic_output(target) as temporary:
        figure.savefig(temporary, format=file_format, dpi=150, metadata={"Creator": _CREATOR})
