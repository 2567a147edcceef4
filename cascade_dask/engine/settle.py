"""Scans a stage, and again if its real objects show that the halo was too small."""

import dataclasses
import logging
from collections.abc import Callable

import numpy as np

from cascade_dask.engine.faces import blocks_at
from cascade_dask.engine.hints import shuffled
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.plan import Plan
from cascade_dask.engine.probe.result import ProbeResult
from cascade_dask.engine.probe.retest import retest
from cascade_dask.engine.stage_scan import StageScan
from cascade_dask.engine.store import RunStore
from cascade_dask.geometry import Box, Ints

logger = logging.getLogger(__name__)

_DISPUTES_TRIED = 16
"""The most pairs of disagreeing neighbours that are run again as one call."""


class BlocksChanged(Exception):
    """A stage needs other blocks than were planned. What all stages have done is void, and the run starts again."""


def scan_until_settled(
    store: RunStore, plan: Plan, index: int, run_blocks: Callable[[StagePlan], StageScan]
) -> StageScan:
    """The scan of stage `index` whose halo holds. `run_blocks` runs a plan's blocks, or resumes them.

    Each further round has a longer halo, and past a limit the stage runs as one block or is refused.
    """
    stage_plan = plan.stages[index]
    while True:
        scanned = run_blocks(stage_plan)
        store.probes[index] = _retested(store.probes[index], scanned)
        settled_plan = plan.with_probes(store.probes)
        store.warn(settled_plan.warnings())
        settled = settled_plan.stages[index]
        if settled.tiling != stage_plan.tiling:
            raise BlocksChanged
        if settled.window == stage_plan.window:
            return scanned
        logger.info("stage %d needs a halo of %s for its real objects, and runs again", index, settled.window.halo)
        store.folder.remove(scanned.journal.name)
        store.save_probes()
        stage_plan = settled


def _retested(probed: ProbeResult, scanned: StageScan) -> ProbeResult:
    """`probed`, corrected by what the stage's real objects show."""
    stage_plan = scanned.stage_plan
    busiest = scanned.most_foreground
    if not (stage_plan.stage.detector.reach_varies or probed.doubtful or probed.is_global):
        return probed
    if not stage_plan.has_seams:
        return dataclasses.replace(probed, seam_error=0.0)
    if probed.is_global:
        # In a cohort, the probe may come from an image that was one block.
        return dataclasses.replace(probed, seam_error=None)
    if busiest is None or (probed.stated_grid and not stage_plan.stage.detector.finds_boxes):
        return probed
    pairs = _disputed(scanned)
    if probed.doubtful and busiest.voxels:
        pairs = np.concatenate([pairs, _ran(scanned, _around(stage_plan, busiest.block))])
    work = len(scanned.examined) * Box.of(stage_plan.tiling.blocks.cell).size
    return scanned.executor.call(retest, stage_plan, probed, busiest, pairs, work, gpu=scanned.gpu)


def _disputed(scanned: StageScan) -> Ints:
    """Some of the pairs of neighbours that found different foreground on their common face."""
    faces, _ = scanned.hints.faces.T
    pairs = blocks_at(scanned.stage_plan.tiling.blocks, faces[np.argsort(shuffled(faces))])
    return _ran(scanned, pairs)[:_DISPUTES_TRIED]


def _around(stage_plan: StagePlan, block: int) -> Ints:
    """The pairs of `block` and each block that shares a face with it, the lower one first."""
    grid = stage_plan.tiling.blocks
    steps = np.eye(len(grid.shape), dtype=np.int64)[-stage_plan.window.ndim :]
    near = grid.indices(np.array([block])) + np.vstack([steps, -steps])
    others = grid.ids(near[Box.of(grid.shape).holds(near)])
    return np.stack([np.minimum(others, block), np.maximum(others, block)], axis=1)


def _ran(scanned: StageScan, pairs: Ints) -> Ints:
    """The pairs on both of whose blocks the detector has run."""
    ran = (scanned.examined - scanned.accepted).holds(pairs.ravel())
    return np.asarray(pairs[ran.reshape(-1, 2).all(axis=1)])
