"""Tries each detector before the long work, and finds the halo and alignment that it needs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from cascade_dask.detectors.base import InputSpec, Scorer
from cascade_dask.engine.detect import detection_for
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.probe.measure_halo import Measured, measure, repeated, takes_any_size, whole_scores
from cascade_dask.engine.probe.patterns import Palette, Patterns
from cascade_dask.engine.probe.result import ProbeResult
from cascade_dask.engine.score_checks import may_lack_threshold
from cascade_dask.engine.scorers import loaded_scorer
from cascade_dask.engine.stages import ResolvedStage
from cascade_dask.errors import InputError, in_stage
from cascade_dask.geometry import Box, Shape, map_box
from cascade_dask.image import Array
from cascade_dask.retry import retried

LONGEST_HALO = {1: 2**14, 2: 1024, 3: 64}
"""How far a halo grows to hold a detector's objects. Past that, most of the work would go on halos."""

_BOX_HALO = {1: 512, 2: 64, 3: 16}
_SAMPLE_SIDE = 32
_LONGEST_STRIDE = {1: 2**16, 2: 1024, 3: 128}


def probe(stage: ResolvedStage, first: ResolvedStage, region: Box | None, is_only: bool) -> ProbeResult:
    """Test patches are made from the first stage's level, so that no block is read that a gate might skip."""
    with loaded_scorer(stage) as scorer, in_stage(stage.index):
        own = scorer.input_spec
        halo, align = own_axes(stage.halo, own.ndim), own_axes(stage.align, own.ndim)
        if align is not None and max(align) > _LONGEST_STRIDE[own.ndim]:
            raise InputError(
                f"align is {list(align)}, but must be a detector's stride, at most {_LONGEST_STRIDE[own.ndim]} on "
                f"{own.ndim} axes. Leave it out to have it measured."
            )
        stated_grid = stage.block is not None and halo is not None
        if stage.finds_boxes:
            finding = _for_boxes(own, halo, align, stated_grid)
            if finding.untried and not stated_grid:
                sample = _sample(stage, first, region, own.ndim)
                patterns = Patterns(scorer, sample, finding.input_spec.align or (), stage.threshold)
                if patterns.boxes_need_whole(min(_tested_halo(finding), _BOX_HALO[own.ndim])):
                    finding = as_global(finding, stage, scorer, sample)
        elif own.halo is not None and own.align is not None:
            finding = _built_in(own, halo, align)
        else:
            finding = _measured(stage, scorer, _sample(stage, first, region, own.ndim), stated_grid)
        if is_only and may_lack_threshold(stage.settings):
            sample = _sample(stage, first, region, own.ndim)
            finding = dataclasses.replace(finding, suspect_threshold=_all_above_one(scorer, sample, finding.input_spec))
        return dataclasses.replace(finding, notes=scorer.notes)


def try_block(plan: StagePlan) -> None:
    """Run a stage's first block, so that a detector that can never work fails now."""
    with loaded_scorer(plan.stage) as scorer:
        detection_for(plan, scorer, InputError).runs([plan.tiling.blocks.ids(np.array([plan.region_blocks.lo]))])


def own_axes(values: Shape | None, ndim: int) -> Shape | None:
    """The entries for the scorer's own axes. It runs plane by plane on the others, which need nothing."""
    return None if values is None else values[-ndim:]


