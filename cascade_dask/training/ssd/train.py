"""`train_ssd`: a model of boxes from labelled frames, and the recipe that runs it."""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cascade_dask import __version__, validation
from cascade_dask.cascade import Cascade, Stage
from cascade_dask.detectors.ssd.detector import BACKBONES, SSD, SUPPRESS, THRESHOLD
from cascade_dask.errors import InputError, RunError, wrap_errors
from cascade_dask.progress import Progress, open_progress
from cascade_dask.recipe import load_cascade, save_cascade
from cascade_dask.training import output
from cascade_dask.training.ssd import checkpoint
from cascade_dask.training.ssd.frames import Frame, cell_sizes, held_out, read_frames
from cascade_dask.training.trained import FORMAT_VERSION, Training

if TYPE_CHECKING:
    from cascade_dask.training.ssd.trainer import SsdTrainer

STEPS = 6000
CHECKPOINT_STEPS = 250

_IMAGE_OPTIONS = ("axes", "time", "series", "voxel_size", "storage_options")
_LARGEST_CELL = 48
"""The largest side of a typical cell, in the pixels that the network sees."""
_LONGEST_PART = 1024
"""Frames are cut into parts with at most this side, in those pixels."""


def train_ssd(
    images: Any,
    labels: Any,
    out: str | os.PathLike[str],
    *,
    backbone: str = "resnet18",
    steps: int = STEPS,
    scales: str | Sequence[float] = "fit",
    shrink: int | None = None,
    levels: int = 0,
    channel: int | str | Sequence[int | str] | None = None,
    holdout: float = 0.2,
    seed: int = 0,
    pretrained: bool = True,
    overwrite: bool = False,
    progress: bool = True,
    **image_options: Any,
) -> Training:
    """Train an SSD, and write it and its recipe to the folder `out`. Run it again to resume.

    `images` is a folder, pattern or list of files with a frame each, or an image whose planes are the frames;
    `image_options` are those of `open_image`. `labels` lie on level 0: instance masks, a table of boxes, COCO or Pascal
    VOC. `backbone` is "resnet18" or the paper's "vgg16". `scales` is "fit", "paper" or three rising fractions of 300
    pixels. The network sees frames reduced by `shrink`: by default, the power of two that brings a typical cell under
    48 pixels. `levels` is the one level that is read. The share `holdout` of the frames is kept for validation.
    """
    options: dict[str, Any] = {
        "backbone": validation.choice("backbone", backbone, BACKBONES),
        "steps": validation.whole("steps", steps, 1),
        "scales": _scales(scales),
        "shrink": None if shrink is None else validation.whole("shrink", shrink, 1, 64),
        "holdout": validation.number("holdout", holdout, 0, 0.9),
        "pretrained": validation.flag("pretrained", pretrained),
    }
    if unknown := image_options.keys() - set(_IMAGE_OPTIONS):
        key = min(unknown)
        raise InputError(f"{key} is not an option of the ssd. {validation.nearest(key, [*options, *_IMAGE_OPTIONS])}")
    if len(validation.listed(levels)) != 1:
        raise InputError(f"levels is {levels}, but an SSD is trained at one. Train a gate on its own.")
    seed = validation.whole("seed", seed, 0, 2**32 - 1)
    level = validation.whole("levels", validation.listed(levels)[0])
    folder = output.check(out, [images, labels], overwrite)
    with (
        output.staged(folder, overwrite) as scratch,
        open_progress(progress) as shown,
        wrap_errors("training failed", RunError),
    ):
        shown.start("labels")
        read = read_frames(images, labels, level, channel, image_options)
        shrink = options["shrink"] or _shrink(read.frames, read.meaning)
        frames, checked_on = held_out(read.frames, options["holdout"], shrink * _LONGEST_PART)
        _require_cells(frames, read.meaning)
        counts = {"train": _counts(frames), "validation": _counts(checked_on)}
        identity = {**options, "seed": seed, "level": level, "frames and labels": checkpoint.digest(read.frames)}
        saved = checkpoint.read(folder / output.CHECKPOINT, identity, overwrite)
        total = _counts(read.frames)
        shown.finish(
            f"read as {read.meaning}: {total['frames']:,} frames, {total['empty']:,} empty, {total['cells']:,} cells"
        )

        from cascade_dask.detectors.torch.process_state import with_gradients
        from cascade_dask.training.ssd.trainer import SsdTrainer

        shown.start("training", "steps")
        model = scratch / output.model_name(level)
        history = [] if saved is None else saved.history
        with with_gradients():
            trainer = SsdTrainer(
                frames, read.view, options["backbone"], options["scales"], shrink, options["steps"], seed
            )
            if saved is not None:
                trainer.restore(saved.tensors, history[-1]["step"])
            elif pretrained:
                trainer.transfer()
            started = time.monotonic() - (history[-1]["seconds"] if history else 0)
            while trainer.step < trainer.steps:
                history.append(_train_to_checkpoint(trainer, model, checked_on, started, shown))
                if trainer.step < trainer.steps:
                    state = checkpoint.Checkpoint(history, trainer.state())
                    checkpoint.write(folder / output.CHECKPOINT, scratch, identity, state)
        shown.finish(f"{trainer.steps:,} steps in {history[-1]['seconds']:.0f} s")
        chosen = history[-1]["validation"] or {"threshold": THRESHOLD, "suppress": SUPPRESS}
        report = {"format_version": FORMAT_VERSION, "version": __version__, "kind": "ssd", "options": options}
        report |= {"seed": seed, "labels": read.meaning, **counts, "held_out": [frame.name for frame in checked_on]}
        report |= {
            "level": level,
            "model": model.name,
            **trainer.design,
            "halo": trainer.halo,
            "boxes_covered": trainer.covered,
        }
        text = json.dumps({**report, "scores": history[-1]["validation"], "history": history}, indent=2)
        (scratch / output.REPORT).write_text(text + "\n", encoding="utf-8")
        stage = Stage(SSD(model, suppress=chosen["suppress"]), level, chosen["threshold"], channel=channel)
        save_cascade(Cascade([stage]), scratch / output.RECIPE)
    (folder / output.CHECKPOINT).unlink(missing_ok=True)
    return Training(folder / output.RECIPE, load_cascade(folder / output.RECIPE), json.loads(text))


