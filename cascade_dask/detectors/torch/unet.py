"""A trained U-Net. Importing this file loads no torch."""

from dataclasses import dataclass

from cascade_dask import validation
from cascade_dask.detectors.base import Scorer, View
from cascade_dask.detectors.model_file import Trained
from cascade_dask.detectors.torch.detector import PRECISIONS
from cascade_dask.errors import wrap_errors

ENCODERS = ("resnet18", "resnet34", "resnet50")


@dataclass(frozen=True)
class UNet(Trained):
    """A U-Net from `cascade-dask train unet`. It scores from 0 to 1, plane by plane.

    Parameters
    ----------
    path : str or path
        The model's file.
    strict : bool, default True
        False applies the model at another scale, voxel type or channel than it was trained on.
    precision : {"auto", "float32", "float16", "bfloat16"}, default "auto"
        The type that it computes in, as for `Torch`. "auto" is float16 on a GPU, and float32 on a CPU.
    """

    kind = "unet"
    precision: str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "precision", validation.choice("precision", self.precision, PRECISIONS))

    @property
    def uses_gpu(self) -> bool:
        return True

    def load(self, view: View, device: str) -> Scorer:
        card, tensors = self.read(view)

        import torch

        from cascade_dask.detectors.architectures import for_inference, unet
        from cascade_dask.detectors.torch.unet_scorer import UNetScorer

        with wrap_errors(f"{self.path} is damaged"):
            depth = card.design["depth"]
            normalize = card.design["normalize"]
            with torch.device("meta"):  # Every tensor comes from the file, so no random number is drawn.
                module = unet(card.design["encoder"], depth, card.channels, pretrained=False)
            module = for_inference(module, {name: torch.from_numpy(values) for name, values in tensors.items()})
        return UNetScorer(module, card.halo, 2**depth, view, device, normalize=normalize, precision=self.precision)
