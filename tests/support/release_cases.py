"""The runs whose outputs from release 0.1.0 are kept in `tests/results/release-0.1.0.tar.xz`.

This file runs under that release too, so it uses public names only. Paths are relative to the unpacked archive.
"""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from scipy import ndimage

import cascade_dask as cd
from cascade_dask import detectors as D

PLANE, VOLUME = "plane.zarr", "volume.zarr"
COHORT_IMAGES = {"first": PLANE, "second": "other.zarr"}
EXPORTS = {"csv": "table.csv", "napari": "points.csv", "qupath": "outlines.geojson", "coco": "boxes.json"}
NETWORKS = ("unet", "ssd")
PLACEHOLDER = b"@ARCHIVE@"
"""Stands for the archive's own folder in the files that name their inputs."""
CELL = 1000
"""No cell is dimmer than this."""


def box_mean(block):
    return ndimage.correlate(block.astype(np.int64), np.ones((3, 3), np.int64)) // 9


def cell_numbers(block):
    return np.where(block >= CELL, block // 100, 0)


def cell_boxes(block):
    """A box for each bright component, scored by its brightest pixel."""
    labels, _ = ndimage.label(block >= CELL)
    rows = [[y.start, x.start, y.stop, x.stop, block[y, x].max()] for y, x in ndimage.find_objects(labels)]
    return np.reshape(rows, (-1, 5))


def blurring_network():
    import torch

    network = torch.nn.Conv2d(1, 1, 3, padding=1, bias=False)
    network.weight.data = torch.arange(9.0).reshape(1, 1, 3, 3) / 36
    return network


def seeded_network(kind):
    """The path of a model that is too large to keep. The archive has its card and the shapes of its tensors."""
    layout = json.loads(Path(f"{kind}.json").read_text())
    random = np.random.RandomState(0)  # NumPy promises that this generator's stream never changes.
    tensors = {}
    for name, shape in layout["shapes"].items():
        if len(shape) == 4:
            tensors[name] = (random.uniform(-1, 1, shape) * np.sqrt(3 / np.prod(shape[1:]))).astype(np.float32)
        else:
            tensors[name] = np.full(shape, name.endswith(("weight", "running_var")), np.float32)
    save_file(tensors, f"{kind}.safetensors", layout["metadata"])
    return f"{kind}.safetensors"


def gated(detector, threshold, *, gate=None, cascade=None, **stage):
    """`detector` behind a gate on the marker, which only the cells on the left have, so that the audit finds some."""
    first = cd.Stage(D.Intensity(), 1, CELL / 2, **{"channel": "marker", **(gate or {})})
    last = cd.Stage(detector, 0, threshold, **{"channel": "GFP", "block": 16, "min_size": 4, **stage})
    return cd.Cascade([first, last], **{"audit": 100, **(cascade or {})})


def plain(**options):
    return gated(D.Intensity(), CELL / 2, **options)


CASCADES = {
    "intensity": plain,
    "blob": lambda: gated(D.Blob("3 um"), 100),
    "mask": lambda: gated(D.Mask("cells.tif"), 0.5),
    "function": lambda: gated(D.Function(box_mean), CELL / 2),
    "torch": lambda: gated(D.Torch(blurring_network(), normalize={"min": 0, "max": 2048}), 0.3),
    "forest": lambda: gated(D.Forest("forest.safetensors"), 0.5),
    "ilastik": lambda: gated(D.Ilastik("project.ilp", "cell"), 0.5),
    # The thresholds of the two seeded networks lie in gaps between their scores, so that rounding flips nothing.
    "unet": lambda: gated(D.UNet(seeded_network("unet")), 0.5554, block=32),
    "tissue": lambda: gated(D.Tissue(chroma=0.0185, smooth=1), 0.5, channel=None),
    "screen": lambda: gated(D.Screen([{"filter": "value1", "channel": 0, "base": 50, "spread": 200}]), 2.001),
    "boxes": lambda: gated(D.Boxes(cell_boxes), CELL, halo=20),
    "ssd": lambda: gated(D.SSD(seeded_network("ssd")), 0.817, block=32),
    "split": lambda: plain(split=9),
    "instances": lambda: gated(D.Function(cell_numbers, instances=True), 0.5, halo=9),
    "region": plain,
    "accept": lambda: plain(gate={"channel": "GFP", "accept": CELL, "margin": 0}, block=4),
    "sampled-audit": lambda: plain(block=8, cascade={"audit": 0.5, "seed": 3}),
    "calibrated": lambda: plain(gate={"channel": "GFP"}, block=8),
    "volume": lambda: plain(block=(2, 16, 16), cascade={"connectivity": 1}),
    "per-plane": lambda: plain(block=(2, 16, 16), cascade={"per_plane": True}),
}
"""A cascade for each kind of detector, under the kind's name, and for each way of making or choosing objects."""

_OPTIONS = {"region": {"region": "y=11:50,x=10:70"}, "calibrated": {"recall": 0.9}}


def image_of(name):
    return VOLUME if name in ("volume", "per-plane") else PLANE


def run_case(name, out, client):
    return cd.run(CASCADES[name](), image_of(name), out, client=client, progress=False, **_OPTIONS.get(name, {}))


def run_cohort(out, client):
    return cd.run_cohort(plain(), COHORT_IMAGES, out, client=client, progress=False)


def export_all(result, folder):
    """Write each export into `folder`. Neuroglancer's loses its links, which an archive cannot hold."""
    folder.mkdir(parents=True)
    for to, name in EXPORTS.items():
        cd.export_objects(result, to, folder / name)
    viewer = cd.export_objects(result, "neuroglancer", folder / "viewer")
    for link in ("image", "labels"):
        (viewer / link).unlink()
