"""Distils a gate from the sampled blocks, and scores the surveyed blocks by it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from cascade_dask.calibration.candidates import Candidate, channels_of
from cascade_dask.calibration.decision import DistilledGate, DistilledSettings
from cascade_dask.calibration.distil.design import FOLDS, Design
from cascade_dask.calibration.distil.examples import Answers, Examples, save_examples
from cascade_dask.calibration.fit import Fit, SampledObjects, ScaledScores, logit_threshold_for, objects_to_certify
from cascade_dask.calibration.levels import level_name
from cascade_dask.calibration.survey import Survey
from cascade_dask.cascade import Stage
from cascade_dask.detectors import Distilled
from cascade_dask.engine.journal import Journal
from cascade_dask.engine.shipping import on_workers
from cascade_dask.engine.stage_scan import StageScan
from cascade_dask.geometry import Ints, Shape, by_value
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.image import Array

# These bound the examples to about 40 MB a channel.
_OBJECT_CROPS = 2000
_MOST_CROPS_PER_OBJECT = 24
_OTHER_CROPS = 1000
_UNUSUAL_PER_CROP = 4
"""A crop also shows its block's neighbours, so only one in so many of the unusual blocks gets its own."""
_FOLD_CROPS = 3
"""A fold is made of columns of the image that are so many crops wide, since neighbouring planes are near copies."""
_HIGHEST_PROBABILITY = 0.15
"""A voxel that is more probable than this is flagged, however large the sample. A guess."""
_RANDOM_STREAM = 2


@dataclass(frozen=True)
class DistilledCandidate(Candidate):
    """A distilled gate, with one row of scores. An object that it has learned from scores as it did when held out."""

    combines_rows = False
    settings: DistilledSettings
    level_name: int | str
    channels: list[int | str]

    def threshold_for(self, scores: Array, objects: SampledObjects, misses: float) -> float:
        # Its scores are logits, so it also flags any voxel that is as probable as the sample is complete.
        probability = min(objects.size / objects_to_certify(1 - misses), _HIGHEST_PROBABILITY)
        ceiling = (math.log(probability / (1 - probability)) - self.scaled.base[0]) / self.scaled.spread[0]
        return min(logit_threshold_for(scores, objects, misses), float(ceiling))

    def choice(self, fit: Fit) -> DistilledGate:
        threshold = float(self.scaled.base[0] + fit.threshold * self.scaled.spread[0])
        return DistilledGate(
            distilled=self.settings, level=self.level_name, threshold=threshold, margin=0, channel=self.channels
        )


def distil(
    survey: Survey, scan: StageScan, counts: Array, objects: SampledObjects, unusual: Array, design: Design, steps: int
) -> DistilledCandidate:
    """A gate that has learned from `scan`. `objects` index the surveyed blocks that `counts` marks.

    `unusual` ranks those blocks by how much they stand out.
    """
    plan = survey.plan
    blocks = survey.blocks[counts]
    random = np.random.default_rng([plan.cascade.seed, _RANDOM_STREAM])
    survey.progress.start(f"distilling a gate at level {design.level}")
    own_blocks = np.split(blocks[objects.blocks], objects.starts[1:])
    anchors, files = _save_examples(scan, blocks[np.argsort(unusual, kind="stable")], own_blocks, design, random)
    folds = _folds(scan, anchors, design)
    calls = [
        (scan.journal, files, folds == fold, design.stride, steps, plan.cascade.seed + fold)
        for fold in range(FOLDS + 1)
    ]
    *tried, (settings, _) = survey.executor.map(learn_without, calls)
    held_out = np.empty(len(folds))
    for fold, (_, scores) in enumerate(tried):
        held_out[folds == fold] = scores
    survey.progress.finish(f"{len(folds):,} examples")

    settings["gpu"] = scan.gpu
    channels = channels_of(plan.last)
    gate = Stage(Distilled(**settings), design.level, margin=0, channel=channels, block=survey.gate_block(design.level))
    with on_workers(survey.executor, gate.detector):
        raw = survey.gate_scores(gate, [(0,) * len(plan.image.axes)])
    scaled = ScaledScores.of(raw, counts)
    limits = (_object_scores(blocks, objects, anchors, held_out) - scaled.base[0]) / scaled.spread[0]
    np.minimum.at(scaled.scores[0], objects.blocks, limits[objects.owners])
    return DistilledCandidate(
        design.level, scaled, design.cost, settings, level_name(plan.image, design.level), channels
    )


