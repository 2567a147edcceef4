"""A stated scaling of intensities, the same for every block."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cascade_dask import validation
from cascade_dask.errors import InputError
from cascade_dask.image import Array

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
_IMAGENET_STD = np.array([0.229, 0.224, 0.225])


def shift_and_scale(normalize: Any, channels: int, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """The float32 `shift` and `scale` of each channel, for `(value - shift) / scale`.

    `normalize` is {mean, std}, {min, max}, "dtype" (the integer type's maximum becomes 1) or "imagenet".
    """
    if isinstance(normalize, str):
        name = validation.choice("normalize", normalize, ("dtype", "imagenet"))
        if dtype.kind not in "iu":
            raise InputError(f'normalize = "{name}" needs an integer image, not {dtype}. Give min and max.')
        top = np.iinfo(dtype).max
        mean, std = (_IMAGENET_MEAN, _IMAGENET_STD) if name == "imagenet" else (0, 1)
        normalize = {"mean": mean * top, "std": std * top}
    if not isinstance(normalize, Mapping) or set(normalize) not in ({"mean", "std"}, {"min", "max"}):
        raise InputError(
            f"normalize is {normalize!r}, but must be a table of mean and std, a table of min and max, "
            '"dtype" or "imagenet"'
        )
    values = {}
    for key, given in normalize.items():
        numbers = [validation.number(f"normalize.{key}", item) for item in validation.listed(given)]
        if len(numbers) not in (1, channels):
            raise InputError(f"normalize.{key} has {len(numbers)} entries, but the stage has {channels} channel(s)")
        values[key] = np.broadcast_to(numbers, channels)
    if "std" in values:
        shift, scale = values["mean"], values["std"]
    else:
        shift, scale = values["min"], values["max"] - values["min"]
    if not scale.all():
        raise InputError(f"normalize is {dict(normalize)}, which divides by zero")
    return shift.astype(np.float32), scale.astype(np.float32)
