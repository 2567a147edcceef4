"""Fills the pages' templates."""

import functools
import json
import math
from typing import Any

import jinja2
import numpy as np

from cascade_dask.formatting import audit_text, cell_text, duration, recall_text, share_text
from cascade_dask.report import shapes
from cascade_dask.report.gallery import CloseUp, Gallery
from cascade_dask.results.cohort import Cohort
from cascade_dask.results.drawing import overview
from cascade_dask.results.drawing.scene import Scene
from cascade_dask.results.table_reading import take_rows
from cascade_dask.results.table_sample import EXTREMES, Digest
from cascade_dask.validation import level_paths

_MOST_RECIPE, _MOST_IMAGES = 20_000, 5000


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
    helpers: tuple[Any, ...] = (
        shapes.data_url,
        shapes.rectangles,
        shapes.dots,
        shapes.outline,
        shapes.figure,
        duration,
    )
    helpers += (audit_text, recall_text, share_text)
    environment.filters |= {helper.__name__: helper for helper in helpers} | {"text": cell_text}
    environment.globals |= {"GROUND": overview.GROUND, "MISSED": overview.MISSED}
    return environment


def page(scene: Scene, notes: list[str], time: int | None = None) -> str:
    """`notes` stand at the top, with the run's own warnings."""
    summary, objects, layout = scene.summary, scene.objects, scene.layout
    assert summary is not None and objects is not None
    gallery = Gallery(scene)
    groups = _groups(gallery, objects)
    missed = gallery.add(scene.missed.best, is_missed=True) if scene.missed else []
    key = gallery.fill()
    last, sample = summary["stages"][-1], objects.sample
    voxel, joined = layout.level(last["level"], last.get("step")).voxel_size, last["object_axes"]
    unit = "µm" + " ²³"[joined - 1].strip() if voxel else f"voxels of level {last['level']}"
    size = math.prod(voxel[-joined:]) if voxel else 1
    histograms = [
        shapes.histogram(f"Size in {unit}", sample["voxels"], size),
        shapes.histogram("Score" if last["boxes"] else "Mean score", sample["score"]),
    ]
    context: dict[str, Any] = {
        "summary": summary,
        "image": layout,
        "name": level_paths(layout.location)[0].rstrip("/").rpartition("/")[2],
        "notes": [*summary["warnings"], *notes],
        "overview": scene.overview(time),
        "groups": groups,
        "missed": missed,
        "close_ups": list(gallery.items.values()),
        "key": key,
        "has_image": scene.image is not None,
        "size": size,
        "unit": unit if voxel else "voxels",
        "histograms": list(filter(None, histograms)),
        "sampled": len(sample["id"]),
        "is_whole": objects.is_whole,
        "recipe": json.dumps(summary["recipe"], indent=2, ensure_ascii=False)[:_MOST_RECIPE],
    }
    return _templates().get_template("page.html").render(context)


def cohort_page(cohort: Cohort) -> str:
    """A row an image, with a link to its own page."""
    rows = cohort.rows[:_MOST_IMAGES]
    counts = {"finished": len(cohort.finished), "failed": len(cohort.failed)}
    most = max(1, *(row.get("objects", 0) for row in rows))
    return _templates().get_template("cohort.html").render(cohort=cohort, rows=rows, most=most, **counts)


def _groups(gallery: Gallery, objects: Digest) -> list[tuple[str, list[CloseUp]]]:
    sample = objects.sample
    if objects.count <= 3 * EXTREMES:
        order = np.lexsort((sample["id"], -sample["voxels"], -sample["score"]))
        return [("All of them, from the best to the most doubtful", gallery.add(take_rows(sample, order)))]
    others = np.flatnonzero(~np.isin(sample["id"], [*objects.best["id"], *objects.worst["id"]]))
    return [
        ("The best: highest score", gallery.add(objects.best)),
        ("The most doubtful: lowest score", gallery.add(objects.worst)),
        ("Chosen at random from the rest", gallery.add(take_rows(sample, others[:EXTREMES]))),
    ]
