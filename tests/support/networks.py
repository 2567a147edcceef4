"""Small networks with random weights."""

import numpy as np
import torch
from helpers import state
from torch import nn


class UNet(nn.Module):
    def __init__(self, ndim=2, depth=2, inputs=1, outputs=1, norm="Batch", padding=1):
        super().__init__()
        conv, normal = getattr(nn, f"Conv{ndim}d"), getattr(nn, f"{norm}Norm{ndim}d")
        self.pool, self.drop = getattr(nn, f"MaxPool{ndim}d")(2), nn.Dropout(0.5)
        self.down = nn.ModuleList(
            nn.Sequential(conv(4 if i else inputs, 4, 3, padding=padding), normal(4), nn.Tanh())
            for i in range(depth + 1)
        )
        self.up = nn.ModuleList(nn.Sequential(conv(8, 4, 3, padding=padding), nn.Tanh()) for _ in range(depth))
        self.head = conv(4, outputs, 1)

    def forward(self, x):
        skips = []
        for layer in self.down[:-1]:
            skips.append(layer(x))
            x = self.pool(skips[-1])
        x = self.drop(self.down[-1](x))
        for layer in self.up:
            x, skip = nn.functional.interpolate(x, scale_factor=2.0), skips.pop()
            if self.up[0][0].padding[0] == 0:
                skip = nn.functional.pad(
                    skip, [(x.shape[-1] - skip.shape[-1]) // 2] * 2 + [(x.shape[-2] - skip.shape[-2]) // 2] * 2
                )
            x = layer(torch.cat([x, skip], 1))
        return self.head(x)


class Watched(nn.Module):
    """Returns its input. Notes who was called with what, and runs out of memory past `state.room` patches."""

    def forward(self, x):
        state.batches.append((id(self), len(x), x.dtype, x.device.type))
        if len(x) > state.room:
            raise torch.OutOfMemoryError
        return x


def seeded(make, *args, **options):
    torch.manual_seed(0)
    return make(*args, **options)


def whole(network, voxels, mean=800, std=300):
    """The network's logits on all of (channels, *axes) at once."""
    with torch.no_grad():
        return network.eval()((torch.from_numpy(voxels.astype(np.float32))[None] - mean) / std)[0].numpy()


def gap(scores, share=0.2):
    """A threshold with about `share` of the scores above it and none near it, so rounding flips nothing."""
    ranked = np.sort(scores, axis=None)
    near = ranked[int(len(ranked) * (1 - share)) :][:200]
    widest = np.argmax(np.diff(near))
    return float(near[widest : widest + 2].mean())
