"""Tests a stage's detector before the scan, and finds the halo and alignment that it needs."""

from __future__ import annotations

import dataclasses

import numpy as np

from cascade_dask.detectors.base import InputSpec, Scorer
from cascade_dask.engine.detect import detection_for
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.probe.choose_halo import (
    as_global,
    from_measurement,
    grown_for_combs,
    halo_to_test,
    scorer_axes,
)
from cascade_dask.engine.probe.combs import synthetic_palettes
from cascade_dask.engine.probe.measure_halo import measure, tile_output_shape
from cascade_dask.engine.probe.noise import speckled
from cascade_dask.engine.probe.patterns import PatternScorer, boxes_are_global, sees_far_extremes
from cascade_dask.engine.probe.result import ProbeResult
from cascade_dask.engine.probe.scoring import mirrored, whole_scores, without_nan
from cascade_dask.engine.score_checks import may_lack_threshold
from cascade_dask.engine.scorers import loaded_scorer
from cascade_dask.engine.stages import ResolvedStage
from cascade_dask.errors import InputError, in_stage
from cascade_dask.geometry import Box, Shape, map_box
from cascade_dask.image import Array
from cascade_dask.retry import retried

_SAMPLE_SIDE = 32
_BOX_HALO = {1: 512, 2: 64, 3: 16}
"""By number of axes: the halo of a detector of boxes, until real boxes show what it needs."""
_LONGEST_STRIDE = {1: 2**16, 2: 1024, 3: 128}
"""By number of axes. Test patches grow with the stride, so a longer one would exhaust the memory."""
_PAST_FAINT_REACH = 32
"""Extreme voxels show smaller weights than noise does. Only a change this far past twice the halo is global."""


def probe(stage: ResolvedStage, first: ResolvedStage, region: Box | None, is_only: bool, is_gated: bool) -> ProbeResult:
    """What `stage` needs around a block. It may be the cascade's only stage, or a last one that has or gets gates.

    Test patches are made from the level of the `first` stage, so that no block is read that a gate might skip.
    """
    with loaded_scorer(stage) as scorer, in_stage(stage.index):
        declared = scorer.input_spec
        given = _given_by(stage, declared.ndim)

        def read_sample() -> Array:
            return _read_sample(stage, first, region, declared.ndim)

        if stage.detector.finds_boxes:
            result = _assumed_for_boxes(declared, given)
            if result.untried and not result.stated_grid:
                result = _tested_on_cubes(result, stage, scorer, read_sample())
        elif declared.halo is not None and declared.align is not None:
            result = _as_declared(declared, given)
        elif (known := scorer.known_input()) and _allows(given, known):
            result = dataclasses.replace(_as_declared(known, given), seam_error=0.0, stated_grid=given.stated_grid)
            _check_score_range(scorer, read_sample(), result, stage.threshold)
        else:
            result = _measured(stage, scorer, read_sample(), given)
        if is_only and may_lack_threshold(stage.settings):
            result = dataclasses.replace(result, suspect_threshold=_all_above_one(scorer, read_sample(), result.align))
        if is_gated and not stage.detector.is_cheap:
            result = dataclasses.replace(result, cost=scorer.call_cost(result.halo, result.align))
        return dataclasses.replace(result, notes=scorer.notes)


def try_block(stage_plan: StagePlan) -> None:
    """Run a stage's first block, so that a detector that can never work fails now."""
    first_block = stage_plan.tiling.blocks.ids(np.array([stage_plan.region_blocks.lo]))
    with loaded_scorer(stage_plan.stage) as scorer:
        detection_for(stage_plan, scorer, InputError).fragments([first_block])


@dataclasses.dataclass(frozen=True)
class _Given:
    """What the user gave the stage, along the scorer's axes."""

    halo: Shape | None
    align: Shape | None
    stated_grid: bool


def _given_by(stage: ResolvedStage, ndim: int) -> _Given:
    halo = scorer_axes(stage.halo, ndim)
    align = scorer_axes(stage.align, ndim)
    if align is not None and max(align) > _LONGEST_STRIDE[ndim]:
        raise InputError(
            f"align is {list(align)}, but must be a detector's stride, at most {_LONGEST_STRIDE[ndim]} on "
            f"{ndim} axes. Leave it out to have it measured."
        )
    return _Given(halo, align, stated_grid=stage.block is not None and halo is not None)


def _allows(given: _Given, known: InputSpec) -> bool:
    """Whether any halo that the user gave is known to be enough. What a shorter one leaves must be measured."""
    assert known.halo is not None
    return given.halo is None or bool(np.greater_equal(given.halo, known.halo).all())


def _common_align(ndim: int, *aligns: Shape | None) -> Shape:
    """The least stride on each axis that all of `aligns` divide."""
    return tuple(np.lcm.reduce([(1,) * ndim, *(align for align in aligns if align is not None)]).tolist())


