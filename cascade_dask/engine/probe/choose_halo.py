"""From what the tests show to the halo that a stage runs with. The tests before and after the scan share this."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from cascade_dask.detectors.base import InputSpec, Scorer
from cascade_dask.engine.probe.combs import Palette, try_combs
from cascade_dask.engine.probe.measure_halo import Measurement, Reach
from cascade_dask.engine.probe.patterns import PatternScorer
from cascade_dask.engine.probe.result import ProbeResult
from cascade_dask.engine.probe.scoring import mirrored, round_up, takes_any_size, whole_scores
from cascade_dask.engine.stages import ResolvedStage
from cascade_dask.geometry import Shape
from cascade_dask.image import Array

LONGEST_HALO = {1: 2**14, 2: 1024, 3: 64}
"""By number of axes: how far a halo grows to hold a detector's objects. Past that, most work would go on halos."""

_GROWTH_WORTH_ONE_BLOCK = 4
"""Where the level fits in one block, that is used rather than a halo of more than this many times the first."""
_MEMORY_TEST_SIDE = 64


def scorer_axes(values: Shape | None, ndim: int) -> Shape | None:
    """The entries for the scorer's `ndim` axes. It runs plane by plane on the others, which need nothing."""
    return None if values is None else values[-ndim:]


def from_measurement(
    input_spec: InputSpec, measurement: Measurement, given_halo: Shape | None, stated_grid: bool, reach_varies: bool
) -> ProbeResult:
    """The result that follows from a measurement. `given_halo` is kept where it is enough, and on a stated grid."""
    lengths = [0 if reach.errors is None else len(reach.errors) for reach in measurement.reaches]
    halo = []
    seam_error = 0.0
    for axis, reach in enumerate(measurement.reaches):
        if given_halo is not None:
            errors = _errors_past(reach, given_halo[axis])
            if stated_grid or not errors:
                halo.append(given_halo[axis])
                seam_error = max([seam_error, *errors])
                continue
        halo.append(_halo_for(lengths[axis], measurement.is_graded, any(lengths), reach_varies))
    # Scores of a few values can hide a seam, so seeing none there is no evidence.
    is_error_known = not measurement.is_global and (measurement.is_graded or seam_error > 0)
    exceeds_reach = all(used == 0 or used > length for used, length in zip(halo, lengths, strict=True))
    return ProbeResult(
        dataclasses.replace(input_spec, halo=tuple(halo), align=tuple(reach.stride for reach in measurement.reaches)),
        seam_error=seam_error if is_error_known else None,
        spread=measurement.spread,
        is_global=measurement.is_global,
        doubtful=not measurement.is_graded or (reach_varies and not any(lengths)),
        stated_grid=stated_grid,
        has_spare_halo=reach_varies and not stated_grid and any(halo) and exceeds_reach,
    )


def _errors_past(reach: Reach, halo: int) -> list[float]:
    """The changes in scores that `halo` leaves, once it is rounded up to the stride."""
    if reach.errors is None:
        return []
    return [float(error) for error in reach.errors[round_up(halo, reach.stride) :]]


def _halo_for(reach: int, is_graded: bool, reaches_on_any_axis: bool, reach_varies: bool) -> int:
    """The halo for a measured `reach` along one axis."""
    if not is_graded and reaches_on_any_axis:
        # A filter's smallest weights seldom turn a no into a yes, so such scores show only part of the reach.
        return 2 * reach + 2
    if reach and reach_varies:
        # With some halo to spare, neighbouring blocks can compare their scores during the scan.
        return reach + max(reach // 4, 1)
    return reach


def halo_to_test(result: ProbeResult) -> int:
    """The halo on the last axis, along which patterns are cut. It has a limit: what holds, holds for a longer one."""
    return min(result.halo[-1], 2 * LONGEST_HALO[result.input_spec.ndim])


def grown_for_combs(
    result: ProbeResult,
    stage: ResolvedStage,
    patterns: PatternScorer,
    palettes: Sequence[Palette],
    body_voxels: int = 0,
) -> tuple[ProbeResult, bool]:
    """`result` with a halo at which combs leave no seam, or marked global; and whether the detector responded to them.

    Dropping small objects reaches as far as the longest that is dropped. Filling holes reaches without end.
    """
    ndim = result.input_spec.ndim
    first_halo = halo_to_test(result)
    halo = first_halo
    while (combs := try_combs(patterns, palettes, halo, body_voxels)).has_seam:
        halo = max(2 ** halo.bit_length(), 4)
        # One block is exact, where a much longer halo is only another guess.
        prefers_one_block = halo > _GROWTH_WORTH_ONE_BLOCK * max(first_halo, 1) and result.fits_whole(stage)
        if result.stated_grid or prefers_one_block or halo > LONGEST_HALO[ndim]:
            return dataclasses.replace(result, is_global=True), True
    if halo == first_halo:
        return result, combs.responded
    # A reach that changes with the objects can be mistaken for a stride, and padding to one would change their sizes.
    align = (1,) * ndim if takes_any_size(patterns.scorer, patterns.sample) else result.align
    grown = result.with_input_spec(halo=tuple(max(length, halo + 1) for length in result.halo), align=align)
    return dataclasses.replace(grown, seam_error=None, doubtful=True, has_spare_halo=True), combs.responded


def as_global(result: ProbeResult, stage: ResolvedStage, scorer: Scorer, sample: Array) -> ProbeResult:
    """`result` for a detector that no halo satisfies. Without a stated grid, it gets the whole level, unpadded."""
    result = dataclasses.replace(result, is_global=True, seam_error=None, doubtful=False, has_spare_halo=False)
    if result.stated_grid:
        return result
    ndim = result.input_spec.ndim
    result = result.with_input_spec(halo=(0,) * ndim)
    if result.input_spec.tile is not None:
        return result
    measured_align = result.align
    if stage.align is None and takes_any_size(scorer, sample):
        result = result.with_input_spec(align=(1,) * ndim)
    voxels = mirrored(sample, (_MEMORY_TEST_SIDE,) * ndim)
    largest = scorer.largest_input(lambda: whole_scores(scorer, voxels, measured_align), voxels[0].size)
    return result if largest is None else dataclasses.replace(result, largest_call=largest)
