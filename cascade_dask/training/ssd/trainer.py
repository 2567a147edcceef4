"""Fits an SSD to frames, on a GPU if there is one, in steps that can be saved and taken up again."""

import itertools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cascade_dask.detectors.base import View
from cascade_dask.detectors.model_file import Card, write_model
from cascade_dask.detectors.ssd.default_boxes import FRAME, SCALES, default_boxes
from cascade_dask.detectors.ssd.detector import STRIDE
from cascade_dask.detectors.ssd.network import SsdNetwork
from cascade_dask.detectors.torch.process_state import DETERMINISTIC, seeded
from cascade_dask.errors import RunError, wrap_errors
from cascade_dask.image import Array
from cascade_dask.training.ssd.crops import Crops
from cascade_dask.training.ssd.frames import Frame, cell_sizes
from cascade_dask.training.ssd.loss import MATCH_IOU, coverage, fitted_scales, loss, match
from cascade_dask.training.torch_tools import mixed_precision, rate_share, training_device

_BATCH = 8
# VGG-16 has no normalisation layers, and loses what it knows at the other's rate.
_RATE = {"resnet18": 2e-3, "vgg16": 1e-4}
_SIDE = {"resnet18": 192, "vgg16": FRAME}
_LEAST_HALO = 64
# The learning rate rises over this share of the steps, or this many if that is fewer.
_WARM_UP = 0.05
_MOST_WARM_UP_STEPS = 100


class SsdTrainer:
    """An SSD in training. `scales` is "fit", "paper" or three numbers."""

    def __init__(
        self,
        frames: list[Frame],
        view: View,
        backbone: str,
        scales: Sequence[float] | str,
        shrink: int,
        steps: int,
        seed: int,
    ) -> None:
        self.view = view
        self.steps = steps
        self.seed = seed
        self.step = 0
        self.rate = _RATE[backbone]
        sizes = cell_sizes(frames, shrink)
        if isinstance(scales, str):
            scales = fitted_scales(sizes) if scales == "fit" else SCALES
        self.covered = float((coverage(scales, sizes) > MATCH_IOU).mean())
        longest = max(max(frame.pixels.shape[1:]) for frame in frames) / shrink
        side = min(_SIDE[backbone], STRIDE * max(math.ceil(longest / STRIDE), 2))
        self.crops = Crops(frames, side, shrink)
        self.defaults = default_boxes(scales, (side, side))
        # A block then sees the whole of nearly every cell that it touches.
        self.halo = shrink * STRIDE * math.ceil(max(np.quantile(sizes.max(1), 0.99), _LEAST_HALO) / STRIDE)
        self.design = {"backbone": backbone, "scales": list(scales), "shrink": shrink}
        self.device = training_device()
        with seeded(seed):
            self.network = SsdNetwork(backbone, view.channels)
        self.network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimiser = torch.optim.AdamW(self.network.parameters(), self.rate, weight_decay=0.05, fused=True)

    def transfer(self) -> None:
        """Start from weights that were trained on ImageNet."""
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        source = self.network.backbone.weights
        with wrap_errors(f"the pretrained {source} cannot be fetched from Hugging Face (--no-pretrained does without)"):
            self.network.transfer(load_file(hf_hub_download(source, "model.safetensors")))

    def losses(self, stop: int) -> Iterator[float]:
        """Train up to step `stop`, and give each step's loss."""
        # Crops are cut one batch ahead for a GPU. On a CPU that would only take its cores from the network.
        with ThreadPoolExecutor(1) as ahead:
            batches: Iterator[tuple[Tensor, Tensor, Tensor]] = map(self._batch, range(self.step, stop))
            if self.device.type == "cuda":
                cut = (ahead.submit(self._batch, step) for step in range(self.step, stop + 1))
                batches = (current.result() for current, _ in itertools.pairwise(cut))
            for batch in batches:
                with DETERMINISTIC:
                    value = self._learn(*(part.to(self.device) for part in batch))
                yield value

    def _batch(self, step: int) -> tuple[Tensor, Tensor, Tensor]:
        """A step's pixels, and the labels and offsets of its default boxes."""
        rng = np.random.default_rng([self.seed, step])
        crops = [self.crops.draw(rng) for _ in range(_BATCH)]
        labels, offsets = zip(*(match(crop.boxes, crop.vague, self.defaults) for crop in crops), strict=True)
        return torch.stack([crop.pixels for crop in crops]), torch.stack(labels), torch.stack(offsets)

    def _learn(self, pixels: Tensor, labels: Tensor, offsets: Tensor) -> float:
        """Take one step, and return its loss."""
        share = rate_share(self.step, self.steps, min(_WARM_UP * self.steps, _MOST_WARM_UP_STEPS))
        self.optimiser.param_groups[0]["lr"] = self.rate * share
        with mixed_precision(self.device):
            output = self.network(pixels.contiguous(memory_format=torch.channels_last))
        value = loss(output, labels, offsets)
        if not math.isfinite(value.item()):
            raise RunError(f"the training diverged at step {self.step}. Try another seed, with --overwrite.")
        self.optimiser.zero_grad()
        value.backward()
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), 5.0)
        self.optimiser.step()
        self.step += 1
        return value.item()

    def write(self, path: Path) -> None:
        """Write the model as it stands."""
        normalize = {"mean": self.crops.mean.tolist(), "std": self.crops.std.tolist()}
        card = Card.of("ssd", self.view, (self.halo, self.halo), {**self.design, "normalize": normalize})
        write_model(path, card, {name: tensor.cpu().numpy() for name, tensor in self.network.state_dict().items()})

    def state(self) -> dict[str, Array]:
        """A copy of the tensors of the network and the optimiser."""
        return {name: np.array(tensor.cpu().numpy(), order="C") for name, tensor in self._tensors().items()}

    def restore(self, state: dict[str, Array], step: int) -> None:
        """Go on from a `state` that was taken after `step` steps."""
        for weight in self.network.parameters():
            moments: dict[str, Any] = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
            self.optimiser.state[weight] = {"step": torch.zeros((), device=self.device), **moments}
        for name, tensor in self._tensors().items():
            tensor.copy_(torch.from_numpy(state[name]))
        self.step = step

    def _tensors(self) -> dict[str, Tensor]:
        moments = {
            f"{name}:{key}": tensor
            for name, weight in self.network.named_parameters()
            for key, tensor in self.optimiser.state[weight].items()
        }
        return self.network.state_dict() | moments
