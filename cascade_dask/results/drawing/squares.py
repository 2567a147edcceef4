"""A stage's mask as the overview draws it: a coloured square for each block, or for each few where there are many."""

from typing import NamedTuple

import numpy as np

from cascade_dask.formatting import cell_text
from cascade_dask.geometry import Box, Ints
from cascade_dask.image import Array, Image
from cascade_dask.results.masks import Reason
from cascade_dask.results.sparse_reading import open_sparse, stored_chunks, stored_shards
from cascade_dask.storage import names, ome
from cascade_dask.storage.folder import Folder

_MOST_SQUARES_ACROSS = 96
_ROUNDING = 1e-6
# Where one square stands for several blocks, the last of these that it holds gives its colour.
_COLOURS = {
    Reason.AUDITED: "#e69f00",
    Reason.SAMPLED: "#cc79a7",
    Reason.ACCEPTED: "#9d8cff",
    Reason.FOLLOWED: "#19c795",
    Reason.FLAGGED: "#56b4e9",
}
# A skipped block has rank 0, and each other reason its place above.
_RANKS = np.zeros(len(Reason), np.uint8)
_RANKS[list(_COLOURS)] = np.arange(1, len(_COLOURS) + 1)


class BlockKind(NamedTuple):
    """The blocks that were examined for one reason. `rank` is their value among the squares."""

    name: str
    colour: str
    blocks: int
    rank: int


class Squares(NamedTuple):
    """A grid over the spatial axes, with `edges` in level-0 voxels. Each of `ranks` is that of one of `kinds`, or 0."""

    ranks: Array
    edges: list[Array]
    kinds: list[BlockKind]
    skipped_blocks: int
    caption: str


def read_squares(folder: Folder, layout: Image, stage: int, view: Box) -> Squares:
    """The mask of `stage` within `view`, level-0 voxels at one time point."""
    mask, fill = open_sparse(folder, names.mask(stage))
    block_size, corner = _block_geometry(folder, names.mask(stage), layout)
    extent = mask.shards.extent
    first = np.clip(np.floor((view.lo - corner) / block_size + _ROUNDING), 0, np.subtract(extent, 1))
    stop = np.clip(np.ceil((view.hi - corner) / block_size - _ROUNDING), first + 1, extent)
    blocks = Box.between(first, stop)
    per_square = -(-np.array(blocks.shape) // _MOST_SQUARES_ACROSS)

    ranks = np.full(Box.of(blocks.shape).cells(tuple(per_square)).hi, _RANKS[fill])
    counts = np.zeros(len(_RANKS), np.int64)
    for box, chunk in stored_chunks(mask, stored_shards(mask).tolist()):
        inside = box.intersect(blocks)
        if not inside.size:
            continue
        reasons = chunk[inside.within(box)]
        examined = np.unravel_index(np.flatnonzero(reasons != Reason.SKIPPED), reasons.shape)
        squares = (np.column_stack(examined) + inside.lo - blocks.lo) // per_square
        np.maximum.at(ranks, tuple(squares.T), _RANKS[reasons[examined]])
        counts += np.bincount(_RANKS[reasons[examined]], minlength=len(counts))
    counts[_RANKS[fill]] += blocks.size - counts.sum()

    edges = []
    for axis, count in enumerate(ranks.shape):
        in_blocks = np.minimum(blocks.lo[axis] + np.arange(count + 1) * per_square[axis], blocks.hi[axis])
        edges.append(np.clip(in_blocks * block_size[axis] + corner[axis], view.lo[axis], view.hi[axis]))
    kinds = [
        BlockKind(reason.name.lower(), colour, int(counts[rank]), rank)
        for rank, (reason, colour) in enumerate(_COLOURS.items(), 1)
        if counts[rank]
    ]
    spatial = slice(-len(layout.spatial_axes), None)
    ranks = ranks.reshape(ranks.shape[spatial])
    return Squares(ranks, edges[spatial], kinds, int(counts[0]), _caption(stage, per_square[spatial], ranks))


def _caption(stage: int, per_square: Ints, ranks: Array) -> str:
    text = f"Squares are the blocks of stage {stage}"
    if per_square.max() > 1:
        text += f", up to {cell_text(per_square.tolist())} to a square"
    if ranks.ndim == 3 and len(ranks) > 1:
        text += ", projected along the hidden axis"
    return f"{text}."


def _block_geometry(folder: Folder, mask: str, layout: Image) -> tuple[Array, Array]:
    """A block's size and the first block's corner, in level-0 voxels. Only the mask has them before a run ends."""
    scale, translation = ome.placement_of(folder.read_json(f"{mask}/{ome.METADATA}"))
    size = np.divide(scale, layout.frame.scale)
    centre = np.subtract(translation, layout.frame.translation) / layout.frame.scale
    return size, centre - (size - 1) / 2
