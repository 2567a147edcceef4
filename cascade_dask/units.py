"""Lengths, areas and volumes written with a unit, such as "2 um" or "200 um3"."""

import re

from cascade_dask.errors import InputError
from cascade_dask.validation import folded

# Micrometres in a metre with each prefix.
_METRIC = {"p": 1e-6, "n": 1e-3, "u": 1.0, "μ": 1.0, "m": 1e3, "c": 1e4, "": 1e6}
_PREFIXES = {"pico": "p", "nano": "n", "micro": "u", "milli": "m", "centi": "c", "": ""}
_MICRONS = {
    **{f"{short}m": size for short, size in _METRIC.items()},
    **{long + end: _METRIC[short] for long, short in _PREFIXES.items() for end in ("meter", "metre")},
    "micron": 1.0,
    "angstrom": 1e-4,
    "å": 1e-4,
}
_QUANTITY = re.compile(
    r"(?P<number>\d+\.?\d*(?:e[-+]?\d+)?|\.\d+)\s*(?P<unit>[^\W\d_]+)\s*(?:\^|\*\*)?(?P<power>[123]?)"
)


def microns(unit: str | None) -> float | None:
    """Micrometres in one `unit`, or None if it is not a length."""
    return _MICRONS.get(folded(unit or "").removesuffix("s"))


def quantity(key: str, text: str) -> tuple[float, int]:
    """The value of `text` in µm, µm² or µm³, and that power."""
    match = _QUANTITY.fullmatch(folded(text))
    size = microns(match["unit"]) if match else None
    if match is None or size is None:
        raise InputError(
            f"{key} is {text!r}, but must be a number without quotes, "
            'or a size with a unit, such as "2.5 um" or "200 um3"'
        )
    power = int(match["power"] or 1)
    return float(match["number"]) * size**power, power


def length_um(key: str, text: str) -> float:
    """The value of `text`, which must be a length, in µm."""
    value, power = quantity(key, text)
    if power != 1:
        raise InputError(f'{key} is {text!r}, but must be a length, such as "2 um"')
    return value


def no_voxel_size(key: str, text: str) -> InputError:
    """The error for a size with a unit, on an image that has no voxel size."""
    return InputError(
        f"{key} is {text!r}, but the image does not state its voxel size. "
        "Give voxel_size (--voxel-size) in micrometres, or count in voxels."
    )


def in_voxels(key: str, value: float | str, voxel_um: float | None) -> float:
    """A length, given in voxels or with a unit, in voxels of size `voxel_um`."""
    if not isinstance(value, str):
        return value
    size = length_um(key, value)
    if voxel_um is None:
        raise no_voxel_size(key, value)
    return size / voxel_um
