"""A cascade as the user writes it, before it meets an image."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypedDict

from cascade_dask import units, validation
from cascade_dask.detectors import Detector, as_detector
from cascade_dask.errors import InputError

Size = int | Sequence[int]
CASCADE_KEYS = ("connectivity", "rule", "per_plane", "audit", "seed")
_LONGEST = 2**31
_MOST_VOXELS = 2**60


class CalibrationSummary(TypedDict):
    """What a calibration sampled, and what it expects of the gates that it chose."""

    recall_asked: float
    recall_estimate: float
    objects: int
    blocks_surveyed: int
    blocks_sampled: int
    dense: bool
    fine_share: float
    speed_up: float
    notes: list[str]


class _Unset(float):
    """Marks a threshold that is left to the detector."""


_UNSET = _Unset(0.5)


class _DetectorField:
    """A field that is given a detector, a module or a function, and holds a detector."""

    def __get__(self, stage: Stage | None, owner: type) -> Detector:
        if stage is None:
            raise AttributeError("detector")  # This tells the dataclass that the field has no default.
        detector: Detector = vars(stage)["detector"]
        return detector

    def __set__(self, stage: Stage, value: Detector | Callable[..., Any]) -> None:
        vars(stage)["detector"] = as_detector(value)


@dataclass(frozen=True)
class Stage:
    """A detector at a level of the pyramid.

    `block`, `halo`, `align` and `margin` take one number, or one for each axis. They and `min_size` count voxels of
    the stage's level.

    Parameters
    ----------
    detector
        One of `cascade_dask.detectors`, a torch module, or a function from voxels to scores.
    level
        An index, where 0 is the finest, or a voxel size such as "2 um". A level that is not stored is computed.
    threshold
        Foreground is `score > threshold`. The default is 0.5, or 0.4 for an SSD.
    min_size
        Smaller objects are dropped. It may have a unit, as in "200 um3".
    block
        The shape of the blocks that are flagged and run. By default it suits the detector.
    halo
        How far around a block the detector must see. By default the detector states it, or it is measured.
    align
        The detector's stride: its inputs begin and end at multiples of this. By default it is measured.
    margin
        How far a gate's detections grow before they flag the next stage's blocks: 1 by default. It may have a unit.
    channel
        The channels that the detector sees: an index, a name or a list of them. By default, all.
    downsample
        How a level that is not stored is computed: "mean" or "max".
    accept
        On the last gate: blocks that lie wholly above this score become foreground without running the last stage.
    split
        On the last stage: the typical diameter of an object, in voxels or as in "12 um". Objects that touch are
        then divided.
    """

    detector: _DetectorField = _DetectorField()
    level: int | str = 0
    threshold: float = _UNSET
    _: KW_ONLY
    min_size: int | str = 0
    block: Size | None = None
    halo: Size | None = None
    align: Size | None = None
    margin: int | str | Sequence[int | str] | None = None
    channel: int | str | Sequence[int | str] | None = None
    downsample: str = "mean"
    accept: float | None = None
    split: float | str | Sequence[float | str] | None = None

    def __post_init__(self) -> None:
        detector = self.detector
        threshold = detector.threshold if self.threshold is _UNSET else self.threshold
        clean: dict[str, Any] = {
            "threshold": validation.number("threshold", threshold),
            "downsample": validation.choice("downsample", self.downsample, ("mean", "max")),
            "level": _count_or_size("level", self.level),
            "min_size": _count_or_size("min_size", self.min_size),
        }
        if self.accept is not None:
            clean["accept"] = validation.number("accept, which is a higher threshold,", self.accept, clean["threshold"])
        for key, low in (("block", 1), ("halo", 0), ("align", 1), ("margin", 0)):
            if (value := getattr(self, key)) is not None:
                items = validation.listed(value)
                sizes = [_count_or_size(key, n) if key == "margin" else _length(key, n, low) for n in items]
                clean[key] = sizes[0] if len(sizes) == 1 else tuple(sizes)
        if self.split is not None:
            if detector.finds_boxes:
                raise InputError("split divides components, but this detector gives boxes. Leave split out.")
            diameter = [_diameter(item) for item in validation.listed(self.split)]
            clean["split"] = diameter[0] if len(diameter) == 1 else tuple(diameter)
        for key, value in clean.items():
            object.__setattr__(self, key, value)

    def settings(self) -> dict[str, Any]:
        """The keys of this stage in a recipe."""
        values = {key.name: getattr(self, key.name) for key in dataclasses.fields(self)}
        del values["detector"]
        return {key: value for key, value in values.items() if value is not None} | {
            "detector": self.detector.settings()
        }


@dataclass(frozen=True)
class Cascade:
    """Stages from coarse to fine. Every stage but the last is a gate.

    Parameters
    ----------
    stages
        The gates, and then the stage whose objects are reported.
    connectivity
        Which voxels are neighbours, as in scikit-image. By default, all that touch.
    rule
        "footprint" flags the blocks that a gate's detections touch. "chunk" is the baseline of Athey et al.: a
        gate's positive block flags all that lies under it, and objects are not followed, so they can be cut.
    per_plane
        Keep objects from joining across z.
    audit
        The share of the last stage's work that is added to check skipped blocks: 0.05 by default, and 0 for none.
    seed
        Fixes the samples of the audit and of calibration.
    """

    stages: Sequence[Stage]
    connectivity: int | None = None
    _: KW_ONLY
    rule: str = "footprint"
    per_plane: bool = False
    audit: float | None = None
    seed: int = 0
    calibration: CalibrationSummary | None = field(default=None, compare=False)
    """The figures of the calibration that made this cascade. They are no key of a recipe."""

    def __post_init__(self) -> None:
        stages = tuple(validation.listed(self.stages))
        if not stages or not all(isinstance(stage, Stage) for stage in stages):
            raise InputError("a cascade needs a list of one or more stages, each a Stage")
        if any(stage.split is not None for stage in stages[:-1]):
            raise InputError("a gate has split, but only the last stage's objects are counted. Move it there.")
        object.__setattr__(self, "stages", stages)
        if any(stages[index].min_size for index in self.restricting):
            raise InputError(
                "a mask gate says where to count, so it takes no min_size. Leave it out, or set restrict = false."
            )
        object.__setattr__(self, "rule", validation.choice("rule", self.rule, ("footprint", "chunk")))
        validation.flag("per_plane", self.per_plane)
        if self.connectivity is not None:
            object.__setattr__(self, "connectivity", validation.whole("connectivity", self.connectivity, 1, 3))
        object.__setattr__(self, "seed", validation.whole("seed", self.seed))
        if self.audit is not None and validation.number("audit", self.audit, 0) and self.rule == "chunk":
            raise InputError('the audit counts whole objects, which rule = "chunk" can cut. Leave out one of them.')
        if any(stage.accept is not None for stage in (*stages[:-2], stages[-1])):
            raise InputError("accept belongs to the last gate, the stage before the last")
        if stages[-1].detector.finds_boxes and any(stage.accept is not None for stage in stages):
            raise InputError("accept fills blocks with foreground, but the last stage gives boxes. Leave accept out.")

    @property
    def audit_share(self) -> float:
        if len(self.stages) == 1 or self.rule == "chunk":
            return 0.0
        return 0.05 if self.audit is None else self.audit

    @property
    def restricting(self) -> list[int]:
        """The gates that are masks, which an object must touch to count."""
        return [i for i, gate in enumerate(self.stages[:-1]) if gate.detector.restricts]

    def dense(self) -> Cascade:
        """The last stage without its gates. A mask that restricts says what to count, so it stays."""
        masks = [dataclasses.replace(self.stages[index], accept=None) for index in self.restricting]
        return dataclasses.replace(self, stages=[*masks, self.stages[-1]], rule="footprint", calibration=None)

    def audited(self, share: float | None) -> Cascade:
        """This cascade with another `audit`, if one is given."""
        return self if share is None else dataclasses.replace(self, audit=share)

    def settings(self) -> dict[str, Any]:
        """The content of a recipe."""
        values = {key: getattr(self, key) for key in CASCADE_KEYS}
        stages = [stage.settings() for stage in self.stages]
        return {key: value for key, value in values.items() if value is not None} | {"stage": stages}


def _length(key: str, value: Any, least: int) -> int:
    return validation.whole(key, validation.whole(key, value, least), least, _LONGEST)


def _count_or_size(key: str, value: Any) -> int | str:
    if not isinstance(value, str):
        return validation.whole(key, validation.whole(key, value), 0, _MOST_VOXELS)
    (units.quantity if key == "min_size" else units.length_um)(key, value)
    return value


def _diameter(value: Any) -> float | str:
    size = units.length_um("split", value) if isinstance(value, str) else validation.number("split, a diameter,", value)
    if size <= 0:
        raise InputError(f"split is {value!r}, but must be an object's typical diameter, above 0")
    return value if isinstance(value, str) else size
