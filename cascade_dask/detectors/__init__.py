"""The built-in detectors, and what another package needs to write its own.

A detector's `kind` names it in a recipe, and its fields are its keys there.
"""

from cascade_dask.detectors.base import Detector, Filter, InputSpec, Patch, Scorer, View, one_channel
from cascade_dask.detectors.blob import Blob
from cascade_dask.detectors.boxes import Boxes, BoxScorer
from cascade_dask.detectors.distilled.detector import Distilled
from cascade_dask.detectors.forest.detectors import Forest, Ilastik
from cascade_dask.detectors.function import Function
from cascade_dask.detectors.intensity import Intensity
from cascade_dask.detectors.kinds import KINDS as KINDS
from cascade_dask.detectors.kinds import as_detector as as_detector
from cascade_dask.detectors.mask import Mask
from cascade_dask.detectors.screen import Screen
from cascade_dask.detectors.ssd.detector import SSD
from cascade_dask.detectors.tissue import Tissue
from cascade_dask.detectors.torch.detector import Torch
from cascade_dask.detectors.torch.unet import UNet
from cascade_dask.errors import InputError

__all__ = [
    "SSD",
    "Blob",
    "BoxScorer",
    "Boxes",
    "Detector",
    "Distilled",
    "Filter",
    "Forest",
    "Function",
    "Ilastik",
    "InputError",
    "InputSpec",
    "Intensity",
    "Mask",
    "Patch",
    "Scorer",
    "Screen",
    "Tissue",
    "Torch",
    "UNet",
    "View",
    "one_channel",
]
