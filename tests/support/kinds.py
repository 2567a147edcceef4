"""One small run of each kind that a report or an export must cope with, and what it must find."""

from typing import NamedTuple

import numpy as np
from cells import value_boxes
from helpers import blobs, pyramid, reference, write_ome

import cascade_dask as cd
from cascade_dask.detectors import Boxes, Intensity

KINDS = ["1d", "2d", "3d", "time", "region", "empty", "channels", "rgb", "boxes", "coarse", "offset", "float"]


class Case(NamedTuple):
    """`truth` is the ids at level 0, found without the product. `options` are for the run."""

    stages: list
    image: object
    truth: np.ndarray
    options: dict | None = None


def spots(shape, seed=0, share=0.04):
    """Bright objects on a dim background, with nothing near the first corner, so that a gate skips some blocks."""
    image = blobs(shape, seed, share=share)
    image = np.where(image > 1000, image, image // 4)
    image[tuple(slice(n // 2) for n in shape)] //= 8
    return image


def case(kind, folder):
    gate, fine = cd.Stage(Intensity(), 1, 1000), cd.Stage(Intensity(), 0, 1000, block=16)
    flat = spots((96, 128))
    if kind in ("1d", "2d", "3d"):
        image = {"1d": spots((900,), share=0.1), "2d": flat, "3d": spots((20, 48, 64))}[kind]
        levels = pyramid(image, [2])
        scales = [[2, 0.5, 0.5], [4, 1, 1]] if kind == "3d" else None
        source = levels if kind == "1d" else write_ome(folder / "a.zarr", levels, scales=scales)
        return Case([gate, fine], source, reference(image, 1000))
    if kind == "time":
        frames = np.stack([spots((48, 64), seed, share) for seed, share in enumerate([0.01, 0.08, 0.02])])
        truth = np.stack([reference(frame, 1000) for frame in frames])
        truth += (truth > 0) * np.cumsum([0, *truth.max(axis=(1, 2))[:-1]])[:, None, None]
        return Case([gate, fine], cd.open_image(pyramid(frames, [(1, 2, 2)]), axes="tyx"), truth)
    if kind == "region":
        whole = reference(flat, 1000)
        truth = reference(np.isin(whole, np.setdiff1d(whole[40:90, 60:120], 0)))
        return Case([gate, fine], pyramid(flat, [2]), truth, {"region": "y=40:90,x=60:120"})
    if kind == "empty":
        return Case([gate, fine], pyramid(flat // 8, [2]), np.zeros_like(flat))
    if kind == "channels":
        stack = np.stack([blobs(flat.shape, 5), flat, blobs(flat.shape, 6), flat // 2])
        stages = [cd.Stage(Intensity(), 1, 1000, channel=1), cd.Stage(lambda b: b[0], 0, 1000, channel=[1, 0], halo=0)]
        return Case(stages, cd.open_image(pyramid(stack, [(1, 2, 2)]), axes="cyx"), reference(flat, 1000))
    if kind == "rgb":
        picture = np.where(flat[..., None] > 1000, (110, 40, 140), (240, 225, 235)).astype(np.uint8)
        stage = cd.Stage(lambda block: block[1] < 100, halo=0, block=32)
        return Case([stage], cd.open_image(picture, axes="yxc"), reference(flat, 1000))
    if kind == "boxes":
        mask = (flat > 1000).astype(np.uint8)
        return Case([cd.Stage(Boxes(lambda b: value_boxes(reference(b))))], mask, reference(mask))
    if kind == "coarse":
        levels = pyramid(spots((12, 48, 64)), [2])
        return Case([gate], levels, reference(levels[1], 1000).repeat(2, 0).repeat(2, 1).repeat(2, 2))
    if kind == "offset":
        import tensorstore

        image = spots((12, 48, 64))
        scale = {"size": image.shape[::-1], "resolution": [4, 8, 40], "voxel_offset": [1000, 200, 30]}
        spec = {"driver": "neuroglancer_precomputed", "kvstore": f"file://{folder}/em", "scale_metadata": scale}
        spec["multiscale_metadata"] = {"type": "image", "data_type": "uint16", "num_channels": 1}
        tensorstore.open(spec, create=True).result()[...] = image.T[..., None]
        return Case([fine], folder / "em", reference(image, 1000))
    values = np.where(flat < 30, np.nan, flat * 1e-9).astype(np.float32)
    values[0, 0] = np.inf
    stage = cd.Stage(lambda block: np.nan_to_num(block, posinf=0) > 1.0005e-6, halo=0)
    return Case([stage], values, reference(flat, 1000))


def finished(kind, folder, client):
    """The case, and its result."""
    made = case(kind, folder)
    options = {"client": client, "progress": False, **(made.options or {})}
    return made, cd.run(cd.Cascade(made.stages), made.image, folder / "out", **options)
