"""Tests a stage's halo again after its scan, on the real objects that synthetic patches may not have resembled."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from cascade_dask.detectors.base import Scorer
from cascade_dask.engine.detect import Detection, detection_for
from cascade_dask.engine.journal import BlockDigest
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.probe.choose_halo import (
    LONGEST_HALO,
    as_global,
    from_measurement,
    grown_for_combs,
    scorer_axes,
)
from cascade_dask.engine.probe.combs import real_palettes, synthetic_palettes
from cascade_dask.engine.probe.measure_halo import measure
from cascade_dask.engine.probe.patterns import PatternScorer
from cascade_dask.engine.probe.result import ProbeResult
from cascade_dask.engine.probe.scoring import mirrored, tolerance, without_nan
from cascade_dask.engine.reading import BlockInput
from cascade_dask.engine.scorers import loaded_scorer
from cascade_dask.geometry import Box, Ints, Shape
from cascade_dask.image import Array

_LARGEST_COMB_BODY = 2**22
_NETWORK_NOISE_SHARE = 0.02
"""The share of its range by which a network's score may vary. In half precision, each layer keeps three digits."""


class _RealPatch(NamedTuple):
    """The input of one real call of the detector: its finite `voxels`, and the `centre` of an object among them."""

    block_input: BlockInput
    voxels: Array
    centre: Ints


def retest(stage_plan: StagePlan, result: ProbeResult, fullest: BlockDigest, pairs: Ints, work: int) -> ProbeResult:
    """The probe result that holds for real objects too. This reads no voxel that the stage has not.

    `fullest` is the block with most foreground. `pairs` are neighbouring blocks to compare with one call on both.
    `work` is the number of voxels that the scan scored.
    """
    with loaded_scorer(stage_plan.stage) as scorer:
        if stage_plan.stage.detector.finds_boxes:
            return _retest_boxes(stage_plan, scorer, result, fullest)
        detection = detection_for(stage_plan, scorer)
        patch = _patch_with_longest_run(detection, fullest)
        retested = result
        if result.doubtful and fullest.voxels:
            retested = _measured_on_real_voxels(detection, result, patch, fullest.stop - fullest.start)
        if stage_plan.stage.detector.reach_varies and not retested.is_global:
            retested = _tested_on_real_colours(detection, retested, patch, work)
        has_changed = retested.is_global or retested.input_spec != result.input_spec
        # A scorer with a fixed tile cannot take two blocks in one call.
        if not has_changed and not result.input_spec.tile:
            retested = _tested_on_pairs(detection, retested, pairs)
        return as_global(retested, stage_plan.stage, scorer, patch.voxels) if retested.is_global else retested


