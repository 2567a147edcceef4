"""Fits a U-Net to examples, on a GPU if there is one."""

import copy
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch.nn import functional

from cascade_dask.detectors import architectures
from cascade_dask.detectors.base import Patch, View
from cascade_dask.detectors.model_file import Card, write_model
from cascade_dask.detectors.torch.process_state import DETERMINISTIC, seeded, with_gradients
from cascade_dask.detectors.torch.unet_scorer import UNetScorer
from cascade_dask.detectors.trimmed import relative
from cascade_dask.engine.window import padded
from cascade_dask.errors import RunError, wrap_errors
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array
from cascade_dask.training.examples import Example, mean_and_std
from cascade_dask.training.marks import BACKGROUND, OBJECT, UNLABELLED
from cascade_dask.training.torch_tools import mixed_precision, rate_share, training_device

_BATCH = 8
_RATE = 2e-3
_WARM_UP = 0.05
"""The share of the steps over which the learning rate rises."""
_ANCHORS = 512
"""The most pixels of one class in one example that crops are placed on."""
_SIDES = {2: 64, 3: 192, 4: 192, 5: 256}
"""The side of a crop, by the network's depth."""


class UNetTrainer:
    """The trainer of one level's U-Net. `depth` is the number of halvings; each one doubles the halo."""

    def __init__(
        self,
        view: View,
        module: torch.nn.Module,
        encoder: str,
        depth: int,
        halo: Shape,
        steps: int,
        side: int,
        seed: int,
    ) -> None:
        self.view = view
        self.module = module
        self.design = {"encoder": encoder, "depth": depth}
        self.stride = 2**depth
        self.halo = halo
        self.steps = steps
        self.side = side
        self.seed = seed
        self.device = training_device()

    @classmethod
    def create(
        cls, view: View, encoder: str, depth: int, steps: int, pretrained: bool, is_gate: bool, seed: int
    ) -> Self:
        """A trainer with a new network, whose halo has been measured. A `pretrained` encoder is fetched."""
        advice = f"the pretrained {encoder} cannot be fetched from Hugging Face (--no-pretrained does without)"
        with with_gradients(), seeded(seed), wrap_errors(advice):
            module = architectures.unet(encoder, depth, view.channels, pretrained)
        reach = architectures.reach(module.eval(), view.channels, 2**depth)
        side = _SIDES[depth]
        if is_gate:  # Its objects span fewer pixels, and its false alarms matter less, so it needs less training.
            steps = math.ceil(steps / 2)
            side //= 2
        return cls(view, module, encoder, depth, (reach, reach), steps, side, seed)

    def wants_all(self, examples: list[Example]) -> bool:
        return False

    def fit(self, examples: list[Example], path: Path, advance: Callable[[], None]) -> None:
        examples = [example for example in examples if example.train.any()]
        crops = _Crops(examples, self.side, self.stride, np.random.default_rng(self.seed))
        with with_gradients(), DETERMINISTIC:
            self._learn(crops, advance)
        module = self.module
        tensors = {name: tensor.cpu().numpy() for name, tensor in module.state_dict().items()}
        if not all(np.isfinite(values).all() for values in tensors.values()):
            raise RunError("the training diverged. Try another seed.")
        normalize = {"mean": crops.mean.ravel().tolist(), "std": crops.std.ravel().tolist()}
        write_model(path, Card.of("unet", self.view, self.halo, {**self.design, "normalize": normalize}), tensors)
        folded = architectures.fold_norms(copy.deepcopy(module).eval())
        self.scorer = UNetScorer(folded, self.halo, self.stride, self.view, str(self.device), normalize=normalize)

    def _learn(self, crops: "_Crops", advance: Callable[[], None]) -> None:
        module = self.module.train().to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        optimiser = torch.optim.AdamW(module.parameters(), _RATE, weight_decay=0.01, fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimiser, lambda step: rate_share(step, self.steps, _WARM_UP * self.steps)
        )
        for _ in range(self.steps):
            voxels, marks = (torch.from_numpy(part).to(self.device) for part in crops.batch())
            with mixed_precision(self.device):
                logits = module(voxels.contiguous(memory_format=torch.channels_last))
            optimiser.zero_grad()
            _loss(logits[:, 0].float(), marks).backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            optimiser.step()
            schedule.step()
            advance()

    def scores(self, voxels: Array, keep: Box) -> Array:
        held = Box.of(voxels.shape[1:])
        stride = (self.stride, self.stride)
        core = keep.cells(stride).scale(stride)
        read = core.grow(self.halo).intersect(held.cells(stride).scale(stride))
        patch = Patch(padded(voxels, held, read), read, held.hi, keep=relative(core, read))
        scores = next(self.scorer.network.scores([patch], None))
        assert scores is not None
        return scores[keep.within(core)]


