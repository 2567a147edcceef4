"""What a calibration decides, as calibration.json holds it, and the cascade that follows from that."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import NotRequired, TypedDict, final

from cascade_dask.cascade import CalibrationSummary, Cascade, Stage
from cascade_dask.detectors import Distilled, Screen
from cascade_dask.errors import CascadeWarning


class Rule(TypedDict):
    """One rule of a `Screen`."""

    filter: str
    channel: int
    base: float
    spread: float


class ScreenSettings(TypedDict):
    """The keys of a `Screen`."""

    rules: list[Rule]
    ndim: int


@final
class ScreenGate(TypedDict):
    """Filters that calibration chose. The other keys than `screen` are those of `Stage`."""

    screen: ScreenSettings
    level: int | str
    threshold: float
    margin: int
    channel: list[int | str]


class DistilledSettings(TypedDict):
    """The keys of a `Distilled`."""

    stride: list[int]
    normalize: dict[str, list[float]]
    weights: str
    gpu: NotRequired[bool]


@final
class DistilledGate(TypedDict):
    """A network that calibration trained. The other keys than `distilled` are those of `Stage`."""

    distilled: DistilledSettings
    level: int | str
    threshold: float
    margin: int
    channel: list[int | str]


@final
class RecipeGate(TypedDict):
    """The user's gate whose index is `source`, with the keys of `Stage` that calibration changed."""

    source: int
    level: NotRequired[int | str]
    threshold: NotRequired[float]
    margin: NotRequired[int | str | Sequence[int | str] | None]
    min_size: NotRequired[int]


GateChoice = ScreenGate | DistilledGate | RecipeGate


class Decision(CalibrationSummary):
    """The figures of a calibration, and the gates that it chose, from coarse to fine."""

    gates: list[GateChoice]


def calibrated(cascade: Cascade, decision: Decision) -> Cascade:
    """`cascade` with the decision's gates in place of its own, and the decision's figures as its `calibration`."""
    figures = CalibrationSummary(
        recall_asked=decision["recall_asked"],
        recall_estimate=decision["recall_estimate"],
        objects=decision["objects"],
        blocks_surveyed=decision["blocks_surveyed"],
        blocks_sampled=decision["blocks_sampled"],
        dense=decision["dense"],
        fine_share=decision["fine_share"],
        speed_up=decision["speed_up"],
        notes=decision["notes"],
    )
    return dataclasses.replace(with_gates(cascade, decision["gates"]), calibration=figures)


def with_gates(cascade: Cascade, choices: Sequence[GateChoice]) -> Cascade:
    """`cascade` with the chosen gates in place of its own."""
    gates = [_stage_of(cascade, choice, is_last_gate=choice is choices[-1]) for choice in choices]
    return dataclasses.replace(cascade, stages=[*gates, cascade.stages[-1]])


def _stage_of(cascade: Cascade, choice: GateChoice, is_last_gate: bool) -> Stage:
    if "source" not in choice:
        learned = Screen(**choice["screen"]) if "screen" in choice else Distilled(**choice["distilled"])
        return Stage(learned, choice["level"], choice["threshold"], margin=choice["margin"], channel=choice["channel"])
    source = cascade.stages[choice["source"]]
    return dataclasses.replace(
        source,
        level=choice.get("level", source.level),
        threshold=choice.get("threshold", source.threshold),
        margin=choice.get("margin", source.margin),
        min_size=choice.get("min_size", source.min_size),
        accept=source.accept if is_last_gate else None,
    )


def without_first_gate(decision: Decision) -> Decision:
    """The decision for the same cascade less its first stage, which is a mask."""
    gates: list[GateChoice] = []
    for choice in decision["gates"][1:]:
        if "source" in choice:
            choice = choice.copy()
            choice["source"] -= 1
        gates.append(choice)
    return {**decision, "gates": gates}


def warn_if_dense(decision: Decision) -> None:
    """Tell the user why no gate was chosen, if none was."""
    if decision["dense"]:
        warnings.warn(decision["notes"][0], CascadeWarning, stacklevel=3)
