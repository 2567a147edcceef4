"""The default boxes, and the offsets of other boxes from them. Boxes are rows of y0, x0, y1, x1 in pixels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import box_convert

FRAME = 300
"""Scales are fractions of the paper's frame, whatever the size of the input."""
SCALES = (0.07, 0.15, 0.33)
STRIDES = (8, 16)
RATIOS = ((1, 2, 3, 1 / 2, 1 / 3), (1, 2, 3, 4, 5, 1 / 2, 1 / 3, 1 / 4, 1 / 5))
PER_CELL = tuple(len(ratios) + 1 for ratios in RATIOS)

# As in the original SSD. Unscaled offsets all fall in the flat middle of the smooth L1 loss.
_CENTRE_UNIT = 0.1
_SIZE_UNIT = 0.2
_MAX_LOG_SIZE = math.log(8)
"""A box is at most 8 times as long as its default box, so that no exponential overflows."""


def shapes(scales: Sequence[float]) -> list[Tensor]:
    """For each feature map, the height and width of each default box of a cell."""
    found = []
    for scale, larger, ratios in zip(scales, scales[1:], RATIOS, strict=False):
        sides = [(scale / math.sqrt(ratio), scale * math.sqrt(ratio)) for ratio in ratios]
        found.append(FRAME * torch.tensor([*sides, (math.sqrt(scale * larger),) * 2]))
    return found


def default_boxes(scales: Sequence[float], shape: Sequence[int]) -> Tensor:
    """The centre and size of every default box of an input, in the order of the network's outputs.

    Centres lie a whole stride apart, so that a block's boxes are those of the whole image.
    """
    maps = []
    for stride, sizes in zip(STRIDES, shapes(scales), strict=True):
        centres = torch.cartesian_prod(*((torch.arange(math.ceil(n / stride)) + 0.5) * stride for n in shape))
        maps.append(torch.cat(torch.broadcast_tensors(centres[:, None], sizes), 2).flatten(0, 1))
    return torch.cat(maps)


def corners(boxes: Tensor) -> Tensor:
    """The corners of boxes, from their centre and size. torchvision treats both axes alike, so y may come first."""
    found: Tensor = box_convert(boxes, "cxcywh", "xyxy")
    return found


def encode(boxes: Tensor, defaults: Tensor) -> Tensor:
    """The offsets of boxes from their default boxes, which the network learns to give."""
    centre, size = box_convert(boxes, "xyxy", "cxcywh").split(2, -1)
    origin, unit = defaults.split(2, -1)
    return torch.cat([(centre - origin) / unit / _CENTRE_UNIT, (size / unit).log() / _SIZE_UNIT], -1)


def decode(offsets: Tensor, defaults: Tensor) -> Tensor:
    """The corners of the boxes at these offsets from their default boxes."""
    shift, log_size = offsets.split(2, -1)
    origin, unit = defaults.split(2, -1)
    centre = origin + shift * _CENTRE_UNIT * unit
    size = (log_size * _SIZE_UNIT).clamp(max=_MAX_LOG_SIZE).exp() * unit
    return corners(torch.cat([centre, size], -1))
