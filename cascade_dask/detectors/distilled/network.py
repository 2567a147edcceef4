"""The torch module of a distilled gate, and its weights as text."""

import base64
from collections.abc import Callable

import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from cascade_dask.detectors.distilled.layers import KERNEL, LAYERS
from cascade_dask.geometry import Shape

_CONVOLUTIONS: dict[int, Callable[..., nn.Module]] = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


class GateNetwork(nn.Module):
    """From normalised voxels to logits. `coarse` has one for each cell of `stride`, and `forward` repeats them."""

    def __init__(self, channels: int, stride: Shape) -> None:
        super().__init__()
        self.stride = stride
        convolution = _CONVOLUTIONS[len(stride)]
        steps: list[nn.Module] = []
        for layer in LAYERS[len(stride)]:
            step = stride if layer.halves else 1
            steps += [convolution(channels, layer.width, KERNEL, step, layer.dilation, layer.dilation), nn.ReLU(True)]
            channels = layer.width
        self.layers = nn.Sequential(*steps, convolution(channels, 1, 1))

    def coarse(self, values: Tensor) -> Tensor:
        # Fluorescence has a long bright tail, which this shortens without changing the background.
        logits: Tensor = self.layers(values * (1 + values.abs()).rsqrt())
        return logits

    def forward(self, values: Tensor) -> Tensor:
        logits: Tensor = nn.functional.interpolate(self.coarse(values), scale_factor=tuple(map(float, self.stride)))
        return logits


def weights_as_text(network: GateNetwork) -> str:
    """Safetensors in half precision, in base64."""
    tensors = {name: tensor.half().contiguous() for name, tensor in network.state_dict().items()}
    return base64.b64encode(save(tensors)).decode()


def network_from_text(weights: str, channels: int, stride: Shape) -> GateNetwork:
    with torch.device("meta"):  # Every tensor comes from the text, so no random number is drawn.
        network = GateNetwork(channels, stride)
    network.load_state_dict({name: t.float() for name, t in load(base64.b64decode(weights)).items()}, assign=True)
    return network.eval()
