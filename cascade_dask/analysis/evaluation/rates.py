"""Proposition 1 beside what happened: the detectors' rates by block, and how their errors go together."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cascade_dask import theory
from cascade_dask.analysis.evaluation.layers import Layer
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box, Grid, Ints, Level, Shape, reduce_spans
from cascade_dask.image import Array
from cascade_dask.results.masks import Reason
from cascade_dask.results.result import Result

MAX_BLOCKS = 2**28
_TILE_VOXELS = 2**24


class Rate(NamedTuple):
    """A rate is None where there is no block to measure it on."""

    tpr: float | None
    fpr: float | None


@dataclass(frozen=True)
class Rates:
    """Over the last stage's `blocks`. All gates count as one, which decides for `children` blocks at a time.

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


class Blocks:
    """The last stage's blocks that meet `region`, a box of its `level`. Each method gives a flag a block."""

    def __init__(self, result: Result, level: Level, region: Box) -> None:
        self.result, self.level = result, level
        self.grid = Grid(level.shape, tuple(result.summary["stages"][-1]["block"]))
        self.box = region.cells(self.grid.cell)
        if self.box.size > MAX_BLOCKS:
            raise InputError(f"rates over {self.box.size:,} blocks pass the limit of {MAX_BLOCKS:,}. Give a region.")
        self.region = region

    def flagged(self) -> Array:
        return np.isin(self.result.reasons[-1][self.box.slices].compute(), (Reason.FLAGGED, Reason.ACCEPTED))

    def of_points(self, points: Ints) -> Array:
        found = np.zeros(self.box.shape, bool)
        found[*(points[self.region.holds(points)] // self.grid.cell - self.box.lo).T] = True
        return found

    def of_layer(self, layer: Layer) -> Array:
        found, cell = np.zeros(self.box.shape, bool), np.array(self.grid.cell)
        count = max(int((_TILE_VOXELS / cell.prod()) ** (1 / len(cell))), 1)
        tiles = Grid(self.level.shape, tuple((cell * count).tolist()))
        for tile in layer.tiles(self.region, self.level, tiles).tolist():
            box = tiles.box(tile).intersect(self.region)
            found[box.cells(self.grid.cell).within(self.box)] = _any(
                layer.read(box, self.level) != 0, box, self.grid.cell
            )
        return found


def _any(flags: Array, box: Box, cell: Shape) -> Array:
    """Whether each cell of a grid from the origin holds any of `flags`, which cover `box`."""
    for axis, (first, stop, side) in enumerate(zip(*box.cells(cell), cell, strict=True)):
        edges = np.clip(np.arange(first, stop + 1) * side - box.lo[axis], 0, box.shape[axis])
        flags = reduce_spans(flags, edges[:-1], edges[1:], axis, np.maximum)
    return flags


def rates(blocks: Blocks, parent: Shape, true: Array, dense: Array, found: Array) -> Rates:
    """From the blocks that hold a `true` object, one of the `dense` run, and one `found` by the cascade."""
    flagged = blocks.flagged()
    gate = _rate(_any(flagged, blocks.box, parent), _any(true, blocks.box, parent))
    fine, prevalence = _rate(dense, true), float(true.mean())
    hits, alarms = ([value or 0.0 for value in pair] for pair in zip(gate, fine, strict=True))
    prediction = theory.predict(prevalence, hits, alarms, len(parent), [parent])
    predicted = Rate(
        *(None if own is None else value for own, value in zip(fine, (prediction.tpr, prediction.fpr), strict=True))
    )
    pairs = [_together(flagged[kind], dense[kind]) for kind in (true, ~true)]
    corrected = (None if value is None else value + pair[0] for value, pair in zip(predicted, pairs, strict=True))
    return Rates(
        blocks=true.size,
        children=math.prod(parent),
        prevalence=prevalence,
        gate=gate,
        fine=fine,
        predicted=predicted,
        correlation=Rate(*(correlation for _, correlation in pairs)),
        corrected=Rate(*corrected),
        observed=_rate(flagged & dense, true),
        followed=_rate(found, true),
        predicted_fine_calls=prediction.fine_calls,
        observed_fine_calls=float(flagged.mean()),
    )


def _rate(said: Array, true: Array) -> Rate:
    return Rate(*(float(said[kind].mean()) if kind.any() else None for kind in (true, ~true)))


def _together(first: Array, second: Array) -> tuple[float, float | None]:
    """The covariance and the correlation of two answers. One that never varies has no correlation."""
    if not first.size:
        return 0.0, None
    covariance = float((first & second).mean() - first.mean() * second.mean())
    spread = float(first.std() * second.std())
    return covariance, covariance / spread if spread else None
