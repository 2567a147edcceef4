"""`train`: a detector for each level from one set of labels, and the recipe that joins them."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from cascade_dask import __version__, validation
from cascade_dask.api import calibrate
from cascade_dask.cascade import Cascade, Stage
from cascade_dask.detectors import Forest, UNet
from cascade_dask.detectors.base import View
from cascade_dask.detectors.torch.unet import ENCODERS
from cascade_dask.engine.stages import ResolvedStage, resolve_stages
from cascade_dask.errors import InputError, RunError, wrap_errors
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array, Image
from cascade_dask.image.opening import ImageOptions, open_image, open_marked
from cascade_dask.image.region import parse_region
from cascade_dask.progress import Progress, open_progress
from cascade_dask.recipe import load_cascade, save_cascade
from cascade_dask.training import output
from cascade_dask.training.assess import assess, least_size
from cascade_dask.training.examples import Example, Holdout, read_examples
from cascade_dask.training.labels import open_marks
from cascade_dask.training.marks import BACKGROUND, OBJECT, TrainingMarks
from cascade_dask.training.trained import FORMAT_VERSION, Training

_OPTIONS: dict[str, dict[str, Any]] = {
    "forest": {"trees": 100, "scales": None, "ndim": None},
    "unet": {"steps": 800, "encoder": "resnet18", "depth": None, "pretrained": True},
}
# Sections this much thicker than a pixel have too little in common to filter across.
_THICK = 4


class Trainer(Protocol):
    """Fits one level's model, in `steps` steps. The model needs `halo` around what it scores."""

    halo: Shape
    steps: int

    def fit(self, examples: list[Example], path: Path, advance: Callable[[], None]) -> None:
        """Learn from the `train` marks, and write the model. Calls `advance` after each step."""

    def scores(self, voxels: Array, keep: Box) -> Array:
        """The scores of the model last fitted, in a box of an example's voxels."""

    def wants_all(self, examples: list[Example]) -> bool:
        """Whether to fit again with the held-out labels too, once they have given their score."""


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
    recall: float | None = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Training:
    """Train a model for each of `levels`, and write the models and their recipe to a folder.

    Parameters
    ----------
    kind : {"forest", "unet", "ssd"}
        The kind of model.
    image : str, path, array or Image
        Anything that `open_image` takes. For an SSD, also a folder, pattern or list of files with a frame each.
    labels : str, path, array or table
        Labels on level 0: a mask, strokes or a table of points. For an SSD: instance masks, a table of boxes, COCO or
        Pascal VOC.
    out : str or path
        The folder to write. An SSD that was stopped resumes from it.
    levels : int, str or sequence of them, optional
        The levels to train on, by index or by voxel size. By default 2 and 0; for an SSD, only 0.
    channel : int, str or sequence of them, optional
        The channels that the models see. By default, all.
    background : int, optional
        For strokes, the value of the background strokes; 0 is then unlabelled. 0 says that all objects are labelled.
    label : int, optional
        The objects' value, where the labels hold several.
    diameter : float, str or sequence of them, optional
        For points, the objects' size, in voxels of level 0 or as in "12 um".
    region : str or sequence, optional
        The part of the labels to use.
    holdout : float, default 0.2
        The share of the labels that is kept for scoring: one side of the image, or some of an SSD's frames.
    recall : float, optional
        Learn the gate from the trained last stage's answers on `image`, as `calibrate` does, and not from the labels.
        `levels` is then 0 by default. Gates that it names are trained as usual, and then tuned.
    seed : int, default 0
        Fixes every random choice.
    overwrite : bool, default False
        Whether to replace an earlier training in `out`.
    progress : bool, default True
        Whether to show progress.
    storage_options : mapping, optional
        How to reach remote `labels`, and an SSD's frames.
    **options
        For a forest, `trees`, `scales` and `ndim`. For a U-Net, `steps`, `encoder`, `depth` and `pretrained`. For an
        SSD, `backbone`, `steps`, `scales`, `shrink` and `pretrained`. For all, `axes`, `time`, `series` and
        `voxel_size`, as in `open_image`.

    Returns
    -------
    Training
        The path of the `recipe`, its `cascade`, and the `report` of held-out scores.
    """
    kind = validation.choice("kind", kind, [*_OPTIONS, "ssd"])
    if kind == "ssd":
        from cascade_dask.training.ssd.train import train_ssd

        options |= {"background": background, "label": label, "diameter": diameter, "region": region, "recall": recall}
        options |= {"levels": levels, "channel": channel, "storage_options": storage_options}
        options = {key: value for key, value in options.items() if value is not None}
        return train_ssd(
            image, labels, out, holdout=holdout, seed=seed, overwrite=overwrite, progress=progress, **options
        )
    options = {key: value for key, value in options.items() if value is not None}
    image = open_image(image, **{key: options.pop(key) for key in ImageOptions.__annotations__ if key in options})
    if unknown := options.keys() - _OPTIONS[kind].keys():
        key = min(unknown)
        raise InputError(f"{key} is not an option of the {kind}. {validation.nearest(key, _OPTIONS[kind])}")
    options = _OPTIONS[kind] | options
    holdout = validation.number("holdout", holdout, 0, 0.9)
    seed = validation.whole("seed", seed, 0, 2**32 - 1)
    if recall is not None:
        validation.recall(recall)
    if levels is None:
        levels = (2, 0) if recall is None else 0
    chosen = _levels(levels, image)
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
        split = Holdout.of(marks, image.axes, holdout)
        shown.finish(f"read as {marks.meaning}")
        stages = []
        reports = []
        last_name, _ = chosen[-1]
        for name, resolved in chosen:
            index = resolved.level_index
            is_gate = name != last_name
            view = View(image, resolved.level, channels, open_marked)
            path = scratch / output.model_name(index)
            started = time.monotonic()
            shown.start(f"level {index}", "steps")
            shown.note("reading the labelled parts")
            trainer = _trainer(kind, view, is_gate, marks, seed, options)
            examples = read_examples(marks, split, view, index, resolved.step, trainer.halo, seed)
            report = _train_level(trainer, examples, index, is_gate, marks.assumed, path, shown)
            detector = (Forest if kind == "forest" else UNet)(path)
            stages.append(Stage(detector, name, report["threshold"], min_size=report["min_size"], channel=channel))
            reports.append(report | {"seconds": round(time.monotonic() - started, 1)})
            shown.finish(f"trained in {reports[-1]['seconds']:.0f} s")
        cascade = Cascade(stages)
        if recall is not None:
            cascade = calibrate(cascade, image, recall, seed=seed, region=region, progress=progress)
        held_out = f"{image.axes[split.axis]}={split.cuts[OBJECT]}:" if holdout else None
        content = {"format_version": FORMAT_VERSION, "version": __version__, "kind": kind, "options": options}
        content |= {"seed": seed, "labels": marks.meaning, "held_out": held_out, "levels": reports}
        content["calibration"] = cascade.calibration
        text = json.dumps(content, indent=2, default=validation.listed)
        (scratch / output.REPORT).write_text(text + "\n", encoding="utf-8")
        save_cascade(cascade, scratch / output.RECIPE)
    return Training(folder / output.RECIPE, load_cascade(folder / output.RECIPE), json.loads(text))


