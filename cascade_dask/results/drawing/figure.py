"""The overview as a matplotlib figure."""

import textwrap

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from cascade_dask.results.drawing.overview import GROUND, MISSED, Overview, Panel

# Lengths are in the units of the panels.
_PER_INCH, _TITLE, _LINE, _LEGEND, _MARGIN = 120, 28, 17, 260, 10
_POINTS = 72 / _PER_INCH


class _Shown(Figure):
    """Shows itself in a notebook whether or not pyplot is in use, and only once."""

    def _repr_png_(self) -> bytes:
        from io import BytesIO

        self.savefig(buffer := BytesIO(), format="png")
        return buffer.getvalue()


def draw(overview: Overview) -> Figure:
    panels = overview.panels
    width = max(panels[0].width, 300) + _LEGEND + 2 * _MARGIN
    caption = textwrap.wrap(" ".join(overview.caption), int(width / 7.2))
    below = _LINE * len(caption) + 2 * _MARGIN
    height = max(sum(panel.height + _TITLE for panel in panels), 200) + below
    figure, top = _Shown(figsize=(width / _PER_INCH, height / _PER_INCH), dpi=_PER_INCH), height
    for panel in panels:
        top -= panel.height + _TITLE
        place = (_MARGIN / width, top / height, panel.width / width, panel.height / height)
        _panel(figure.add_axes(place), panel, overview)
    corner = ((panels[0].width + 2 * _MARGIN) / width, 1 - _TITLE / height)
    figure.legend(handles=_legend(overview), loc="upper left", bbox_to_anchor=corner, frameon=False, fontsize=8)
    text = "\n".join(caption)
    figure.text(_MARGIN / width, _MARGIN / height, text, va="bottom", fontsize=7.5, color="0.3", parse_math=False)
    return figure


def _panel(axes: Axes, panel: Panel, overview: Overview) -> None:
    for picture, (x, y, width, height) in panel.layers:
        axes.imshow(picture, extent=(x, x + width, y + height, y), aspect="auto")
    for kind, rectangles in panel.blocks:
        patches = [Rectangle((x, y), width, height) for x, y, width, height in rectangles]
        colours = {"facecolor": to_rgba(kind.colour, 0.14), "edgecolor": to_rgba(kind.colour, 0.8)}
        axes.add_collection(PatchCollection(patches, linewidth=0.6 if len(patches) < 1000 else 0.2, **colours))  # type: ignore[arg-type]
    x, y, radius, _ = panel.objects.T
    if overview.has_rings:
        axes.scatter(x, y, (2 * radius * _POINTS) ** 2, facecolors="none", edgecolors=overview.colour, linewidths=1)
    else:
        axes.scatter(x, y, 3, overview.colour, linewidths=0)
    x, y, radius, _ = panel.missed.T
    axes.scatter(x, y, (2 * radius * _POINTS) ** 2, marker="D", facecolors="none", edgecolors=MISSED, linewidths=1)
    if panel.bar:
        length, text = panel.bar
        axes.add_patch(Rectangle((8, panel.height - 40), max(length, 9 * len(text)) + 12, 33, fc="#000000a0", lw=0))
        axes.add_patch(Rectangle((14, panel.height - 18), length, 5, facecolor="white", lw=0))
        axes.text(14, panel.height - 24, text, color="white", fontsize=8)
    axes.set(xlim=(0, panel.width), ylim=(panel.height, 0), xticks=[], yticks=[], facecolor=GROUND)
    axes.set_title(panel.title, loc="left", fontsize=7.5, color="0.3", pad=4)


def _legend(overview: Overview) -> list[Artist]:
    def mark(marker: str, colour: str, label: str) -> Line2D:
        return Line2D([], [], ls="", marker=marker, mfc="none", mec=colour, mew=1.4, label=label)

    entries: list[Artist] = []
    if overview.objects is not None:
        entries.append(mark("o", overview.colour, f"objects: {overview.objects:,}"))
    if overview.missed:
        entries.append(mark("D", "#c9a400", f"missed, found by the audit: {overview.missed:,}"))
    for kind in reversed(overview.kinds):
        label = f"blocks {kind.name}: {kind.blocks:,}"
        entries.append(Patch(facecolor=to_rgba(kind.colour, 0.3), edgecolor=kind.colour, label=label))
    return [*entries, Patch(facecolor="none", edgecolor="0.8", label=f"blocks skipped: {overview.skipped:,}")]
