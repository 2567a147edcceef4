"""Trains on real data, then runs each cascade beside its dense run and scores both.

Training takes about 12 minutes on one core. CASCADE_DASK_MODELS names a folder that keeps the models for next time.
"""

import dataclasses
import json
import os
from pathlib import Path

import numpy as np

import cascade_dask as cd
from benchmarks.common import real_data, report, scratch, share_allocator, timed, warm_client
from cascade_dask.detectors import Tissue

EM_VOXEL_UM = (0.05, 0.0046, 0.0046)
SOMA_VOXEL_UM = (5, 2, 2)


def main():
    share_allocator()
    if not (data := real_data()):
        return
    with scratch() as folder:
        models = Path(os.environ.get("CASCADE_DASK_MODELS", folder))
        for name in ("synapses", "mitochondria"):
            em_models(data, models, name)
        with warm_client() as client:
            somas(client, data, folder, models)
            tissue(client, data, folder)
            for name in ("synapses", "mitochondria"):
                em(client, data, folder, models, name)


def trained(out, *args, **options):
    if not out.exists():
        cd.train(*args, out, progress=False, **options)
    return cd.load_cascade(out / "recipe.toml"), json.loads((out / "training.json").read_text())


def em_models(data, models, name):
    image, truth = cd.open_image(data / "em/raw", voxel_size=EM_VOXEL_UM), data / "em" / name
    # Synapses are small, and a shallower network halves the halo.
    options = {"holdout": 1 / 3, "background": 0, "depth": 3 if name == "synapses" else None}
    return image, truth, *trained(models / name, "unet", image, truth, **options)


def soma_models(data, models):
    image = cd.open_image(data / "somas/crop_planes_ch0.tif", voxel_size=SOMA_VOXEL_UM)
    points, options = data / "somas/cell_classification.xml", {"diameter": "16 um", "region": "y=0:320"}
    return image, points, trained(models / "somas", "forest", image, points, levels=(1, 0), **options)[0]


def blocked(cascade, block):
    return cd.Cascade([*cascade.stages[:-1], dataclasses.replace(cascade.stages[-1], block=block)])


def beside(client, name, cascade, image, folder, block=None):
    """The dense run and the cascade, with the same blocks; and the dense run with its default blocks."""
    plans = {"dense": blocked(cascade, block).dense(), "cascade": blocked(cascade, block)}
    plans |= {"dense, default blocks": cascade.dense()} if block else {}
    # Every worker imports its libraries first, so that the first run does not pay for the others.
    client.run(exec, "import segmentation_models_pytorch", {})
    corner = dict.fromkeys(image.axes, (0, 1)) if block else None
    cd.run(plans["cascade"], image, folder / f"{name}-warm", client=client, region=corner, progress=False)
    results = {}
    for index, (way, plan) in enumerate(plans.items()):
        out = folder / f"{name}-{index}"
        seconds, results[way] = timed(lambda p=plan, o=out: cd.run(p, image, o, client=client, progress=False))
        calls = " + ".join(f"{stage['blocks_run']:,}" for stage in results[way].summary["stages"])
        report(f"{name}, {way}", f"{seconds:.1f} s, {calls} calls, {len(results[way].objects):,} objects")
    kept = cd.evaluate(results["cascade"], results["dense"], iou=0.99)
    report(
        "  of the dense run, the cascade keeps",
        f"{kept.objects.recall:.3f} of objects, {kept.voxels.recall:.4f} of voxels",
    )
    return results["dense"], results["cascade"]


def recalls(unit, results, truth, **options):
    scores = [cd.evaluate(result, truth, **options) for result in results]
    dense, cascade = (getattr(score, unit) for score in scores)
    text = f"dense {dense.recall:.3f}, cascade {cascade.recall:.3f}, of {dense.true:,}"
    report(f"  recall of {unit}", text, "within 0.01", dense.recall - cascade.recall <= 0.01)
    if dense.precision is not None:
        report(f"  precision of {unit}", f"dense {dense.precision:.3f}, cascade {cascade.precision:.3f}")
    return dense


def somas(client, data, folder, models):
    image, points, cascade = soma_models(data, models)
    recalls(
        "objects",
        beside(client, "somas", cascade, image, folder),
        points,
        region="y=320:",
        partial=True,
        tolerance="4 um",
    )
    other = cd.open_image(data / "somas/signal_unlabelled.tif", voxel_size=SOMA_VOXEL_UM)
    beside(client, "somas in the unlabelled volume", cascade, other, folder)


def tissue(client, data, folder):
    image = cd.open_image(data / "slide-tcga/tcga-cr-7395-01a-01-ts1.svs")
    cascade = cd.Cascade([cd.Stage(Tissue(smooth=1), 3, 0.3), cd.Stage(Tissue(), 0, 0.5, min_size=1000)])
    mask = np.load(data / "slide-tcga/tissue-mask-tcga-cr-7395.npy")
    spread = np.ix_(*(np.arange(n) * m // n for n, m in zip(image.levels[0].shape, mask.shape, strict=True)))
    recalls("voxels", beside(client, "tissue", cascade, image, folder), mask[spread])


def em(client, data, folder, models, name):
    image, truth, cascade, training = em_models(data, models, name)
    seconds = " + ".join(f"{level['seconds']:.0f}" for level in training["levels"])
    report(f"{name}, training", f"{seconds} s; held out: {training['held_out']}")
    results = beside(client, name, cascade, image, folder, block=(1, 256, 256))
    recalls("objects", results, truth, region=training["held_out"])
    dense = recalls("voxels", results, truth, region=training["held_out"])
    if name == "mitochondria":
        text = f"recall {dense.recall:.3f}, precision {dense.precision:.3f}"
        report(
            "U-Net on held-out mitochondria, by voxel", text, "0.85 each", min(dense.recall, dense.precision) >= 0.85
        )
