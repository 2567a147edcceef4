"""The network of the benchmarks, and its time with nothing around it."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import torch
from safetensors.torch import load_file

import cascade_dask as cd
from benchmarks.common import WORKERS, timed
from cascade_dask.demo.comparison import RECIPE
from cascade_dask.demo.unet import UNet, train
from cascade_dask.demo.volume import write_volume
from cascade_dask.detectors.torch.graph.cropped import CroppedModule
from cascade_dask.detectors.trimmed import relative
from cascade_dask.executor.allocator import ALLOCATOR
from cascade_dask.geometry import Box

HALO = 8


def prepare(folder, shape, somas):
    """Write a volume and the demo's recipe with trained weights. Gives the cascade and the somas' centres."""
    centres = write_volume(folder / "volume.zarr", shape, somas, seed=1)
    train(folder / "unet.safetensors")
    (folder / "recipe.toml").write_text(RECIPE)
    return cd.load_cascade(folder / "recipe.toml"), centres


def loaded(network, folder):
    network.load_state_dict(load_file(folder / "unet.safetensors"))
    return network.eval().to(memory_format=torch.channels_last_3d)


def windows(shape, block):
    """For each block: the shape that is read for it, and the box of that which is kept."""
    boxes = [(box, box.grow([HALO]).intersect(Box.of(shape))) for box in Box.of(shape).tiles((block,) * 3)]
    return [(read.shape, relative(box, read)) for box, read in boxes]


def read_shapes(shape, block):
    return [read for read, _ in windows(shape, block)]


@torch.inference_mode()
def _bare(folder, chosen, half):
    torch.set_num_threads(1)
    network = CroppedModule(loaded(UNet(), folder), batch=None)
    inputs = {shape: torch.randn(1, 1, *shape).to(memory_format=torch.channels_last_3d) for shape, _ in chosen}

    def run(some):
        with torch.autocast("cpu", half, enabled=half is not None):
            for shape, keep in some:
                assert network.run(inputs[shape], shape, keep, half) is not None

    run(set(chosen))
    return timed(lambda: run(chosen))[0]


def bare_seconds(folder, shape, block, half=None, sample=96):
    """The floor of a dense run: what its blocks cost the warm, cropped network alone, from a sample of them."""
    every = windows(shape, block)
    chosen = [every[i] for i in np.random.default_rng(0).integers(len(every), size=sample)]
    with (
        mock.patch.dict(os.environ, ALLOCATOR),
        ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as pool,
    ):
        seconds = np.mean(list(pool.map(_bare, [folder] * WORKERS, [chosen] * WORKERS, [half] * WORKERS)))
    return seconds * len(every) / sample / WORKERS
