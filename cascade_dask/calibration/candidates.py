"""The gates that calibration chooses among, each with its scores for the surveyed blocks."""

from __future__ import annotations

import dataclasses
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from cascade_dask import validation
from cascade_dask.calibration.decision import GateChoice, LearnedGate, RecipeGate, Rule
from cascade_dask.calibration.fit import Fit, ScaledScores
from cascade_dask.calibration.levels import coarser_levels, level_name
from cascade_dask.calibration.survey import MAX_CHANNELS, Survey
from cascade_dask.cascade import Stage
from cascade_dask.detectors.screen import FILTERS
from cascade_dask.engine.plan import Plan
from cascade_dask.engine.stages import ResolvedStage
from cascade_dask.errors import InputError
from cascade_dask.geometry import Ints, Shape
from cascade_dask.image import Array

_MARGINS = (0, 1, 2, 4)
"""The margins that a user's gate is tried with, in voxels of its level. The widest is last."""

# What one voxel costs, as a share of what it costs the last stage. These are guesses, and are fixed by kind because
# measured times would make each calibration of one image differ.
_FILTER_COST = 0.05
_MODEL_COST = 1.0
_READ_COST = 0.01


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

    def choice(self, fit: Fit) -> LearnedGate:
        meanings = list(itertools.product(range(len(self.channels)), FILTERS, (1, -1)))
        rules = []
        for row in fit.rows:
            channel, name, sign = meanings[row]
            base = sign * float(self.scaled.base[row])
            spread = sign * float(self.scaled.spread[row])
            rules.append(Rule(filter=name, channel=channel, base=base, spread=spread))
        return LearnedGate(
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
        by_gate: The candidates for each gate to tune. There are none if nothing can be gated.
        are_learned: Whether the recipe has no gate to tune, so that one is learned.
    """

    blocks: Ints
    by_gate: list[list[Candidate]]
    are_learned: bool


def find_candidates(survey: Survey) -> Candidates:
    """Score the surveyed blocks by each gate that could serve: the user's own if there are any, or else a screen."""
    gates = [gate.stage for gate in survey.plan.gates]
    counts = np.ones(len(survey.blocks), bool)
    for mask in masks_of(survey.plan):
        (scores,) = _gate_scores(survey, mask, mask.level_index, [mask.margin])
        counts &= scores > mask.threshold
    to_tune = [gate for gate in gates if not (gate.detector.is_mask or gate.detector.is_learned_gate)]
    levels = coarser_levels(survey.plan.last)
    by_gate: list[list[Candidate]] = []
    if counts.any() and to_tune:
        # Several gates keep their levels, which also keeps them in order.
        other_levels = levels if len(to_tune) == 1 else []
        by_gate = [_recipe_candidates(survey, gate, other_levels, counts) for gate in to_tune]
    elif counts.any() and levels:
        by_gate = [[_screen_candidate(survey, level, counts) for level in levels]]
    return Candidates(survey.blocks[counts], by_gate, are_learned=not to_tune)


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


def _recipe_candidates(survey: Survey, gate: ResolvedStage, other_levels: list[int], counts: Array) -> list[Candidate]:
    """A user's gate at its own level, and at those of `other_levels` that suit it."""
    settings = gate.settings
    if settings.accept is None:
        margins = [tuple(0 if axis == "t" else margin for axis in gate.image.axes) for margin in _MARGINS]
    else:
        margins = [gate.margin]

    def at_level(level: int) -> Candidate:
        scaled = ScaledScores.of(_gate_scores(survey, gate, level, margins)[:, counts])
        cost = _cost(survey.plan, level, _FILTER_COST if gate.detector.is_cheap else _MODEL_COST)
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


def _screen_candidate(survey: Survey, level: int, counts: Array) -> Candidate:
    last = survey.plan.last
    # Channels are named as the last stage names them, so that both see the same markers in a file with another order.
    asked = last.stage.settings.channel
    channels = validation.listed(last.stage.channels if asked is None else asked)[:MAX_CHANNELS]
    # Where the spacing of planes is unknown, the screen works plane by plane if the last stage does.
    ndim = len(last.image.spatial_axes) if last.stage.level.voxel_size else last.window.ndim
    scaled = ScaledScores.of(survey.filter_scores(level, ndim)[:, counts])
    cost = _cost(survey.plan, level, _FILTER_COST)
    return ScreenCandidate(level, scaled, cost, level_name(last.image, level), channels, ndim)


def _cost(plan: Plan, level: int, cost_per_voxel: float) -> float:
    """What a gate at `level` costs, as a share of the dense run. A computed level is read from the last stored one."""

    def voxel_share(index: int) -> float:
        return math.prod(plan.last.stage.level.factors) / math.prod(plan.image.level(index).factors)

    return cost_per_voxel * voxel_share(level) + _READ_COST * voxel_share(min(level, len(plan.image) - 1))
