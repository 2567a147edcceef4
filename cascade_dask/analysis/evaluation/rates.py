"""Proposition 1 beside what happened: the detectors' rates by block, and how their errors go together."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cascade_dask import theory
from cascade_dask.analysis.evaluation.layers import LabelLayer
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box, Grid, Ints, Level, Shape, reduce_spans
from cascade_dask.image import Array
from cascade_dask.results.masks import Reason
from cascade_dask.results.result import Result

MAX_BLOCKS = 2**28
_TILE_VOXELS = 2**24


class Rate(NamedTuple):
    """A true and a false positive rate. Each is None where there is no block to measure it on."""

    tpr: float | None
    fpr: float | None


@dataclass(frozen=True)
class Rates:
    """The rates of a cascade and of its detectors, over the last stage's `blocks`.

    All gates count as one, which decides for `children` blocks at a time.
    `predicted` assumes independent errors, and `corrected` adds their covariance; `correlation` is theirs among the
    positive and the negative blocks. `observed` is gating alone, and `followed` the result, with following.
    """

    blocks: int
    children: int
    prevalence: float
    gate: Rate
    fine: Rate
    predicted: Rate
    correlation: Rate
    corrected: Rate
    observed: Rate
    followed: Rate
    predicted_fine_calls: float
    observed_fine_calls: float

    def to_dict(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {key: value._asdict() if isinstance(value, Rate) else value for key, value in values.items()}


class RegionBlocks:
    """The last stage's blocks that meet `region`, a box of its `level`. Each method gives a flag for each."""

    def __init__(self, result: Result, level: Level, region: Box) -> None:
        self.result = result
        self.level = level
        self.grid = Grid(level.shape, tuple(result.summary["stages"][-1]["block"]))
        self.box = region.cells(self.grid.cell)
        if self.box.size > MAX_BLOCKS:
            raise InputError(f"rates over {self.box.size:,} blocks pass the limit of {MAX_BLOCKS:,}. Give a region.")
        self.region = region

    def flagged(self) -> Array:
        """The blocks that the gates passed on."""
        return np.isin(self.result.reasons[-1][self.box.slices].compute(), (Reason.FLAGGED, Reason.ACCEPTED))

    def of_points(self, points: Ints) -> Array:
        """The blocks that hold any of `points`."""
        found = np.zeros(self.box.shape, bool)
        found[*(points[self.region.holds(points)] // self.grid.cell - self.box.lo).T] = True
        return found

    def of_layer(self, layer: LabelLayer) -> Array:
        """The blocks that hold any label of `layer`."""
        found = np.zeros(self.box.shape, bool)
        block = self.grid.cell
        blocks_per_side = max(int((_TILE_VOXELS / math.prod(block)) ** (1 / len(block))), 1)
        tiles = Grid(self.level.shape, tuple(side * blocks_per_side for side in block))
        for tile in layer.tiles(self.region, self.level, tiles).tolist():
            box = tiles.box(tile).intersect(self.region)
            found[box.cells(block).within(self.box)] = _any(layer.read(box, self.level) != 0, box, block)
        return found


def _any(flags: Array, box: Box, cell: Shape) -> Array:
    """Whether each cell of a grid from the origin holds any of `flags`, which cover `box`."""
    for axis, (first, stop, side) in enumerate(zip(*box.cells(cell), cell, strict=True)):
        edges = np.clip(np.arange(first, stop + 1) * side - box.lo[axis], 0, box.shape[axis])
        flags = reduce_spans(flags, edges[:-1], edges[1:], axis, np.maximum)
    return flags


def rates(blocks: RegionBlocks, parent: Shape, true: Array, dense: Array, found: Array) -> Rates:
    """The rates, from the blocks that hold a `true` object, one of the `dense` run, and one `found` by the cascade.

    `parent` is the shape, in blocks, for which the gates decide at once.
    """
    flagged = blocks.flagged()
    gate = _rate(_any(flagged, blocks.box, parent), _any(true, blocks.box, parent))
    fine = _rate(dense, true)
    prevalence = float(true.mean())
    # A rate that has no block to be measured on has no weight in the prediction either.
    tprs = [0.0 if rate.tpr is None else rate.tpr for rate in (gate, fine)]
    fprs = [0.0 if rate.fpr is None else rate.fpr for rate in (gate, fine)]
    prediction = theory.predict(prevalence, tprs, fprs, len(parent), [parent])
    positive = _dependence(flagged[true], dense[true])
    negative = _dependence(flagged[~true], dense[~true])

    def where_measured(tpr: float, fpr: float) -> Rate:
        return Rate(None if fine.tpr is None else tpr, None if fine.fpr is None else fpr)

    return Rates(
        blocks=true.size,
        children=math.prod(parent),
        prevalence=prevalence,
        gate=gate,
        fine=fine,
        predicted=where_measured(prediction.tpr, prediction.fpr),
        correlation=Rate(positive.correlation, negative.correlation),
        corrected=where_measured(prediction.tpr + positive.covariance, prediction.fpr + negative.covariance),
        observed=_rate(flagged & dense, true),
        followed=_rate(found, true),
        predicted_fine_calls=prediction.fine_calls,
        observed_fine_calls=float(flagged.mean()),
    )


def _rate(answers: Array, true: Array) -> Rate:
    return Rate(_mean(answers[true]), _mean(answers[~true]))


def _mean(answers: Array) -> float | None:
    return float(answers.mean()) if answers.size else None


class _Dependence(NamedTuple):
    covariance: float
    correlation: float | None


def _dependence(first: Array, second: Array) -> _Dependence:
    """How two detectors' answers go together. One that never varies has no correlation."""
    if not first.size:
        return _Dependence(0.0, None)
    covariance = float((first & second).mean() - first.mean() * second.mean())
    spread = float(first.std() * second.std())
    return _Dependence(covariance, covariance / spread if spread else None)
