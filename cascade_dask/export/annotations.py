"""Neuroglancer's precomputed annotations: a sharded index by id, and a spatial index of several levels."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from cascade_dask.geometry import Grid, Ints, by_value
from cascade_dask.image import Array

CELL_LIMIT = 10_000
"""About the most annotations in one cell of the spatial index, which the viewer fetches whole."""
# A minishard holds 2**_PRESHIFT_BITS consecutive ids, and a shard 2**_MINISHARD_BITS minishards.
_PRESHIFT_BITS = 10
_MINISHARD_BITS = 8
_MOST_LEVELS = 20
# The next level's cells must still have numbers that fit in 63 bits.
_MOST_CELLS = 2**50


def write_annotations(
    folder: Path, dimensions: dict[str, Any], bounds: Array, corners: list[Array], properties: dict[str, Array]
) -> None:
    """Write one layer of points or of boxes. Everything is stored as float32.

    `corners` holds the points, or the lower and upper corners of boxes; row `i` has the id `i + 1`. `bounds` is the
    lower and the upper corner of the space.
    """
    columns = [*(column for corner in corners for column in corner.T), *properties.values()]
    records = np.empty((len(corners[0]), len(columns)), "<f4")
    for index, column in enumerate(columns):
        records[:, index] = column
    are_points = len(corners) == 1
    rank = len(dimensions)
    lo = records[:, :rank]
    hi = lo if are_points else records[:, rank : 2 * rank]
    scales = np.array([scale for scale, _ in dimensions.values()])
    lower_bound, upper_bound = bounds.tolist()
    info = {
        "@type": "neuroglancer_annotations_v1",
        "dimensions": dimensions,
        "lower_bound": lower_bound,
        "upper_bound": upper_bound,
        "annotation_type": "POINT" if are_points else "AXIS_ALIGNED_BOUNDING_BOX",
        "properties": [{"id": name, "type": "float32"} for name in properties],
        "relationships": [],
        "by_id": _write_id_index(folder / "by_id", records),
        "spatial": _write_spatial_index(folder, records, lo, hi, bounds, scales),
    }
    (folder / "info").write_text(json.dumps(info, indent=2))


def _write_id_index(folder: Path, records: Array) -> dict[str, Any]:
    """Write the index by id, and return its entry for `info`."""
    folder.mkdir(parents=True)
    ids_per_shard = 2 ** (_PRESHIFT_BITS + _MINISHARD_BITS)
    last_shard = len(records) // ids_per_shard
    shard_bits = last_shard.bit_length()
    digits = math.ceil(shard_bits / 4)
    for shard in range(last_shard + 1):
        (folder / f"{shard:0{digits}x}.shard").write_bytes(_encode_shard(records, shard * ids_per_shard))
    sharding = {
        "@type": "neuroglancer_uint64_sharded_v1",
        "hash": "identity",
        "preshift_bits": _PRESHIFT_BITS,
        "minishard_bits": _MINISHARD_BITS,
        "shard_bits": shard_bits,
        "minishard_index_encoding": "raw",
        "data_encoding": "raw",
    }
    return {"key": folder.name, "sharding": sharding}


def _encode_shard(records: Array, first_id: int) -> bytes:
    """The shard that begins at `first_id`. Ids are consecutive and unhashed, so a minishard is a slice of `records`."""
    ids_per_minishard = 2**_PRESHIFT_BITS
    record_bytes = records.shape[1] * records.itemsize
    shard_index = np.zeros((2**_MINISHARD_BITS, 2), "<u8")
    content = bytearray()
    for minishard in range(len(shard_index)):
        start = first_id + minishard * ids_per_minishard
        ids = range(max(start, 1), min(start + ids_per_minishard, len(records) + 1))
        if not ids:
            continue
        # Ids and offsets count from the entry before.
        id_steps = np.ones(len(ids), "<u8")
        id_steps[0] = ids.start
        gaps = np.zeros(len(ids), "<u8")
        gaps[0] = len(content)
        index = np.stack([id_steps, gaps, np.full(len(ids), record_bytes, "<u8")])
        content += records[ids.start - 1 : ids.stop - 1].tobytes()
        shard_index[minishard] = len(content), len(content) + index.nbytes
        content += index.tobytes()
    return shard_index.tobytes() + content


def _write_spatial_index(
    folder: Path, records: Array, lo: Array, hi: Array, bounds: Array, scales: Array
) -> list[dict[str, Any]]:
    """Write the spatial index, and return its entry for `info`.

    Each level takes a random share of the remaining annotations, so that its fullest cell holds about `CELL_LIMIT`.
    """
    lower_bound, upper_bound = bounds
    levels: list[dict[str, Any]] = []
    remaining = np.random.default_rng(0).permutation(len(records))
    shape = np.ones(len(scales), np.int64)
    while len(remaining) or not levels:
        grid = Grid(tuple(shape.tolist()), (1,) * len(shape))
        cell_size = (upper_bound - lower_bound) / shape
        first_cell, last_cell = (
            np.clip((corner[remaining] - lower_bound) // cell_size, 0, shape - 1).astype(np.int64)
            for corner in (lo, hi)
        )
        to_halve = _axes_to_halve(cell_size, scales)
        is_last = not to_halve.any() or len(levels) + 1 == _MOST_LEVELS or grid.count > _MOST_CELLS
        fullest = int(np.unique(grid.ids(first_cell), return_counts=True)[1].max(initial=1))
        share = 1 if is_last else CELL_LIMIT / fullest
        taken = np.arange(len(remaining)) < len(remaining) * share
        taken |= (last_cell - first_cell).max(axis=1) > 1  # Further down, a large box would be in very many cells.
        which, cells = grid.met(first_cell[taken], last_cell[taken] + 1)
        key = f"spatial{len(levels)}"
        limit = _write_cells(folder / key, records, remaining[taken][which], cells, grid)
        levels.append({"key": key, "grid_shape": shape.tolist(), "chunk_size": cell_size.tolist(), "limit": limit})
        remaining = remaining[~taken]
        shape = np.where(to_halve, 2 * shape, shape)
    return levels


def _axes_to_halve(cell_size: Array, scales: Array) -> Array:
    """The axes along which the next level's cells are halved: the longest, so that cells stay near to cubes."""
    lengths = np.where(cell_size >= 2, cell_size * scales, 0)
    return np.asarray((lengths > 0) & (lengths * math.sqrt(2) > lengths.max()))


def _write_cells(folder: Path, records: Array, rows: Ints, cells: Ints, grid: Grid) -> int:
    """Write one level, in which each of `rows` of the records lies in the matching row of `cells`.

    Returns the most annotations that one cell holds.
    """
    folder.mkdir()
    most = 1
    for _, members in by_value(grid.ids(cells)):
        count = len(members).to_bytes(8, "little")
        ids = (rows[members] + 1).astype("<u8")
        name = "_".join(map(str, cells[members[0]]))
        (folder / name).write_bytes(count + records[rows[members]].tobytes() + ids.tobytes())
        most = max(most, len(members))
    return most
