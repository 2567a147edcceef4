"""The method of calibration: survey the possible gates, run the last stage on a sample, and select among them."""

from __future__ import annotations

import dataclasses
import logging
import math
import warnings
from typing import NamedTuple

import numpy as np

from cascade_dask.calibration.candidates import Candidates, find_candidates, mask_choices, masks_of
from cascade_dask.calibration.decision import Decision, GateChoice, with_gates
from cascade_dask.calibration.fit import FEWEST_OBJECTS, SampledObjects
from cascade_dask.calibration.rounds import Sampled, sample_in_rounds
from cascade_dask.calibration.selection import FittedGate, cheapest_gates
from cascade_dask.calibration.survey import Survey
from cascade_dask.engine.journal import Journal
from cascade_dask.engine.layout import require_whole_objects
from cascade_dask.engine.plan import Plan
from cascade_dask.engine.stage_scan import StageScan
from cascade_dask.errors import CascadeWarning, InputError
from cascade_dask.executor.base import Executor
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.progress import Progress
from cascade_dask.results.claim import Claim

logger = logging.getLogger(__name__)

_SIGNIFICANCE = 0.05
"""Finding all of n objects certifies a recall r, with 95% confidence, once r**n is below this."""


class _Selection(NamedTuple):
    """The gates that were selected for some objects; or if there are none, the reason."""

    objects: SampledObjects
    gates: list[FittedGate]
    why_dense: str | None = None


def check_plan(plan: Plan) -> None:
    """Refuse a plan that cannot be calibrated, and show its warnings. This comes before anything is written."""
    if plan.cascade.rule == "chunk":
        raise InputError('calibration needs whole objects, which rule = "chunk" can cut')
    for text in plan.warnings():
        warnings.warn(text, CascadeWarning, stacklevel=2)


def calibrate(executor: Executor, plan: Plan, claim: Claim, recall: float, progress: Progress) -> Decision:
    """The gates with which `plan` should do least work, and still find `recall` of its last stage's objects.

    The last stage's sampled blocks stay in the journal of `claim`, which has begun, so a run need not repeat them.
    """
    survey = Survey.of(executor, plan, progress)
    candidates = find_candidates(survey)
    scan = _empty_scan(executor, plan, claim)
    if candidates.by_gate:
        progress.start("calibration")
        sampled = sample_in_rounds(scan, claim, candidates, recall, plan.cascade.seed, progress)
        progress.finish(f"{len(scan.examined):,} blocks, {sampled.objects.size:,} objects")
        selection = _select(candidates, sampled, recall)
    else:
        selection = _Selection(
            SampledObjects.none(), [], "the image has no coarser level, or nothing lies inside its mask"
        )
    decision = _decision(survey, candidates, scan, selection, recall)
    logger.info("calibration chose the gates %s from %d objects", decision["gates"], decision["objects"])
    return decision


def _empty_scan(executor: Executor, plan: Plan, claim: Claim) -> StageScan:
    """A scan of the last stage, to which each round adds blocks."""
    # Its tasks report the blocks that objects reach, as they would behind a gate, whether or not there is one yet.
    require_whole_objects(plan.last.stage)
    last = dataclasses.replace(plan.last, follows=plan.last.stage.object_kind.is_followed)
    return StageScan(executor, last, Journal.of(claim).last_stage(), BlockSet(last.tiling), follows=False)


def _select(candidates: Candidates, sampled: Sampled, recall: float) -> _Selection:
    objects = sampled.objects
    if sampled.is_crowded:
        return _Selection(objects, [], "objects lie in most blocks")
    if objects.size < FEWEST_OBJECTS:
        return _Selection(objects, [], f"the sample holds {objects.size} object(s), too few to set a gate by")
    if gates := cheapest_gates(candidates, objects, recall):
        return _Selection(objects, gates)
    failure = "no coarse level shows" if candidates.are_learned else "the recipe's gates do not show"
    return _Selection(objects, [], f"{failure} enough of the {objects.size:,} sampled objects to keep that recall")


def _decision(
    survey: Survey, candidates: Candidates, scan: StageScan, selection: _Selection, recall: float
) -> Decision:
    """The selected gates behind the cascade's masks, with what is expected of them."""
    plan = survey.plan
    choices: list[GateChoice] = mask_choices(plan, [gate.candidate.level for gate in selection.gates])
    choices += [gate.candidate.choice(gate.fit) for gate in selection.gates]
    tuned = with_gates(plan.cascade, choices)

    recall_estimate = 1.0
    share_run = len(candidates.blocks) / len(survey.blocks)
    if selection.gates:
        flagged = np.all([gate.scores > gate.fit.threshold for gate in selection.gates], axis=0)
        recall_estimate = selection.objects.recall(flagged)
        share_run *= selection.objects.share_run(flagged)
    fine_share = min(share_run * (1 + tuned.audit_share), 1.0)

    speed_up = 1.0
    if scan.detector_seconds:
        block_seconds = scan.detector_seconds / len(scan.examined)
        gate_seconds = sum(survey.gate_seconds(gate) for gate in tuned.stages[:-1])
        speed_up = block_seconds / (fine_share * block_seconds + gate_seconds)
    return Decision(
        recall_asked=recall,
        recall_estimate=recall_estimate,
        objects=selection.objects.size,
        blocks_surveyed=len(survey.blocks),
        blocks_sampled=len(scan.examined),
        dense=not selection.gates,
        fine_share=fine_share,
        speed_up=speed_up,
        notes=_notes(plan, selection, recall),
        gates=choices,
    )


def _notes(plan: Plan, selection: _Selection, recall: float) -> list[str]:
    if selection.why_dense is not None:
        if masks_of(plan):
            return [f"No gate is added, as {selection.why_dense}: the last stage runs everywhere under the mask."]
        return [f"No gate is used, as {selection.why_dense}: the last stage runs everywhere."]
    needed = math.ceil(math.log(_SIGNIFICANCE) / math.log(recall))
    if selection.objects.size >= needed:
        return []
    return [
        f"The estimate rests on {selection.objects.size:,} objects, and certifying {recall:g} takes about {needed:,}. "
        "The thresholds err toward running more."
    ]
