"""Fits a U-Net to examples, on a GPU if there is one."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from cascade_dask.detectors import architectures
from cascade_dask.detectors.base import Patch, View
from cascade_dask.detectors.model_file import Card, write_model
from cascade_dask.detectors.trimmed import relative
from cascade_dask.detectors.unet_scorer import UNetScorer
from cascade_dask.engine.window import padded
from cascade_dask.errors import RunError, wrap_errors
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array
from cascade_dask.training.examples import Example
from cascade_dask.training.marks import BACKGROUND, OBJECT, UNLABELLED

_BATCH = 8
_RATE = 2e-3
_ANCHORS = 512
_SIDES = {2: 64, 3: 192, 4: 192, 5: 256}


class UNetTrainer:
    """One level's network. `depth` is the number of halvings; each one doubles the halo."""

    def __init__(
        self, view: View, encoder: str, depth: int, steps: int, pretrained: bool, is_gate: bool, seed: int
    ) -> None:
        # A gate's objects span fewer pixels, and its false alarms matter less, so it needs less training.
        self.view, self.steps, self.seed = view, -(-steps // (1 + is_gate)), seed
        self.side = _SIDES[depth] // (1 + is_gate)
        self.design = {"encoder": encoder, "depth": depth}
        self.stride = 2**depth
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        advice = f"the pretrained {encoder} cannot be fetched from Hugging Face (--no-pretrained does without)"
        with seeded(seed), wrap_errors(advice):
            self.module = architectures.unet(encoder, depth, view.channels, pretrained)
        self.halo: Shape = (architectures.reach(self.module.eval(), view.channels, self.stride),) * 2

    def wants_all(self, examples: list[Example]) -> bool:
        return False

    def fit(self, examples: list[Example], path: Path, advance: Callable[[], None]) -> None:
        examples = [example for example in examples if example.train.any()]
        crops = _Crops(examples, self.side, self.stride, np.random.default_rng(self.seed))
        device = self.device
        module = self.module.train().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        optimiser = torch.optim.AdamW(module.parameters(), _RATE, weight_decay=0.01, fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, self._rate)
        with seeded(self.seed):
            for _ in range(self.steps):
                voxels, marks = (torch.from_numpy(part).to(device) for part in crops.batch())
                with torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device)):
                    logits = module(voxels.contiguous(memory_format=torch.channels_last))
                optimiser.zero_grad()
                _loss(logits[:, 0].float(), marks).backward()
                torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
                optimiser.step()
                schedule.step()
                advance()
        tensors = {name: tensor.cpu().numpy() for name, tensor in module.state_dict().items()}
        if not all(np.isfinite(values).all() for values in tensors.values()):
            raise RunError("the training diverged. Try another seed.")
        normalize = {"mean": crops.mean.ravel().tolist(), "std": crops.std.ravel().tolist()}
        write_model(path, Card.of("unet", self.view, self.halo, {**self.design, "normalize": normalize}), tensors)
        folded = architectures.fold_norms(copy.deepcopy(module).eval())
        self.scorer = UNetScorer(folded, self.halo, self.stride, self.view, str(device), normalize=normalize)

    def scores(self, voxels: Array, keep: Box) -> Array:
        held, stride = Box.of(voxels.shape[1:]), (self.stride, self.stride)
        core = keep.cells(stride).scale(stride)
        read = core.grow(self.halo).intersect(held.cells(stride).scale(stride))
        network = self.scorer.within(relative(core, read))
        scores = next(network.scores([Patch(padded(voxels, held, read), read, held.hi)], None))
        assert scores is not None
        return scores[keep.within(core)]

    def _rate(self, step: int) -> float:
        """A short warm-up, then a cosine down to 0."""
        return min((step + 1) / (0.05 * self.steps), (1 + math.cos(math.pi * step / self.steps)) / 2)


class _Crops:
    """Normalised, augmented squares. Half lie over an object, however rare objects are."""

    def __init__(self, examples: list[Example], side: int, stride: int, rng: np.random.Generator) -> None:
        self.examples, self.rng = examples, rng
        longest = max(max(example.train.shape) for example in examples)
        self.side = min(side, stride * max(-(-longest // stride), 2))
        self.anchors = [self._anchors(mark) for mark in (OBJECT, BACKGROUND)]
        sample = np.concatenate([e.voxels[:, ::4, ::4].reshape(len(e.voxels), -1) for e in examples], 1)
        std = sample.std(1, np.float64)
        self.mean = sample.mean(1, np.float64).astype(np.float32)[:, None, None]
        self.std = np.where(std > 0, std, 1).astype(np.float32)[:, None, None]

    def batch(self) -> tuple[Array, Array]:
        voxels, marks = zip(*(self._crop(*self.anchors[i % 2]) for i in range(_BATCH)), strict=True)
        return np.stack(voxels), np.stack(marks)

    def _anchors(self, mark: int) -> tuple[Array, Array]:
        """Rows of (example, y, x) that bear `mark`, and their cumulative odds."""
        rows, odds = [], []
        for index, example in enumerate(self.examples):
            places = np.flatnonzero(example.train == mark)
            picked = self.rng.choice(places, min(len(places), _ANCHORS), replace=False)
            rows.append(np.c_[np.full(len(picked), index), *np.unravel_index(picked, example.train.shape)])
            odds.append(np.full(len(picked), len(places) / max(len(picked), 1)))
        return np.concatenate(rows), np.cumsum(np.concatenate(odds))

    def _crop(self, anchors: Array, odds: Array) -> tuple[Array, Array]:
        rng, side = self.rng, self.side
        index, *centre = anchors[np.searchsorted(odds, rng.uniform(0, odds[-1]))]
        example = self.examples[index]
        last = np.maximum(np.subtract(example.train.shape, side), 0)
        window = tuple(slice(lo, lo + side) for lo in np.clip(centre - rng.integers(side, size=2), 0, last))
        voxels, marks = (example.voxels[:, *window] - self.mean) / self.std, example.train[window]
        padding = [(0, side - n) for n in marks.shape]
        voxels, marks = np.pad(voxels, [(0, 0), *padding], "reflect"), np.pad(marks, padding)
        turns = int(rng.integers(4))
        voxels, marks = np.rot90(voxels, turns, (1, 2)), np.rot90(marks, turns)
        if rng.integers(2):
            voxels, marks = voxels[..., ::-1], marks[..., ::-1]
        return (voxels * rng.uniform(0.8, 1.25) + rng.uniform(-0.25, 0.25)).astype(np.float32), marks


def _loss(logits: torch.Tensor, marks: torch.Tensor) -> torch.Tensor:
    """Cross-entropy plus Dice, over the labelled pixels only."""
    known, wanted = (marks != UNLABELLED).float(), (marks == OBJECT).float()
    entropy = functional.binary_cross_entropy_with_logits(logits, wanted, known, reduction="sum") / known.sum()
    found = logits.sigmoid() * known
    dice: torch.Tensor = (2 * (found * wanted).sum() + 1) / (found.sum() + wanted.sum() + 1)
    return entropy + 1 - dice


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has it: emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), torch.backends.cudnn.flags(enabled=True, deterministic=True):
        torch.default_generator.manual_seed(seed)
        yield