def _scales(given: Any) -> str | list[float]:
    items = validation.listed(given)
    if len(items) == 1 and isinstance(items[0], str):
        return validation.choice("scales", items[0], ("fit", "paper"))
    scales = [validation.number("scales", item, 0.005, 2) for item in items]
    if len(scales) != 3 or sorted(set(scales)) != scales:
        raise InputError(f"scales is {scales}, but must be fit, paper or three rising numbers, as in 0.07,0.15,0.33")
    return scales


def _train_to_checkpoint(
    trainer: SsdTrainer, model: Path, held: list[Frame], started: float, shown: Progress
) -> dict[str, Any]:
    """Train for up to `CHECKPOINT_STEPS`, write the `model`, and return the history's entry with its scores."""
    from cascade_dask.training.ssd.validate import validate

    losses = []
    for value in trainer.losses(min(trainer.step + CHECKPOINT_STEPS, trainer.steps)):
        losses.append(value)
        shown.update(trainer.step, trainer.steps)
    trainer.write(model)
    scores = validate(model, held, trainer.view, str(trainer.device)) if held else None
    seconds = round(time.monotonic() - started, 1)
    return {"step": trainer.step, "seconds": seconds, "loss": np.mean(losses), "validation": scores}


def _counts(frames: list[Frame]) -> dict[str, int]:
    """How many frames there are, how many of them are empty, and how many cells they hold."""
    cells = [int((~frame.vague).sum()) for frame in frames]
    return {"frames": len(cells), "empty": cells.count(0), "cells": sum(cells)}


def _require_cells(frames: list[Frame], meaning: str) -> None:
    if all(frame.vague.all() for frame in frames):
        raise InputError(f"the labels, read as {meaning}, leave no cell to train on. Label some, or lower holdout.")


def _shrink(frames: list[Frame], meaning: str) -> int:
    """The power of two that brings a typical cell near the paper's default boxes, where it trains and runs fastest."""
    _require_cells(frames, meaning)
    typical = np.median(np.sqrt(cell_sizes(frames).prod(1)))
    return int(2 ** max(math.ceil(math.log2(typical / _LARGEST_CELL)), 0))
