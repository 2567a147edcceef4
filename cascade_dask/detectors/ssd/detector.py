"""A trained light-weight SSD. Importing this file loads no torch."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from cascade_dask import validation
from cascade_dask.detectors.base import InputSpec, Patch, Scorer, View
from cascade_dask.detectors.boxes import BoxScorer, kept_boxes
from cascade_dask.detectors.model_file import Trained
from cascade_dask.detectors.torch.detector import PRECISIONS
from cascade_dask.errors import wrap_errors
from cascade_dask.image import Array

BACKBONES = ("resnet18", "vgg16")
STRIDE = 16
# Those of Yi, Wu, Hoeppner and Metaxas.
THRESHOLD = 0.4
SUPPRESS = 0.5
LEAST_SCORE = 0.01
"""Nearly all default boxes score below this, and none of those is reported."""


@dataclass(frozen=True)
class SSD(Trained):
    """A single-shot detector from `cascade-dask train ssd`. It gives boxes with scores from 0 to 1, plane by plane.

    Parameters
    ----------
    path : str or path
        The model's file.
    strict : bool, default True
        False applies the model at another scale, voxel type or channel than it was trained on.
    suppress : float, default 0.5
        Of two boxes whose intersection over union is above this, only the better is kept.
    precision : {"auto", "float32", "float16", "bfloat16"}, default "auto"
        The type that it computes in, as for `Torch`. "auto" is float16 on a GPU, and float32 on a CPU.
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

    @property
    def box_ndim(self) -> int:
        return 2

    @property
    def box_suppress(self) -> float:
        return self.suppress

    def load(self, view: View, device: str) -> BoxScorer:
        card, tensors = self.read(view)

        import torch

        from cascade_dask.detectors.architectures import for_inference
        from cascade_dask.detectors.ssd.network import Decoded, SsdNetwork
        from cascade_dask.detectors.torch.network import Network

        with wrap_errors(f"{self.path} is damaged"):
            backbone = validation.choice("backbone", card.design["backbone"], BACKBONES)
            shrink = validation.whole("shrink", card.design["shrink"], 1)
            normalize = card.design["normalize"]
            with torch.device("meta"):  # Every tensor comes from the file, so no random number is drawn.
                empty = SsdNetwork(backbone, card.channels)
            module = for_inference(empty, {name: torch.from_numpy(values) for name, values in tensors.items()})
            decoded = Decoded(module, card.design["scales"], shrink)
        input_spec = InputSpec(2, card.halo, (STRIDE * shrink,) * 2)
        network = Network(
            decoded, input_spec, view, device, normalize=normalize, activation="none", precision=self.precision
        )
        return _Suppressed(network, self.suppress)


class _Suppressed(BoxScorer):
    """The boxes that are left after suppression, from a `network` that gives a row for every default box."""

    def __init__(self, network: Scorer, suppress: float) -> None:
        self.network = network
        self.input_spec = network.input_spec
        self.suppress = suppress

    @property
    def precision(self) -> str | None:
        return self.network.precision

    def boxes(self, patches: Iterable[Patch], threshold: float | None) -> Iterator[Array]:
        least = LEAST_SCORE if threshold is None else max(threshold, LEAST_SCORE)
        for rows in self.network.scores(patches, threshold):
            yield kept_boxes(np.empty((0, 5)) if rows is None else rows, least, self.suppress)
