"""A bounded sample of a table of objects, with its extremes, from one pass over it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cascade_dask.geometry import Ints
from cascade_dask.image import Array, Image
from cascade_dask.results.table_reading import Rows, join_rows, part_names, read_batches, take_rows
from cascade_dask.storage.folder import Folder

SAMPLE_ROWS = 2**16
EXTREMES = 8
"""How many of the best objects are kept, and how many of the worst."""
MOST_PARTS = 32
"""Of a table with more parts, evenly spaced ones are read."""


@dataclass(frozen=True)
class TableSample:
    """A sample of a table of objects.

    `rows` are drawn uniformly, in random order, from the `count` rows that were read. Those are all of the table's if
    `is_whole`. `best` and `worst` are by score, and among equal scores by size.
    """

    count: int
    is_whole: bool
    rows: Rows
    best: Rows
    worst: Rows


def sample_table(folder: Folder, name: str, axes: Sequence[str], total: int, time: int | None = None) -> TableSample:
    """A sample of the table `name`, or of its rows at `time`. `total` is about how many such rows there are."""
    all_parts = part_names(folder, name)
    parts = all_parts[:: math.ceil(len(all_parts) / MOST_PARTS)]
    chance = SAMPLE_ROWS * len(all_parts) / len(parts) / max(total, 1)
    random = np.random.default_rng(0)
    count = 0
    drawn: list[Rows] = []
    extremes: list[Rows] = []
    for rows in read_batches(folder, parts, ["id", "voxels", "score", *position_columns(axes)]):
        if time is not None:
            rows = take_rows(rows, rows["t"] == time)
        count += len(rows["id"])
        drawn.append(take_rows(rows, random.random(len(rows["id"])) < chance))
        extremes.append(take_rows(rows, np.union1d(_best(rows), _worst(rows))))
    sample = join_rows(drawn)
    candidates = join_rows(extremes)
    return TableSample(
        count=count,
        is_whole=len(parts) == len(all_parts),
        rows=take_rows(sample, random.permutation(len(sample["id"]))),
        best=take_rows(candidates, _best(candidates)),
        worst=take_rows(candidates, _worst(candidates)),
    )


def _best(rows: Rows) -> Ints:
    return _lowest(-rows["score"], -rows["voxels"])


def _worst(rows: Rows) -> Ints:
    return _lowest(rows["score"], rows["voxels"])


def _lowest(scores: Array, sizes: Array) -> Ints:
    """The indices of the `EXTREMES` rows that sort first by score and then by size, without sorting all."""
    chosen = np.arange(len(scores))
    if len(scores) > EXTREMES:
        cutoff = np.partition(scores, EXTREMES - 1)[EXTREMES - 1]
        tied = np.flatnonzero(scores == cutoff)
        if len(tied) > EXTREMES:
            tied = tied[np.argpartition(sizes[tied], EXTREMES)[:EXTREMES]]
        chosen = np.concatenate([np.flatnonzero(scores < cutoff), tied])
    return chosen[np.lexsort((chosen, sizes[chosen], scores[chosen]))][:EXTREMES]


class Positions(NamedTuple):
    """Centroids and the corners of half-open boxes, a row for each object, as indices into the array of level 0."""

    centres: Array
    lo: Ints
    hi: Ints


def position_columns(axes: Sequence[str]) -> list[str]:
    """The columns that `positions` needs."""
    return [name for axis in axes for name in (axis, f"{axis}_min", f"{axis}_max")]


def positions(rows: Rows, image: Image) -> Positions:
    """Where the objects lie. The table itself counts from the image's origin, which need not be 0."""

    def from_zero(suffix: str) -> Array:
        return np.asarray(np.column_stack([rows[axis + suffix] for axis in image.axes]) - image.origin)

    return Positions(from_zero("").astype(float, copy=False), from_zero("_min"), from_zero("_max"))
