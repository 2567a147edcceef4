"""The light-weight SSD of Yi, Wu, Hoeppner and Metaxas, on their VGG-16 or on a ResNet-18.

The names of the layers are keys in saved models, so they must never change.
"""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision import models

from cascade_dask.detectors.ssd.default_boxes import PER_CELL, decode, default_boxes

OFFSETS = slice(0, 4)
OBJECTNESS = 4
"""Where a row of the network's output has a default box's offsets, and the logit of its holding an object."""

_PRIOR_LOGIT = -4.0
"""Nearly every default box is background, so training starts from a score of 2%."""
_VGG_BLOCK4_END = 23
"""The number of VGG-16's layers up to the last activation of its fourth block."""


class Vgg16(nn.Module):
    """The paper's backbone: blocks 1 to 7 of a VGG-16. It gives the feature maps of blocks 4 and 7."""

    widths = (512, 1024)
    weights = "timm/vgg16.tv_in1k"

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.features = models.vgg.make_layers(models.vgg.cfgs["D"])
        self.features[0] = nn.Conv2d(channels, 64, 3, padding=1)
        for layer in self.features:
            if isinstance(layer, nn.MaxPool2d):
                layer.ceil_mode = True
        self.features[-1] = nn.MaxPool2d(3, 1, 1)
        self.block6 = nn.Conv2d(512, 1024, 3, padding=6, dilation=6)
        self.block7 = nn.Conv2d(1024, 1024, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        # Block 4's activations are far larger than block 7's, so each cell is scaled to one learnt length.
        self.length = nn.Parameter(torch.full((512, 1, 1), 20.0))

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        fine = self.features[:_VGG_BLOCK4_END](pixels)
        coarse = self.block7(self.block6(self.features[_VGG_BLOCK4_END:](fine)).relu_()).relu_()
        return self.length * functional.normalize(fine), coarse

    def transferred(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Its weights, from a classifier's. Blocks 6 and 7 are a regular sample of the first two dense layers."""
        return {name: tensor for name, tensor in weights.items() if name.startswith("features.")} | {
            "block6.weight": weights["pre_logits.fc1.weight"][::4, :, ::3, ::3],
            "block6.bias": weights["pre_logits.fc1.bias"][::4],
            "block7.weight": weights["pre_logits.fc2.weight"][::4, ::4],
            "block7.bias": weights["pre_logits.fc2.bias"][::4],
        }


class ResNet18(nn.Module):
    """A lighter backbone: three stages of a ResNet-18, then a dilated block. The fine map takes in the coarse one."""

    widths = (128, 256)
    weights = "timm/resnet18.a1_in1k"

    def __init__(self, channels: int) -> None:
        super().__init__()
        whole = models.resnet18()
        self.conv1 = nn.Conv2d(channels, 64, 7, 2, 3, bias=False)
        self.bn1 = whole.bn1
        self.layer1 = whole.layer1
        self.layer2 = whole.layer2
        self.layer3 = whole.layer3
        self.context = _block(256, 256, 3, 2)
        self.narrow = _block(256, 128, 1)
        self.blend = _block(128, 128, 3)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        stem = functional.max_pool2d(self.bn1(self.conv1(pixels)), 3, 2, 1).relu_()
        fine = self.layer2(self.layer1(stem))
        coarse = self.layer3(fine)
        coarse = coarse + self.context(coarse)
        above = functional.interpolate(self.narrow(coarse), scale_factor=2)[..., : fine.shape[2], : fine.shape[3]]
        return self.blend(fine + above), coarse

    def transferred(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Its weights, from a classifier's."""
        return {name: tensor for name, tensor in weights.items() if not name.startswith(("layer4.", "fc."))}


def _block(inputs: int, outputs: int, side: int, dilation: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, side, padding=side // 2 * dilation, dilation=dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class SsdNetwork(nn.Module):
    """The network, from (batch, channels, y, x) to (batch, default boxes, 5): four offsets, then the objectness."""

    def __init__(self, backbone: str, channels: int) -> None:
        super().__init__()
        self.backbone = Vgg16(channels) if backbone == "vgg16" else ResNet18(channels)
        # The localisation and objectness filters of a map run as one convolution.
        self.heads = nn.ModuleList()
        for width, count in zip(self.backbone.widths, PER_CELL, strict=True):
            head = nn.Conv2d(width, 5 * count, 3, padding=1)
            nn.init.normal_(head.weight, std=0.003)
            head.bias = nn.Parameter(torch.tensor([0, 0, 0, 0, _PRIOR_LOGIT]).repeat(count))
            self.heads.append(head)

    def forward(self, pixels: Tensor) -> Tensor:
        maps = zip(self.heads, self.backbone(pixels), strict=True)
        return torch.cat([head(map_).permute(0, 2, 3, 1).reshape(len(pixels), -1, 5) for head, map_ in maps], 1).float()

    def transfer(self, weights: Mapping[str, Tensor]) -> None:
        """Start from an ImageNet classifier, whose weights have timm's names."""
        taken = self.backbone.transferred(weights)
        name, first = next((name, weight) for name, weight in self.backbone.named_parameters() if weight.ndim == 4)
        if (channels := first.shape[1]) != 3:
            taken[name] = taken[name].sum(1, keepdim=True).expand_as(first) / channels
        if unused := self.backbone.load_state_dict(taken, strict=False).unexpected_keys:
            raise KeyError(unused[0])


class Decoded(nn.Module):
    """A network that gives (batch, 1, default boxes, 5): each box's corners and score, in the shape of one class.

    `network` sees the mean of each square of `shrink` pixels, and the corners are in pixels of the input.
    """

    def __init__(self, network: nn.Module, scales: Sequence[float], shrink: int) -> None:
        super().__init__()
        self.network = network
        self.shrink = shrink
        self.defaults = functools.lru_cache(16)(lambda shape, device: shrink * default_boxes(scales, shape).to(device))

    def forward(self, pixels: Tensor) -> Tensor:
        pixels = shrunk(pixels, self.shrink)
        output = self.network(pixels)
        boxes = decode(output[..., OFFSETS], self.defaults(pixels.shape[2:], pixels.device))
        return torch.cat([boxes, output[..., OBJECTNESS, None].sigmoid()], 2)[:, None]


def shrunk(pixels: Tensor, by: int) -> Tensor:
    """The mean of each square of `by` pixels."""
    return pixels if by == 1 else functional.avg_pool2d(pixels, by, ceil_mode=True)
