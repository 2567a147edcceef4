"""Which blocks each stage examined, and why: an image with one voxel a block."""

import dataclasses
import itertools
from collections.abc import Mapping
from enum import IntEnum

import numpy as np

from cascade_dask.geometry import Box, Grid, Level, by_value
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.image import Image
from cascade_dask.results.sparse_zarr import SparseZarr, chunk_for
from cascade_dask.storage import names
from cascade_dask.storage.folder import Folder

_GROUPS_PER_SHARD = 2**16
_GROUPS_OF_SMALL_BLOCKS_PER_SHARD = 2**8
"""The driver lists all the examined blocks of a shard."""


class Reason(IntEnum):
    SKIPPED = 0
    FLAGGED = 1
    """By the gate before, or as one of the first stage's blocks."""
    FOLLOWED = 2
    SAMPLED = 3
    """By calibration, or reached from such a block."""
    ACCEPTED = 4
    """Filled on the gate's word, and not examined."""
    AUDITED = 5
    """Run by the audit alone; its objects are not in the result."""


def count_masks(folder: Folder) -> int:
    """How many stages have written their mask so far."""
    present = {f"{names.MASKS}/{name}" for name in folder.names(names.MASKS)}
    return next(stage for stage in itertools.count() if names.mask(stage) not in present)


def write_mask(folder: Folder, image: Image, stage: int, level: Level, blocks: Mapping[Reason, BlockSet]) -> None:
    """Write the mask of the stage with that index, which ran at `level`. `blocks` are disjoint sets."""
    tiling = blocks[Reason.FLAGGED].tiling
    per_shard = _GROUPS_OF_SMALL_BLOCKS_PER_SHARD if tiling.shares_calls else _GROUPS_PER_SHARD
    side = 2 ** (per_shard.bit_length() // len(level.shape))
    groups = Grid(tiling.groups.shape, tuple(min(side, 1 << (n - 1).bit_length()) for n in tiling.groups.shape))
    shards = Grid(tiling.blocks.shape, Box.of(groups.cell).scale(tiling.per_group).hi)
    writer = SparseZarr(folder, names.mask(stage), shards, chunk_for(shards.cell, 1), "uint8")
    everywhere = len(blocks[Reason.FLAGGED]) == tiling.blocks.count
    folder.remove(writer.name)
    touched = np.array([] if everywhere else list({group for part in blocks.values() for group in part.bits}), np.int64)
    for _, members in by_value(groups.ids(tiling.groups.indices(touched) // groups.cell)):
        parts = [part.only(touched[members].tolist()).ids() for part in blocks.values()]
        ids, reasons = np.concatenate(parts), np.repeat(list(blocks), [len(part) for part in parts])
        order = np.argsort(ids)
        writer.write(tiling.blocks.indices(ids[order]), np.ones(len(ids), np.int64), reasons[order])
    coarse = dataclasses.replace(level, factors=tuple(np.multiply(level.factors, tiling.blocks.cell).tolist()))
    legend = [{"label-value": int(reason), "reason": reason.name.lower()} for reason in Reason]
    writer.create_array(image.axes, Reason.FLAGGED if everywhere else 0)
    writer.create_group(image, [coarse], {"properties": legend})
