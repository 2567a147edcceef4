"""The gates that calibration may choose among, and how a choice becomes a stage."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from cascade_dask import validation
from cascade_dask.calibration.fit import Fit, Scaled
from cascade_dask.calibration.survey import MAX_CHANNELS, Survey
from cascade_dask.cascade import Cascade, Stage
from cascade_dask.detectors import Screen
from cascade_dask.detectors.screen import FILTERS
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.plan import resolve
from cascade_dask.engine.probe.result import ProbeResult
from cascade_dask.engine.stages import NEAR, ResolvedStage
from cascade_dask.errors import InputError
from cascade_dask.geometry import Shape
from cascade_dask.image import Array, Image

_LEVELS = 4
_MARGINS = (0, 1, 2, 4)
# Costs are in runs of the last stage, and are set by kind: measured times would make each calibration differ.
_FILTER_COST = 0.05
_READ_COST = 0.01

Choice = dict[str, Any]
"""A tuned gate as JSON: the `source` stage whose detector it keeps, or a `screen`; and keys of `Stage`."""


@dataclass(frozen=True)
class Option:
    """A gate at a level. `cost` is its own, as a share of the dense run. `choose` gives what a fit means."""

    level: int
    scaled: Scaled
    cost: float
    combine: bool
    choose: Callable[[Fit], Choice]


def with_gates(cascade: Cascade, choices: list[Choice]) -> Cascade:
    gates = []
    for choice in choices:
        keys = {key: value for key, value in choice.items() if key not in ("source", "screen")}
        if "screen" in choice:
            gates.append(Stage(Screen(**choice["screen"]), **keys))
        else:
            is_last = choice is choices[-1]
            source = cascade.stages[choice["source"]]
            gates.append(dataclasses.replace(source, **keys, accept=source.accept if is_last else None))
    return dataclasses.replace(cascade, stages=[*gates, cascade.stages[-1]])


class Gates:
    """Surveys a cascade's gates. `slots` has the options for each gate to tune.

    Masks say where the user wants to look, so they stay as they are, and only blocks `inside` them count.
    """

    def __init__(
        self, survey: Survey, cascade: Cascade, stages: list[ResolvedStage], fine: ProbeResult, region: Any
    ) -> None:
        self.survey, self.cascade, self.stages, self.fine, self.region = survey, cascade, stages, fine, region
        self.image = survey.fine.image
        gates = list(enumerate(cascade.stages[:-1]))
        self.masks = [index for index, stage in gates if stage.model.is_mask]
        self.inside = np.ones(len(survey.blocks), bool)
        for index in self.masks:
            bound = stages[index]
            self.inside &= self._scores(index, bound.level_index, [bound.margin])[0] > bound.threshold
        own = [index for index, stage in gates if not (stage.model.is_mask or stage.model.is_learned_gate)]
        self.is_learned = not own
        levels = _coarser_levels(self.image, survey.fine)
        if not self.inside.any():
            self.slots: list[list[Option]] = []
        elif own:
            self.slots = [self._own(index, levels if len(own) == 1 else []) for index in own]
        else:
            self.slots = [[self._learned(level) for level in levels]] if levels else []

    def after_masks(self, choices: list[Choice], levels: list[int]) -> list[Choice]:
        """The cascade's masks, moved to the coarsest of all the gates' `levels`, and then `choices`."""
        coarsest = max([*levels, *(self.stages[index].level_index for index in self.masks)], default=0)
        masks: list[Choice] = []
        for index in self.masks:
            # A margin counts the voxels of its level, and decides which objects count.
            is_movable = not self.cascade.stages[index].margin and coarsest != self.stages[index].level_index
            masks.append({"source": index, "level": self._named(coarsest)} if is_movable else {"source": index})
        return [*masks, *choices]

    def _named(self, level: int) -> int | str:
        """A level by its size where that is known, since one index means different things in different files."""
        sizes = [item.voxel_size[-1] for item in self.image.all_levels() if item.voxel_size]
        if not sizes or any(size <= sizes[level] * NEAR for size in sizes[level + 1 :] if size != sizes[level]):
            return level
        return f"{sizes[level]:.6g} um" if sizes.index(sizes[level]) == level else level

    def plan_of(self, gate: Stage) -> StagePlan:
        """The plan of `gate`, alone before the last stage."""
        cascade = dataclasses.replace(self.cascade, stages=[gate, self.cascade.stages[-1]], audit=0)
        return resolve(cascade, self.image, self.region, self.survey.executor, {1: self.fine}).stages[0]

    def _scores(self, index: int, level: int, margins: list[Shape]) -> Array:
        stage = self.cascade.stages[index]
        block = self.survey.gate_block(self.image.level(level))[-len(self.image.spatial_axes) :]
        block = stage.block or (None if stage.model.uses_gpu else block)  # type: ignore[assignment]
        named = stage.level if level == self.stages[index].level_index else level
        plan = self.plan_of(dataclasses.replace(stage, level=named, block=block, margin=max(margins), accept=None))
        return self.survey.gate(plan, margins)

    def _own(self, index: int, other_levels: list[int]) -> list[Option]:
        stage, own = self.cascade.stages[index], self.stages[index].level_index
        # A trained model belongs to its level, and `accept` was set for that level's scores.
        movable = stage.model.suits_any_level and stage.accept is None
        spatial = [name != "t" for name in self.image.axes]
        margins = [tuple(margin * is_spatial for is_spatial in spatial) for margin in _MARGINS]
        if stage.accept is not None:
            margins = [self.stages[index].margin]

        def option(level: int) -> Option:
            scaled = Scaled.of(self._scores(index, level, margins)[:, self.inside])

            def choose(fit: Fit) -> Choice:
                row = fit.rows[0]
                threshold = min(float(scaled.base[row] + fit.threshold * scaled.spread[row]), stage.accept or math.inf)
                margin = margins[row][-1] if stage.accept is None else stage.margin
                named = stage.level if level == own else self._named(level)
                return {"source": index, "level": named, "threshold": threshold, "margin": margin, "min_size": 0}

            return Option(
                level, scaled, self._cost(level, _FILTER_COST if stage.model.is_cheap else 1.0), False, choose
            )

        options = [option(own)]
        for level in (level for level in other_levels if movable and level != own):
            with suppress(InputError):  # Such as a blob that is smaller than that level's voxels.
                options.append(option(level))
        return options

    def _learned(self, level: int) -> Option:
        fine = self.survey.fine
        # Named as the last stage names them, so that both see the same markers in a file with another order.
        asked = self.cascade.stages[-1].channel
        channels = validation.listed(fine.stage.channels if asked is None else asked)[:MAX_CHANNELS]
        # Of a stack whose spacing is unknown, a detector that works plane by plane says most.
        ndim = len(self.image.spatial_axes) if fine.stage.level.voxel_size else fine.window.ndim
        scaled = Scaled.of(self.survey.filters(level, ndim)[:, self.inside])
        rows = list(itertools.product(range(len(channels)), FILTERS, (1, -1)))

        def choose(fit: Fit) -> Choice:
            rules = [
                {
                    "filter": rows[row][1],
                    "channel": rows[row][0],
                    "base": rows[row][2] * float(scaled.base[row]),
                    "spread": rows[row][2] * float(scaled.spread[row]),
                }
                for row in fit.rows
            ]
            keys = {"level": self._named(level), "threshold": fit.threshold, "margin": 0, "channel": channels}
            return {"screen": {"rules": rules, "ndim": ndim}, **keys}

        return Option(level, scaled, self._cost(level, _FILTER_COST), True, choose)

    def _cost(self, level: int, per_voxel: float) -> float:
        def share(index: int) -> float:
            return math.prod(self.survey.fine.stage.level.factors) / math.prod(self.image.level(index).factors)

        return per_voxel * share(level) + _READ_COST * share(min(level, len(self.image) - 1))


def _coarser_levels(image: Image, fine: StagePlan) -> list[int]:
    """The next few levels whose voxels are smaller than a block. Each computed one costs a read, so few are tried."""
    start, block = fine.stage.level_index + 1, np.multiply(fine.tiling.blocks.cell, fine.stage.level.factors)
    stop = max(min(len(image), start + _LEVELS), start + 2)
    levels = list(enumerate(image.all_levels()))[start:stop]
    return [index for index, level in levels if index == start or level.factors[-1] <= block[-1]]
