"""What a run is known by. A folder's run is resumed only by a run with the same identity."""

import json
from typing import Any, TypedDict

from cascade_dask.cascade import Cascade
from cascade_dask.detectors import Detector
from cascade_dask.errors import redact, wrap_errors
from cascade_dask.geometry import Box
from cascade_dask.image import Image, marks
from cascade_dask.image.checksums import level_digest
from cascade_dask.image.formats.arrays import in_memory
from cascade_dask.image.opening import open_marked
from cascade_dask.image.region import own_coordinates
from cascade_dask.storage.folder import to_json

_SECRET_WORDS = ("secret", "token", "password", "credential", "api_key", "apikey", "access_key")


class RecipeIdentity(TypedDict, total=False):
    """A recipe without its credentials. Each stage's detector also has a `content`, which is its fingerprint."""

    connectivity: int
    rule: str
    per_plane: bool
    audit: float
    seed: int
    stage: list[dict[str, Any]]


class RunIdentity(RecipeIdentity):
    """All that decides the result on one image, as far as it can be seen without running."""

    image: dict[str, Any]
    region: str | None
    recall: float | None


class CohortIdentity(RecipeIdentity):
    """What all the runs of a cohort share. Images may be added."""

    cohort: bool
    region: str
    recall: float | None


def recipe_identity(cascade: Cascade) -> RecipeIdentity:
    recipe = shown_recipe(cascade)
    for settings, stage in zip(recipe["stage"], cascade.stages, strict=True):
        settings["detector"]["content"] = detector_content(stage.detector)
    return recipe


def run_identity(recipe: RecipeIdentity, image: Image, region: Box | None, recall: float | None) -> RunIdentity:
    described = {**image.describe(), "content": [source.digest() for source in image.sources]}
    return {**recipe, "image": described, "region": region_text(region, image), "recall": recall}


def cohort_identity(cascade: Cascade, region: Any, recall: float | None) -> CohortIdentity:
    return {"cohort": True, **recipe_identity(cascade), "region": repr(region), "recall": recall}


def detector_content(detector: Detector) -> str:
    """A detector's fingerprint. That of a remote mask is taken here, since a detector cannot open an image."""
    path = getattr(detector, "path", None)
    with wrap_errors(f"the {detector.kind} detector's files cannot be read"):
        if detector.is_mask and isinstance(path, str) and "://" in path:
            return level_digest(open_marked(marks.labels_if_run(path)))
        return detector.fingerprint()


def input_paths(cascade: Cascade, image: Image) -> list[str]:
    """The files and folders that a run reads."""
    found = list(image.paths)
    for stage in cascade.stages:
        found += stage.detector.files()
        # A mask may be an array that reads a file.
        if hasattr(mask := getattr(stage.detector, "path", None), "shape"):
            found += in_memory(mask).all_paths
    return found


def region_text(region: Box | None, image: Image) -> str | None:
    """A region as the user would write it."""
    if region is None:
        return None
    return own_coordinates(region, image).describe(image.axes)


def shown_recipe(cascade: Cascade) -> RecipeIdentity:
    """A cascade's recipe as plain JSON, without the credentials that a detector's `args` may hold."""
    shown: RecipeIdentity = json.loads(redact(to_json(cascade.settings(), skipkeys=True)), object_hook=_without_secrets)
    return shown


def _without_secrets(table: dict[str, Any]) -> dict[str, Any]:
    secret = [key for key in table if any(word in key.lower() for word in _SECRET_WORDS)]
    return table | dict.fromkeys(secret, "<hidden>")
