"""Puts a run's plan and its counts together as its summary."""

import platform
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.plan import Plan
from cascade_dask.results.identity import region_text, shown_recipe
from cascade_dask.results.summary import AuditSummary, StageCounts, StageLayout, Summary
from cascade_dask.storage.names import FORMAT_VERSION

_LIBRARIES = ("cascade-dask", "dask", "distributed", "numpy", "scipy", "tensorstore", "tifffile", "torch", "zarr")


def summarize(
    plan: Plan, counts: Sequence[StageCounts], audit: AuditSummary | None, warnings: list[str], seconds: float
) -> Summary:
    """The summary of a run of `plan`, whose stages did `counts`."""
    return {
        "format_version": FORMAT_VERSION,
        "objects": counts[-1]["objects"],
        "seconds": round(seconds, 3),
        "stages": [{**_layout(stage), **done} for stage, done in zip(plan.stages, counts, strict=True)],
        "audit": audit,
        "calibration": plan.cascade.calibration,
        "warnings": warnings,
        "region": region_text(plan.region, plan.image),
        "recipe": _resolved_recipe(plan),
        "image": {**plan.image.describe(), "options": plan.image.options},
        "versions": {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
    }


def _layout(stage_plan: StagePlan) -> StageLayout:
    layout: StageLayout = {
        "level": stage_plan.stage.level_index,
        "block": stage_plan.tiling.blocks.cell,
        "halo": stage_plan.window.halo,
        "align": stage_plan.window.align,
        "channels": stage_plan.stage.channels,
        "boxes": stage_plan.stage.detector.finds_boxes,
        "object_axes": stage_plan.stage.raster.joined,
        "blocks_total": stage_plan.tiling.blocks.count,
    }
    if stage_plan.tiling.shares_calls:
        layout["largest_call"] = stage_plan.tiling.largest_call
    if stage_plan.stage.step is not None:
        layout["step"] = stage_plan.stage.step
    return layout


def _resolved_recipe(plan: Plan) -> dict[str, Any]:
    """The recipe with all that the user left open filled in, and with sizes in voxels."""
    recipe = shown_recipe(plan.cascade)
    for settings, stage_plan in zip(recipe["stage"], plan.stages, strict=True):
        stage, window = stage_plan.stage, stage_plan.window
        # No index names a level that was computed between two others.
        if stage.step is None:
            settings["level"] = stage.level_index
        # A stated block would get a call of its own.
        if not stage_plan.tiling.shares_calls:
            settings["block"] = stage_plan.tiling.blocks.cell
        settings.update(halo=window.halo, align=window.align)
        settings["min_size"] = stage.min_size
        if stage_plan.is_gate:
            settings["margin"] = stage.margin
    return {"connectivity": plan.last.stage.raster.connectivity, **recipe}
