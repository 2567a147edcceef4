"""`train`, from each kind of labels to a recipe that runs."""

import dataclasses
import functools
import json

import numpy as np
import pandas as pd
import pytest
import tifffile
import zarr
from helpers import blobs, cli, write_ome

import cascade_dask as cd
from cascade_dask.detectors.base import View
from cascade_dask.errors import InputError
from cascade_dask.training.examples import Holdout, read_examples
from cascade_dask.training.labels import open_marks
from cascade_dask.training.marks import BACKGROUND, OBJECT, UNLABELLED

CENTRES = np.array([(y, x) for y in range(14, 90, 30) for x in range(14, 190, 29)])
CENTRES += np.random.default_rng(0).integers(-4, 5, CENTRES.shape)
DISTANCE = np.linalg.norm(np.indices((96, 192))[..., None] - CENTRES.T[:, None, None], axis=0).min(-1)
MASK = DISTANCE <= 4
IMAGE = np.random.default_rng(1).normal(60 + 70 * MASK, 20).clip(0, 255).astype(np.uint8)
STROKES = np.select([DISTANCE <= 2, (DISTANCE > 6) & (np.indices(MASK.shape)[0] % 9 == 0)], [2, 1]).astype(np.uint8)
POINTS = pd.DataFrame(CENTRES, columns=["y", "x"])
QUICK = {"trees": 10, "scales": (0.7, 1.6), "levels": (1, 0), "progress": False}


@pytest.fixture
def run(run):
    """Serial runs, since what is tested here does not depend on the workers."""
    return functools.partial(run, workers=0)


def examples(image, labels, level=0, halo=(2, 2), holdout=0.0, background=None, label=None):
    image = cd.open_image(image)
    marks = open_marks(labels, image, None, background, label, None, 0, None)
    view = View(image, image.level(level), (0,), cd.open_image)
    return read_examples(marks, Holdout.of(marks, image.axes, holdout), view, level, None, halo, 0)


@pytest.mark.parametrize(
    ("labels", "options"),
    [(MASK, {}), (STROKES, {"background": 1}), (POINTS, {"diameter": 9}), (POINTS[::2], {"diameter": 9})],
    ids=["mask", "strokes", "points", "half of the points"],
)
def test_a_forest_cascade_finds_every_object(run, tmp_path, labels, options):
    trained = cd.train("forest", IMAGE, labels, tmp_path / "model", **QUICK, **options)
    assert [stage.level for stage in trained.cascade.stages] == [1, 0]
    assert trained.report["levels"][-1]["held_out_objects"]["recall"] == 1
    assert (trained.report["levels"][-1]["held_out_voxels"]["precision"] is None) == ("diameter" in options)
    (tmp_path / "model").rename(tmp_path / "moved")
    found = cd.evaluate(run(cd.load_cascade(tmp_path / "moved/recipe.toml"), IMAGE), MASK, iou=0.3)
    assert found.objects.f1 == 1


def test_labels_in_equal_channels_and_a_level_between_two_stored_ones(run, tmp_path):
    fine = np.kron(IMAGE, np.ones((2, 2), np.uint8))
    levels, mask = [fine, fine[::4, ::4]], np.kron(MASK, np.ones((2, 2), np.uint8))
    tifffile.imwrite(tmp_path / "mask.tif", np.dstack([mask] * 3), photometric="rgb")
    options = QUICK | {"levels": "0.5 um", "voxel_size": 0.25}
    trained = cd.train("forest", levels, tmp_path / "mask.tif", tmp_path / "model", **options)
    result = run(trained.cascade, levels, voxel_size=0.25)
    assert (trained.cascade.stages[0].level, result.labels.shape) == ("0.5 um", IMAGE.shape)
    assert cd.evaluate(result, tmp_path / "mask.tif", iou=0.5).objects.f1 == 1


def test_a_unet_learns_and_the_seed_decides_its_weights(run, tmp_path):
    options = {"levels": 0, "depth": 2, "pretrained": False, "progress": False}
    trained = cd.train("unet", IMAGE, MASK, tmp_path / "a", steps=40, **options)
    assert trained.report["levels"][0]["held_out_voxels"]["f1"] > 0.8
    assert cd.evaluate(run(trained.cascade, IMAGE), MASK, iou=0.5).objects.f1 == 1
    for name, seed in zip("bcd", (1, 1, 2), strict=True):
        cd.train("unet", IMAGE, STROKES, tmp_path / name, background=1, steps=2, seed=seed, **options)
    b, c, d = ((tmp_path / name / "level-0.safetensors").read_bytes() for name in "bcd")
    assert b == c != d


