"""Calibration on its own, which gives a cascade for this image and others like it."""

from __future__ import annotations

import dataclasses
import math
import os
import tempfile
import uuid
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from cascade_dask import validation
from cascade_dask.calibration.gates import with_gates
from cascade_dask.calibration.study import Study
from cascade_dask.cascade import Cascade, Stage
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.probe.result import ProbeResult
from cascade_dask.engine.session import Session
from cascade_dask.engine.stages import resolve_stages
from cascade_dask.errors import CascadeWarning, RunError, wrap_errors
from cascade_dask.executor.launch import open_pool
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array
from cascade_dask.image.formats import open_image
from cascade_dask.image.formats.opening import Opening
from cascade_dask.image.region import parse_region
from cascade_dask.progress import Progress, open_progress
from cascade_dask.results import summary
from cascade_dask.results.claim import Claim
from cascade_dask.storage.folder import Folder
from cascade_dask.storage.guard import check_scratch

if TYPE_CHECKING:
    from cascade_dask.executor.dask_executor import Pool

# What a call costs besides its voxels, counted in voxels.
_CALL_VOXELS = 2**15
_WORTH_REBLOCKING = 0.8


def calibrate(
    cascade: Cascade | str | os.PathLike[str],
    image: Any,
    recall: float = 0.99,
    *,
    seed: int | None = None,
    client: Any = None,
    cluster: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    device: str = "auto",
    region: Any = None,
    scratch: str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = True,
    **opening: Unpack[Opening],
) -> Cascade:
    """The cascade that should take least time while finding `recall` of the dense run's objects. It needs no labels.

    Gates are tuned; with none, one is learned. A last stage with no `block` gets one. The figures are in the result's
    `calibration`. `scratch` is a folder or URL that all workers reach, for those on other machines. The other options
    are those of `run`.
    """
    session, recall = Session.checked(open_image(image, **opening), cascade, device), validation.recall(recall)
    stages = resolve_stages(session.cascade, session.image)
    session.cascade = session.cascade if seed is None else dataclasses.replace(session.cascade, seed=seed)
    box = parse_region(region, session.image)
    if scratch is not None:
        check_scratch(scratch, summary.inputs(session.cascade, session.image))
    with ExitStack() as stack:
        shown = stack.enter_context(open_progress(progress))
        pool = stack.enter_context(open_pool(session, client, workers, cluster))
        folder = Folder.of(scratch or stack.enter_context(tempfile.TemporaryDirectory()), storage_options)
        with wrap_errors("the calibration failed", RunError):
            pool.require_reach(folder, stages[0], box)
            tuned = tune(pool, folder, box, recall, shown)
    tell(tuned.calibration or {})
    return tuned


def tune(pool: Pool, scratch: Folder, region: Box | None, recall: float, progress: Progress) -> Cascade:
    """Calibrate the pool's cascade, and once more at another block size if that promises to cost much less."""
    cascade, image = pool.session.cascade, pool.session.image
    found: list[tuple[float, Cascade, dict[str, Any]]] = []
    while True:
        with _scratch_claim(pool, scratch) as held:
            study = Study(pool, held, region, recall, progress, held.begin)
            decision, plan, last = study.decide(), study.plan, cascade.stages[-1]
            is_left = _needs_no_block(last, study.finding)
            is_free = last.block is None and not (decision["dense"] or is_left or any(plan.window.tile))
            better = _best_block(plan, study.object_size()) if is_free else None
        block = plan.tiling.blocks.cell
        spatial = len(image.spatial_axes)
        if last.block is None and not is_left:
            cascade = _with_last(cascade, block=block[-spatial:], halo=_tuned_halo(last, plan.window.halo[-spatial:]))
        found.append((decision["fine_share"] * _call_cost(plan, block) / math.prod(block), cascade, decision))
        if better is None:
            break
        cascade = _with_last(cascade, block=better[-spatial:])
        pool.use(image, cascade)
    cost, cascade, decision = min(found, key=lambda item: item[0])
    if cost < found[0][0]:
        # Against the dense run with the block that it would have had.
        decision["speed_up"] *= found[0][0] / found[0][2]["fine_share"] * decision["fine_share"] / cost
    decision["blocks_sampled"] = sum(item[2]["blocks_sampled"] for item in found)
    return calibrated(cascade, decision)


def calibrated(cascade: Cascade, decision: dict[str, Any]) -> Cascade:
    figures = {key: value for key, value in decision.items() if key != "gates"}
    return dataclasses.replace(with_gates(cascade, decision["gates"]), calibration=figures)


def tell(figures: Mapping[str, Any]) -> None:
    if figures["dense"]:
        warnings.warn(figures["notes"][0], CascadeWarning, stacklevel=3)


@contextmanager
def _scratch_claim(pool: Pool, scratch: Folder) -> Iterator[Claim]:
    token = uuid.uuid4().hex[:12]
    name = f"calibration-{token}"
    try:
        held = Claim(scratch.inside(name), {}, token, token)
        yield held
    finally:
        scratch.remove(name)


def _with_last(cascade: Cascade, **changes: Any) -> Cascade:
    last = dataclasses.replace(cascade.stages[-1], **changes)
    return dataclasses.replace(cascade, stages=[*cascade.stages[:-1], last])


def _needs_no_block(stage: Stage, finding: ProbeResult) -> bool:
    """Whether a block would make the stage's halo a stated grid, which no later image could put right."""
    return finding.is_global or (stage.model.reach_varies and bool(np.any(stage.halo)))


def _tuned_halo(stage: Stage, used: Shape) -> Shape | None:
    """The halo to state beside a block. A function's reach can depend on the objects, so each image measures it."""
    return None if stage.halo is None or stage.model.reach_varies else used


def _call_cost(plan: StagePlan, block: Shape) -> float:
    read = np.minimum(np.add(block, np.multiply(plan.window.halo, 2)), plan.stage.level.shape)
    return float(read.prod()) + _CALL_VOXELS


def _best_block(plan: StagePlan, size: Array) -> Shape | None:
    """Small blocks hug objects of `size`; large ones waste less on halos. None if the present one is about best."""
    block, align = np.array(plan.tiling.blocks.cell), np.array(plan.window.align)
    own = np.arange(len(block)) >= len(block) - plan.window.ndim

    def cost(shape: Shape) -> float:
        touched = np.minimum(1 + size / shape, np.ceil(np.divide(plan.stage.level.shape, shape)))
        return float(touched.prod()) * _call_cost(plan, shape)

    scaled = (np.minimum(np.ceil(block * factor / align) * align, plan.stage.level.shape) for factor in (0.25, 0.5, 2))
    best = min((tuple(np.where(own, shape, block).astype(int).tolist()) for shape in scaled), key=cost)
    return best if cost(best) < _WORTH_REBLOCKING * cost(plan.tiling.blocks.cell) else None