def _read_sample(stage: ResolvedStage, first: ResolvedStage, region: Box | None, ndim: int) -> Array:
    """A few voxels of the stage's channels from the middle of the region, with shape (channels, *ndim axes)."""
    finest = stage.image.levels[0]
    area = map_box(Box.of(finest.shape) if region is None else region, finest, first.level)
    centre = np.add(area.lo, area.hi) // 2
    half_sides = [0] * (len(centre) - ndim) + [_SAMPLE_SIDE // 2] * ndim
    box = Box.between(centre, centre + 1).grow(half_sides).intersect(area)
    where = f"stage {first.index}, near {box.describe(stage.image.axes)} of level {first.level_index}"
    sample = retried(lambda: first.source.read(box, stage.channels), lambda: f"{where}: reading failed")
    return without_nan(sample.reshape(len(sample), *box.shape[-ndim:]))


def _as_declared(declared: InputSpec, given: _Given) -> ProbeResult:
    """The result for a detector that knows its own halo and stride."""
    assert declared.halo is not None
    halo = declared.halo if given.halo is None else given.halo
    if np.less(halo, declared.halo).any():
        raise InputError(f"halo is {list(halo)}, but this detector needs {list(declared.halo)}. Leave the halo out.")
    align = _common_align(declared.ndim, declared.align, given.align)
    # A built-in network with a fixed tile is run on the grid that its authors state.
    return ProbeResult(dataclasses.replace(declared, halo=halo, align=align), stated_grid=declared.tile is not None)


def _assumed_for_boxes(declared: InputSpec, given: _Given) -> ProbeResult:
    """The result for a detector of boxes. Noise holds no objects, so its halo is tested once real boxes are found."""
    if given.halo is None:
        halo = (_BOX_HALO[declared.ndim],) * declared.ndim if declared.halo is None else declared.halo
    elif declared.halo is None or given.stated_grid:
        halo = given.halo
    else:
        halo = tuple(map(max, given.halo, declared.halo))
    align = _common_align(declared.ndim, declared.align, given.align)
    return ProbeResult(
        dataclasses.replace(declared, halo=halo, align=align),
        doubtful=declared.halo is None or bool(np.less(halo, declared.halo).any()),
        untried=declared.halo is None,
        stated_grid=given.stated_grid,
    )


def _tested_on_cubes(result: ProbeResult, stage: ResolvedStage, scorer: Scorer, sample: Array) -> ProbeResult:
    patterns = PatternScorer(scorer, sample, result.align, stage.threshold)
    if boxes_are_global(patterns, min(halo_to_test(result), _BOX_HALO[patterns.ndim])):
        return as_global(result, stage, scorer, sample)
    return result


def _measured(stage: ResolvedStage, scorer: Scorer, sample: Array, given: _Given) -> ProbeResult:
    """The result for a user's own function or network: from patches of noise, and then from patterns."""
    declared = scorer.input_spec

    def make_patch(number: int, shape: Shape) -> Array:
        return speckled(mirrored(sample, shape), number)

    measurement = measure(scorer, make_patch, given.align, thorough=not given.stated_grid)
    if measurement is None:
        halo = (0,) * declared.ndim if given.halo is None else given.halo
        input_spec = dataclasses.replace(declared, halo=halo, align=_common_align(declared.ndim, given.align))
        return ProbeResult(input_spec, doubtful=True, untried=True, stated_grid=given.stated_grid)
    result = from_measurement(declared, measurement, given.halo, given.stated_grid, stage.detector.reach_varies)
    if not stage.detector.reach_varies:
        _check_score_range(scorer, sample, result, stage.threshold)
    if not (result.is_global or result.seam_error or declared.tile):
        result = _tested_on_patterns(result, stage, PatternScorer(scorer, sample, result.align, stage.threshold))
    return as_global(result, stage, scorer, sample) if result.is_global else result


def _tested_on_patterns(result: ProbeResult, stage: ResolvedStage, patterns: PatternScorer) -> ProbeResult:
    if sees_far_extremes(patterns, 2 * halo_to_test(result) + _PAST_FAINT_REACH):
        return dataclasses.replace(result, is_global=True)
    if not stage.detector.reach_varies:
        return result
    result, responded = grown_for_combs(result, stage, patterns, synthetic_palettes(patterns))
    return result if responded else dataclasses.replace(result, seam_error=None)


def _all_above_one(scorer: Scorer, sample: Array, align: Shape) -> bool:
    try:
        return bool(whole_scores(scorer, sample, align).min() > 1)
    except Exception:
        return False  # Too small a patch for this function; the first real block is checked like any other.


def _check_score_range(scorer: Scorer, sample: Array, result: ProbeResult, threshold: float) -> None:
    """Score real voxels with the stage's threshold, so that a network whose scores do not suit it is refused now."""
    input_spec = result.input_spec
    shape = tile_output_shape(input_spec) if input_spec.tile else (_SAMPLE_SIDE,) * input_spec.ndim
    try:
        whole_scores(scorer, mirrored(sample, shape), result.align, threshold)
    except InputError:
        raise
    except Exception:
        return  # Too small a patch for this network; the first real block is checked like any other.
