"""Tests a stage's halo again after its scan, on the real objects that made-up patches may not have resembled."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from cascade_dask.detectors.base import Scorer
from cascade_dask.engine.detect import Detection, detection_for
from cascade_dask.engine.journal import BlockDigest
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.probe.measure_halo import measure, repeated, tolerance
from cascade_dask.engine.probe.patterns import Patterns, real_palettes
from cascade_dask.engine.probe.result import ProbeResult
from cascade_dask.engine.probe.trial import LONGEST_HALO, as_global, finding_of, own_axes, past_objects
from cascade_dask.engine.reading import BlockInput
from cascade_dask.engine.scorers import loaded_scorer
from cascade_dask.geometry import Box, Ints, Shape
from cascade_dask.image import Array

_LARGEST_BODY = 2**22
# Half precision keeps three digits, and a network's layers each round to them.
_HALF_PRECISION_NOISE = 0.02


def retest(plan: StagePlan, finding: ProbeResult, fullest: BlockDigest, pairs: Ints, work: int) -> ProbeResult:
    """The finding that holds for real objects too. It reads no voxel that the stage has not.

    `pairs` are neighbouring blocks to compare with one call on both. `work` is the voxels that the scan scored.
    """
    with loaded_scorer(plan.stage) as scorer:
        if plan.stage.finds_boxes:
            return _for_boxes(plan, scorer, finding, fullest.block) if fullest.voxels else finding
        detection = detection_for(plan, scorer)
        cut, centre = _call_on(detection, fullest)
        voxels = np.nan_to_num(cut.patch.voxels, posinf=0, neginf=0)
        is_function = plan.stage.detector.reach_varies
        again = finding
        if finding.doubtful and fullest.voxels:
            again = _measured_again(detection, finding, fullest, voxels, centre, is_function)
        if is_function and not again.is_global:
            again = _on_real_colours(detection, again, cut, voxels, work)
        if again.is_global:
            return as_global(again, plan.stage, scorer, voxels)
        if again.input_spec != finding.input_spec or finding.input_spec.tile:
            return again
        # One block is exact, where a longer halo is only another guess.
        can_be_exact = is_function and finding.fits_whole(plan.stage)
        reach = max((_seam(detection, pair, is_function, can_be_exact) for pair in pairs), default=0)
        if not reach:
            return again
        halo = tuple(2 * (n + reach) for n in finding.input_spec.halo or ())
        if can_be_exact or max(halo) > LONGEST_HALO[len(halo)]:
            return as_global(again, plan.stage, scorer, voxels)
        return dataclasses.replace(again.with_input_spec(halo=halo), seam_error=None, has_spare_halo=is_function)


def _call_on(detection: Detection, witness: BlockDigest) -> tuple[BlockInput, Ints]:
    """The call that scored the witness's longest run of foreground, and the middle of that run in its patch."""
    reader, ndim = detection.reader, detection.plan.window.ndim
    cuts = list(reader.cuts(next(reader.slabs([np.array([witness.block])]))))
    middle = np.array([cuts[0].core.lo])
    if witness.voxels:
        middle = detection.plan.stage.raster.points(np.array([(witness.start + witness.stop) // 2]))
    cut = next(cut for cut in cuts if cut.core.holds(middle)[0])
    return cut, (middle[0] - cut.patch.box.lo)[-ndim:]


def _measured_again(
    detection: Detection, finding: ProbeResult, witness: BlockDigest, voxels: Array, centre: Ints, is_function: bool
) -> ProbeResult:
    """`finding`, with the reach that shifted tilings of real voxels show, if that is longer."""
    input_spec = finding.input_spec

    def make(variant: int, shape: Shape) -> Array:
        # The tilings part in the middle of the patch: first through the object, then further and further aside.
        aside = variant * max((witness.stop - witness.start) // 4, 1)
        return repeated(voxels, shape, np.array(shape) // 2 - centre + aside)

    align = own_axes(detection.plan.stage.align, input_spec.ndim) if finding.untried else input_spec.align
    measured = measure(detection.scorer, make, align, thorough=True)
    if measured is None:
        return finding
    again = finding_of(input_spec, measured, input_spec.halo, stated_grid=False, is_function=is_function)
    if again.input_spec == input_spec and not again.is_global:
        return finding
    return dataclasses.replace(again, doubtful=True, notes=finding.notes)


def _on_real_colours(
    detection: Detection, finding: ProbeResult, cut: BlockInput, voxels: Array, work: int
) -> ProbeResult:
    """`finding`, with the halo that combs in the colours of real objects need."""
    plan, ndim = detection.plan, finding.input_spec.ndim
    patterns = Patterns(detection.scorer, voxels, finding.input_spec.align or (), plan.stage.threshold)
    inside = detection.scores_of(cut) > plan.stage.threshold
    palettes = real_palettes(voxels[:, *cut.keep], inside) or patterns.made_up_palettes()
    again, responded = past_objects(finding, plan.stage, patterns, palettes)
    if responded or again.is_global:
        return again
    # A detector that drops all but large objects needs a large comb, which must not cost more than the scan did.
    body = min(max(work // 2, 4 * voxels[0].size), _LARGEST_BODY, math.prod(plan.stage.level.shape[-ndim:]))
    return past_objects(again, plan.stage, patterns, palettes, body)[0]


def _seam(detection: Detection, pair: Ints, is_function: bool, counts_ties: bool) -> int:
    """How far from the face of two blocks their foreground differs from that of one call on both; 0 if nowhere."""
    threshold = detection.plan.stage.threshold
    (lower, upper), (_, end) = detection.plan.tiling.blocks.bounds(pair)
    both, axis = Box.between(lower, end), int(np.argmax(upper - lower))
    apart, together = np.zeros((2, *both.shape), np.float32)
    for into, scores in ((apart, detection.scores([pair])), (together, detection.together(pair, both))):
        for core, values in scores:
            into[core.within(both)] = np.nan_to_num(values.reshape(core.shape))
    noise = tolerance(together) if is_function else _HALF_PRECISION_NOISE * np.ptp(together)
    differs = ((apart > threshold) != (together > threshold)) & (np.abs(apart - together) > noise)
    if differs.any() and not counts_ties:
        from scipy import ndimage

        # Rounding decides a tie between a yes and a no, in lone voxels, whatever the halo.
        differs &= ndimage.maximum_filter(differs, footprint=_neighbours(differs.ndim), mode="constant")
    places = np.nonzero(differs)[axis] + both.lo[axis] + 0.5
    return math.ceil(float(np.abs(places - upper[axis]).max(initial=0)))


def _neighbours(ndim: int) -> Array:
    around = np.ones((3,) * ndim, bool)
    around[(1,) * ndim] = False
    return around


def _for_boxes(plan: StagePlan, scorer: Scorer, finding: ProbeResult, block: int) -> ProbeResult:
    from cascade_dask.engine.detect_boxes import BoxDetection

    if not finding.doubtful:
        return finding
    halo, lost = BoxDetection(plan, scorer).needed_halo(block)
    if finding.stated_grid:
        return dataclasses.replace(finding, seam_error=lost or None)
    return finding.with_input_spec(halo=halo[-finding.input_spec.ndim :])