def test_a_forest_on_chosen_channels_of_a_time_series_of_volumes(run, tmp_path):
    signal = np.broadcast_to(IMAGE[:48, :100], (2, 3, 48, 100))
    image = cd.open_image(np.stack([signal * 0, signal], 1), axes="tczyx")
    labels = np.zeros(signal.shape, bool)
    labels[1] = MASK[:48, :100]
    first, second = (cd.train("forest", image, labels, tmp_path / name, channel=1, **QUICK) for name in "ab")
    assert first.cascade.stages[1].detector.fingerprint() == second.cascade.stages[1].detector.fingerprint()
    assert len(first.report["levels"][1]["halo"]) == 3
    assert cd.evaluate(run(first.cascade, image), np.stack([labels[1]] * 2)).voxels.f1 > 0.95


@pytest.mark.parametrize("coarse", [(38, 65), (100, 173)])
def test_one_voxel_objects_survive_any_reduction(coarse):
    labels = np.zeros((301, 520), bool)
    spots = np.array([[0, 0], [255, 256], [150, 255], [300, 519]])
    labels[*spots.T] = True
    levels = [np.zeros(shape, np.uint8) for shape in (labels.shape, coarse)]
    (example,) = examples(levels, labels, 1)
    parents = np.minimum((spots + 0.5) // cd.open_image(levels).levels[1].factors, np.subtract(coarse, 1))
    assert np.argwhere(example.train == OBJECT).tolist() == sorted(parents.tolist())
    assert (example.train != UNLABELLED).all()


def test_unlabelled_is_told_from_background():
    (example,) = examples(IMAGE, STROKES, halo=(99, 99), background=1)
    np.testing.assert_array_equal(example.train, STROKES)
    (example,) = examples(IMAGE, STROKES + 3 * (DISTANCE == 5), halo=(99, 99), background=1, label=3)
    np.testing.assert_array_equal(example.train == OBJECT, DISTANCE == 5)
    assert (example.train[STROKES == 2] == BACKGROUND).all()

    labels = np.zeros((3, 8, 1100), np.uint8)
    labels[1:, 2:4, 10:20] = [[[255]], [[1]]]
    assert [np.count_nonzero(near.train) for near in examples(labels, labels)] == [8 * 512] * 2
    assert sum(np.count_nonzero(e.train) for e in examples(labels, labels, background=0)) == labels.size


def test_held_out_labels_lie_apart_and_teach_nothing(tmp_path):
    (example,) = examples(IMAGE, MASK, holdout=0.3)
    cut = example.test.nonzero()[1].min()
    assert example.train.nonzero()[1].max() < cut
    assert (example.test == OBJECT).sum() / MASK.sum() == pytest.approx(0.3, abs=0.02)
    # Dark objects lie only in the held-out part, so a score that had seen them would find them.
    image = np.where(MASK & (np.arange(192) >= cut), 0, IMAGE)
    report = cd.train("forest", image, MASK, tmp_path / "model", holdout=0.3, **QUICK).report
    assert report["held_out"] == f"x={cut}:"
    assert report["levels"][-1]["held_out_voxels"]["recall"] < 0.2


def test_precision_is_unknown_when_no_background_is_held_out(tmp_path):
    strokes = np.where(np.arange(192) == 0, 1, 2 * MASK)
    scores = cd.train("forest", IMAGE, strokes, tmp_path / "model", background=1, **QUICK).report["levels"][-1]
    assert scores["held_out_voxels"]["recall"] > 0.9
    assert scores["held_out_voxels"]["precision"] is None


def test_a_trace_with_one_axis(run, tmp_path):
    trained = cd.train("forest", IMAGE.ravel(), MASK.ravel(), tmp_path / "model", **QUICK)
    assert cd.evaluate(run(trained.cascade, IMAGE.ravel()), MASK.ravel()).voxels.f1 > 0.85


def test_only_the_labelled_part_of_a_huge_image_is_read(tmp_path):
    shape, reads = (2048, 2**15, 2**15), []

    class Huge:
        def __init__(self):
            self.shape, self.dtype, self.ndim, self.chunks = shape, np.dtype(np.uint8), 3, (1, 256, 256)

        def __getitem__(self, box):
            reads.append(box)
            return IMAGE[np.ix_(*(np.arange(s.start, s.stop) % n for s, n in zip(box[1:], IMAGE.shape, strict=True)))][
                None
            ].repeat(box[0].stop - box[0].start, 0)

    path = write_ome(tmp_path / "labels", [shape], chunks=64)
    zarr.open_array(path / "0")[1000, 9600:9696, 19200:19392] = STROKES
    trained = cd.train("forest", Huge(), path, tmp_path / "model", background=1, ndim=2, **QUICK)
    assert trained.report["levels"][-1]["held_out_objects"]["recall"] == 1
    assert 0 < sum(np.prod([s.stop - s.start for s in box]) for box in reads) < 2**21


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (STROKES, {}, "hold 0, 1, 2, which could be strokes or a mask"),
        (STROKES * 127, {}, "hold 0, 127, 254, which could be strokes or a mask"),
        (STROKES, {"background": 5}, "background is 5, but the marks .* hold only 0 .*, 1 .*, 2 "),
        (MASK, {"background": 1}, "mark no object"),
        (MASK | True, {}, "mark no background"),
        (MASK & False, {}, "are 0 in all of"),
        (MASK.T, {}, r"shape \(192, 96\), but must have the image's"),
        (MASK, {"levels": (6, 0)}, "no background is left to train on at level 6"),
        (MASK, {"levels": (40, 0)}, "level 40 does not exist"),
        (MASK, {"steps": 3}, "steps is not an option of the forest"),
        (MASK, {"scales": 500}, "scale is 500"),
        (MASK, {"diameter": 5}, "points only"),
        (POINTS, {}, "need the objects' diameter"),
        (POINTS, {"diameter": "9 um"}, "does not state its voxel size"),
        (POINTS[:0], {"diameter": 9}, "mark no object"),
    ],
)
def test_bad_input_leaves_nothing_behind(tmp_path, labels, options, message):
    with pytest.raises(InputError, match=message):
        cd.train("forest", IMAGE, labels, tmp_path / "model", **{**QUICK, **options})
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten_unasked(tmp_path):
    def train(labels=STROKES, **options):
        return cd.train("forest", IMAGE, labels, tmp_path, background=1, **{**QUICK, **options})

    (tmp_path / "recipe.toml").write_text("mine")
    with pytest.raises(InputError, match="no earlier training"):
        train(overwrite=True)
    (tmp_path / "recipe.toml").unlink()
    recipe = train().recipe.read_text()
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        train()
    with pytest.raises(InputError, match="mark no object"):
        train(MASK, overwrite=True)
    assert (tmp_path / "recipe.toml").read_text() == recipe
    train(overwrite=True, levels=0)
    assert {file.name for file in tmp_path.iterdir()} == {
        "level-0.safetensors",
        "notes.txt",
        "recipe.toml",
        "training.json",
    }


