"""What a run was asked about: its region and its masks. True objects outside those are not its misses."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from cascade_dask.cascade import Cascade, Stage
from cascade_dask.detectors import Intensity, Mask
from cascade_dask.detectors.base import InputSpec
from cascade_dask.engine.layout import lay_out
from cascade_dask.engine.probe.result import ProbeResult
from cascade_dask.engine.restriction import wanted
from cascade_dask.engine.stages import resolve_stages
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box, Ints, Level, map_bounds
from cascade_dask.image import Array
from cascade_dask.image.region import own_coordinates, parse_region
from cascade_dask.results.identity import detector_content
from cascade_dask.results.records import read_run
from cascade_dask.results.result import Result

UnderMasks = Callable[[Ints, Ints, Level], Array]
"""Whether each box of a level, given by rows of corners, has a voxel under a run's masks."""


def shared_region(runs: Sequence[Result], region: Any) -> Box:
    """The part of `region`, or of the image, that all `runs` were asked about, in level-0 voxels from 0."""
    image = runs[0].layout
    shape = image.levels[0].shape
    box = parse_region(region, image) or Box.of(shape)
    for run in runs:
        if (run.axes, run.layout.levels[0].shape) != (image.axes, shape):
            raise InputError(
                f"the run in {run.path} scanned an image of shape {run.layout.levels[0].shape}, but must have scanned "
                f"one of shape {shape}"
            )
        covered = parse_region(run.summary["region"], run.layout) or Box.of(shape)
        if not covered.intersect(box).size:
            raise InputError(
                f"the run in {run.path} covers only {run.summary['region']}, and nothing of "
                f"{own_coordinates(box, image).describe(image.axes)}. Compare runs and a region that overlap."
            )
        box = covered.intersect(box)
    return box


def _stages(run: Result) -> list[dict[str, Any]]:
    """A run's stages as the user gave them.

    The summary has them resolved, with default margins that a mask does not apply.
    """
    return list(read_run(run.folder)["identity"]["stage"])


def _mask_stages(run: Result) -> list[dict[str, Any]]:
    gates = _stages(run)[:-1]
    return [gate for gate in gates if gate["detector"]["kind"] == Mask.kind and gate["detector"].get("restrict")]


def masks_of(run: Result) -> set[str]:
    """A text for each mask that restricts a run, which is the same wherever the mask marks the same."""
    texts = set()
    for stage in _mask_stages(run):
        mask = stage["detector"]
        growth = (stage["margin"], stage["level"]) if stage.get("margin") else None
        texts.add(repr((mask["content"] or mask["path"], mask.get("label"), growth)))
    return texts


def has_own_masks(result: Result, truth: Any) -> bool:
    """Whether masks restrict the run that do not restrict the truth."""
    truth_masks = masks_of(truth) if isinstance(truth, Result) else set()
    return masks_of(result) != truth_masks


def is_dense(run: Result) -> bool:
    """Whether a run had no gate. A mask that restricts says what to count, and is no gate."""
    return len(run.summary["stages"]) == len(_mask_stages(run)) + 1


def require_covers(other: Result, result: Result) -> None:
    """Refuse as a reference for `result` a run that was asked about less."""
    if not masks_of(other) <= masks_of(result):
        raise InputError(
            f"the run in {other.path} counts only under a mask that the run in {result.path} does not have. "
            "Compare with a run of the same recipe with --dense, or of one without a mask."
        )


def under_masks(run: Result) -> UnderMasks:
    """A test of whether boxes touch the run's masks, which reads those again and looks them up as the run did."""
    stages = [
        Stage(_mask_again(stage["detector"], run), stage["level"], margin=stage.get("margin"))
        for stage in _mask_stages(run)
    ]
    cascade = Cascade([*stages, Stage(Intensity(), _stages(run)[-1]["level"])])
    image = dataclasses.replace(run.layout, options=run.summary["image"].get("options", {}))
    probes = [ProbeResult(InputSpec.known([0] * len(image.spatial_axes)))] * len(cascade.stages)
    plan = lay_out(cascade, image, resolve_stages(cascade, image), probes, None)[-1]
    return lambda lo, hi, level: wanted(plan, *map_bounds(lo, hi, level, plan.stage.level))


def _mask_again(settings: dict[str, Any], run: Result) -> Mask:
    """The mask that a run had, if it is still there and unchanged."""
    try:
        mask = Mask(settings["path"], settings.get("label"))
    except InputError:
        problem = "was an array" if settings["path"].startswith("<") else f"is no longer at {settings['path']}"
    else:
        if detector_content(mask) == settings["content"]:
            return mask
        problem = f"in {settings['path']} has changed since, or an earlier release made the run"
    raise InputError(
        f"the run in {run.path} counts only under a mask, which is needed to tell which true objects it should have "
        f"found, but the mask {problem}. Keep the mask in a file, or compare with the same recipe run with --dense."
    )
