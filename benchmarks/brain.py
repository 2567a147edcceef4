"""A composed two-channel brain: real somas on real tissue in the first channel, and what misleads a gate in both."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from benchmarks.paper_volumes import ellipse, mirrored
from benchmarks.soma_network import contrast, somas_in

BLOCK = 64
SOMA_BLOCK_SHARE = 0.05
MOST_SOMAS_IN_BLOCK = 5
DEBRIS_PER_BLOCK = 0.3
VESSELS_PER_BLOCK = 0.04
VESSEL_STEPS = 300
STAMP = np.array([9, 24, 24])
DARK = 10


class Pieces(NamedTuple):
    """Real `tissue` with its bright spots taken out, and each real soma's excess over it with its own mask."""

    tissue: np.ndarray
    somas: list


def pieces_of(voxels):
    """The pieces of a real volume that is all tissue."""
    spots = ndimage.binary_dilation(contrast(voxels) > 60, np.ones((3, 7, 7)))
    elsewhere = np.roll(voxels, STAMP[-1], axis=-1)
    is_clean_elsewhere = ~np.roll(spots, STAMP[-1], axis=-1)
    tissue = np.where(spots, np.where(is_clean_elsewhere, elsewhere, np.median(voxels)), voxels).astype(np.uint16)
    labels = somas_in(voxels)
    fade = np.clip(2 - 2 * ellipse(STAMP, (0.5,) * 3, (0.5,) * 3), 0, 1)
    somas = []
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        lo = None if box is None else np.array([(part.start + part.stop) // 2 for part in box]) - STAMP // 2
        if lo is not None and (lo >= 0).all() and (lo + STAMP <= voxels.shape).all():
            window = tuple(map(slice, lo, lo + STAMP))
            excess = np.maximum(voxels[window] - np.median(voxels[window]), 0) * fade
            somas.append((excess.astype(np.uint16), labels[window] == label))
    return Pieces(tissue, somas)


def compose(pieces, shape, seed):
    """The voxels as (channels, z, y, x), the mask of the somas, and the places of somas, debris, vessels and edge."""
    random = np.random.default_rng(seed)
    voxels = np.stack([mirrored(piece, shape) for piece in (pieces.tissue, pieces.tissue[::-1, ::-1, ::-1])])
    depth = ellipse(shape[1:], (0.5, 0.5), (0.52, 0.52))
    edge = (900 * np.exp(-(((np.sqrt(depth) - 1) * shape[-1] / 2 / 4) ** 2))).astype(np.uint16)
    voxels[..., depth > 1] = DARK
    voxels += edge
    blocks = np.argwhere(np.ones(np.floor_divide(shape, BLOCK)))
    inside = blocks[depth[*(blocks[:, 1:].T * BLOCK + BLOCK // 2)] < 0.9]
    truth = np.zeros(shape, bool)

    def stamp(channels, lo):
        excess, mask = pieces.somas[random.integers(len(pieces.somas))]
        window = tuple(map(slice, lo, lo + STAMP))
        voxels[channels, *window] += excess
        return window, mask

    chosen = random.permutation(inside)[: round(SOMA_BLOCK_SHARE * len(blocks))]
    chosen = chosen.repeat(random.integers(1, MOST_SOMAS_IN_BLOCK + 1, len(chosen)), axis=0)
    somas = chosen * BLOCK + random.integers(0, BLOCK - STAMP, chosen.shape)
    for lo in somas:
        window, mask = stamp(0, lo)
        truth[window] |= mask
    debris = random.integers(0, shape - STAMP, (round(DEBRIS_PER_BLOCK * len(blocks)), 3))
    for lo in debris:
        stamp(slice(None), lo)
    vessels = np.concatenate([_vessel(voxels, random) for _ in range(round(VESSELS_PER_BLOCK * len(blocks)))])
    rim = np.argwhere(edge > 800)
    rim = np.c_[random.integers(shape[0], size=len(rim)), rim]
    return voxels, truth, [somas + STAMP // 2, debris + STAMP // 2, vessels, rim]


def _vessel(voxels, random):
    """Draw a winding tube in both channels, and give the points along it."""
    turns = ndimage.gaussian_filter1d(random.normal(size=(VESSEL_STEPS, 3)), 25, axis=0)
    steps = turns / np.linalg.norm(turns, axis=1, keepdims=True) * (0.6, 1.5, 1.5)
    points = (random.integers(0, voxels.shape[1:]) + steps.cumsum(axis=0)).astype(int)
    points = points[((points >= STAMP) & (points < voxels.shape[1:] - STAMP)).all(axis=1)]
    width = random.uniform(0.08, 0.16)
    tube = (random.uniform(100, 250) * np.exp(-ellipse(STAMP, (0.5,) * 3, (width,) * 3))).astype(np.uint16)
    for point in points:
        voxels[:, *map(slice, point - STAMP // 2, point - STAMP // 2 + STAMP)] += tube
    return points
