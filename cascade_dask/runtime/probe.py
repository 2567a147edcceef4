"""Tries each detector before the long work, and finds the halo and alignment that its user left out."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cascade_dask.detectors import Function
from cascade_dask.detectors.base import Context, Scorer
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box, Shape, map_box
from cascade_dask.image import Array
from cascade_dask.planning.binding import Bound, in_stage
from cascade_dask.planning.layout import StagePlan
from cascade_dask.results.journal import Witness
from cascade_dask.runtime.detect import detection_for
from cascade_dask.runtime.reading import Reader
from cascade_dask.runtime.session import Session, retried
from cascade_dask.runtime.tilings import Measured, measure, whole_scores

_GLOBAL_HALO = 32
_BOX_HALO = {1: 512, 2: 64, 3: 16}
_SAMPLE_SIDE = 32
_WORTH_TELLING = 1e-3


@dataclass(frozen=True)
class Finding:
    """What a stage runs with. `seam_error` is the largest change in a score that its halo was seen to leave.

    `doubtful` means that the test patches may not have shown the detector's whole reach, and `untried` that the
    detector failed on them. `is_global` means that no halo is enough.
    """

    context: Context
    seam_error: float | None = None
    spread: float = 0.0
    is_global: bool = False
    doubtful: bool = False
    untried: bool = False
    notes: Sequence[str] = ()

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> Finding:
        context: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in saved["context"].items()}
        return cls(**{**saved, "context": Context(**context)})

    def warnings(self, index: int) -> list[str]:
        texts = list(self.notes)
        if self.is_global:
            texts.append(
                "the detector's output depends on the block shape, as it does with instance or group normalisation, "
                "scaling block by block, or randomness. No halo removes its seams, and another block gives another "
                "result. If it numbers its objects, set instances = true."
            )
        elif self.seam_error and self.seam_error > _WORTH_TELLING * self.spread:
            texts.append(
                f"a halo of {list(self.context.halo or ())} leaves seams, where scores change by up to "
                f"{self.seam_error:.3g}. Raise the halo, or leave it out to have it measured."
            )
        return [f"stage {index}: {text}" for text in texts]


def probe(session: Session, stage: Bound, first: Bound, region: Box | None) -> Finding:
    """Test patches are made from the first stage's level, so that no block is read that a gate might skip."""
    with session.scorer(stage) as scorer, in_stage(stage.index):
        own = scorer.context
        halo, align = _given(stage.halo, own.ndim), _given(stage.align, own.ndim)
        if stage.finds_boxes:
            return dataclasses.replace(_for_boxes(own, halo, align), notes=scorer.notes)
        if own.halo is not None and own.align is not None:
            return dataclasses.replace(_built_in(own, halo, align), notes=scorer.notes)
        base = session.image.levels[0]
        area = map_box(region or Box.of(base.shape), base, first.level)
        centre = np.add(area.lo, area.hi) // 2
        half = [0] * (len(centre) - own.ndim) + [_SAMPLE_SIDE // 2] * own.ndim
        box = Box.between(centre, centre + 1).grow(half).meet(area)
        where = f"stage {first.index}, near {box.describe(session.image.axes)} of level {first.level_index}"
        sample = retried(lambda: session.source(first).read(box, stage.channels), lambda: f"{where}: reading failed")
        sample = np.nan_to_num(sample.reshape(len(sample), *box.shape[-own.ndim :]), posinf=0, neginf=0)
        measured = measure(scorer, lambda n, shape: _speckled(_repeated(sample, shape), n), align, halo is None)
        is_function = isinstance(session.cascade.stages[stage.index].model, Function)
        finding = _finding(own, measured, halo, align, is_function)
        if measured is not None and not is_function:
            _check_range(scorer, sample, finding.context, stage.threshold)
        return finding


def probe_again(session: Session, plan: StagePlan, finding: Finding, witness: Witness, beside: list[int]) -> Finding:
    """Tests on a real block with foreground. The halo grows if it was measured, and measured too small."""
    if plan.bound.finds_boxes:
        return _boxes_again(session, plan, finding, witness.block)
    again = _on_real_voxels(session, plan, finding, witness)
    if again.context != finding.context or again.is_global or plan.bound.halo is not None or finding.context.tile:
        return again
    reach = max((_seam(session, plan, witness.block, other) for other in beside), default=0)
    halo = tuple(2 * (n + reach) for n in finding.context.halo or ())
    return dataclasses.replace(again, context=dataclasses.replace(again.context, halo=halo)) if reach else again


def _seam(session: Session, plan: StagePlan, block: int, other: int) -> int:
    """How far from the border of two blocks their foreground differs from that of one call on both; 0 if nowhere.

    Only this shows a reach that depends on the objects. It reads no voxel that the stage has not.
    """
    grid, pair = plan.tiling.blocks, np.array(sorted([block, other]))
    lo, hi = grid.bounds(pair)
    both, axis = Box.between(lo[0], hi[1]), int(np.argmax(lo[1] - lo[0]))
    found = np.zeros((2, *both.shape), bool)
    with session.scorer(plan.bound) as scorer:
        detection = detection_for(session, plan, scorer)
        for into, scores in zip(found, (detection.scores([pair]), detection.together(pair, both)), strict=True):
            for core, values in scores:
                into[core.within(both)] = values.reshape(core.shape) > plan.bound.threshold
    places = np.nonzero(found[0] != found[1])[axis] + both.lo[axis] + 0.5
    return math.ceil(float(np.abs(places - lo[1, axis]).max(initial=0)))


def _on_real_voxels(session: Session, plan: StagePlan, finding: Finding, witness: Witness) -> Finding:
    stage, context = plan.bound, finding.context
    with session.scorer(stage) as scorer:
        slab = next(Reader(session, plan).slabs([np.array([witness.block])]))
        centre = stage.raster.points(np.array([(witness.start + witness.stop) // 2]))[0] - slab.box.lo
        sample = slab.voxels[:, *centre[: -context.ndim]]

        def make(variant: int, shape: Shape) -> Array:
            # The tilings part in the middle of the patch: first through the object, then further and further aside.
            aside = variant * max((witness.stop - witness.start) // 4, 1)
            return _repeated(sample, shape, np.array(shape) // 2 - centre[-context.ndim :] + aside)

        align = _given(stage.align, context.ndim) if finding.untried else context.align
        measured = measure(scorer, make, align, stage.halo is None)
    if measured is None:
        return finding
    given = context.halo if stage.halo is not None or context.tile else None
    again = _finding(context, measured, given, align, True)
    needed = [0 if reach.errors is None else len(reach.errors) for reach in measured.reaches]
    if given is None and again.context.align == context.align and np.less_equal(needed, context.halo or 0).all():
        return dataclasses.replace(finding, is_global=finding.is_global or again.is_global)
    halo = tuple(map(max, again.context.halo or (), context.halo or ()))
    seam_error = max(again.seam_error or 0.0, finding.seam_error or 0.0)
    return dataclasses.replace(again, context=dataclasses.replace(again.context, halo=halo), seam_error=seam_error)


def try_block(session: Session, plan: StagePlan) -> None:
    """Run a stage's first block, so that a detector that can never work fails now."""
    with session.scorer(plan.bound) as scorer:
        detection_for(session, plan, scorer, InputError).runs([plan.tiling.blocks.ids(np.array([plan.home.lo]))])


def _given(values: Shape | None, ndim: int) -> Shape | None:
    """The entries for the scorer's own axes. It runs plane by plane on the others, which need nothing."""
    return None if values is None else values[-ndim:]


def _built_in(own: Context, halo: Shape | None, align: Shape | None) -> Finding:
    if halo is not None and np.less(halo, own.halo or 0).any():
        raise InputError(f"halo is {list(halo)}, but this detector needs {list(own.halo or ())}. Leave the halo out.")
    align = tuple(np.lcm(own.align or 1, align or 1).tolist())
    return Finding(dataclasses.replace(own, halo=halo or own.halo, align=align))


def _for_boxes(own: Context, halo: Shape | None, align: Shape | None) -> Finding:
    """Made-up patches hold no cells, so a halo is first assumed, and tested once real boxes are found."""
    used = halo or own.halo or (_BOX_HALO[own.ndim],) * own.ndim
    align = tuple(np.lcm(own.align or (1,) * own.ndim, align or 1).tolist())
    doubtful = own.halo is None or bool(np.less(used, own.halo).any())
    return Finding(dataclasses.replace(own, halo=used, align=align), doubtful=doubtful, untried=own.halo is None)


def _boxes_again(session: Session, plan: StagePlan, finding: Finding, block: int) -> Finding:
    from cascade_dask.runtime.detect_boxes import BoxDetection

    with session.scorer(plan.bound) as scorer:
        halo, lost = BoxDetection(session, plan, scorer).needed_halo(block)
    if plan.bound.halo is not None:
        return dataclasses.replace(finding, seam_error=lost)
    return Finding(dataclasses.replace(finding.context, halo=halo[-finding.context.ndim :]), 0.0)


def _finding(own: Context, measured: Measured | None, halo: Shape | None, align: Shape | None, pad: bool) -> Finding:
    if measured is None:
        context = dataclasses.replace(own, halo=halo or (0,) * own.ndim, align=align or (1,) * own.ndim)
        return Finding(context, doubtful=True, untried=True)
    halos, seam_error = [], 0.0
    for axis, (stride, errors) in enumerate(measured.reaches):
        if errors is None:
            # A fixed tile has no room to spare.
            halos.append(halo[axis] if halo else 0 if own.tile else _GLOBAL_HALO)
        elif halo:
            halos.append(halo[axis])
            seam_error = max(seam_error, float(errors[-(-halo[axis] // stride) * stride :].max(initial=0)))
        elif measured.smooth:
            halos.append(len(errors) + (len(errors) // 4 if pad else 0))
        else:
            # The faintest taps of a filter seldom flip a yes or a no.
            halos.append(2 * len(errors) + 2 if any(r.errors is None or len(r.errors) for r in measured.reaches) else 0)
    context = dataclasses.replace(own, halo=tuple(halos), align=tuple(reach.align for reach in measured.reaches))
    is_global = any(reach.errors is None for reach in measured.reaches)
    doubtful = not is_global and (not measured.smooth or (pad and not any(halos)))
    return Finding(context, None if is_global else seam_error, measured.spread, is_global, doubtful)


def _check_range(scorer: Scorer, sample: Array, context: Context, threshold: float) -> None:
    size = (
        np.subtract(context.tile, np.multiply(context.trim or 0, 2)) if context.tile else [_SAMPLE_SIDE] * context.ndim
    )
    try:
        whole_scores(scorer, _repeated(sample, tuple(size)), context.align or (), threshold)
    except InputError:
        raise
    except Exception:
        return  # Too small a patch for this network; the first real block is checked like any other.


def _repeated(sample: Array, shape: Shape, shift: Any = 0) -> Array:
    """`sample`, moved by `shift`, and mirrored again and again to fill `shape`."""
    for axis, (length, move) in enumerate(zip(shape, np.broadcast_to(shift, len(shape)), strict=True), start=1):
        period = np.r_[: sample.shape[axis], sample.shape[axis] - 1 : -1 : -1]
        sample = sample.take(period[(np.arange(length) - move) % len(period)], axis)
    return sample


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
