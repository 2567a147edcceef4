"""The small 3D U-Net of the demo and the benchmarks."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

from cascade_dask.demo.volume import NAME, random_somas, render
from cascade_dask.geometry import Box

_CROP = 20
_STEPS = 120


def _two_convolutions(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv3d(inputs, outputs, 3, padding=1),
        nn.ReLU(True),
        nn.Conv3d(outputs, outputs, 3, padding=1),
        nn.ReLU(True),
    )


class UNet(nn.Module):
    """Two scales of 8 and 16 channels. Its stride is 2, and a halo of 8 leaves no seam."""

    def __init__(self, channels: int = 1) -> None:
        super().__init__()
        self.down = _two_convolutions(channels, 8)
        self.bottom = _two_convolutions(8, 16)
        self.up = _two_convolutions(24, 8)
        self.logits = nn.Conv3d(8, 1, 1)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        fine = self.down(values)
        coarse = nn.functional.interpolate(self.bottom(nn.functional.max_pool3d(fine, 2)), scale_factor=2.0)
        logits: torch.Tensor = self.logits(self.up(torch.cat([fine, coarse], 1)))
        return logits


def train(path: Path, level: int = 0) -> None:
    """Fit the network to made-up crops at a level, and save its weights."""
    random = np.random.default_rng(1)
    side = _CROP * 2**level
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = UNet()
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=_STEPS)
    for _ in range(_STEPS):
        somas = random_somas(random.integers(0, side, (4, 3)), random)
        crops = [render(Box.of((side,) * 3), soma[None], random) for soma in somas]
        voxels, truth = (torch.from_numpy(np.array(part, np.float32))[:, None] for part in zip(*crops, strict=True))
        voxels, truth = (nn.functional.avg_pool3d(part, 2**level) for part in (voxels, truth))
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(network((voxels - 200) / 200), truth).backward()
        optimizer.step()
        schedule.step()
    save_file(network.state_dict(), path, {"creator": NAME})