class _Anchors(NamedTuple):
    """Pixels of one class, as rows of (example, y, x), and their cumulative odds of being drawn."""

    places: Array
    odds: Array


class _Crops:
    """Normalised, augmented squares. Half lie over an object, however rare objects are."""

    def __init__(self, examples: list[Example], side: int, stride: int, rng: np.random.Generator) -> None:
        self.examples = examples
        self.rng = rng
        longest = max(max(example.train.shape) for example in examples)
        self.side = min(side, stride * max(math.ceil(longest / stride), 2))
        self.anchors = [self._anchors(mark) for mark in (OBJECT, BACKGROUND)]
        mean, std = mean_and_std([example.voxels for example in examples])
        self.mean = mean.astype(np.float32)[:, None, None]
        self.std = std.astype(np.float32)[:, None, None]

    def batch(self) -> tuple[Array, Array]:
        voxels, marks = zip(*(self._crop(self.anchors[i % 2]) for i in range(_BATCH)), strict=True)
        return np.stack(voxels), np.stack(marks)

    def _anchors(self, mark: int) -> _Anchors:
        rows, odds = [], []
        for index, example in enumerate(self.examples):
            places = np.flatnonzero(example.train == mark)
            picked = self.rng.choice(places, min(len(places), _ANCHORS), replace=False)
            rows.append(np.c_[np.full(len(picked), index), *np.unravel_index(picked, example.train.shape)])
            odds.append(np.full(len(picked), len(places) / max(len(picked), 1)))
        return _Anchors(np.concatenate(rows), np.cumsum(np.concatenate(odds)))

    def _crop(self, anchors: _Anchors) -> tuple[Array, Array]:
        """The voxels and marks of a square over one anchor, turned, flipped and changed in contrast."""
        rng = self.rng
        side = self.side
        index, *centre = anchors.places[np.searchsorted(anchors.odds, rng.uniform(0, anchors.odds[-1]))]
        example = self.examples[index]
        last = np.maximum(np.subtract(example.train.shape, side), 0)
        window = tuple(slice(lo, lo + side) for lo in np.clip(centre - rng.integers(side, size=2), 0, last))
        voxels = (example.voxels[:, *window] - self.mean) / self.std
        marks = example.train[window]
        padding = [(0, side - n) for n in marks.shape]
        voxels = np.pad(voxels, [(0, 0), *padding], "reflect")
        marks = np.pad(marks, padding)
        turns = int(rng.integers(4))
        voxels, marks = np.rot90(voxels, turns, (1, 2)), np.rot90(marks, turns)
        if rng.integers(2):
            voxels, marks = voxels[..., ::-1], marks[..., ::-1]
        return (voxels * rng.uniform(0.8, 1.25) + rng.uniform(-0.25, 0.25)).astype(np.float32), marks


def _loss(logits: torch.Tensor, marks: torch.Tensor) -> torch.Tensor:
    """Cross-entropy plus Dice, over the labelled pixels only."""
    known = (marks != UNLABELLED).float()
    wanted = (marks == OBJECT).float()
    entropy = functional.binary_cross_entropy_with_logits(logits, wanted, known, reduction="sum") / known.sum()
    found = logits.sigmoid() * known
    dice: torch.Tensor = (2 * (found * wanted).sum() + 1) / (found.sum() + wanted.sum() + 1)
    return entropy + 1 - dice
