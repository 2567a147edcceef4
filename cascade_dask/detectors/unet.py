"""A trained U-Net. Importing this file loads no torch."""

from dataclasses import dataclass

from cascade_dask import validation
from cascade_dask.detectors.base import Scorer, View
from cascade_dask.detectors.model_file import Trained
from cascade_dask.detectors.module import PRECISIONS
from cascade_dask.errors import wrap_errors

ENCODERS = ("resnet18", "resnet34", "resnet50")


@dataclass(frozen=True)
class UNet(Trained):
    """Scores from 0 to 1, plane by plane, by a model from `cascade-dask train unet`.

    `precision` applies on CUDA. `strict=False` applies the model at another scale or voxel type.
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

        from cascade_dask.detectors.architectures import fold_norms, unet
        from cascade_dask.detectors.unet_scorer import UNetScorer

        with wrap_errors(f"{self.path} is damaged"):
            depth, normalize = card.design["depth"], card.design["normalize"]
            module = unet(card.design["encoder"], depth, card.channels, pretrained=False)
            module.load_state_dict({name: torch.from_numpy(values) for name, values in tensors.items()})
        options = {"normalize": normalize, "precision": self.precision}
        return UNetScorer(fold_norms(module.eval()), card.halo, 2**depth, view, device, **options)
