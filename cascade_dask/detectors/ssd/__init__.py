"""A trained light-weight SSD. Importing this file loads no torch."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from cascade_dask import validation
from cascade_dask.detectors.base import InputSpec, Patch, Scorer, View
from cascade_dask.detectors.boxes import BoxScorer, cleaned
from cascade_dask.detectors.model_file import Trained
from cascade_dask.detectors.module import PRECISIONS
from cascade_dask.errors import wrap_errors
from cascade_dask.image import Array

BACKBONES = ("resnet18", "vgg16")
STRIDE = 16
THRESHOLD, SUPPRESS = 0.4, 0.5
LEAST_SCORE = 0.01
"""Nearly all default boxes score below this, and none of those is reported."""


@dataclass(frozen=True)
class SSD(Trained):
    """Boxes with scores from 0 to 1, plane by plane, by a model from `cascade-dask train ssd`.

    Of two boxes whose intersection over union is above `suppress`, the better is kept. `precision` applies on CUDA.
    `strict=False` applies the model at another scale or voxel type.
    """

    kind = "ssd"
    finds_boxes = True
    ndim = 2
    threshold = THRESHOLD
    suppress: float = SUPPRESS
    precision: str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "suppress", validation.number("suppress", self.suppress, 0, 1))
        object.__setattr__(self, "precision", validation.choice("precision", self.precision, PRECISIONS))

    @property
    def uses_gpu(self) -> bool:
        return True

    def load(self, view: View, device: str) -> BoxScorer:
        card, tensors = self.read(view)

        import torch

        from cascade_dask.detectors.architectures import fold_norms
        from cascade_dask.detectors.network import Network
        from cascade_dask.detectors.ssd.network import Decoded, SsdNetwork

        with wrap_errors(f"{self.path} is damaged"):
            module = SsdNetwork(validation.choice("backbone", card.design["backbone"], BACKBONES), card.channels)
            module.load_state_dict({name: torch.from_numpy(values) for name, values in tensors.items()})
            shrink, normalize = validation.whole("shrink", card.design["shrink"], 1), card.design["normalize"]
            decoded = Decoded(fold_norms(module.eval()), card.design["scales"], shrink)
        input_spec = InputSpec(2, card.halo, (STRIDE * shrink,) * 2)
        network = Network(
            decoded, input_spec, view, device, normalize=normalize, activation="none", precision=self.precision
        )
        return _Suppressed(network, self.suppress)


class _Suppressed(BoxScorer):
    """`network` gives a row for every default box."""

    def __init__(self, network: Scorer, suppress: float) -> None:
        self.network, self.input_spec, self.suppress = network, network.input_spec, suppress

    def boxes(self, patches: Iterable[Patch], threshold: float | None) -> Iterator[Array]:
        least = max(threshold or 0, LEAST_SCORE)
        for rows in self.network.scores(patches, threshold):
            yield cleaned(np.empty((0, 5)) if rows is None else rows, least, self.suppress)
