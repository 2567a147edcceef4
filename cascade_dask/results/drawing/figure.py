"""The overview as a matplotlib figure."""

import textwrap
from io import BytesIO

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from cascade_dask.image import Array
from cascade_dask.results.drawing.overview import GROUND_COLOUR, MISSED_COLOUR, Markers, Overview, Panel

# Lengths are in the units of the panels.
_UNITS_PER_INCH = 120
_POINTS_PER_UNIT = 72 / _UNITS_PER_INCH
_TITLE_HEIGHT = 28
_LINE_HEIGHT = 17
_LETTER_WIDTH = 7.2
_LEGEND_WIDTH = 260
_MARGIN = 10


class _NotebookFigure(Figure):
    """A figure that shows itself in a notebook whether or not pyplot is in use, and only once."""

    def _repr_png_(self) -> bytes:
        buffer = BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def draw(overview: Overview) -> Figure:
    """A figure with the panels one above the other, the legend beside them and the caption below."""
    panels = overview.panels
    width = max(panels[0].width, 300) + _LEGEND_WIDTH + 2 * _MARGIN
    caption = textwrap.wrap(" ".join(overview.caption), int(width / _LETTER_WIDTH))
    caption_height = _LINE_HEIGHT * len(caption) + 2 * _MARGIN
    height = max(sum(panel.height + _TITLE_HEIGHT for panel in panels), 200) + caption_height
    figure = _NotebookFigure(figsize=(width / _UNITS_PER_INCH, height / _UNITS_PER_INCH), dpi=_UNITS_PER_INCH)
    bottom = height
    for panel in panels:
        bottom -= panel.height + _TITLE_HEIGHT
        place = (_MARGIN / width, bottom / height, panel.width / width, panel.height / height)
        _draw_panel(figure.add_axes(place), panel, overview)
    corner = ((panels[0].width + 2 * _MARGIN) / width, 1 - _TITLE_HEIGHT / height)
    figure.legend(handles=_legend(overview), loc="upper left", bbox_to_anchor=corner, frameon=False, fontsize=8)
    text = "\n".join(caption)
    figure.text(_MARGIN / width, _MARGIN / height, text, va="bottom", fontsize=7.5, color="0.3", parse_math=False)
    return figure


def _draw_panel(axes: Axes, panel: Panel, overview: Overview) -> None:
    for picture, (x, y, width, height) in panel.layers:
        axes.imshow(picture, extent=(x, x + width, y + height, y), aspect="auto")
    for kind, rectangles in panel.blocks:
        patches = [Rectangle((x, y), width, height) for x, y, width, height in rectangles]
        squares = PatchCollection(
            patches,
            linewidth=0.6 if len(patches) < 1000 else 0.2,
            facecolor=to_rgba(kind.colour, 0.14),
            edgecolor=to_rgba(kind.colour, 0.8),
        )
        axes.add_collection(squares)
    objects, missed = panel.objects, panel.missed
    if overview.has_rings:
        axes.scatter(objects.x, objects.y, _areas(objects), facecolors="none", edgecolors=overview.colour, linewidths=1)
    else:
        axes.scatter(objects.x, objects.y, 3, overview.colour, linewidths=0)
    axes.scatter(
        missed.x, missed.y, _areas(missed), marker="D", facecolors="none", edgecolors=MISSED_COLOUR, linewidths=1
    )
    if panel.bar:
        length, text = panel.bar
        axes.add_patch(Rectangle((8, panel.height - 40), max(length, 9 * len(text)) + 12, 33, fc="#000000a0", lw=0))
        axes.add_patch(Rectangle((14, panel.height - 18), length, 5, facecolor="white", lw=0))
        axes.text(14, panel.height - 24, text, color="white", fontsize=8)
    axes.set(xlim=(0, panel.width), ylim=(panel.height, 0), xticks=[], yticks=[], facecolor=GROUND_COLOUR)
    axes.set_title(panel.title, loc="left", fontsize=7.5, color="0.3", pad=4)


def _areas(markers: Markers) -> Array:
    """The markers' sizes as `scatter` takes them, in square points."""
    areas: Array = (2 * markers.radius * _POINTS_PER_UNIT) ** 2
    return areas


def _legend(overview: Overview) -> list[Artist]:
    def marker_entry(marker: str, colour: str, label: str) -> Line2D:
        return Line2D([], [], ls="", marker=marker, mfc="none", mec=colour, mew=1.4, label=label)

    entries: list[Artist] = []
    if overview.objects is not None:
        entries.append(marker_entry("o", overview.colour, f"objects: {overview.objects:,}"))
    if overview.missed:
        # Darker than in the panels, since the legend lies on white.
        entries.append(marker_entry("D", "#c9a400", f"missed, found by the audit: {overview.missed:,}"))
    for kind in reversed(overview.kinds):
        label = f"blocks {kind.name}: {kind.blocks:,}"
        entries.append(Patch(facecolor=to_rgba(kind.colour, 0.3), edgecolor=kind.colour, label=label))
    entries.append(Patch(facecolor="none", edgecolor="0.8", label=f"blocks skipped: {overview.skipped:,}"))
    return entries
