"""The plots of docs/benchmarks.md, from the figures that the benchmarks have kept."""

import numpy as np
from matplotlib.figure import Figure

from benchmarks.common import figures, results

OURS, SHORT, GREY = "#0072b2", "#e69f00", "#59616c"


def canvas(rows, columns=1):
    figure = Figure((8, 0.9 + 0.28 * rows), dpi=110, layout="constrained")
    panels = figure.subplots(1, columns, sharey=True, squeeze=False)[0]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=9)
    panels[0].set_ylim(rows - 0.4, -0.6)
    return figure, panels


def speed_ups(rows):
    """`rows` gives each comparison's ratio and target."""
    figure, (axes,) = canvas(len(rows))
    ratios, targets = np.array(list(rows.values())).T
    bars = axes.barh(list(rows), ratios - 1, 0.62, left=1, color=np.where(ratios >= targets, OURS, SHORT))
    axes.plot(targets, range(len(rows)), "k|", markersize=13, markeredgewidth=2, label="target")
    for bar, ratio, target in zip(bars, ratios, targets, strict=True):
        axes.text(1.07 * max(ratio, target), bar.get_center()[1], f"{ratio:.{2 if ratio < 10 else 3}g}×", va="center")
    limits = 0.7 * min(ratios.min(), 1), 1.7 * max(*ratios, *targets)
    axes.set(xscale="log", xlim=limits, xlabel="Times as fast; orange falls short of its target")
    ticks = [tick for tick in (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100) if limits[0] <= tick <= limits[1]]
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.minorticks_off()
    figure.legend(loc="outside upper right", frameon=False)
    return figure


def commands(sizes):
    """`sizes` gives, for each image, each use's seconds as a command and as a call."""
    figure, panels = canvas(len(next(iter(sizes.values()))), len(sizes))
    for axes, (size, rows) in zip(panels, sizes.items(), strict=True):
        started, called = np.array(list(rows.values())).T
        axes.barh(list(rows), started, 0.7, color="#bcd8ea", label="as a command")
        axes.barh(list(rows), called, 0.3, color=OURS, label="as a call")
        for row, pair in enumerate(zip(started, called, strict=True)):
            axes.annotate(
                f"{pair[0]:.1f}", (max(pair), row), (3, 0), textcoords="offset points", va="center", color=GREY
            )
        axes.set(title=f"The {size} image", xlabel="Seconds", xlim=(0, 1.15 * max(*started, *called)))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return figure


def draw():
    kept = figures()
    sizes = {size: kept[size] for size in ("small", "large") if size in kept}
    for name, plot, rows in (("speed-ups", speed_ups, kept.get("speed-ups")), ("commands", commands, sizes)):
        if rows:
            plot(rows).savefig(path := results() / f"{name}.png", metadata={"Software": None})
            print(f"\nA plot is in {path}")
