"""Made-up fluorescence: a few somas among noise and bright specks that a plain threshold would count too."""

from pathlib import Path

import numpy as np

from cascade_dask.geometry import Box, Ints, Shape
from cascade_dask.image import Array, reduce
from cascade_dask.storage import ome

NAME = "cascade-dask demo"
"""In the metadata of what the demo writes, so that it replaces nothing else."""
LEVELS = 4
RADII = (5.0, 8.0)
_CHUNK = 64
# No soma brightens a voxel that is further from its centre.
_REACH = 12
_VOXELS_PER_SPECK = 20_000


def render(box: Box, somas: Array, random: np.random.Generator, specks: bool = True) -> tuple[Array, Array]:
    """The uint16 voxels of `box`, and which lie in a soma. `somas` has rows of z, y, x, radius and brightness."""
    voxels = random.standard_normal(box.shape, np.float32) * 30 + 200
    # Drawn even if unused, so that the noise is the same with specks and without.
    places = random.integers(box.size, size=box.size // _VOXELS_PER_SPECK + 1)
    if specks:
        voxels.reshape(-1)[places] += 1500
    truth = np.zeros(box.shape, bool)
    for *centre, radius, brightness in somas:
        near = Box.between(centre, centre).grow([_REACH]).intersect(box)
        if near.size:
            distance = np.sqrt(sum((axis - at) ** 2 for axis, at in zip(np.ogrid[near.slices], centre, strict=True)))
            voxels[near.within(box)] += brightness * np.clip(0.5 + (radius - distance) / 3, 0, 1)
            truth[near.within(box)] |= distance < radius
    return voxels.clip(0).astype(np.uint16), truth


def random_somas(centres: Array, random: np.random.Generator) -> Array:
    """Somas at `centres` as `render` takes them, each with a random radius and brightness."""
    return np.column_stack([centres, random.uniform(*RADII, len(centres)), random.uniform(300, 900, len(centres))])


def write_volume(path: Path, shape: Shape, somas: int, seed: int = 0, specks: bool = True) -> Ints:
    """Write an OME-Zarr pyramid, and give the centres of its somas, which lie anywhere but do not touch."""
    import zarr  # Not at the top, since each worker that loads the demo's network imports this file.
    from zarr.codecs import BloscCodec

    random = np.random.default_rng(seed)
    centres = np.empty((0, 3), np.int64)
    while len(centres) < somas:
        centre = random.integers(_REACH, np.subtract(shape, _REACH))
        if (np.abs(centres - centre).max(axis=1) > 2 * _REACH).all():
            centres = np.vstack([centres, centre])
    described = random_somas(centres, random)
    placements = [ome.Placement([2.0**level] * 3, [(2**level - 1) / 2] * 3) for level in range(LEVELS)]
    metadata = ome.group_metadata(ome.multiscale(NAME, "zyx", ["micrometer"] * 3, placements))
    group = zarr.create_group(path, overwrite=True, attributes=metadata["attributes"])
    arrays = [
        group.create_array(
            str(level),
            shape=Box.of(shape).cells((2**level,) * 3).hi,
            chunks=(_CHUNK,) * 3,
            dtype="uint16",
            compressors=BloscCodec(cname="lz4", shuffle="shuffle"),
            dimension_names=["z", "y", "x"],
        )
        for level in range(LEVELS)
    ]
    for box in Box.of(shape).tiles((128, 512, 512)):
        voxels, _ = render(box, described, random, specks)
        for level, array in enumerate(arrays):
            array[box.cells((2**level,) * 3).slices] = voxels
            voxels = reduce(voxels, (2, 2, 2), "mean")
    return centres
