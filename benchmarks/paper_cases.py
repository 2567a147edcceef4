"""The paper's five experiments, each on a real stand-in and on a larger image of the paper's shape."""

import dataclasses
import math
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tifffile

import cascade_dask as cd
from benchmarks import paper_volumes as volumes
from benchmarks.trained import EM_VOXEL_UM, SOMA_VOXEL_UM, blocked, em_models, soma_models, trained
from cascade_dask.demo.volume import write_volume
from cascade_dask.detectors import Blob, Tissue

# The first two fit the paper's counts of calls, and the last is HEST's tile. The real somas are 30 planes thick.
SOMA_BLOCK, EM_BLOCK, SLIDE_BLOCK, THIN_BLOCK = 128, (1, 256, 256), 512, 64
SLIDE = "slide-tcga/tcga-cr-7395-01a-01-ts1.svs"


@dataclass(frozen=True)
class Bench:
    client: Any
    data: Path | None
    models: Path
    folder: Path

    def stored(self, voxels, **options):
        return volumes.stored(voxels, self.folder / "image.zarr", self.client, **options)


@dataclass(frozen=True)
class Case:
    """`coarse` is the detector for level 1. With no `truth`, the single-level run is the truth."""

    image: cd.Image
    ours: cd.Cascade
    coarse: Any
    unit: str
    truth: Any = None
    scoring: dict = field(default_factory=dict)

    def ways(self):
        """The three cascades, which share their last stage but for the size of its blocks."""
        fine, joined = self.ours.stages[-1], slice(-2 if self.ours.per_plane else 0, None)
        least = fine.min_size // round(math.prod(self.image.levels[1].factors[joined]))
        gate = cd.Stage(self.coarse, 1, fine.threshold, min_size=least)
        paper = dataclasses.replace(self.ours, stages=[gate, fine], rule="chunk")
        # With no block stated, a model gets small ones. A cheap detector, or one behind `accept`, would not.
        keeps_block = fine.detector.is_cheap or self.ours.stages[-2].accept is not None
        gates = [
            dataclasses.replace(gate, margin=1 if gate.margin is None else gate.margin)
            for gate in self.ours.stages[:-1]
        ]
        last = fine if keeps_block else dataclasses.replace(fine, block=None)
        ours = dataclasses.replace(self.ours, stages=[*gates, last])
        return {"single level": self.ours.dense(), "paper's cascade": paper, "ours": ours}


def real_somas(bench, file, labelled):
    _, points, cascade = soma_models(bench.data, bench.models)
    image = bench.stored(tifffile.imread(bench.data / "somas" / file), axes="zyx", voxel_size=SOMA_VOXEL_UM)
    truth = (points, {"region": "y=320:", "partial": True, "tolerance": "4 um"}) if labelled else ()
    gate, fine = blocked(cascade, THIN_BLOCK).stages
    return Case(image, cd.Cascade([dataclasses.replace(gate, threshold=0.4), fine]), gate.detector, "objects", *truth)


def synthetic_somas(bench, shape, count):
    def volume(name, *args):
        centres = write_volume(bench.folder / name, *args)
        return cd.open_image(bench.folder / name), pd.DataFrame(centres, columns=list("zyx"))

    examples = volume("examples.zarr", (64, 256, 256), 40, 0)
    options = {"levels": (2, 1, 0), "diameter": 13, "background": 0}
    gate, coarse, fine = trained(bench.models / "synthetic-somas", "forest", *examples, **options)[0].stages
    # Specks pass a gate with no least size. This one gets the last stage's, as the paper's gate does.
    gate = dataclasses.replace(gate, threshold=fine.threshold, min_size=fine.min_size // 4**3)
    image, centres = volume("image.zarr", shape, count, 1)
    return Case(image, blocked(cd.Cascade([gate, fine]), SOMA_BLOCK), coarse.detector, "objects", centres)


def by_plane(stages):
    return dataclasses.replace(blocked(cd.Cascade(stages), EM_BLOCK), per_plane=True)


def organelles(bench, name, threshold=None, compose=None):
    """On the columns that the networks were not trained on."""
    image, truth, cascade, training = em_models(bench.data, bench.models, name)
    options = {"levels": 1, "holdout": 1 / 3, "background": 0, "depth": 3, "steps": 200}
    coarse, _ = trained(bench.models / f"{name}-level-1", "unet", image, truth, **options)
    unseen = np.s_[..., int(training["held_out"].strip("x=:")) :]
    raw, mask = image[0][unseen].compute(), cd.open_image(truth)[0][unseen].compute() > 0
    gate, fine = cascade.stages
    gates = [dataclasses.replace(gate, threshold=threshold or gate.threshold)]
    if compose:
        raw, mask = volumes.worm(raw, mask, compose)
        # The level-2 network never saw blank resin, and fires all over it. A filter rules that out for the next one.
        dark = cd.Stage(Blob(4, dark=True, ndim=2), 3, 3, margin=0)
        gates = [dark, dataclasses.replace(coarse.stages[0], min_size=fine.min_size // 4, block=EM_BLOCK)]
    image = bench.stored(raw, axes="zyx", voxel_size=EM_VOXEL_UM)
    return Case(image, by_plane([*gates, fine]), coarse.stages[0].detector, "voxels", mask)


def synthetic_nucleus(bench, shape):
    layout = {"axes": "zyx", "voxel_size": volumes.NUCLEUS_VOXEL_UM}
    voxels, mask = volumes.nucleus((8, 768, 768), seed=0)
    options = {"levels": (2, 1, 0), "background": 0, "depth": 3, "steps": 100, "pretrained": False}
    cascade, _ = trained(bench.models / "synthetic-nucleus", "unet", cd.open_image(voxels, **layout), mask, **options)
    gate, coarse, fine = cascade.stages
    stages = [dataclasses.replace(gate, accept=0.5), dataclasses.replace(fine, min_size=250)]
    # At this size the paper's rule runs 40% of the blocks, on average over positions, as it did on the real nucleus.
    voxels, mask = volumes.nucleus(shape, seed=1, size=0.8)
    return Case(bench.stored(voxels, **layout), by_plane(stages), coarse.detector, "voxels", mask)


def tissue(bench, side=None):
    voxels = volumes.slide(bench.data / SLIDE, side) if side else tifffile.imread(bench.data / SLIDE)
    stages = [cd.Stage(Tissue(smooth=1), 4, 0.45), cd.Stage(Tissue(), block=SLIDE_BLOCK)]
    return Case(bench.stored(voxels, axes="yxc"), cd.Cascade(stages), Tissue(smooth=2), "voxels")


# By the paper's experiment and the kind of image. Only synthetic images need no data.
CASES = {
    ("CA1 somas", "real"): partial(real_somas, file="crop_planes_ch0.tif", labelled=True),
    ("fMOST somas", "real"): partial(real_somas, file="signal_unlabelled.tif", labelled=False),
    ("C. elegans mitochondria", "real"): partial(organelles, name="mitochondria", threshold=0.5),
    ("HeLa nucleus", "real"): partial(organelles, name="synapses"),
    ("H&E tissue", "real"): tissue,
    ("CA1 somas", "synthetic"): partial(synthetic_somas, shape=(179, 938, 718), count=7),
    ("fMOST somas", "synthetic"): partial(synthetic_somas, shape=(333, 1900, 1410), count=6),
    ("C. elegans mitochondria", "composed"): partial(organelles, name="mitochondria", compose=(2, 2752, 4992)),
    ("HeLa nucleus", "synthetic"): partial(synthetic_nucleus, shape=(8, 1550, 1500)),
    ("H&E tissue", "composed"): partial(tissue, side=14336),
}