def _patch_with_longest_run(detection: Detection, digest: BlockDigest) -> _RealPatch:
    """The call that scored the middle of a block's longest run of foreground; or its first call, if it has none."""
    reader = detection.reader
    inputs = list(reader.cuts(next(reader.slabs([np.array([digest.block])]))))
    if digest.voxels:
        points = detection.stage_plan.stage.raster.points(np.array([(digest.start + digest.stop) // 2]))
    else:
        points = np.array([inputs[0].core.lo])
    chosen = next(item for item in inputs if item.core.holds(points).all())
    centre = (points[0] - chosen.patch.box.lo)[-detection.stage_plan.window.ndim :]
    return _RealPatch(chosen, without_nan(chosen.patch.voxels), centre)


def _measured_on_real_voxels(
    detection: Detection, result: ProbeResult, patch: _RealPatch, object_length: int
) -> ProbeResult:
    """`result`, with the reach that patches of real voxels show, if that is longer."""
    stage = detection.stage_plan.stage
    input_spec = result.input_spec

    def make_patch(number: int, shape: Shape) -> Array:
        # Patches are cut in the middle: the first through the object, and each later one further aside.
        aside = number * max(object_length // 4, 1)
        return mirrored(patch.voxels, shape, np.array(shape) // 2 - patch.centre + aside)

    align = scorer_axes(stage.align, input_spec.ndim) if result.untried else result.align
    measurement = measure(detection.scorer, make_patch, align, thorough=True)
    if measurement is None:
        return result
    measured = from_measurement(
        input_spec, measurement, result.halo, stated_grid=False, reach_varies=stage.detector.reach_varies
    )
    if measured.input_spec == input_spec and not measured.is_global:
        return result
    return dataclasses.replace(measured, doubtful=True, notes=result.notes)


def _tested_on_real_colours(detection: Detection, result: ProbeResult, patch: _RealPatch, work: int) -> ProbeResult:
    """`result`, with the halo that combs in the colours of real objects need."""
    stage = detection.stage_plan.stage
    patterns = PatternScorer(detection.scorer, patch.voxels, result.align, stage.threshold)
    is_foreground = detection.scores_of(patch.block_input) > stage.threshold
    palettes = real_palettes(patch.voxels[:, *patch.block_input.keep], is_foreground)
    if not palettes:
        palettes = synthetic_palettes(patterns)
    result, responded = grown_for_combs(result, stage, patterns, palettes)
    if responded or result.is_global:
        return result
    # A detector that drops all but large objects needs a large comb, which must not cost more than the scan did.
    affordable = max(work // 2, 4 * patch.voxels[0].size)
    body_voxels = min(affordable, _LARGEST_COMB_BODY, math.prod(stage.level.shape[-patterns.ndim :]))
    result, _ = grown_for_combs(result, stage, patterns, palettes, body_voxels)
    return result


def _tested_on_pairs(detection: Detection, result: ProbeResult, pairs: Ints) -> ProbeResult:
    """`result`, with a longer halo or marked global if there is a seam between any of the pairs of blocks."""
    stage = detection.stage_plan.stage
    # One block is exact, where a longer halo is only another guess.
    prefers_one_block = stage.detector.reach_varies and result.fits_whole(stage)
    width = max((_seam_width(detection, pair, counts_lone_voxels=prefers_one_block) for pair in pairs), default=0)
    if not width:
        return result
    halo = tuple(2 * (length + width) for length in result.halo)
    if prefers_one_block or max(halo) > LONGEST_HALO[len(halo)]:
        return dataclasses.replace(result, is_global=True)
    grown = result.with_input_spec(halo=halo)
    return dataclasses.replace(grown, seam_error=None, has_spare_halo=stage.detector.reach_varies)


def _seam_width(detection: Detection, pair: Ints, counts_lone_voxels: bool) -> int:
    """How far from the face of two blocks their foreground differs from that of one call on both; 0 if nowhere."""
    stage = detection.stage_plan.stage
    lower, upper = (detection.stage_plan.tiling.blocks.box(block) for block in pair)
    both = Box(lower.lo, upper.hi)
    apart = _assembled(detection.scores([pair]), both)
    together = _assembled(detection.together(pair, both), both)
    noise = tolerance(together) if stage.detector.reach_varies else _NETWORK_NOISE_SHARE * np.ptp(together)
    differs = ((apart > stage.threshold) != (together > stage.threshold)) & (np.abs(apart - together) > noise)
    if differs.any() and not counts_lone_voxels:
        # Rounding decides a tie between a yes and a no in lone voxels, whatever the halo.
        differs &= _has_neighbour(differs)
    axis = int(np.argmax(np.subtract(upper.lo, lower.lo)))
    voxel_centres = np.nonzero(differs)[axis] + both.lo[axis] + 0.5
    return math.ceil(float(np.abs(voxel_centres - upper.lo[axis]).max(initial=0)))


def _assembled(parts: Iterable[tuple[Box, Array]], box: Box) -> Array:
    """The scores of `box`, from those of its parts."""
    scores = np.zeros(box.shape, np.float32)
    for core, values in parts:
        scores[core.within(box)] = np.nan_to_num(values.reshape(core.shape))
    return scores


def _has_neighbour(flags: Array) -> Array:
    """Which voxels touch another one that is flagged."""
    from scipy import ndimage

    around = np.ones((3,) * flags.ndim, bool)
    around[(1,) * flags.ndim] = False
    return np.asarray(ndimage.maximum_filter(flags, footprint=around, mode="constant"))


def _retest_boxes(stage_plan: StagePlan, scorer: Scorer, result: ProbeResult, fullest: BlockDigest) -> ProbeResult:
    """`result`, with the halo that the boxes of the fullest block need; or on a stated grid, with what they lose."""
    if not (result.doubtful and fullest.voxels):
        return result
    # Imported only here, since it loads Numba.
    from cascade_dask.engine.detect_boxes import BoxDetection

    halo, score_lost = BoxDetection(stage_plan, scorer).needed_halo(fullest.block)
    if result.stated_grid:
        return dataclasses.replace(result, seam_error=score_lost if score_lost else None)
    return result.with_input_spec(halo=halo[-result.input_spec.ndim :])
