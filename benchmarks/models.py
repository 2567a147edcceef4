"""The network of the benchmarks, and its time with nothing around it."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import torch
from safetensors.torch import load_file

import cascade_dask as cd
from benchmarks.common import WORKERS
from cascade_dask.demo.comparison import RECIPE
from cascade_dask.demo.unet import UNet, train
from cascade_dask.demo.volume import write_volume
from cascade_dask.executor.allocator import ALLOCATOR
from cascade_dask.geometry import Box

HALO = 8


class Timed(UNet):
    """Adds the seconds of each call to a file."""

    def __init__(self, log):
        super().__init__()
        self.log = str(log)

    def forward(self, values):
        started = time.perf_counter()
        logits = super().forward(values)
        with open(self.log, "a") as log:
            print(time.perf_counter() - started, file=log)
        return logits


def prepare(folder, shape, somas):
    """Write a volume and the demo's recipe with trained weights. Gives the cascade and the somas' centres."""
    centres = write_volume(folder / "volume.zarr", shape, somas, seed=1)
    train(folder / "unet.safetensors")
    (folder / "recipe.toml").write_text(RECIPE)
    return cd.load_cascade(folder / "recipe.toml"), centres


def loaded(network, folder):
    network.load_state_dict(load_file(folder / "unet.safetensors"))
    return network.eval().to(memory_format=torch.channels_last_3d)


def read_shapes(shape, block):
    return [box.grow([HALO]).intersect(Box.of(shape)).shape for box in Box.of(shape).tiles((block,) * 3)]


@torch.inference_mode()
def _bare(folder, shapes):
    torch.set_num_threads(1)
    network = loaded(UNet(), folder)
    inputs = {shape: torch.randn(1, 1, *shape).to(memory_format=torch.channels_last_3d) for shape in set(shapes)}
    for values in inputs.values():
        network(values)
    started = time.perf_counter()
    for shape in shapes:
        network(inputs[shape])
    return time.perf_counter() - started


def bare_seconds(folder, shape, block, sample=96):
    """What the blocks of a dense run cost the warm network alone, on as many cores, from a sample of them."""
    shapes = read_shapes(shape, block)
    chosen = [shapes[i] for i in np.random.default_rng(0).integers(len(shapes), size=sample)]
    with (
        mock.patch.dict(os.environ, ALLOCATOR),
        ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as pool,
    ):
        seconds = np.mean(list(pool.map(_bare, [folder] * WORKERS, [chosen] * WORKERS)))
    return seconds * np.prod(shapes, axis=1).sum() / np.prod(chosen, axis=1).sum() / WORKERS
