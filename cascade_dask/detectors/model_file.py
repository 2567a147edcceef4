"""Trained models on disk: safetensors, which holds no code, with a card that says what the model was made for."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cascade_dask import validation
from cascade_dask.detectors.base import Detector, View, existing_file
from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.image import Array

FORMAT_VERSION = 1
_KEY = "cascade-dask"
_SCALE_TOLERANCE = 1.15
"""A model is applied to voxels that are up to this many times larger or smaller than those it was trained on."""


@dataclass(frozen=True)
class Card:
    """What a model was trained on. Tuples have one entry for each axis that the model sees.

    `factors` are those of its level over level 0; `voxel_size` is in micrometres. `design` belongs to the kind.
    """

    kind: str
    channels: int
    dtype: str
    factors: tuple[float, ...]
    voxel_size: tuple[float, ...] | None
    halo: tuple[int, ...]
    design: dict[str, Any]
    channel_names: tuple[str, ...] = ()

    @classmethod
    def of(cls, kind: str, view: View, halo: tuple[int, ...], design: dict[str, Any]) -> Card:
        """The card of a model that was trained on `view`, and sees as many of its axes as `halo` has."""
        last = slice(-len(halo), None)
        size = None if view.voxel_size is None else view.voxel_size[last]
        return cls(
            kind, view.channels, view.dtype.name, view.level.factors[last], size, halo, design, view.channel_names
        )


def write_model(path: Path, card: Card, tensors: dict[str, Array]) -> None:
    """Write a model's tensors, with its card in the metadata."""
    from safetensors.numpy import save

    text = json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(card)})
    path.write_bytes(save({name: np.array(t, order="C") for name, t in tensors.items()}, {_KEY: text}))


def read_model(path: str | Path, kind: str) -> tuple[Card, dict[str, Array]]:
    """The card and the tensors of a model, which must be of this `kind`."""
    from safetensors import safe_open

    if Path(path).suffix.lower() == ".ilp":
        raise InputError(f'{path} is an ilastik project. Use kind = "ilastik".')
    with wrap_errors(f"{path} is not a model from `cascade-dask train`"), safe_open(path, "numpy") as file:
        if _KEY not in (file.metadata() or {}):
            raise InputError(f'{path} is not a model from `cascade-dask train`. Other weights need kind = "torch".')
        fields = json.loads(file.metadata()[_KEY])
        if (version := fields.pop("format_version")) != FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, but this release reads {FORMAT_VERSION}. Upgrade cascade-dask."
            )
        fields.update({key: tuple(value) for key, value in fields.items() if isinstance(value, list)})
        card = Card(**fields)
        if card.kind != kind:
            raise InputError(f'{path} holds a {card.kind}, not a {kind}. Use kind = "{card.kind}".')
        return card, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


@dataclass(frozen=True)
class Trained(Detector):
    """A model that `cascade-dask train` wrote. `strict=False` applies it at another scale, voxel type or channel."""

    is_trained_on_labels = True
    path: str | Path
    strict: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", str(existing_file("path", self.path)))
        validation.flag("strict", self.strict)

    def read(self, view: View) -> tuple[Card, dict[str, Array]]:
        """The model, once it is known to suit `view`."""
        card, tensors = read_model(self.path, self.kind)
        check_shape(self.path, card.channels, len(card.halo), view)
        if not self.strict:
            return card, tensors
        _check_names(self.path, card.channel_names, view)
        if np.dtype(card.dtype) != view.dtype:
            raise InputError(
                f"{self.path} was trained on {card.dtype} voxels, but the image holds {view.dtype}. "
                "Train on this image, or set strict = false if the intensities are alike."
            )
        if card.voxel_size and view.voxel_size:
            check_scale(self.path, card.voxel_size, view.voxel_size, "voxels of {} µm")
            return card, tensors
        check_scale(self.path, card.factors, view.level.factors, "a level reduced by {}")
        if card.voxel_size:
            raise InputError(
                f"{self.path} was trained on voxels of {_sizes(card.voxel_size)} µm, and the image does not "
                "state its own. Give voxel_size (--voxel-size), or set strict = false if the scale is the same."
            )
        return card, tensors


def _check_names(model: str | Path, trained: tuple[str, ...], view: View) -> None:
    """Refuse channels with other names than in training. Markers in another order would be taken for each other."""
    known = [validation.folded(name) for name in view.image.channel_names]
    differing = []
    for name, shown in zip(trained, view.channel_names, strict=False):
        is_unnamed = name.isdecimal() or shown.isdecimal()
        if not is_unnamed and validation.folded(name) != validation.folded(shown):
            differing.append(name)
    text = f"{model} was trained on the channel(s) {', '.join(trained)}, but is shown {', '.join(view.channel_names)}."
    if any(validation.folded(name) in known for name in differing):
        raise InputError(
            f"{text} Give the stage channel = {json.dumps(trained, ensure_ascii=False)}, or set strict = false."
        )
    if differing and len(known) > 1:
        raise InputError(f"{text} Give the stage the right channel, or set strict = false if only the names differ.")


def check_shape(model: str | Path, channels: int, ndim: int, view: View) -> None:
    """Refuse a view with another number of channels than the model takes, or with too few axes."""
    if view.channels != channels:
        raise InputError(
            f"{model} was trained on {channels} channel(s), but the stage shows it {view.channels}. "
            "Set the stage's channel to those it was trained on, or train on this image."
        )
    if len(view.axes) < ndim:
        raise InputError(
            f"{model} was trained on {ndim} spatial axes, but the image has only {', '.join(view.axes)}. "
            "Name the image's axes (--axes), or train on this image."
        )


def check_scale(
    model: str | Path,
    needed: tuple[float, ...],
    found: tuple[float, ...],
    phrase: str,
    remedy: str = "or set strict = false",
) -> None:
    """Refuse a scale that differs from the `needed` one. `phrase` words a scale for the message."""
    found = found[-len(needed) :]
    if np.abs(np.log(np.divide(found, needed))).max() > np.log(_SCALE_TOLERANCE):
        raise InputError(
            f"{model} was trained on {phrase.format(_sizes(needed))}, but the stage has "
            f"{phrase.format(_sizes(found))}. Use the level that matches, give the voxel size (--voxel-size) "
            f"that it was trained with, {remedy}."
        )


def _sizes(values: tuple[float, ...]) -> str:
    return " × ".join(f"{value:.3g}" for value in values)
