"""The SSD on real phase-contrast cells, beside HOG with a linear SVM. Every fifth frame is kept for the test.

Training takes about 20 minutes of one core. CASCADE_DASK_SSD names a folder in which the model is kept between runs.
"""

import dataclasses
import json
import os
from pathlib import Path

import imagecodecs
import numpy as np
import pandas as pd

import cascade_dask as cd
from benchmarks.common import real_data, report, scratch, timed, warm_client
from benchmarks.hog import Hog, suppressed
from cascade_dask.analysis.evaluation.boxes import rank
from cascade_dask.geometry.overlap import overlapping

LEAST_PIXELS = 20
"""The data's two specks under this size are not cells."""


def load(data):
    """The folder, pixels and boxes of each frame, in the order of their numbers."""
    table = pd.read_csv(data / "boxes.csv").query(f"area_px >= {LEAST_PIXELS}")
    names = sorted(set(table["frame"]), key=lambda name: int(name.rpartition("set")[2]))
    boxes = [table.loc[table["frame"] == name, ["y0", "x0", "y1", "x1"]].to_numpy(float) for name in names]
    return [data / name for name in names], [imagecodecs.imread(data / name / "raw.png") for name in names], boxes


def trained(folders, out, backbone):
    if not (out / "training.json").exists():
        files = ([folder / name for folder in folders] for name in ("raw.png", "instances_ids.png"))
        cd.train("ssd", *files, out, backbone=backbone, holdout=0.15)
    return cd.load_cascade(out / "recipe.toml").stages[0], json.loads((out / "training.json").read_text())


def stacked(frames):
    """Rows of t, y0, x0, t + 1, y1, x1, and any more columns, from each frame's rows."""
    return np.concatenate([np.insert(rows, [0, 2], [t, t + 1], axis=1) for t, rows in enumerate(frames)])


def ranking(found, true):
    found, true = stacked(found), stacked(true)
    return rank(found[:, :6], found[:, 6], true, np.zeros(len(true), bool))


def rates(score):
    return f"precision {score.precision:.3f}, recall {score.recall:.3f}, F1 {score.f1:.3f}"


def ssd(stage, frames, boxes, folder):
    truth = pd.DataFrame(stacked(boxes)[:, [0, 1, 2, 4, 5]], columns=["t", "y0", "x0", "y1", "x1"])
    series = cd.open_image(np.stack(frames), axes="tyx")
    with warm_client() as client:

        def scored(**options):
            cascade = cd.Cascade([dataclasses.replace(stage, **options)])
            result = cd.run(cascade, series, folder / "out", client=client, overwrite=True, progress=False)
            return result, cd.evaluate(result, truth)

        whole = scored()[1].objects
        met = min(whole.precision, whole.recall) >= 0.85
        report(f"SSD on {len(frames)} test frames with {whole.true} cells", rates(whole), "0.85 and 0.85", met)
        papers = scored(threshold=0.4, detector=dataclasses.replace(stage.detector, suppress=0.5))[1].objects
        report("  with the paper's threshold and suppression", rates(papers))
        report("  average precision, at a threshold of 0.01", f"{scored(threshold=0.01)[1].average_precision:.3f}")
        for block, halo in ((256, None), (300, 96), (128, 64)):
            result, tiled = scored(block=block, halo=halo)
            found = result.objects[["t_min", "y_min", "x_min", "t_max", "y_max", "x_max"]].to_numpy(float)
            twins = (len(overlapping(found, found, 0.5)[0]) - len(found)) // 2
            change = tiled.objects.f1 - whole.f1
            report(
                f"  in blocks of {block} with a halo of {result.summary['stages'][0]['halo'][-1]}",
                f"F1 {change:+.4f}, {len(found)} boxes for {whole.found}, {twins} duplicates",
                "F1 within 0.01, no duplicates",
                abs(change) <= 0.01 and not twins,
            )


def seconds_a_frame(stage, frames):
    """On one thread, as HOG runs."""
    import torch

    from benchmarks.boxes import frames_a_second

    torch.set_num_threads(1)
    return 1 / frames_a_second(stage.detector, np.pad(frames, ((0, 0), (0, 2), (0, 0)), "edge")[:, None], 0.4)


def hog(train, validation, test):
    """Its threshold and suppression are chosen on the frames that chose the SSD's."""
    model = Hog(*train)
    candidates = list(map(model.candidates, validation[0]))
    rankings = {
        most: ranking([suppressed(rows, most) for rows in candidates], validation[1]) for most in (0.1, 0.3, 0.5)
    }
    choices = [(most, threshold) for most in rankings for threshold in np.arange(-1, 1.5, 0.05)]
    most, threshold = max(choices, key=lambda choice: rankings[choice[0]].score(choice[1]).f1)
    seconds, found = timed(lambda: [suppressed(model.candidates(frame), most) for frame in test[0]])
    ranked = ranking(found, test[1])
    figure = f"{rates(ranked.score(threshold))}, average precision {ranked.average_precision:.3f}"
    report("HOG with a linear SVM", f"{figure}; {seconds / len(found):.2f} s a frame on one thread")


def main(backbone="resnet18"):
    if not (data := real_data()):
        return
    folders, frames, boxes = load(data / "cells")
    test = [index for index in range(len(frames)) if index % 5 == 4]
    rest = [index for index in range(len(frames)) if index not in test]

    def part(indices):
        return [frames[index] for index in indices], [boxes[index] for index in indices]

    with scratch() as folder:
        out = Path(os.environ.get("CASCADE_DASK_SSD", folder), backbone)
        stage, training = trained([folders[index] for index in rest], out, backbone)
        last = training["history"][-1]
        report(f"training of the {backbone}", f"{last['step']:,} steps in {last['seconds']:.0f} s")
        ssd(stage, *part(test), folder)
        report("  time on one thread of the CPU", f"{seconds_a_frame(stage, part(test)[0]):.3f} s a frame")
    validation = [index for index in rest if str(folders[index] / "raw.png") in training["held_out"]]
    hog(part([index for index in rest if index not in validation]), part(validation), part(test))
