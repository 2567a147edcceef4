"""The images and networks of `headline`. Each is made once, in a folder that can be kept."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile

import cascade_dask as cd
from benchmarks import brain, soma_network
from benchmarks.paper_volumes import mirrored
from benchmarks.trained import EM_VOXEL_UM, SOMA_VOXEL_UM, em_models


class Case(NamedTuple):
    """A last stage `alone`, the image that its gate is calibrated on, and the other pixels that it is timed on."""

    alone: cd.Cascade
    calibration_image: Path
    timed_image: Path
    target: float


def stored(path, make, **options):
    """An OME-Zarr pyramid of the voxels that `make` gives, unless it is there."""
    if not path.exists():
        cd.write_pyramid(cd.open_image(make(), **options), path, progress=False)
    return path


def real_somas(data, folder):
    """The network and its gate learn from one volume, and are timed on another."""
    seen = tifffile.imread(data / "somas/crop_planes_ch0.tif")
    unseen = tifffile.imread(data / "somas/signal_unlabelled.tif")
    weights = folder / "soma-unet.safetensors"
    if not weights.exists():
        truth = soma_network.somas_in(seen) > 0
        soma_network.train(weights, seen[None], truth, np.argwhere(truth))
    layout = {"axes": "zyx", "voxel_size": SOMA_VOXEL_UM}
    return Case(
        soma_network.cascade_of(weights, channels=1),
        stored(folder / "somas-calibration.zarr", lambda: seen, **layout),
        stored(folder / "somas-timed.zarr", lambda: mirrored(unseen, np.multiply(unseen.shape, (5, 2, 4))), **layout),
        target=3,
    )


def organelles(data, folder, name, shape, target):
    """The gate is calibrated on sections 0 to 15 and timed on the other four, which is the data's own split."""
    image, _, cascade, _ = em_models(data, folder, name)
    first, last = np.split(image[0].compute(), [16])
    layout = {"axes": "zyx", "voxel_size": EM_VOXEL_UM}
    return Case(
        cascade.dense(),
        stored(folder / "em-calibration.zarr", lambda: first, **layout),
        stored(folder / f"em-{math.prod(shape)}.zarr", lambda: mirrored(last, shape), **layout),
        target,
    )


def composed_brain(data, folder):
    """The network and the gate each see a small brain. The timed one is made of other somas and other tissue."""
    voxels = tifffile.imread(data / "somas/signal_unlabelled.tif")
    seen, unseen = voxels[:, 400:750], voxels[:, 750:]
    weights = folder / "brain-unet.safetensors"
    if not weights.exists():
        small, truth, places = brain.compose(brain.pieces_of(seen), (128, 768, 768), seed=0)
        random = np.random.default_rng(0)
        counts = (400, 300, 150, 50)
        chosen = [random.choice(rows, count) for rows, count in zip(places, counts, strict=True)]
        soma_network.train(weights, small, truth, np.concatenate(chosen))

    def composed(name, real, shape, seed):
        layout = {"axes": "czyx", "voxel_size": SOMA_VOXEL_UM}
        return stored(folder / name, lambda: brain.compose(brain.pieces_of(real), shape, seed)[0], **layout)

    return Case(
        soma_network.cascade_of(weights, channels=2),
        composed("brain-calibration.zarr", seen, (128, 1024, 1024), seed=1),
        composed("brain-timed.zarr", unseen, (256, 2048, 2048), seed=2),
        target=25,
    )


CASES = {
    "real somas": real_somas,
    "real synapses": lambda data, folder: organelles(data, folder, "synapses", (12, 4096, 5120), 2.5),
    "real mitochondria": lambda data, folder: organelles(data, folder, "mitochondria", (12, 4096, 4096), 1.3),
    "composed brain": composed_brain,
}
