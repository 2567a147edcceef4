"""The gates that calibration chooses among, each with its scores for the surveyed blocks."""

from __future__ import annotations

import dataclasses
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from cascade_dask import validation
from cascade_dask.calibration.budget import Budget
from cascade_dask.calibration.decision import GateChoice, RecipeGate, Rule, ScreenGate
from cascade_dask.calibration.fit import Fit, SampledObjects, ScaledScores, threshold_for
from cascade_dask.calibration.levels import coarser_levels, level_name
from cascade_dask.calibration.survey import MAX_CHANNELS, Survey
from cascade_dask.cascade import Stage
from cascade_dask.detectors.cost import FILTER_VOXEL_NS
from cascade_dask.detectors.screen import FILTERS
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.plan import Plan
from cascade_dask.engine.stages import ResolvedStage
from cascade_dask.errors import InputError
from cascade_dask.geometry import Ints, Shape
from cascade_dask.image import Array

_MARGINS = (0, 1, 2, 4)
"""The margins that a user's gate is tried with, in voxels of its level. The widest is last."""

# What all the filters of one channel cost, and what a tile does besides, as measured.
_SURVEY_VOXEL_NS = 30.0
_SURVEY_TILE_NS = 15e6
_SURVEY_SHARE = 0.6
"""The share of the budget that the first survey may take. A guess."""


@dataclass(frozen=True)
class Candidate(ABC):
    """A possible gate at one level.

    Attributes:
        scaled: Rows of scores, with a column for each block that counts.
        cost: What the gate itself costs, as a share of the dense run.
    """

    level: int
    scaled: ScaledScores
    cost: float

    combines_rows: ClassVar[bool]
    """Whether the gate can take the highest of several rows."""

    def threshold_for(self, scores: Array, objects: SampledObjects, misses: float) -> float:
        """A threshold on some of its scaled `scores` that should miss under the share `misses` of all objects."""
        return threshold_for(scores, objects, misses)

    @abstractmethod
    def choice(self, fit: Fit) -> GateChoice:
        """The gate that a fit to these scores stands for."""


@dataclass(frozen=True)
class RecipeCandidate(Candidate):
    """The user's gate whose index is `source`, with a row for each of `margins`."""

    combines_rows = False
    source: int
    settings: Stage
    level_name: int | str
    margins: list[Shape]

    def choice(self, fit: Fit) -> RecipeGate:
        (row,) = fit.rows
        threshold = float(self.scaled.base[row] + fit.threshold * self.scaled.spread[row])
        if self.settings.accept is not None:
            threshold = min(threshold, self.settings.accept)
        margin = self.margins[row][-1] if self.settings.accept is None else self.settings.margin
        return RecipeGate(source=self.source, level=self.level_name, threshold=threshold, margin=margin, min_size=0)


@dataclass(frozen=True)
class ScreenCandidate(Candidate):
    """A learned gate, with the rows of `Survey.filter_scores`."""

    combines_rows = True
    level_name: int | str
    channels: list[int | str]
    ndim: int

    def choice(self, fit: Fit) -> ScreenGate:
        meanings = list(itertools.product(range(len(self.channels)), FILTERS, (1, -1)))
        rules = []
        for row in fit.rows:
            channel, name, sign = meanings[row]
            base = sign * float(self.scaled.base[row])
            spread = sign * float(self.scaled.spread[row])
            rules.append(Rule(filter=name, channel=channel, base=base, spread=spread))
        return ScreenGate(
            screen={"rules": rules, "ndim": self.ndim},
            level=self.level_name,
            threshold=fit.threshold,
            margin=0,
            channel=self.channels,
        )


@dataclass(frozen=True)
class Candidates:
    """What calibration has to choose from.

    Attributes:
        blocks: The surveyed blocks that count: those under all of the cascade's masks.
        counts: Which of the survey's blocks those are.
        by_gate: The candidates for each gate to tune. There are none if nothing can be gated.
        are_learned: Whether the recipe has no gate to tune, so that one is learned.
    """

    blocks: Ints
    counts: Array
    by_gate: list[list[Candidate]]
    are_learned: bool


def levels_to_survey(survey: Survey, budget: Budget) -> tuple[list[int], float]:
    """The levels at which a gate is tried, and what that costs. The finest are left out if they cost too much."""
    last = survey.plan.last
    channels = min(len(last.stage.channels), MAX_CHANNELS)
    levels = coarser_levels(last)
    tasks = len(survey.tiles) * _SURVEY_TILE_NS / budget.dense_ns
    costs = [tasks + survey.share * budget.of_gate(level, _SURVEY_VOXEL_NS * channels, channels) for level in levels]
    while len(levels) > 1 and not budget.surveys_all and sum(costs) > _SURVEY_SHARE * budget.left:
        del levels[0], costs[0]
    return levels, sum(costs)


