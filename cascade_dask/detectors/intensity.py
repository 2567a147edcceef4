"""The voxel values as scores."""

from dataclasses import dataclass
from operator import itemgetter

from cascade_dask.detectors.base import Detector, Filter, InputSpec, Scorer, View, one_channel


@dataclass(frozen=True)
class Intensity(Detector):
    """Each voxel's stored value as its score. It has no parameters."""

    kind = "intensity"
    voxel_ns = 2.0
    has_unscaled_scores = True

    @property
    def is_cheap(self) -> bool:
        return True

    def load(self, view: View, device: str) -> Scorer:
        one_channel(self.kind, view)
        return Filter(InputSpec.known([0] * len(view.axes)), itemgetter(0))