def learn_without(
    journal: Journal, files: list[str], held_out: Array, stride: Shape, steps: int, seed: int
) -> tuple[DistilledSettings, Array]:
    """A gate that has not seen the `held_out` ones of the examples in `files`, and its scores for their blocks."""
    # Imported only here, so that the driver loads no torch.
    from cascade_dask.calibration.distil.learn import block_scores, learn

    examples = Examples.load(journal, files)
    axes = (0, *range(2, examples.voxels.ndim))
    voxels = examples.voxels.astype(np.float32)
    mean = voxels.mean(axes, np.float64, keepdims=True).astype(np.float32)
    voxels -= mean
    std = np.sqrt(np.square(voxels).mean(axes, np.float64, keepdims=True)).astype(np.float32)
    std[std == 0] = 1
    examples = examples._replace(voxels=voxels / std)
    weights = learn(examples if held_out.all() else examples.only(~held_out), stride, steps, seed)
    normalize = {"mean": mean.ravel().tolist(), "std": std.ravel().tolist()}
    settings = DistilledSettings(stride=list(stride), normalize=normalize, weights=weights)
    return settings, block_scores(weights, examples.only(held_out), stride)


def _save_examples(
    scan: StageScan, ranked: Ints, own: list[Ints], design: Design, random: np.random.Generator
) -> tuple[Ints, list[str]]:
    """Make examples around some blocks that have run. Gives those blocks, and the files.

    They are some of each object's `own`, others from anywhere, and others from the top of the `ranked` ones, which
    look most like objects.
    """
    with_objects = BlockSet.of(scan.stage_plan.tiling, np.concatenate(own))
    chosen = [random.permutation(own[row])[:_MOST_CROPS_PER_OBJECT] for row in random.permutation(len(own))]
    # An object is judged by its best block, so where crops are short, some objects get none and the others all.
    del chosen[np.searchsorted(np.cumsum(list(map(len, chosen))), _OBJECT_CROPS) + 1 :]
    others = scan.examined - with_objects
    chosen.append(others.sample(min(_OTHER_CROPS, len(others)), random))
    unusual = ranked[others.holds(ranked)][: _UNUSUAL_PER_CROP * _OTHER_CROPS]
    chosen.append(random.permutation(unusual)[:_OTHER_CROPS])
    anchors = np.unique(np.concatenate(chosen))
    by_group = {group: anchors[rows] for group, rows in by_value(scan.stage_plan.tiling.split(anchors)[0])}
    files = [f"examples/{group}.npz" for group in by_group]
    calls = []
    for (group, own_anchors), name in zip(by_group.items(), files, strict=True):
        records = scan.found[group].records if group in scan.found else []
        answers = Answers(scan.examined.only([group]), with_objects.only([group]), records)
        calls.append((scan.stage_plan, scan.journal, answers, own_anchors, design.level, design.crop, name))
    scan.executor.map(save_examples, calls)
    return np.concatenate(list(by_group.values())), files


def _folds(scan: StageScan, blocks: Ints, design: Design) -> Ints:
    """The fold of each block, by the column of the image that it lies in."""
    last = scan.stage_plan
    width = _FOLD_CROPS * design.crop[-1] * last.image.level(design.level).factors[-1] / last.stage.level.factors[-1]
    lo, _ = last.tiling.blocks.bounds(blocks)
    return np.asarray((lo[:, -2:] // width).astype(np.int64).sum(axis=1) % FOLDS)


def _object_scores(blocks: Ints, objects: SampledObjects, anchors: Ints, scores: Array) -> Array:
    """Each object's highest score among its blocks that are `anchors`. It is infinite if it has none."""
    by_block = np.full(len(blocks), -np.inf)
    _, surveyed, rows = np.intersect1d(blocks, anchors, assume_unique=True, return_indices=True)
    by_block[surveyed] = scores[rows]
    best = objects.best(by_block)
    return np.where(np.isneginf(best), np.inf, best)
