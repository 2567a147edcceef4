"""A bounded sample of a table of objects, with its extremes, from one pass over it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cascade_dask.geometry import Ints
from cascade_dask.image import Array, Image
from cascade_dask.results.table_reading import Rows, join_rows, part_names, read_batches, take_rows
from cascade_dask.storage.folder import Folder

SAMPLE = 2**16
EXTREMES = 8
MOST_PARTS = 32
_ENDS = ("", "_min", "_max")


@dataclass(frozen=True)
class Digest:
    """`sample` is uniform and in random order. `count` rows were seen, which is all of them if `is_whole`.

    `best` and `worst` are by score, and among equal scores by size.
    """

    count: int
    is_whole: bool
    sample: Rows
    best: Rows
    worst: Rows


def digest(folder: Folder, name: str, axes: Sequence[str], total: int, time: int | None = None) -> Digest:
    """`total` is about how many rows there are, of those at `time` if that is given."""
    parts = part_names(folder, name)
    read = parts[:: -(-len(parts) // MOST_PARTS)]
    columns = ["id", "voxels", "score", *position_columns(axes)]
    share, random = SAMPLE * len(parts) / len(read) / max(total, 1), np.random.default_rng(0)
    count, sample, ends = 0, [], []
    for rows in read_batches(folder, read, columns):
        rows = rows if time is None else take_rows(rows, rows["t"] == time)
        count += len(rows["id"])
        sample.append(take_rows(rows, random.random(len(rows["id"])) < share))
        ends.append(take_rows(rows, np.union1d(_first(rows, 1), _first(rows, -1))))
    kept, extremes = join_rows(sample), join_rows(ends)
    best, worst = (take_rows(extremes, _first(extremes, sign)) for sign in (-1, 1))
    return Digest(count, len(read) == len(parts), take_rows(kept, random.permutation(len(kept["id"]))), best, worst)


def _first(rows: Rows, sign: int) -> Ints:
    """The rows that sort first by score and then size, both times `sign`."""
    score, size = sign * rows["score"], sign * rows["voxels"]
    picked = np.arange(len(score))
    if len(score) > EXTREMES:
        edge = np.partition(score, EXTREMES - 1)[EXTREMES - 1]
        tied = np.flatnonzero(score == edge)
        tied = tied[np.argpartition(size[tied], EXTREMES)[:EXTREMES]] if len(tied) > EXTREMES else tied
        picked = np.concatenate([np.flatnonzero(score < edge), tied])
    return picked[np.lexsort((picked, size[picked], score[picked]))][:EXTREMES]


def position_columns(axes: Sequence[str]) -> list[str]:
    return [axis + end for axis in axes for end in _ENDS]


def positions(rows: Rows, image: Image) -> tuple[Array, Ints, Ints]:
    """Centroids and the corners of boxes, a row an object, as indices into the array of level 0."""
    centre, lo, hi = (np.column_stack([rows[axis + end] for axis in image.axes]) for end in _ENDS)
    return centre - np.array(image.origin, float), lo - image.origin, hi - image.origin
