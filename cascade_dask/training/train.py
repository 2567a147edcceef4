"""`train`: a detector for each level from one set of labels, and the recipe that joins them."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from cascade_dask import __version__, validation
from cascade_dask.cascade import Cascade, Stage
from cascade_dask.detectors import Forest, UNet
from cascade_dask.detectors.base import View
from cascade_dask.detectors.unet import ENCODERS
from cascade_dask.engine.stages import ResolvedStage, resolve_stages
from cascade_dask.errors import InputError, RunError, wrap_errors
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array, Image
from cascade_dask.image.formats import open_image, open_marked
from cascade_dask.image.formats.opening import Opening
from cascade_dask.image.region import parse_region
from cascade_dask.progress import Progress, open_progress
from cascade_dask.recipe import load_cascade, save_cascade
from cascade_dask.training import output
from cascade_dask.training.assess import assess, least_size
from cascade_dask.training.examples import Example, Split, read_examples
from cascade_dask.training.labels import open_marks
from cascade_dask.training.marks import BACKGROUND, OBJECT, Marks

FORMAT_VERSION = 1

_OPTIONS: dict[str, dict[str, Any]] = {
    "forest": {"trees": 100, "scales": None, "ndim": None},
    "unet": {"steps": 800, "encoder": "resnet18", "depth": None, "pretrained": True},
}
# Sections this much thicker than a pixel have too little in common to filter across.
_THICK = 4


class Trainer(Protocol):
    halo: Shape
    steps: int

    def fit(self, examples: list[Example], path: Path, advance: Callable[[], None]) -> None:
        """Learn from the `train` marks, and write the model. Calls `advance` after each step."""

    def scores(self, voxels: Array, keep: Box) -> Array:
        """The scores of the model last fitted, in a box of an example's voxels."""

    def wants_all(self, examples: list[Example]) -> bool:
        """Whether to fit again with the held-out labels too, once they have given their score."""


@dataclass(frozen=True)
class Training:
    """`report` is the content of training.json."""

    recipe: Path
    cascade: Cascade
    report: dict[str, Any]


