"""Decides whether to distil a gate, and grows the sample for it."""

import dataclasses

from cascade_dask.calibration.candidates import Candidate, Candidates
from cascade_dask.calibration.distil.candidate import distil
from cascade_dask.calibration.distil.design import choose_design
from cascade_dask.calibration.fit import FEWEST_OBJECTS
from cascade_dask.calibration.rounds import Rounds
from cascade_dask.calibration.selection import FittedGate, least_work
from cascade_dask.calibration.survey import Survey

_SEEN_SLOWNESS = 30
_ASSUMED_SLOWNESS = 10
"""A function that took so many times a small network's time is counted as so many. Only the class is taken from the
clock, so that timing seldom changes the gate."""
_OBJECTS_TO_LEARN_FROM = 150
_NEARLY_ALL = 0.7
"""The even draw grows to hold so many objects, unless the sample has this share of all. Guesses."""
_FEWEST_OBJECTS_TO_LEARN_FROM = 12


def try_distilling(survey: Survey, candidates: Candidates, rounds: Rounds, gates: list[FittedGate]) -> Candidate | None:
    """A distilled gate, if one promises to beat `gates`. The sample grows to teach it, and then to judge it."""
    budget = rounds.budget
    scan = rounds.scan
    if rounds.crowding() or rounds.objects.size < FEWEST_OBJECTS:
        return None
    if not budget.is_trial and budget.last.stage.detector.reach_varies:
        counted_ns = budget.cover.lone_blocks_worth(scan.examined) * budget.cover.lone_block_ns
        if 1e9 * scan.detector_seconds > _SEEN_SLOWNESS * counted_ns:
            budget.revalue(_ASSUMED_SLOWNESS)
    budget.best_work = least_work(gates)
    floor = budget.of_objects(candidates.blocks, rounds.objects)
    design = choose_design(budget, survey.share, floor, rounds.object_size())
    if design is None:
        return None
    # The gain must be shared between the examples, the training and the run itself.
    allowed = budget.left if budget.is_reused else min(budget.left, (budget.best_work - floor) / 4)
    if rounds.objects.size < min(_OBJECTS_TO_LEARN_FROM, _NEARLY_ALL * rounds.estimated_count):
        survey.progress.start("calibration")
        rounds.draw_evenly(_OBJECTS_TO_LEARN_FROM, allowed / 4 / survey.share)
        survey.progress.finish(f"{len(scan.examined):,} blocks, {rounds.objects.size:,} objects")
    if rounds.objects.size < _FEWEST_OBJECTS_TO_LEARN_FROM or rounds.crowding():
        return None
    steps = design.steps(budget, 3 * allowed / 4)
    distilled = distil(survey, scan, candidates.counts, rounds.objects, rounds.unusual, design, steps)
    budget.spent += design.training_cost(budget, steps) + design.cost * survey.share
    survey.progress.start("calibration")
    rounds.follow_up(dataclasses.replace(candidates, by_gate=[[distilled]]))
    survey.progress.finish(f"{len(scan.examined):,} blocks, {rounds.objects.size:,} objects")
    return distilled