def _levels(levels: Any, image: Image) -> list[tuple[int | str, ResolvedStage]]:
    """The levels from coarse to fine, each with its name in the recipe: an index, or a size between two levels'."""
    chosen: dict[int, tuple[int | str, ResolvedStage]] = {}
    for level in validation.listed(levels):
        resolved = resolve_stages(Cascade([Stage(abs, level)]), image)[0]
        name = resolved.level_index if resolved.step is None else level
        other, first = chosen.setdefault(resolved.level_index, (name, resolved))
        if first.level != resolved.level:
            raise InputError(
                f"the levels {other!r} and {level!r} are both read from level {resolved.level_index}, so the gate "
                f"would save no reading. Give level {resolved.level_index + 1} or a coarser one for the gate."
            )
    if not chosen:
        raise InputError("levels is empty, but must name one or more, as in 2,0")
    return [chosen[index] for index in sorted(chosen, reverse=True)]


def _trainer(kind: str, view: View, is_gate: bool, marks: TrainingMarks, seed: int, options: dict[str, Any]) -> Trainer:
    if kind == "forest":
        return _forest_trainer(view, marks, seed, options)
    return _unet_trainer(view, is_gate, seed, options)


def _forest_trainer(view: View, marks: TrainingMarks, seed: int, options: dict[str, Any]) -> Trainer:
    from cascade_dask.detectors.pixels.trees import MAX_TREES
    from cascade_dask.training.forest import ForestTrainer

    axes = len(view.axes)
    if options["ndim"] is not None:
        ndim = validation.whole("ndim", options["ndim"], min(axes, 2), axes)
    elif axes == 3 and _has_thick_sections(view):
        ndim = 2
    else:
        ndim = axes
    scales = None
    if options["scales"] is not None:
        scales = [validation.number("scales", scale) for scale in validation.listed(options["scales"])]
    trees = validation.whole("trees", options["trees"], 1, MAX_TREES)
    return ForestTrainer(view, ndim, scales, trees, marks.assumed, seed)


def _has_thick_sections(view: View) -> bool:
    if view.level.shape[-3] == 1:
        return True
    if view.voxel_size is None:
        return False
    thickness, _, pixel = view.voxel_size
    return thickness >= _THICK * pixel


def _unet_trainer(view: View, is_gate: bool, seed: int, options: dict[str, Any]) -> Trainer:
    if len(view.axes) < 2:
        raise InputError("a U-Net takes planes, but the image has one axis. Train a forest.")
    steps = validation.whole("steps", options["steps"], 1)
    pretrained = validation.flag("pretrained", options["pretrained"])
    usual_depth = 3 if is_gate else 4  # Objects span fewer pixels at a gate's level, so it needs less context.
    depth = validation.whole("depth", usual_depth if options["depth"] is None else options["depth"], 2, 5)
    encoder = validation.choice("encoder", options["encoder"], ENCODERS)

    from cascade_dask.training.unet import UNetTrainer

    return UNetTrainer.create(view, encoder, depth, steps, pretrained, is_gate, seed)


def _train_level(
    trainer: Trainer, examples: list[Example], index: int, is_gate: bool, assumed: bool, path: Path, shown: Progress
) -> dict[str, Any]:
    """Fit one level's model, write it to `path`, and return that level's part of the report."""
    for mark, name in ((OBJECT, "object"), (BACKGROUND, "background")):
        if not any((example.train == mark).any() for example in examples):
            raise InputError(
                f"no {name} is left to train on at level {index}, where a voxel with any object in it counts as "
                "object. Use a finer level, a smaller holdout, or more labels."
            )
    tested = any(example.test.any() for example in examples)
    refits = tested and trainer.wants_all(examples)
    steps = 2 * trainer.steps if refits else trainer.steps

    def advance() -> None:
        shown.update(shown.done + 1, steps)

    trainer.fit(examples, path, advance)
    shown.note("scoring the held-out labels")
    found = assess(examples, trainer.scores, is_gate, assumed)
    if refits:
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
        "refitted_on_all_labels": refits,
    }