def train(
    kind: str,
    image: Any,
    labels: Any,
    out: str | os.PathLike[str],
    *,
    levels: int | str | Sequence[int | str] | None = None,
    channel: int | str | Sequence[int | str] | None = None,
    background: int | None = None,
    label: int | None = None,
    diameter: float | str | Sequence[float | str] | None = None,
    region: Any = None,
    holdout: float = 0.2,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Training:
    """Train a "forest" or a "unet" for each of `levels`, and write the models and their recipe to the folder `out`.

    `labels` lie on level 0: a mask; strokes, where `background` is the value of background strokes and 0 is
    unlabelled; or a table of points, with the objects' `diameter`. `background=0` says that all objects are labelled.
    `label` picks the objects' value among several. `region` limits the labels used. The share `holdout` of them, at
    one side of the image, is kept for scoring. `storage_options` are those of `labels`.

    A forest takes the options `trees`, `scales` and `ndim`; a U-Net takes `steps`, `encoder`, `depth` and `pretrained`.
    `axes`, `time`, `series` and `voxel_size` are as in `open_image`.
    `levels` is 2 and 0 by default. For an "ssd", see `cascade_dask.training.ssd.train.train_ssd`.
    """
    if (kind := validation.choice("kind", kind, [*_OPTIONS, "ssd"])) == "ssd":
        from cascade_dask.training.ssd.train import train_ssd

        options |= {"background": background, "label": label, "diameter": diameter, "region": region}
        options |= {"levels": levels, "channel": channel, "storage_options": storage_options}
        options = {key: value for key, value in options.items() if value is not None}
        return train_ssd(
            image, labels, out, holdout=holdout, seed=seed, overwrite=overwrite, progress=progress, **options
        )
    options = {key: value for key, value in options.items() if value is not None}
    image = open_image(image, **{key: options.pop(key) for key in Opening.__annotations__ if key in options})
    for key in options.keys() - _OPTIONS[kind].keys():
        raise InputError(f"{key} is not an option of the {kind}. {validation.nearest(key, _OPTIONS[kind])}")
    options = _OPTIONS[kind] | options
    holdout, seed = validation.number("holdout", holdout, 0, 0.9), validation.whole("seed", seed, 0, 2**32 - 1)
    chosen = _levels((2, 0) if levels is None else levels, image)
    channels = image.channel_indices(channel)
    folder = output.check(out, [image, labels], overwrite)
    with (
        output.staged(folder, overwrite) as scratch,
        open_progress(progress) as shown,
        wrap_errors("training failed", RunError),
    ):
        shown.start("labels")
        marks = open_marks(
            labels, image, parse_region(region, image), background, label, diameter, seed, storage_options
        )
        split = Split.of(marks, image.axes, holdout)
        shown.finish(f"read as {marks.meaning}")
        stages, reports = [], []
        for name, bound in chosen:
            index, is_gate = bound.level_index, name != chosen[-1][0]
            view = View(image, bound.level, channels, open_marked)
            started, path = time.monotonic(), scratch / output.model_name(index)
            shown.start(f"level {index}", "steps")
            shown.note("reading the labelled parts")
            trainer = _trainer(kind, view, is_gate, marks, seed, options)
            examples = read_examples(marks, split, view, index, bound.step, trainer.halo, seed)
            report = _train_level(trainer, examples, index, is_gate, marks.assumed, path, shown)
            detector = (Forest if kind == "forest" else UNet)(path)
            stages.append(Stage(detector, name, report["threshold"], min_size=report["min_size"], channel=channel))
            reports.append(report | {"seconds": round(time.monotonic() - started, 1)})
            shown.finish(f"trained in {reports[-1]['seconds']:.0f} s")
        held_out = f"{image.axes[split.axis]}={split.cuts[OBJECT]}:" if holdout else None
        content = {"format_version": FORMAT_VERSION, "version": __version__, "kind": kind, "options": options}
        content |= {"seed": seed, "labels": marks.meaning, "held_out": held_out, "levels": reports}
        text = json.dumps(content, indent=2, default=validation.listed)
        (scratch / output.REPORT).write_text(text + "\n", encoding="utf-8")
        save_cascade(Cascade(stages), scratch / output.RECIPE)
    return Training(folder / output.RECIPE, load_cascade(folder / output.RECIPE), json.loads(text))


def _levels(levels: Any, image: Image) -> list[tuple[int | str, ResolvedStage]]:
    """Coarse to fine, each with its name in the recipe: an index, or the size of one between two of the image's."""
    chosen: dict[int, tuple[int | str, ResolvedStage]] = {}
    for level in validation.listed(levels):
        bound = resolve_stages(Cascade([Stage(abs, level)]), image)[0]
        name = bound.level_index if bound.step is None else level
        other, first = chosen.setdefault(bound.level_index, (name, bound))
        if first.level != bound.level:
            raise InputError(
                f"the levels {other!r} and {level!r} are both read from level {bound.level_index}, so the gate would "
                f"save no reading. Give level {bound.level_index + 1} or a coarser one for the gate."
            )
    if not chosen:
        raise InputError("levels is empty, but must name one or more, as in 2,0")
    return [chosen[index] for index in sorted(chosen, reverse=True)]


def _trainer(kind: str, view: View, is_gate: bool, marks: Marks, seed: int, options: dict[str, Any]) -> Trainer:
    if kind == "forest":
        from cascade_dask.detectors.pixels.trees import MAX_TREES
        from cascade_dask.training.forest import ForestTrainer

        size, ndim = view.voxel_size, len(view.axes)
        thick = ndim == 3 and (view.level.shape[-3] == 1 or bool(size and size[0] >= _THICK * size[-1]))
        ndim = validation.whole(
            "ndim", ndim - thick if options["ndim"] is None else options["ndim"], min(ndim, 2), ndim
        )
        scales = (
            None
            if options["scales"] is None
            else [validation.number("scales", s) for s in validation.listed(options["scales"])]
        )
        return ForestTrainer(
            view, ndim, scales, validation.whole("trees", options["trees"], 1, MAX_TREES), marks.assumed, seed
        )
    if len(view.axes) < 2:
        raise InputError("a U-Net takes planes, but the image has one axis. Train a forest.")
    steps, pretrained = (
        validation.whole("steps", options["steps"], 1),
        validation.flag("pretrained", options["pretrained"]),
    )
    # Objects span fewer pixels at a gate's level, so it needs less context.
    depth = validation.whole("depth", 4 - is_gate if options["depth"] is None else options["depth"], 2, 5)
    encoder = validation.choice("encoder", options["encoder"], ENCODERS)

    from cascade_dask.training.unet import UNetTrainer

    return UNetTrainer(view, encoder, depth, steps, pretrained, is_gate, seed)


def _train_level(
    trainer: Trainer, examples: list[Example], index: int, is_gate: bool, assumed: bool, path: Path, shown: Progress
) -> dict[str, Any]:
    for mark, name in ((OBJECT, "object"), (BACKGROUND, "background")):
        if not any((example.train == mark).any() for example in examples):
            raise InputError(
                f"no {name} is left to train on at level {index}, where a voxel with any object in it counts as "
                "object. Use a finer level, a smaller holdout, or more labels."
            )
    tested = any(example.test.any() for example in examples)
    fits = 1 + (tested and trainer.wants_all(examples))

    def advance() -> None:
        shown.update(shown.done + 1, fits * trainer.steps)

    trainer.fit(examples, path, advance)
    shown.note("scoring the held-out labels")
    found = assess(examples, trainer.scores, is_gate, assumed)
    if fits == 2:
        everything = [Example(example.voxels, example.marks, example.test) for example in examples]
        trainer.fit(everything, path, advance)
    return {
        "level": index,
        "model": path.name,
        "halo": trainer.halo,
        "threshold": found.threshold,
        "min_size": 0 if is_gate else least_size(examples),
        "held_out_voxels": found.voxels.to_dict(),
        "held_out_objects": found.objects.to_dict(),
        "refitted_on_all_labels": fits == 2,
    }