def find_candidates(survey: Survey, levels: list[int], budget: Budget, with_gates: bool) -> Candidates:
    """Score the surveyed blocks by each gate that could serve: the user's own if there are any, or else a screen.

    Unless `with_gates`, only the masks are looked at.
    """
    gates = [gate.stage for gate in survey.plan.gates]
    counts = np.ones(len(survey.blocks), bool)
    for mask in masks_of(survey.plan):
        (scores,) = _gate_scores(survey, mask, mask.level_index, [mask.margin])
        counts &= scores > mask.threshold
    to_tune = [gate for gate in gates if not (gate.detector.is_mask or gate.detector.is_learned_gate)]
    by_gate: list[list[Candidate]] = []
    has_choice = with_gates and counts.any()
    if has_choice and to_tune:
        # Several gates keep their levels, which also keeps them in order.
        other_levels = levels if len(to_tune) == 1 else []
        by_gate = [_recipe_candidates(survey, gate, other_levels, counts, budget) for gate in to_tune]
    elif has_choice and levels:
        by_gate = [[_screen_candidate(survey, level, counts, budget) for level in levels]]
    return Candidates(survey.blocks[counts], counts, by_gate, are_learned=not to_tune)


def masks_of(plan: Plan) -> list[ResolvedStage]:
    """The gates that are masks. They say where the user wants to look, so they are not tuned."""
    return [gate.stage for gate in plan.gates if gate.stage.detector.is_mask]


def mask_choices(plan: Plan, gate_levels: Sequence[int]) -> list[GateChoice]:
    """The cascade's masks, moved to the coarsest level of any gate, so that they can stay first."""
    masks = masks_of(plan)
    coarsest = max([*gate_levels, *(mask.level_index for mask in masks)], default=0)
    choices: list[GateChoice] = []
    for mask in masks:
        # A margin counts the voxels of its level, and decides which objects count.
        if mask.settings.margin or mask.level_index == coarsest:
            choices.append(RecipeGate(source=mask.index))
        else:
            choices.append(RecipeGate(source=mask.index, level=level_name(plan.image, coarsest)))
    return choices


def _recipe_candidates(
    survey: Survey, gate: ResolvedStage, other_levels: list[int], counts: Array, budget: Budget
) -> list[Candidate]:
    """A user's gate at its own level, and at those of `other_levels` that suit it."""
    settings = gate.settings
    if settings.accept is None:
        margins = [tuple(0 if axis == "t" else margin for axis in gate.image.axes) for margin in _MARGINS]
    else:
        margins = [gate.margin]

    def at_level(level: int) -> Candidate:
        scaled = ScaledScores.of(_gate_scores(survey, gate, level, margins), counts)
        cost = budget.of_gate(level, FILTER_VOXEL_NS if gate.detector.is_cheap else budget.last.cost.voxel_ns)
        name = settings.level if level == gate.level_index else level_name(gate.image, level)
        return RecipeCandidate(level, scaled, cost, gate.index, settings, name, margins)

    candidates = [at_level(gate.level_index)]
    # A trained model belongs to its level, and `accept` was set for that level's scores.
    if gate.detector.suits_any_level and settings.accept is None:
        for level in other_levels:
            if level != gate.level_index:
                with suppress(InputError):  # Such as a blob that is smaller than that level's voxels.
                    candidates.append(at_level(level))
    return candidates


def _gate_scores(survey: Survey, gate: ResolvedStage, level: int, margins: list[Shape]) -> Array:
    """The scores of a user's gate at `level`, with a row for each margin."""
    settings = dataclasses.replace(gate.settings, margin=max(margins), accept=None)
    if level != gate.level_index:
        settings = dataclasses.replace(settings, level=level)
    if settings.block is None and not gate.detector.uses_gpu:
        settings = dataclasses.replace(settings, block=survey.gate_block(level))
    return survey.gate_scores(settings, margins)


def _screen_candidate(survey: Survey, level: int, counts: Array, budget: Budget) -> Candidate:
    last = survey.plan.last
    channels = channels_of(last)[:MAX_CHANNELS]
    # Where the spacing of planes is unknown, the screen works plane by plane if the last stage does.
    ndim = len(last.image.spatial_axes) if last.stage.level.voxel_size else last.window.ndim
    scaled = ScaledScores.of(survey.filter_scores(level, ndim), counts)
    cost = budget.of_gate(level, FILTER_VOXEL_NS)
    return ScreenCandidate(level, scaled, cost, level_name(last.image, level), channels, ndim)


def channels_of(last: StagePlan) -> list[int | str]:
    """The last stage's channels as it names them, so that a gate sees the same markers in a file with another order."""
    asked = last.stage.settings.channel
    return validation.listed(last.stage.channels if asked is None else asked)
