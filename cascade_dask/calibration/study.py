"""One calibration: survey the coarse levels, run the last stage on a sample, and choose the gates."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cascade_dask.calibration.fit import FEWEST_OBJECTS, Fit, Objects, fits
from cascade_dask.calibration.gates import Choice, Gates, Option, with_gates
from cascade_dask.calibration.sampling import Sampler, ranks
from cascade_dask.calibration.survey import Survey
from cascade_dask.engine.journal import Journal
from cascade_dask.engine.merge.tree import MergeTree
from cascade_dask.engine.plan import Plan
from cascade_dask.engine.stage_scan import StageScan
from cascade_dask.errors import CascadeWarning, InputError
from cascade_dask.executor.base import Executor
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.image import Array
from cascade_dask.progress import Progress
from cascade_dask.results.claim import Claim
from cascade_dask.results.table_reading import read_table

_ROUNDS = 3
_PILOT_SHARE = 0.01
_EVEN_SHARE = 0.03
_EVEN_OBJECTS = 100
_OBJECTS_PER_MISS = 4
_FEW_BLOCKS = 200
_WORTH_GATING = 0.7


class _Picked(NamedTuple):
    option: Option
    fit: Fit

    @property
    def scores(self) -> Array:
        return np.asarray(self.option.scaled.scores[list(self.fit.rows)].max(axis=0))


class Study:
    """Calibrates the executor's cascade. The fine blocks that it runs stay in the claim's journal, for the run to use.

    `begin` takes the claim's folder. It is called once the detectors have been tried.
    """

    def __init__(
        self, executor: Executor, plan: Plan, held: Claim, recall: float, progress: Progress, begin: Callable[[], None]
    ) -> None:
        self.executor, self.claim, self.recall, self.progress = executor, held, recall, progress
        self.cascade, self.image = plan.cascade, plan.image
        if self.cascade.rule == "chunk":
            raise InputError('calibration needs whole objects, which rule = "chunk" can cut')
        for text in plan.warnings():
            warnings.warn(text, CascadeWarning, stacklevel=2)
        self.plan = dataclasses.replace(plan.last, follows=not plan.last.stage.finds_boxes)
        begin()
        self.survey = Survey(executor, self.plan, self.cascade.seed, progress)
        self.gates = Gates(
            self.survey, self.cascade, [item.stage for item in plan.stages], plan.probes[-1], plan.region
        )
        self.sampler = Sampler(self.survey.blocks[self.gates.inside], self.cascade.seed)
        self.scanned = StageScan(
            executor, self.plan, Journal.of(held).last_stage(), BlockSet(self.plan.tiling), follows=False
        )
        self.objects = Objects(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))
        self._table = Journal.of(held).path("sampled.parquet")

    def decide(self) -> dict[str, Any]:
        """The figures of the calibration, with its `gates`."""
        if not self.gates.slots:
            return self._decision([], "the image has no coarser level, or nothing lies inside its mask")
        self.progress.start("calibration")
        self._sample()
        count = len(self.objects.weight)
        self.progress.finish(f"{len(self.scanned.examined):,} blocks, {count:,} objects")
        if self._is_crowded():
            return self._decision([], "objects lie in most blocks")
        if count < FEWEST_OBJECTS:
            return self._decision([], f"the sample holds {count} object(s), too few to set a gate by")
        picked = [item for item in self._pick() if item.fit.share + item.option.cost < _WORTH_GATING]
        if not picked:
            gate = "no coarse level shows" if self.gates.is_learned else "the recipe's gates do not show"
            return self._decision([], f"{gate} enough of the {count:,} sampled objects to keep that recall")
        return self._decision(picked, None)

    def object_size(self) -> Array:
        """The median extent of the sampled objects, in voxels of the last stage."""
        table = read_table(self.claim.folder, self._table)
        extent = [(table[f"{name}_max"] - table[f"{name}_min"]).median() for name in self.image.axes]
        return np.divide(extent, self.plan.stage.level.factors)

    def _sample(self) -> None:
        """First blocks that stand out in any way, then those that the gate so far ranks highest."""
        sampler, total = self.sampler, len(self.sampler.blocks)
        options = [option for slot in self.gates.slots for option in slot]
        unusual = np.full(total, total)
        for option in options:
            for row in option.scaled.scores:
                np.minimum(unusual, ranks(row), out=unusual)
        unusual = ranks(-unusual)
        wanted = _OBJECTS_PER_MISS / (1 - self.recall)
        sampler.evenly(min(_PILOT_SHARE, 1000 / total))
        reach = min(max(total / 400, 8), 200)
        sampler.by_rank(unusual, reach, 1)
        for number in range(_ROUNDS + 1):
            self._run(number)
            if number == _ROUNDS or self._is_crowded():
                return
            estimate = max(float(self.objects.weight.sum()), 1.0)
            sampler.evenly(min(_EVEN_SHARE, _EVEN_OBJECTS / estimate))
            if len(self.objects.weight) < FEWEST_OBJECTS:
                reach *= 3
                sampler.by_rank(unusual, min(reach, total / 16), 1)
                continue
            for item in self._pick(by_loss=True):
                # A sample drawn by one gate alone would only confirm it. So it also follows the widest margin, and
                # goes on among blocks that stand out in other ways.
                widest = [] if item.option.combine else [item.option.scaled.scores[-1]]
                for rank in map(ranks, [*widest, item.scores]):
                    own = -self.objects.best(-rank)
                    most = np.quantile(own, 0.95, weights=self.objects.weight, method="inverted_cdf")
                    reach = min(1.5 * most + 4, max(total / 16, _FEW_BLOCKS))
                    sampler.by_rank(rank, reach, wanted / estimate)
                sampler.by_rank(unusual, 0.75 * reach, wanted / estimate)

    def _run(self, number: int) -> None:
        drawn = BlockSet.of(self.plan.tiling, self.sampler.blocks[self.sampler.drawn])
        self.scanned.explore(drawn, f"round{number}", self.progress)
        tree = MergeTree(self.executor, self.scanned, self.claim)
        self.objects = self.sampler.objects(tree.members(tree.write_table(self._table)))

    def _is_crowded(self) -> bool:
        holds = np.isin(np.flatnonzero(self.sampler.even), self.objects.block)
        return bool(holds.mean() > _WORTH_GATING)

    def _pick(self, by_loss: bool = False) -> list[_Picked]:
        """For each gate, the option that costs least, or that ranks objects best. Gates share the allowed misses."""
        misses = (1 - self.recall) / len(self.gates.slots)

        def merit(item: _Picked) -> tuple[float, float]:
            return item.fit.loss if by_loss else item.fit.share + item.option.cost, item.fit.loss

        def all_of(option: Option) -> list[_Picked]:
            return [_Picked(option, fit) for fit in fits(option.scaled.scores, self.objects, misses, option.combine)]

        return [min((item for option in slot for item in all_of(option)), key=merit) for slot in self.gates.slots]

    def _decision(self, picked: list[_Picked], why_dense: str | None) -> dict[str, Any]:
        chosen: list[Choice] = [item.option.choose(item.fit) for item in picked]
        choices = self.gates.after_masks(chosen, [item.option.level for item in picked])
        flagged = np.ones(len(self.sampler.blocks), bool)
        for item in picked:
            flagged &= item.scores > item.fit.threshold
        count, needed = len(self.objects.weight), math.ceil(math.log(0.05) / math.log(self.recall))
        share = (self.objects.share_run(flagged) if picked else 1.0) * float(self.gates.inside.mean())
        tuned = with_gates(self.cascade, choices)
        fine_s = self.scanned.detector_seconds / max(len(self.scanned.examined), 1)
        gate_s = sum(self.survey.seconds_of(self.gates.plan_of(gate)) for gate in tuned.stages[:-1])
        calls = min(share * (1 + tuned.audit_share), 1.0)
        where = "everywhere under the mask" if self.gates.masks else "everywhere"
        notes = (
            [f"No gate is {'added' if self.gates.masks else 'used'}, as {why_dense}: the last stage runs {where}."]
            if why_dense
            else []
        )
        if picked and count < needed:
            notes.append(
                f"The estimate rests on {count:,} objects, and certifying {self.recall:g} takes about {needed:,}. "
                "The thresholds err toward running more."
            )
        return {
            "recall_asked": self.recall,
            "recall_estimate": self.objects.recall(flagged) if picked else 1.0,
            "objects": count,
            "blocks_surveyed": len(self.survey.blocks),
            "blocks_sampled": len(self.scanned.examined),
            "dense": not picked,
            "fine_share": calls,
            "speed_up": fine_s / (calls * fine_s + gate_s) if fine_s else 1.0,
            "notes": notes,
            "gates": choices,
        }
