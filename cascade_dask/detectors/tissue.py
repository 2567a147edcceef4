"""Stained tissue on a bright-field slide, by its colour or by HEST's network."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cascade_dask import units, validation
from cascade_dask.detectors.base import Detector, Filter, InputSpec, Scorer, View, existing_file
from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.image import Array

_MAX_SMOOTH = 256
HEST_REPOSITORY = "MahmoodLab/hest-tissue-seg"
HEST_FILE = "deeplabv3_seg_v4.ckpt"
_HEST_TILE = 512
# HEST was trained on pixels of 1 and 2 µm. A slide's levels seldom have exactly those.
_HEST_FINEST_UM = 0.8
_HEST_COARSEST_UM = 2.5


@dataclass(frozen=True)
class Tissue(Detector):
    """Stained tissue on a bright-field slide, scored from 0 to 1.

    By default the score comes from chroma, the spread between the red, green and blue values. Glass, white fill and
    black fill are all grey, so they score near 0.

    Parameters
    ----------
    chroma : float, default 0.05
        The chroma that scores 0.5, as a share of the full range.
    smooth : int or str, default 4
        Chroma is averaged over this many pixels, or this length, on each side.
    model : {"chroma", "hest"}, default "chroma"
        "hest" runs HEST's network instead, on tiles of 512 pixels of 1 to 2 µm.
    path : str or path, optional
        HEST's checkpoint. Left out, it is fetched from Hugging Face, under its own non-commercial licence.
    strict : bool, default True
        False lets HEST run on pixels of another or an unknown size.
    """

    kind = "tissue"
    chroma: float = 0.05
    smooth: int | str = 4
    model: str = "chroma"
    path: str | Path | None = None
    strict: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", validation.choice("model", self.model, ("chroma", "hest")))
        validation.flag("strict", self.strict)
        if self.path is not None:
            if self.model != "hest":
                raise InputError('path is given, but the chroma model loads no file. Set model = "hest".')
            object.__setattr__(self, "path", str(existing_file("path", self.path)))
        validation.number("chroma", self.chroma, 1e-4, 1)
        if isinstance(self.smooth, str):
            units.length_um("smooth", self.smooth)
        else:
            validation.whole("smooth", self.smooth)

    @property
    def uses_gpu(self) -> bool:
        return self.model == "hest"

    @property
    def is_cheap(self) -> bool:
        return not self.uses_gpu

    def load(self, view: View, device: str) -> Scorer:
        if view.channels not in (3, 4) or len(view.axes) < 2 or view.dtype not in (np.uint8, np.uint16):
            raise InputError(
                "the tissue detector takes an RGB image of uint8 or uint16, but the stage shows it "
                f"{view.channels} channel(s) of {view.dtype} with axes {', '.join(view.axes)}"
            )
        pixel_um = view.voxel_size[-1] if view.voxel_size else None
        if self.model == "hest":
            return self._hest(view, device, pixel_um)
        radius = round(units.in_voxels("smooth", self.smooth, pixel_um))
        validation.whole("smooth, in pixels,", radius, 0, _MAX_SMOOTH)
        half_way = np.float32(self.chroma * np.iinfo(view.dtype).max * (2 * radius + 1) ** 2)

        def score(voxels: Array) -> Array:
            red, green, blue = voxels[:3]
            spread = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
            total = _window_sums(spread, radius).astype(np.float32)
            return np.asarray(total / (total + half_way))

        return Filter(InputSpec.known((radius, radius)), score)

    def _hest(self, view: View, device: str, pixel_um: float | None) -> Scorer:
        if view.channels != 3:
            raise InputError("HEST takes 3 channels, but the stage shows it 4. Set channel = [0, 1, 2].")
        if self.strict and not pixel_um:
            raise InputError(
                "HEST takes pixels of 1 to 2 µm, and the image does not state its own. "
                "Give voxel_size (--voxel-size), or set strict = false if they are of that size."
            )
        if self.strict and pixel_um and not _HEST_FINEST_UM <= pixel_um <= _HEST_COARSEST_UM:
            raise InputError(
                f"HEST takes pixels of 1 to 2 µm, but this level's are {pixel_um:.3g} µm. "
                'Set level to "1 um" or "2 um", or set strict = false.'
            )
        path = _fetch_hest() if self.path is None else self.path

        from cascade_dask.detectors.architectures import hest
        from cascade_dask.detectors.torch.network import Network

        # Its pooling sees the whole tile, so no halo would be enough; its authors use none.
        input_spec = InputSpec(2, (0, 0), (1, 1), tile=(_HEST_TILE, _HEST_TILE))
        return Network(hest(path), input_spec, view, device, normalize="imagenet", activation="softmax", label=1)


def _fetch_hest() -> str:
    from huggingface_hub import hf_hub_download

    with wrap_errors(f"{HEST_FILE} cannot be fetched from {HEST_REPOSITORY}; download it and give its path"):
        return str(hf_hub_download(HEST_REPOSITORY, HEST_FILE))


def _window_sums(plane: Array, radius: int) -> Array:
    """The sum of the square around each pixel, in integers so that no rounding depends on where a block starts."""
    width = 2 * radius + 1
    sums = np.pad(plane, radius, mode="edge").astype(np.min_scalar_type(np.iinfo(plane.dtype).max * width**2))
    for _ in range(2):
        # Windows of 1, 2, 4, ... rows double up, and the bits of the width pick among them.
        rows = len(sums) - width + 1
        start = 0
        total = np.zeros_like(sums[:rows])
        for span in (1 << bit for bit in range(width.bit_length())):
            if width & span:
                total += sums[start : start + rows]
                start += span
            if 2 * span <= width:
                sums = sums[:-span] + sums[span:]
        sums = total.T
    return sums
