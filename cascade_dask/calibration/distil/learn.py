"""Fits a distilled gate's network to examples. It runs on a CPU, so that the device does not change the gate."""

from __future__ import annotations

import numpy as np
import torch
from torch.nn import functional

from cascade_dask.calibration.distil.design import BATCH
from cascade_dask.calibration.distil.examples import BACKGROUND, OBJECT, Examples
from cascade_dask.detectors.distilled.network import GateNetwork, network_from_text, weights_as_text
from cascade_dask.detectors.torch.graph.layers import fastest_layout
from cascade_dask.detectors.torch.process_state import seeded, with_gradients
from cascade_dask.geometry import Box, Ints, Shape
from cascade_dask.image import Array

# All of these are guesses, which were tried on real somas, synapses and mitochondria.
_RATE = 1e-2
_WARM_UP = 0.1
_GAIN = 0.1
"""Each crop's contrast and brightness vary by this much."""
_OBJECT_WEIGHT = 3.0
"""A missed object is lost, whereas a false alarm only costs time."""
_CLUTTERED = 2
"""So many crops of a batch get another laid over them."""
_FIRST_LOGIT = -4.0
"""The network starts out saying that objects are rare, so that its layers learn to see those and not the rest."""
_UNSEEN_LOSS = 2.0
_EASY_LOSS = 1.5
"""A crop is drawn by the loss at its worst voxel, plus this."""


def learn(examples: Examples, stride: Shape, steps: int, seed: int) -> str:
    """The weights of a network that was fitted to `examples`, whose voxels are normalised."""
    random = np.random.default_rng(seed)
    layout = fastest_layout(len(stride))
    with seeded(seed):
        network = GateNetwork(examples.voxels.shape[1], stride)
        for weight in list(network.parameters())[:-2:2]:
            torch.nn.init.kaiming_normal_(weight, nonlinearity="relu")
        torch.nn.init.constant_(list(network.parameters())[-1], _FIRST_LOGIT)
    network.to(memory_format=layout)
    has_object = (examples.marks == OBJECT).reshape(len(examples.marks), -1).any(axis=1)
    kinds = [np.flatnonzero(rows) for rows in (has_object, ~has_object) if rows.any()]
    losses = np.full(len(examples.marks), _UNSEEN_LOSS)
    with with_gradients():
        optimiser = _Adam(list(network.parameters()))
        for step in range(steps):
            rows = np.concatenate([_hard_ones(kind, losses, BATCH // len(kinds), random) for kind in kinds])
            voxels, marks = _varied(_cluttered(examples.voxels[rows], random), examples.marks[rows], stride, random)
            logits = network.coarse(torch.from_numpy(voxels).contiguous(memory_format=layout))[:, 0]
            weights = torch.from_numpy((marks == BACKGROUND) + np.float32(_OBJECT_WEIGHT) * (marks == OBJECT))
            wanted = torch.from_numpy(marks == OBJECT).float()
            loss = functional.binary_cross_entropy_with_logits(logits, wanted, weights, reduction="none")
            (loss.sum() / weights.sum().clamp(min=1)).backward()
            optimiser.step(_RATE * min((step + 1) / (_WARM_UP * steps), (steps - step) / ((1 - _WARM_UP) * steps)))
            losses[rows] = loss.detach().flatten(1).amax(1).numpy()
    return weights_as_text(network)


def _hard_ones(rows: Ints, losses: Array, count: int, random: np.random.Generator) -> Ints:
    """Some of `rows`, with more of those on which the network was last most wrong."""
    odds = losses[rows] + _EASY_LOSS
    return random.choice(rows, count, p=odds / odds.sum())


@torch.inference_mode()
def block_scores(weights: str, examples: Examples, stride: Shape) -> Array:
    """A network's highest score within each example's block."""
    network = network_from_text(weights, examples.voxels.shape[1], stride)
    scores = []
    for first in range(0, len(examples.blocks), BATCH):
        batch = examples.only(np.arange(first, min(first + BATCH, len(examples.blocks))))
        logits = network(torch.from_numpy(batch.voxels).contiguous(memory_format=fastest_layout(len(stride))))
        for crop, (lo, hi) in zip(logits[:, 0].numpy(), batch.cores, strict=True):
            scores.append(crop[Box.between(lo, hi).slices].max())
    return np.array(scores)


class _Adam:
    """The optimiser of Kingma and Ba. torch's own imports its compiler, which takes as long as the whole fit."""

    _DECAY = (0.9, 0.99)

    def __init__(self, parameters: list[torch.nn.Parameter]) -> None:
        self._parameters = parameters
        self._mean = torch.zeros(sum(parameter.numel() for parameter in parameters))
        self._square = torch.zeros_like(self._mean)
        self._steps = 0

    @torch.no_grad()
    def step(self, rate: float) -> None:
        self._steps += 1
        gradient = torch.cat([parameter.grad.flatten() for parameter in self._parameters if parameter.grad is not None])
        self._mean.lerp_(gradient, 1 - self._DECAY[0])
        self._square.lerp_(gradient.square(), 1 - self._DECAY[1])
        mean, square = (
            moment / (1 - decay**self._steps)
            for moment, decay in zip((self._mean, self._square), self._DECAY, strict=True)
        )
        changes = (mean / (square.sqrt() + 1e-8)).split([parameter.numel() for parameter in self._parameters])
        for parameter, change in zip(self._parameters, changes, strict=True):
            parameter.sub_(change.view(parameter.shape), alpha=rate)
            parameter.grad = None


def _cluttered(voxels: Array, random: np.random.Generator) -> Array:
    """A batch whose first crops, which hold objects, have some of its last laid over them.

    A sample holds too few objects that lie on a vessel or an edge for the network to learn that they still count.
    """
    clutter = voxels[-_CLUTTERED:]
    clutter = clutter - np.median(clutter[..., ::3], axis=tuple(range(2, voxels.ndim)), keepdims=True)
    voxels[:_CLUTTERED] += clutter * random.random((_CLUTTERED, *[1] * (voxels.ndim - 1)), np.float32)
    return voxels


def _varied(voxels: Array, marks: Array, stride: Shape, random: np.random.Generator) -> tuple[Array, Array]:
    """A batch that is shifted, flipped and changed in contrast, with a mark for each cell of `stride`."""
    ndim = len(stride)
    shifts = random.integers(stride)
    window = [
        slice(shift, shift + side - step) for shift, side, step in zip(shifts, marks.shape[1:], stride, strict=True)
    ]
    voxels, marks = voxels[:, :, *window], marks[:, *window]
    flipped = tuple((np.flatnonzero(random.integers(2, size=ndim)) - ndim).tolist())
    voxels, marks = np.flip(voxels, flipped), np.flip(marks, flipped)
    if ndim > 1 and stride[-1] == stride[-2] and random.integers(2):
        voxels, marks = voxels.swapaxes(-1, -2), marks.swapaxes(-1, -2)
    gain, offset = random.uniform(-_GAIN, _GAIN, (2, len(voxels), *[1] * (ndim + 1))).astype(np.float32)
    cells = [n for side, step in zip(marks.shape[1:], stride, strict=True) for n in (side // step, step)]
    return voxels * (1 + gain) + offset, marks.reshape(-1, *cells).max(axis=tuple(range(2, 2 * ndim + 1, 2)))
