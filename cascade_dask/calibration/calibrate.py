"""The method of calibration: survey the possible gates, run the last stage on a sample, and select among them."""

from __future__ import annotations

import dataclasses
import logging
import time
import warnings
from typing import NamedTuple

import numpy as np

from cascade_dask.calibration.budget import AT_RISK, Budget
from cascade_dask.calibration.candidates import (
    Candidates,
    find_candidates,
    levels_to_survey,
    mask_choices,
    masks_of,
)
from cascade_dask.calibration.decision import Decision, GateChoice, with_gates
from cascade_dask.calibration.distil.attempt import try_distilling
from cascade_dask.calibration.fit import FEWEST_OBJECTS, SampledObjects, objects_to_certify
from cascade_dask.calibration.rounds import Rounds
from cascade_dask.calibration.selection import FittedGate, cheapest_gates
from cascade_dask.calibration.speed_up import Purpose, speed_up
from cascade_dask.calibration.survey import Survey, time_stage
from cascade_dask.engine.journal import Journal
from cascade_dask.engine.layout import require_whole_objects
from cascade_dask.engine.plan import Plan
from cascade_dask.engine.stage_scan import StageScan
from cascade_dask.errors import CascadeWarning, InputError
from cascade_dask.executor.base import Executor
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.image import Array
from cascade_dask.progress import Progress
from cascade_dask.results.claim import Claim

logger = logging.getLogger(__name__)

_ROUNDS_NS = 0.8e9
"""What the rounds cost besides their blocks, as measured."""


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


class Calibration(NamedTuple):
    """A `decision`, and the median size of the sampled objects in voxels of the last stage.

    The size serves to choose another block, so there is none without a gate, or if a run keeps the sampled blocks.
    """

    decision: Decision
    object_size: Array | None


def calibrate(
    executor: Executor, plan: Plan, claim: Claim, recall: float, progress: Progress, purpose: Purpose
) -> Calibration:
    """The gates with which `plan` should do least work, and still find `recall` of its last stage's objects.

    The last stage's sampled blocks stay in the journal of `claim`, which has begun, so a run need not repeat them.
    """
    began = time.monotonic()
    budget = Budget(plan.last, purpose.is_reused)
    survey = Survey.of(executor, plan, progress)
    scan = _empty_scan(executor, plan, claim)
    levels, survey_cost = levels_to_survey(survey, budget)
    steps_aside = _costs_too_much(executor, budget, survey_cost)
    budget.spent += survey_cost
    candidates = find_candidates(survey, levels, budget, with_gates=not steps_aside)
    object_size = None
    if candidates.by_gate:
        rounds = Rounds(scan, claim, budget, candidates, recall, plan.cascade.seed, progress)
        progress.start("calibration")
        rounds.explore(candidates)
        progress.finish(f"{len(scan.examined):,} blocks, {rounds.objects.size:,} objects")
        selection = _select(candidates, rounds)
        if candidates.are_learned and (distilled := try_distilling(survey, candidates, rounds, selection.gates)):
            candidates = dataclasses.replace(candidates, by_gate=[[*candidates.by_gate[0], distilled]])
            selection = _select(candidates, rounds)
        if selection.gates and not purpose.keeps_sample:
            object_size = rounds.object_size()
    elif steps_aside:
        selection = _Selection(SampledObjects.none(), [], "calibrating would cost more than it could save")
    else:
        why = "the image has no coarser level, or nothing lies inside its mask"
        selection = _Selection(SampledObjects.none(), [], why)
    decision = _decision(survey, candidates, scan, selection, recall, budget)
    decision["speed_up"] = speed_up(survey, scan, budget, decision, purpose, began)
    logger.info("calibration chose %d gate(s) from %d objects", len(decision["gates"]), decision["objects"])
    return Calibration(decision, object_size)


def _costs_too_much(executor: Executor, budget: Budget, survey_cost: float) -> bool:
    """Whether the least that a calibration does would already take more than its budget."""
    if budget.surveys_all or budget.is_reused:
        return False
    least_ns = survey_cost * budget.dense_ns + _ROUNDS_NS
    if least_ns > AT_RISK * budget.dense_ns:
        return True
    # A function may be a plain threshold.
    last = budget.last
    if last.stage.detector.reach_varies and not last.stage.detector.uses_gpu:
        return least_ns > AT_RISK * 1e9 * executor.call(time_stage, last)
    return False


def _empty_scan(executor: Executor, plan: Plan, claim: Claim) -> StageScan:
    """A scan of the last stage, to which each round adds blocks."""
    # Its tasks report the blocks that objects reach, as they would behind a gate, whether or not there is one yet.
    require_whole_objects(plan.last.stage)
    last = dataclasses.replace(plan.last, follows=plan.last.stage.object_kind.is_followed)
    return StageScan(executor, last, Journal.of(claim).last_stage(), BlockSet(last.tiling), follows=False)


def _select(candidates: Candidates, rounds: Rounds) -> _Selection:
    objects = rounds.objects
    if crowding := rounds.crowding():
        return _Selection(objects, [], crowding)
    if objects.size < FEWEST_OBJECTS:
        return _Selection(objects, [], f"the sample holds {objects.size} object(s), too few to set a gate by")
    if gates := cheapest_gates(candidates, objects, rounds.recall, rounds.budget):
        return _Selection(objects, gates)
    failure = "no coarse level shows" if candidates.are_learned else "the recipe's gates do not show"
    return _Selection(objects, [], f"{failure} enough of the {objects.size:,} sampled objects to keep that recall")


def _decision(
    survey: Survey, candidates: Candidates, scan: StageScan, selection: _Selection, recall: float, budget: Budget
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
        share_run *= budget.of_flagged(candidates.blocks, flagged, selection.objects)
    fine_share = min(share_run * (1 + tuned.audit_share), 1.0)

    return Decision(
        recall_asked=recall,
        recall_estimate=recall_estimate,
        objects=selection.objects.size,
        blocks_surveyed=len(survey.blocks),
        blocks_sampled=len(scan.examined),
        dense=not selection.gates,
        fine_share=fine_share,
        speed_up=1.0,
        notes=_notes(plan, selection, recall),
        gates=choices,
    )


def _notes(plan: Plan, selection: _Selection, recall: float) -> list[str]:
    if selection.why_dense is not None:
        if masks_of(plan):
            return [f"No gate is added, as {selection.why_dense}: the last stage runs everywhere under the mask."]
        return [f"No gate is used, as {selection.why_dense}: the last stage runs everywhere."]
    needed = objects_to_certify(recall)
    if selection.objects.size >= needed:
        return []
    return [
        f"The estimate rests on {selection.objects.size:,} objects, and certifying {recall:g} takes about {needed:,}. "
        "The thresholds err toward running more."
    ]
