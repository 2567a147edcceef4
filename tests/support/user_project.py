"""A user's folder of inputs and results, and the commands that must not harm it."""

import os
from pathlib import Path

import typer
from helpers import blobs, reference

import cascade_dask as cd
from cascade_dask.cli import app
from cascade_dask.detectors import Intensity

CLI = typer.main.get_command(app)
VOXELS = blobs((64, 64), share=0.05)
LABELS = reference(VOXELS, 1000)
STAGES = [cd.Stage(Intensity(), 1, 1000), cd.Stage(Intensity(), 0, 1000, block=8)]
IMAGE = "GFP + DAPI/a.zarr"
RECIPE = """# Mine.
[[stage]]
detector = { kind = "mask", path = "mask.tif" }

[[stage]]
detector = { kind = "function", target = "models:score", args = { over = 1000 } }
"""

# Each command with all that it would replace, up to the path of its output.
COMMANDS = {
    "run": ["run", "recipe.toml", IMAGE, "--overwrite", "-o"],
    "cohort": ["run", "recipe.toml", "list.csv", "--overwrite", "-o"],
    "calibrate": ["calibrate", "recipe.toml", IMAGE, "--cluster", "cluster.toml", "--overwrite", "-o"],
    "scratch": ["calibrate", "recipe.toml", IMAGE, "-o", "tuned.toml", "--scratch"],
    "pyramid": ["pyramid", IMAGE, "--overwrite", "-o"],
    "train": ["train", "forest", IMAGE, "mask.tif", "--overwrite", "-o"],
    "ssd": ["train", "ssd", IMAGE, "mask.tif", "--overwrite", "-o"],
    "report": ["report", "result", "--overwrite", "-o"],
    "cohort csv": ["export", "cohort", "--to", "csv", "--overwrite", "-o"],
    "cohort coco": ["export", "cohort", "--to", "coco", "--overwrite", "-o"],
    **{
        to: ["export", "result", "--to", to, "--overwrite", "-o"]
        for to in ("csv", "napari", "qupath", "neuroglancer", "coco")
    },
    "theory": ["theory", "--plot"],
    "demo": ["demo"],
    "save_cascade": [],
}
REFUSAL = r"Give (another|a path outside|a new|a shorter)|Choose a new|no usable path|no user|End its name"
READ_NO_IMAGE = ("theory", "demo", "save_cascade")
KEPT = [
    *("recipe.toml", "models.py", "mask.tif", "list.csv", "cluster.toml", IMAGE, f"{IMAGE}/0/c/0/0"),
    *("mine/a.csv", "mine/a.json", "mine/a.html", "mine/a.png", "mine/a.toml"),
    *("other/report.html", "other/labels.ome.zarr", "other/masks/new.csv", "cohort/images.csv"),
    "cohort/images/a/report.html",
]


def call(command, out):
    if command == "save_cascade":
        cd.save_cascade(cd.load_cascade("recipe.toml"), out)
    else:
        CLI([*COMMANDS[command], str(out)], standalone_mode=False)


def contents(folder):
    """The bytes of every file, the target of every link, and None for every folder."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            found[path] = os.readlink(path) if path.is_symlink() else None if path.is_dir() else path.read_bytes()
    return found
