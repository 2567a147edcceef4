"""Writes `release-0.1.0.tar.xz`: made-up images, models, and what release 0.1.0 made of them.

With a checkout of commit 6c7dfa8 in OLD:

    PYTHONPATH=OLD:tests/support python tests/results/make_release_archive.py
"""

import contextlib
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import h5py
import numpy as np
import release_cases as cases
import tifffile
from distributed import Client
from helpers import pyramid, write_ome

import cascade_dask as cd
from cascade_dask.detectors import architectures
from cascade_dask.detectors.ssd.network import SsdNetwork

ARCHIVE = Path(__file__).resolve().with_name("release-0.1.0.tar.xz")
SHAPE = (64, 96)


def write_image(path, planes, seed):
    """Discs, some in touching pairs, each of its own brightness. Gives their label image."""
    random = np.random.default_rng(seed)
    cells = np.zeros((*planes, *SHAPE), np.uint8)
    y, x = np.indices(SHAPE)
    for centre in np.argwhere((y % 19 == 9) & (x % 23 == 7)):
        row, column = centre + random.integers([-2, -1], [3, 1])
        depth = [slice(random.integers(2), random.integers(2, n + 1)) for n in planes]
        for shift in [0, 8][: random.integers(1, 3)]:
            cells[*depth, np.hypot(y - row, x - column - shift) < 4.5] = cells.max() + 1
    gfp = np.where(cells, cases.CELL + 100 * (cells.astype(int) % 11), 0) + random.integers(0, 16, cells.shape)
    marker = np.where((cells > 0) & (x < 24), cases.CELL, 0)
    voxels = np.stack([np.full_like(gfp, 7), gfp, marker]).astype(np.uint16)
    lead = (1,) * (1 + len(planes))
    scales = [[1, *(2 for _ in planes), size, size] for size in (0.5, 1)]
    options = {"axes": "czyx" if planes else "cyx", "names": ("DAPI", "GFP", "marker")}
    write_ome(path, pyramid(voxels, [(*lead, 2, 2)]), (1, *planes, 32, 32), scales, **options)
    return cells


def write_ilastik_project():
    """One tree of one split, in vigra's layout."""
    leaf, forests = 0x40000000, "PixelClassification/ClassifierForests"
    content = {
        "workflowName": "Pixel Classification",
        "Input Data/infos/lane0000/Raw Data/axistags": json.dumps({"axes": [{"key": key} for key in "yx"]}),
        "Input Data/infos/lane0000/Raw Data/shape": SHAPE,
        "FeatureSelections/FeatureIds": [b"GaussianSmoothing"],
        "FeatureSelections/Scales": [0.7],
        "FeatureSelections/SelectionMatrix": [[True]],
        "PixelClassification/LabelNames": [b"background", b"cell"],
        f"{forests}/known_labels": [1, 2],
        f"{forests}/Forest0000/_ext_param/column_count_": [1.0],
        f"{forests}/Forest0000/_options/predict_weighted_": [0.0],
        f"{forests}/Forest0000/Tree_0/topology": [1, 2, 0, 0, 7, 9, 0, leaf, 2, leaf, 5],
        f"{forests}/Forest0000/Tree_0/parameters": [1, 600, 1, 1, 0, 1, 0, 1],
    }
    with h5py.File("project.ilp", "w") as file:
        file.update(content)


def write_layout(kind, module, halo, design):
    """What `release_cases.seeded_network` needs to make a model file of format 1."""
    card = {"format_version": 1, "kind": kind, "channels": 1, "dtype": "uint16", "factors": [1.0, 1.0]}
    card |= {"voxel_size": [0.5, 0.5], "halo": [halo, halo], "channel_names": ["GFP"]}
    card["design"] = {"normalize": {"mean": [300], "std": [500]}, **design}
    shapes = {name: list(tensor.shape) for name, tensor in module.state_dict().items()}
    Path(f"{kind}.json").write_text(json.dumps({"metadata": {"cascade-dask": json.dumps(card)}, "shapes": shapes}))


def write_inputs():
    cells = write_image(cases.PLANE, (), 0)
    write_image(cases.COHORT_IMAGES["second"], (), 1)
    write_image(cases.VOLUME, (3,), 2)
    tifffile.imwrite("cells.tif", (cells > 0).astype(np.uint8), compression="zlib")
    write_ilastik_project()
    options = {"levels": 0, "channel": "GFP", "background": 0, "trees": 3, "scales": [0.7], "progress": False}
    cd.train("forest", cases.PLANE, "cells.tif", "trained", **options)
    next(Path("trained").glob("*.safetensors")).rename("forest.safetensors")
    shutil.rmtree("trained")
    write_layout("unet", architectures.unet("resnet18", 2, 1, False), 28, {"encoder": "resnet18", "depth": 2})
    design = {"backbone": "resnet18", "shrink": 2, "scales": [0.015, 0.02, 0.03]}
    write_layout("ssd", SsdNetwork("resnet18", 1), max(SHAPE), design)


def write_outputs(client):
    for name in cases.CASCADES:
        cases.export_all(cases.run_case(name, f"runs/{name}", client), Path("exports", name))
    cd.export_objects(cases.run_cohort("cohort", client), "csv", "exports/cohort.csv")


def pack(folder):
    """Without the large models, all reports but one, and anything that names this machine."""
    left_out = {folder / f"{kind}.safetensors" for kind in cases.NETWORKS}
    left_out |= set(folder.rglob("report.html")) - {folder / "runs/intensity/report.html"}
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for path in sorted(folder.rglob("*"), key=lambda path: (path.name, path)):
            if path.is_file() and path not in left_out:
                if path.suffix in (".json", ".csv", ".html"):
                    path.write_bytes(path.read_bytes().replace(bytes(folder), cases.PLACEHOLDER))
                entry = tarfile.TarInfo(str(path.relative_to(folder)))
                entry.size = path.stat().st_size
                with path.open("rb") as file:
                    archive.addfile(entry, file)


if __name__ == "__main__":
    assert Path(cd.__file__).with_name("jobs").is_dir(), f"{cd.__file__} is not release 0.1.0"
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(temporary):
        write_inputs()
        with Client(n_workers=2, threads_per_worker=1, processes=False, dashboard_address=None) as client:
            write_outputs(client)
        pack(Path.cwd())
