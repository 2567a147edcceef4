"""Fills the pages' templates."""

import functools
import json
import math
import re
from typing import Any, NamedTuple

import jinja2
import numpy as np

from cascade_dask import formatting
from cascade_dask.image import Image
from cascade_dask.report import svg
from cascade_dask.report.gallery import CloseUp, Gallery
from cascade_dask.report.histogram import histogram
from cascade_dask.results.cohort import Cohort
from cascade_dask.results.drawing.overview import GROUND_COLOUR, MISSED_COLOUR
from cascade_dask.results.drawing.scene import Scene
from cascade_dask.results.summary import StageSummary
from cascade_dask.results.table_reading import take_rows
from cascade_dask.results.table_sample import EXTREMES, TableSample
from cascade_dask.validation import level_paths

_MOST_RECIPE_CHARACTERS = 20_000
_MOST_IMAGES = 5000
_SIZE_UNITS = {1: "µm", 2: "µm²", 3: "µm³"}


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(str(__package__), ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        optimized=False,
    )
    environment.filters |= {
        "data_url": svg.data_url,
        "dots": svg.dots,
        "outline": svg.outline,
        "rectangles": svg.rectangles,
        "rings": svg.rings,
        "audit_text": formatting.audit_text,
        "counted": formatting.counted,
        "duration": formatting.duration,
        "number_text": formatting.number_text,
        "percent_text": formatting.percent_text,
        "recall_text": formatting.recall_text,
        "share_text": formatting.share_text,
        "text": formatting.cell_text,
    }
    environment.globals |= {"GROUND": GROUND_COLOUR, "MISSED": MISSED_COLOUR}
    return environment


def run_page(scene: Scene, notes: list[str], time: int | None = None) -> str:
    """The report on a finished run. `notes` stand at the top, with the run's own warnings."""
    summary, objects = scene.summary, scene.objects
    assert summary is not None and objects is not None
    gallery = Gallery(scene)
    groups = _add_groups(gallery, objects)
    missed = gallery.add(scene.missed.best, is_missed=True) if scene.missed else []
    colour_key = gallery.read()
    last = summary["stages"][-1]
    voxel = _voxel_measure(scene.layout, last)
    histograms = [
        histogram(f"Size in {voxel.axis_unit}", objects.rows["voxels"], voxel.size),
        histogram("Score" if last["boxes"] else "Mean score", objects.rows["score"]),
    ]
    template = _templates().get_template("page.html")
    return template.render(
        summary=summary,
        image=scene.layout,
        name=level_paths(scene.layout.location)[0].rstrip("/").rpartition("/")[2],
        notes=[*summary["warnings"], *notes],
        overview=scene.overview(time),
        groups=groups,
        missed=missed,
        close_ups=gallery.close_ups,
        colour_key=colour_key,
        has_image=scene.image is not None,
        voxel=voxel,
        histograms=[plot for plot in histograms if plot],
        sampled=len(objects.rows["id"]),
        is_whole=objects.is_whole,
        recipe=_recipe_text(summary["recipe"]),
    )


def cohort_page(cohort: Cohort) -> str:
    """The report on a cohort: a row for each image, with a link to its own page."""
    rows = cohort.rows[:_MOST_IMAGES]
    template = _templates().get_template("cohort.html")
    return template.render(
        cohort=cohort,
        rows=rows,
        most=max([1, *(row.get("objects", 0) for row in rows)]),
        finished=len(cohort.finished),
        failed=len(cohort.failed),
    )


class _VoxelMeasure(NamedTuple):
    """What one voxel adds to an object's size, in `unit`. `axis_unit` is the unit's full name, for an axis."""

    size: float
    unit: str
    axis_unit: str


def _voxel_measure(layout: Image, stage: StageSummary) -> _VoxelMeasure:
    voxel_size = layout.level(stage["level"], stage.get("step")).voxel_size
    if not voxel_size:
        return _VoxelMeasure(1, "voxels", f"voxels of level {stage['level']}")
    unit = _SIZE_UNITS[stage["object_axes"]]
    return _VoxelMeasure(math.prod(voxel_size[-stage["object_axes"] :]), unit, unit)


def _add_groups(gallery: Gallery, objects: TableSample) -> dict[str, list[CloseUp]]:
    """Choose the objects to show. Returns their close-ups under each group's heading."""
    rows = objects.rows
    if objects.is_whole and objects.count <= 3 * EXTREMES:
        order = np.lexsort((rows["id"], -rows["voxels"], -rows["score"]))
        return {"All of them, from the best to the most doubtful": gallery.add(take_rows(rows, order))}
    others = np.flatnonzero(~np.isin(rows["id"], [*objects.best["id"], *objects.worst["id"]]))
    return {
        "The best: highest score": gallery.add(objects.best),
        "The most doubtful: lowest score": gallery.add(objects.worst),
        "Chosen at random from the rest": gallery.add(take_rows(rows, others[:EXTREMES])),
    }


def _recipe_text(recipe: dict[str, Any]) -> str:
    """A recipe as JSON, without a distilled gate's weights."""
    text = re.sub(r'("weights": ")[\w+/=]{200,}', r"\1…", json.dumps(recipe, indent=2, ensure_ascii=False))
    return text[:_MOST_RECIPE_CHARACTERS]
