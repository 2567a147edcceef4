"""The networks of the built-in detectors."""

import itertools
import math
from pathlib import Path

import torch
from torch import nn

from cascade_dask import validation
from cascade_dask.detectors.torch.loading import load_weights, read_weights
from cascade_dask.detectors.torch.unet import ENCODERS

_DECODER_CHANNELS = (256, 128, 64, 32, 16)


def unet(encoder: str, depth: int, channels: int, pretrained: bool) -> nn.Module:
    """A U-Net that halves its input `depth` times and returns one channel of logits."""
    from segmentation_models_pytorch import Unet

    module: nn.Module = Unet(
        encoder_name=f"tu-{validation.choice('encoder', encoder, ENCODERS)}",
        encoder_depth=validation.whole("depth", depth, 2, 5),
        encoder_weights=True if pretrained else None,
        decoder_channels=_DECODER_CHANNELS[-depth:],
        in_channels=channels,
    )
    return module


def hest(path: str | Path) -> nn.Module:
    """HEST's tissue segmenter, in eval mode: DeepLabV3 on a ResNet-50, with two classes."""
    from torchvision.models.segmentation import deeplabv3_resnet50

    # Every tensor comes from the file, so no random number is drawn.
    with torch.device("meta"):
        module: nn.Module = deeplabv3_resnet50(weights_backbone=None, num_classes=2, aux_loss=False)
    weights = {name: tensor for name, tensor in read_weights(path).items() if "aux" not in name}
    load_weights(module.to_empty(device="cpu"), weights, path)
    return fold_norms(module.eval())


def for_inference(module: nn.Module, weights: dict[str, torch.Tensor]) -> nn.Module:
    """A module that was built on the meta device, with these weights, in eval mode and with its batch norms folded."""
    module.to_empty(device="cpu").load_state_dict(weights)
    return fold_norms(module.eval())


def fold_norms(module: nn.Module) -> nn.Module:
    """Fold each batch norm into the convolution declared just before it, which in these networks feeds it."""
    for parent in list(module.modules()):
        for (first, conv), (second, norm) in itertools.pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and type(norm) is nn.BatchNorm2d:
                setattr(parent, first, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(parent, second, nn.Identity())
    return module


@torch.inference_mode()
def reach(module: nn.Module, channels: int, stride: int) -> int:
    """The halo of a U-Net in eval mode, for blocks that start on multiples of its stride.

    A NaN spreads to exactly the outputs that depend on it, whatever the weights.
    """
    width = 64 * stride  # Several times the receptive field of the deepest encoder.
    probe = torch.zeros(2, channels, stride, width)
    probe[0, ..., : width // 2] = torch.nan
    probe[1, ..., width // 2 :] = torch.nan
    spread = int(module(probe)[:, 0, 0].isnan().sum(1).max()) - width // 2
    return math.ceil(spread / stride) * stride
