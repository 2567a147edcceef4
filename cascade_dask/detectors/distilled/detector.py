"""A distilled gate as a detector. Importing this file loads no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cascade_dask import validation
from cascade_dask.detectors.base import Detector, InputSpec, Scorer, View
from cascade_dask.detectors.distilled.layers import halo_of
from cascade_dask.detectors.model_file import check_shape
from cascade_dask.errors import InputError, wrap_errors


@dataclass(frozen=True, eq=False)
class Distilled(Detector):
    """A small network that calibration has taught to foresee the last stage's objects. Its scores are logits.

    Parameters
    ----------
    stride : sequence of int
        1 or 2 for each axis that it sees. With fewer axes than the image has, it runs plane by plane.
    normalize : mapping
        A table of `mean` and `std`, each with an entry for each channel.
    weights : str
        A safetensors file in base64, so that a recipe holds the whole gate.
    gpu : bool, default False
        Whether its tasks go to GPU workers. Calibration sets it as the last stage's do.
    """

    kind = "distilled"
    threshold = 0.0
    is_learned_gate = True
    stride: Sequence[int]
    normalize: Mapping[str, Any]
    weights: str = field(repr=False)
    gpu: bool = False

    def __post_init__(self) -> None:
        stride = tuple(validation.whole("stride", step, 1, 2) for step in validation.listed(self.stride))
        validation.whole("the number of entries in stride", len(stride), 1, 3)
        object.__setattr__(self, "stride", stride)
        if not isinstance(self.normalize, Mapping) or set(self.normalize) != {"mean", "std"}:
            raise InputError(f"normalize is {self.normalize!r}, but must be a table of mean and std")
        validation.flag("gpu", self.gpu)
        if not isinstance(self.weights, str):
            raise InputError(f"weights is a {type(self.weights).__name__}, but must be the text that calibration wrote")

    @property
    def uses_gpu(self) -> bool:
        return self.gpu

    @property
    def uses_torch(self) -> bool:
        return True

    def load(self, view: View, device: str) -> Scorer:
        from cascade_dask.detectors.distilled.network import network_from_text
        from cascade_dask.detectors.torch.network import Network

        stride = tuple(self.stride)
        check_shape("the distilled gate", len(validation.listed(self.normalize["mean"])), len(stride), view)
        with wrap_errors("the distilled gate's weights are damaged; calibrate again"):
            module = network_from_text(self.weights, view.channels, stride)
        input_spec = InputSpec(len(stride), halo_of(stride), stride)
        return Network(
            module, input_spec, view, device, normalize=self.normalize, activation="none", precision="float32"
        )
