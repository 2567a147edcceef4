"""What a run says about itself: its identity when it starts, and its summary when it ends."""

import json
import platform
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from cascade_dask.cascade import Cascade
from cascade_dask.detectors import Detector
from cascade_dask.engine.layout import StagePlan
from cascade_dask.errors import redact, wrap_errors
from cascade_dask.geometry import Box
from cascade_dask.image import Image, marks
from cascade_dask.image.checksums import level_digest
from cascade_dask.image.formats import open_marked
from cascade_dask.image.formats.arrays import in_memory
from cascade_dask.image.region import own_coordinates
from cascade_dask.storage.folder import to_json
from cascade_dask.storage.names import FORMAT_VERSION

_LIBRARIES = ("cascade-dask", "dask", "distributed", "numpy", "scipy", "tensorstore", "tifffile", "torch", "zarr")
_SECRET_WORDS = ("secret", "token", "password", "credential", "api_key", "apikey", "access_key")


def recipe_identity(cascade: Cascade) -> dict[str, Any]:
    recipe = shown_recipe(cascade.settings())
    for settings, stage in zip(recipe["stage"], cascade.stages, strict=True):
        settings["detector"]["content"] = detector_content(stage.model)
    return recipe


def detector_content(detector: Detector) -> str:
    """A detector's fingerprint. That of a remote mask is taken here, since a detector cannot open an image."""
    path = None if detector.reads_voxels else getattr(detector, "path", None)
    with wrap_errors(f"the {detector.kind} detector's files cannot be read"):
        if isinstance(path, str) and "://" in path:
            return level_digest(open_marked(marks.labels_if_run(path)))
        return detector.fingerprint()


def identity(recipe: dict[str, Any], image: Image, region: Box | None) -> dict[str, Any]:
    """All that decides the result, as far as it can be seen without running. `recipe` is a `recipe_identity`."""
    content = [source.digest() for source in image.sources]
    return {**recipe, "image": {**image.describe(), "content": content}, "region": _region(region, image)}


def inputs(cascade: Cascade, image: Image) -> list[str]:
    """The files and folders that a run reads."""
    found = list(image.paths)
    for stage in cascade.stages:
        found += stage.model.files()
        # A mask may be an array that reads a file.
        if hasattr(mask := getattr(stage.model, "path", None), "shape"):
            found += in_memory(mask).all_paths
    return found


def summary(
    cascade: Cascade,
    image: Image,
    plans: Sequence[StagePlan],
    ends: Sequence[dict[str, Any]],
    region: Box | None,
    seconds: float,
    more: dict[str, Any],
) -> dict[str, Any]:
    recipe, stages = shown_recipe(cascade.settings()), []
    for plan, end, settings in zip(plans, ends, recipe["stage"], strict=True):
        shape: dict[str, Any] = {"level": plan.stage.level_index, "block": plan.tiling.blocks.cell}
        shape |= {"halo": plan.window.halo, "align": plan.window.align}
        # No index names a level that was computed between two others.
        level = {} if plan.stage.step is None else {"level": settings["level"]}
        settings |= {**shape, **level, "min_size": plan.stage.min_size} | (
            {"margin": plan.stage.margin} if plan.is_gate else {}
        )
        kind = {
            "channels": plan.stage.channels,
            "boxes": plan.stage.finds_boxes,
            "object_axes": plan.stage.raster.joined,
        }
        if plan.stage.step is not None:
            shape["step"] = plan.stage.step
        stages.append({**shape, **kind, "blocks_total": plan.tiling.blocks.count, **end})
    return {
        "format_version": FORMAT_VERSION,
        "objects": ends[-1]["objects"],
        "seconds": round(seconds, 3),
        "stages": stages,
        **more,
        "region": _region(region, image),
        "recipe": {"connectivity": plans[-1].stage.raster.connectivity, **recipe},
        "image": {**image.describe(), "options": image.options},
        "versions": {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
    }


def _region(region: Box | None, image: Image) -> str | None:
    return own_coordinates(region, image).describe(image.axes) if region else None


def shown_recipe(recipe: dict[str, Any]) -> dict[str, Any]:
    """A recipe as plain JSON, without the credentials that a detector's `args` may hold."""

    def hidden(table: dict[str, Any]) -> dict[str, Any]:
        return {key: "<hidden>" if any(w in key.lower() for w in _SECRET_WORDS) else v for key, v in table.items()}

    shown: dict[str, Any] = json.loads(redact(to_json(recipe, skipkeys=True)), object_hook=hidden)
    return shown