def _sample(stage: ResolvedStage, first: ResolvedStage, region: Box | None, ndim: int) -> Array:
    """A few of the stage's voxels from the middle of the region, with shape (channels, *ndim axes)."""
    base = stage.image.levels[0]
    area = map_box(region or Box.of(base.shape), base, first.level)
    centre = np.add(area.lo, area.hi) // 2
    half = [0] * (len(centre) - ndim) + [_SAMPLE_SIDE // 2] * ndim
    box = Box.between(centre, centre + 1).grow(half).intersect(area)
    where = f"stage {first.index}, near {box.describe(stage.image.axes)} of level {first.level_index}"
    sample = retried(lambda: first.source.read(box, stage.channels), lambda: f"{where}: reading failed")
    return np.nan_to_num(sample.reshape(len(sample), *box.shape[-ndim:]), posinf=0, neginf=0)


def _built_in(own: InputSpec, halo: Shape | None, align: Shape | None) -> ProbeResult:
    if halo is not None and np.less(halo, own.halo or 0).any():
        raise InputError(f"halo is {list(halo)}, but this detector needs {list(own.halo or ())}. Leave the halo out.")
    align = tuple(np.lcm(own.align or 1, align or 1).tolist())
    # A built-in network with a fixed tile is run on the grid that its authors state.
    return ProbeResult(dataclasses.replace(own, halo=halo or own.halo, align=align), stated_grid=own.tile is not None)


def _for_boxes(own: InputSpec, halo: Shape | None, align: Shape | None, stated_grid: bool) -> ProbeResult:
    """Made-up patches hold no cells, so a halo is first assumed, and tested once real boxes are found."""
    used = halo or own.halo or (_BOX_HALO[own.ndim],) * own.ndim
    if own.halo is not None and not stated_grid:
        used = tuple(map(max, used, own.halo))
    align = tuple(np.lcm(own.align or (1,) * own.ndim, align or 1).tolist())
    doubtful = own.halo is None or bool(np.less(used, own.halo).any())
    input_spec = dataclasses.replace(own, halo=used, align=align)
    return ProbeResult(input_spec, doubtful=doubtful, untried=own.halo is None, stated_grid=stated_grid)


def _measured(stage: ResolvedStage, scorer: Scorer, sample: Array, stated_grid: bool) -> ProbeResult:
    """The finding for a user's own function or network: from tilings of noise, and then from patterns."""
    own = scorer.input_spec
    halo, align = own_axes(stage.halo, own.ndim), own_axes(stage.align, own.ndim)
    measured = measure(scorer, lambda n, shape: _speckled(repeated(sample, shape), n), align, not stated_grid)
    if measured is None:
        input_spec = dataclasses.replace(own, halo=halo or (0,) * own.ndim, align=align or (1,) * own.ndim)
        return ProbeResult(input_spec, doubtful=True, untried=True, stated_grid=stated_grid)
    is_function = stage.detector.reach_varies
    finding = finding_of(own, measured, halo, stated_grid, is_function)
    if not is_function:
        _check_range(scorer, sample, finding.input_spec, stage.threshold)
    if not (finding.is_global or finding.seam_error or own.tile):
        patterns = Patterns(scorer, sample, finding.input_spec.align or (), stage.threshold)
        finding = _on_patterns(finding, stage, patterns, is_function)
    return as_global(finding, stage, scorer, sample) if finding.is_global else finding


def finding_of(
    own: InputSpec, measured: Measured, halo: Shape | None, stated_grid: bool, is_function: bool
) -> ProbeResult:
    """A given `halo` is kept where it is enough, and on a stated grid in any case."""
    lengths = [0 if reach.errors is None else len(reach.errors) for reach in measured.reaches]
    halos, seam_error = [], 0.0
    for axis, ((stride, errors), length) in enumerate(zip(measured.reaches, lengths, strict=True)):
        given = None if halo is None else halo[axis]
        beyond = np.empty(0) if errors is None or given is None else errors[-(-given // stride) * stride :]
        if given is not None and (stated_grid or not len(beyond)):
            halos.append(given)
            seam_error = max(seam_error, float(beyond.max(initial=0)))
        elif not length and (measured.smooth or not any(lengths)):
            halos.append(0)
        elif not measured.smooth:
            # The faintest taps of a filter seldom flip a yes or a no.
            halos.append(2 * length + 2)
        else:
            halos.append(length + max(length // 4, 1) if is_function else length)
    input_spec = dataclasses.replace(own, halo=tuple(halos), align=tuple(reach.align for reach in measured.reaches))
    is_global = any(reach.errors is None for reach in measured.reaches)
    # Scores of a few values can hide a seam, so that seeing none shows nothing.
    is_shown = not is_global and (measured.smooth or seam_error > 0)
    is_spare = [not used or used > length for used, length in zip(halos, lengths, strict=True)]
    return ProbeResult(
        input_spec,
        seam_error if is_shown else None,
        measured.spread,
        is_global=is_global,
        doubtful=not measured.smooth or (is_function and not any(lengths)),
        stated_grid=stated_grid,
        has_spare_halo=is_function and not stated_grid and any(halos) and all(is_spare),
    )


def _on_patterns(finding: ProbeResult, stage: ResolvedStage, patterns: Patterns, is_function: bool) -> ProbeResult:
    halo = _tested_halo(finding)
    # Extreme voxels show fainter taps than noise does, so only a change far past the halo means that it is global.
    if patterns.sees_far_extremes(2 * halo + _SAMPLE_SIDE):
        return dataclasses.replace(finding, is_global=True)
    if not is_function:
        return finding
    finding, responded = past_objects(finding, stage, patterns, patterns.made_up_palettes())
    return finding if responded else dataclasses.replace(finding, seam_error=None)


def _tested_halo(finding: ProbeResult) -> int:
    """The halo on the last axis, along which patterns are cut. A longer one would hold where this one does."""
    return min((finding.input_spec.halo or (0,))[-1], 2 * LONGEST_HALO[finding.input_spec.ndim])


def past_objects(
    finding: ProbeResult, stage: ResolvedStage, patterns: Patterns, palettes: Sequence[Palette], body_voxels: int = 0
) -> tuple[ProbeResult, bool]:
    """`finding` with a halo at which combs leave no seam, or as global; and whether the detector responded to them.

    Dropping small objects reaches as far as the longest that is dropped. Filling holes reaches without end.
    """
    input_spec, first = finding.input_spec, _tested_halo(finding)
    halo = first
    while (outcome := patterns.try_combs(palettes, halo, body_voxels)).has_seam:
        halo = 2 ** max(halo.bit_length(), 2)
        # One block is exact, where a much longer halo is only another guess.
        is_far = halo > 4 * max(first, 1) and finding.fits_whole(stage)
        if finding.stated_grid or is_far or halo > LONGEST_HALO[input_spec.ndim]:
            return dataclasses.replace(finding, is_global=True), True
    if halo == first:
        return finding, outcome.responded
    # A reach that changes with the objects can be mistaken for a stride, and filling one would change their sizes.
    align = (1,) * input_spec.ndim if takes_any_size(patterns.scorer, patterns.sample) else input_spec.align
    grown = finding.with_input_spec(halo=tuple(max(n, halo + 1) for n in input_spec.halo or ()), align=align)
    return dataclasses.replace(grown, seam_error=None, doubtful=True, has_spare_halo=True), outcome.responded


def as_global(finding: ProbeResult, stage: ResolvedStage, scorer: Scorer, sample: Array) -> ProbeResult:
    """`finding` for a detector that no halo satisfies. Without a stated grid it is to see the level as it is."""
    finding = dataclasses.replace(finding, is_global=True, seam_error=None, doubtful=False, has_spare_halo=False)
    if finding.stated_grid:
        return finding
    input_spec = finding.input_spec
    finding = finding.with_input_spec(halo=(0,) * input_spec.ndim)
    if input_spec.tile is not None:
        return finding
    if stage.align is None and takes_any_size(scorer, sample):
        finding = finding.with_input_spec(align=(1,) * input_spec.ndim)
    if stage.detector.reach_varies:
        return finding
    from cascade_dask.detectors.torch_shapes import largest_input

    voxels = repeated(sample, (2 * _SAMPLE_SIDE,) * input_spec.ndim)
    largest = largest_input(lambda: whole_scores(scorer, voxels, input_spec.align or ()), voxels[0].size)
    return dataclasses.replace(finding, largest_call=largest)


def _all_above_one(scorer: Scorer, sample: Array, input_spec: InputSpec) -> bool:
    try:
        return bool(whole_scores(scorer, sample, input_spec.align or ()).min() > 1)
    except Exception:
        return False  # Too small a patch for this function; the first real block is checked like any other.


def _check_range(scorer: Scorer, sample: Array, input_spec: InputSpec, threshold: float) -> None:
    size = (
        np.subtract(input_spec.tile, np.multiply(input_spec.trim or 0, 2))
        if input_spec.tile
        else [_SAMPLE_SIDE] * input_spec.ndim
    )
    try:
        whole_scores(scorer, repeated(sample, tuple(size)), input_spec.align or (), threshold)
    except InputError:
        raise
    except Exception:
        return  # Too small a patch for this network; the first real block is checked like any other.


def _speckled(voxels: Array, variant: int) -> Array:
    """`voxels` with noise, and with boxes of every brightness, so that most detectors respond somewhere."""
    random = np.random.default_rng(variant)
    shape, dtype = voxels.shape[1:], voxels.dtype
    top = float(np.iinfo(dtype).max) if dtype.kind in "iu" else max(1.0, 2 * float(np.abs(voxels).max()))
    top = min(top, max(2.0**16, 4 * float(np.abs(voxels).max())))
    values = voxels.astype(np.float64)
    values += random.normal(0, max(float(values.std()), top / 4096) / 2, values.shape)
    # Every other patch is dark and sparse, for detectors that the image's own background saturates.
    values *= 1 - variant % 2
    for side, share in ((11, 0.08),) if variant % 2 else ((11, 0.08), (5, 0.1), (2, 0.02)):
        cells = Box.of(shape).cells((side,) * len(shape)).hi
        cover: Any = np.ix_(*(np.arange(n) // side for n in shape))
        chosen = (random.random(cells) < share)[cover]
        levels = top * 2 ** -random.exponential(3, (len(voxels), *cells))[(slice(None), *cover)]
        values = np.where(chosen, levels * random.uniform(0.8, 1, values.shape), values)
    values = np.clip(values, min(float(voxels.min()), 0), top)
    return (values if dtype.kind == "f" else values.round()).astype(dtype)