def test_the_command(tmp_path):
    tifffile.imwrite(tmp_path / "image.tif", IMAGE)
    POINTS.to_csv(tmp_path / "cells.csv", sep=";")
    flags = ["--levels", "1um,0", "--diameter", "4.5um", "--voxel-size", "0.5", "--trees", "5", "--scales", "1.6"]
    done = cli("train", "forest", "image.tif", "cells.csv", "-o", "model", *flags, cwd=tmp_path)
    assert "cascade-dask run model/recipe.toml image.tif --voxel-size 0.5" in done.stdout, done.stderr
    assert "21 points" in done.stderr
    assert [level["level"] for level in json.loads((tmp_path / "model/training.json").read_text())["levels"]] == [1, 0]


def test_a_model_is_not_shown_its_markers_in_another_order(run, tmp_path):
    first, second = blobs((64, 64), 0), blobs((64, 64), 1)

    def image(names, *planes):
        return dataclasses.replace(cd.open_image(np.stack(planes), axes="cyx"), channel_names=names)

    trained = cd.train(
        "forest", image(("CD3", "CD8"), first, second), second > 1000, tmp_path / "model", levels=0, trees=5
    )
    swapped, (stage,) = image(("CD8", "CD3"), second, first), trained.cascade.stages
    with pytest.raises(InputError, match=r'channel = \["CD3", "CD8"\]'):
        run([stage], swapped)
    found = run([dataclasses.replace(stage, channel=["CD3", "CD8"])], swapped).labels.compute() > 0
    assert (found == (second > 1000)).mean() > 0.97
    with pytest.raises(InputError, match="but is shown CD3, CD4"):
        run([stage], image(("CD3", "CD4"), first, second))


def test_with_a_recall_the_gate_is_learned_from_the_trained_model(run, tmp_path):
    mask = np.pad(MASK, [(0, 400), (0, 500)])
    image = np.random.default_rng(1).normal(60 + 70 * mask, 15).clip(0, 255).astype(np.uint8)
    trained = cd.train("forest", image, mask, tmp_path / "model", recall=0.99, holdout=0, **QUICK | {"levels": None})
    gate, last = trained.cascade.stages
    assert (gate.detector.is_learned_gate, last.detector.kind) == (True, "forest")
    assert trained.report["calibration"]["objects"] == run(trained.cascade, image).count == len(CENTRES)
