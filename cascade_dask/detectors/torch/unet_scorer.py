"""Runs a built-in U-Net, which has its own way with the image's edges."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from cascade_dask.detectors.base import InputSpec, Patch, Scorer, View
from cascade_dask.detectors.cost import CallCost
from cascade_dask.detectors.torch.network import Network
from cascade_dask.detectors.trimmed import unpadded
from cascade_dask.geometry import Shape
from cascade_dask.image import Array


class UNetScorer(Scorer):
    """A scorer that runs a U-Net and returns each patch without its halo. `options` are those of `Network`."""

    def __init__(self, unet: nn.Module, halo: Shape, stride: int, view: View, device: str, **options: Any) -> None:
        self.halo = halo
        self.stride = stride
        self.input_spec = InputSpec(2, halo, (stride, stride), trim=halo)
        self.network = Network(unet, InputSpec(2), view, device, activation="sigmoid", **options)

    @property
    def precision(self) -> str:
        return self.network.precision

    def call_cost(self, halo: Shape, align: Shape) -> CallCost | None:
        return self.network.call_cost(halo, align)

    def scores(self, patches: Iterable[Patch], threshold: float | None) -> Iterator[Array | None]:
        return self.network.scores(map(self._inside_image, patches), threshold)

    def _inside_image(self, patch: Patch) -> Patch:
        """The network pads each layer with zeros at the image's edge, once that is rounded up to the stride."""
        voxels, keep = unpadded(patch, self.halo, self.stride)
        return patch._replace(voxels=voxels, keep=keep)
