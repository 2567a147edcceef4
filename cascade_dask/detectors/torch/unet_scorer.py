"""Runs a U-Net whose decoder skips the halo, which only the encoder needs."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from cascade_dask.detectors.base import InputSpec, Patch, Scorer, View
from cascade_dask.detectors.torch.network import Network
from cascade_dask.detectors.trimmed import unpadded
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array

# At each scale two convolutions spoil two pixels of a border, and the other two double into the next scale's four.
_BORDER = 4


class Cropped(nn.Module):
    """The output of `unet` in the box `keep` of its input, whose corners are multiples of the stride."""

    def __init__(self, unet: Any, keep: Box) -> None:
        super().__init__()
        self.unet = unet
        self.keep = keep

    def forward(self, voxels: torch.Tensor) -> torch.Tensor:
        _, *skips, values = self.unet.encoder(voxels)
        held = Box.of(values.shape[2:])
        for depth, block in zip(range(len(skips), -1, -1), self.unet.decoder.blocks, strict=True):
            whole = Box.of(voxels.shape[2:]).cells((2**depth,) * 2)
            window = self.keep.cells((2**depth,) * 2).grow((_BORDER,) * 2).intersect(whole)
            parents = window.cells((2, 2))
            values = nn.functional.interpolate(values[..., *parents.within(held)], scale_factor=2.0)
            if depth:
                values = torch.cat([values, skips[depth - 1][..., *parents.scale((2, 2)).slices]], 1)
            values = block.conv2(block.conv1(values))
            held = parents.scale((2, 2))
        scores: torch.Tensor = self.unet.segmentation_head(values)
        rows, columns = self.keep.within(held)
        return scores[..., rows, columns]


class _Cut(NamedTuple):
    """A patch without what lies past the image's edge, and the box in it that is to be scored."""

    patch: Patch
    keep: Box


class UNetScorer(Scorer):
    """A scorer that runs a U-Net and returns each patch without its halo. `options` are those of `Network`."""

    def __init__(self, unet: nn.Module, halo: Shape, stride: int, view: View, device: str, **options: Any) -> None:
        self.halo = halo
        self.input_spec = InputSpec(2, halo, (stride, stride), trim=halo)
        self.network = Network(unet, self.input_spec, view, device, activation="sigmoid", **options)
        self.stride = stride
        self.cropped: dict[Box, Network] = {}

    def scores(self, patches: Iterable[Patch], threshold: float | None) -> Iterator[Array | None]:
        # The network pads each layer with zeros at the image's edge, once that is rounded up to the stride.
        cut = (self._inside_image(patch) for patch in patches)
        for keep, alike in itertools.groupby(cut, lambda item: item.keep):
            yield from self.within(keep).scores((item.patch for item in alike), threshold)

    def _inside_image(self, patch: Patch) -> _Cut:
        voxels, keep = unpadded(patch, self.halo, self.stride)
        return _Cut(patch._replace(voxels=voxels), keep)

    def within(self, keep: Box) -> Network:
        """A network that scores the box `keep` of its inputs. All share one set of weights."""
        if keep not in self.cropped:
            network = copy.copy(self.network)
            network.module = Cropped(self.network.module, keep)
            self.cropped[keep] = network
        return self.cropped[keep]
