"""The detector classes that a recipe can name: the built-in ones, and those that installed packages declare."""

import sys
from collections.abc import Iterator, Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from cascade_dask.detectors.base import Detector
from cascade_dask.detectors.blob import Blob
from cascade_dask.detectors.boxes import Boxes
from cascade_dask.detectors.distilled.detector import Distilled
from cascade_dask.detectors.forest.detectors import Forest, Ilastik
from cascade_dask.detectors.function import Function
from cascade_dask.detectors.intensity import Intensity
from cascade_dask.detectors.mask import Mask
from cascade_dask.detectors.screen import Screen
from cascade_dask.detectors.ssd.detector import SSD
from cascade_dask.detectors.tissue import Tissue
from cascade_dask.detectors.torch.detector import Torch
from cascade_dask.detectors.torch.unet import UNet
from cascade_dask.errors import InputError, wrap_errors

ENTRY_POINT_GROUP = "cascade_dask.detectors"

_BUILT_IN: dict[str, type[Detector]] = {
    detector.kind: detector
    for detector in (
        Intensity,
        Blob,
        Mask,
        Function,
        Torch,
        Forest,
        Ilastik,
        UNet,
        Tissue,
        Screen,
        Distilled,
        Boxes,
        SSD,
    )
}


class _Kinds(Mapping[str, type[Detector]]):
    """Each kind's class. Another package is imported only when its class is asked for, and cannot replace ours."""

    def __getitem__(self, kind: str) -> type[Detector]:
        if kind in _BUILT_IN:
            return _BUILT_IN[kind]
        return _load(kind, _declared()[kind])

    def __contains__(self, kind: object) -> bool:
        return kind in _BUILT_IN or kind in _declared()

    def __iter__(self) -> Iterator[str]:
        return iter([*_BUILT_IN, *sorted(_declared().keys() - _BUILT_IN.keys())])

    def __len__(self) -> int:
        return len(_BUILT_IN.keys() | _declared().keys())


KINDS: Mapping[str, type[Detector]] = _Kinds()


def _declared() -> dict[str, list[EntryPoint]]:
    """The entry points of installed packages, by kind."""
    declared: dict[str, list[EntryPoint]] = {}
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        declared.setdefault(entry.name.lower(), []).append(entry)
    return declared


def _load(kind: str, entries: list[EntryPoint]) -> type[Detector]:
    names = sorted({entry.value for entry in entries})
    if len(names) > 1:
        raise InputError(f"the kind {kind!r} is declared as {' and as '.join(names)}. Uninstall all but one of them.")
    with wrap_errors(f"the {kind} detector, {names[0]}, cannot be imported"):
        found = entries[0].load()
    if not (isinstance(found, type) and issubclass(found, Detector)):
        raise InputError(f"the kind {kind!r} is declared as {names[0]}, which is no subclass of Detector")
    _check_class(found)
    if found.kind != kind:
        raise InputError(f"{names[0]} has kind = {found.kind!r}, but its entry point is {kind!r}. Make them the same.")
    return found


def _check_class(detector: type[Detector]) -> None:
    name = detector.__name__
    if not isinstance(getattr(detector, "kind", None), str):
        raise InputError(f'the detector {name} has no kind. Give the class one, as in kind = "{name.lower()}".')
    # Settings that are not fields would be missing from the summary and the fingerprint.
    if "__init__" in vars(detector) and "__dataclass_fields__" not in vars(detector):
        raise InputError(
            f"the detector {name} is no dataclass. Put @dataclass(frozen=True) above it, and make its settings fields."
        )


def as_detector(value: Any) -> Detector:
    """`value` as a detector: itself if it is one, else a `Torch` of a network or a `Function` of a callable."""
    if isinstance(value, Detector):
        _check_class(type(value))
        return value
    if isinstance(value, type) and issubclass(value, Detector):
        raise InputError(f"the detector is the class {value.__name__}; write {value.__name__}(...)")
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.nn.Module | torch.export.ExportedProgram):
        return Torch(value)
    if callable(value):
        return Function(value)
    raise InputError(
        f"the detector is {value!r}, but must be a function, a torch module or one of cascade_dask.detectors"
    )
