"""The manual's code runs, its flags exist, and its links lead somewhere."""

import functools
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from cells import ellipses, write_frames
from helpers import cli

import cascade_dask as cd
from cascade_dask.cli import COMMANDS
from cascade_dask.demo.volume import write_volume

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXTENDING = sorted(ROOT.glob("docs/extending/*.md"))
"""Their code runs in the tests of detectors, formats and objects."""
SOMAS = 8
RECIPE = '[[stage]]\nlevel = 2\nthreshold = 330\ndetector = "intensity"\n'
RECIPE += '[[stage]]\nthreshold = 400\nmin_size = 100\ndetector = "intensity"\n'
WRITTEN_BY_PAGE = {"tutorial.md": ("brain.ome.zarr", "found"), "README.md": ("found",)}
# These options keep a training short and off the network.
SHORT_TRAINING = {"ssd": ["--steps", "2", "--no-pretrained"], "forest": ["--trees", "10", "--scales", "1.6"]}


def code_of(page):
    """The language and text of each code block that a test can run.

    A block with no language is left out: it holds a file's content, names a live archive or a site's cluster, or runs
    the project's own tools.
    """
    return re.findall(r"^```(sh|toml|python)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def files(tmp_path_factory, client):
    """A folder with the images, labels and results that the examples name."""
    folder = tmp_path_factory.mktemp("manual")
    centres = write_volume(folder / "brain.ome.zarr", (64, 384, 384), SOMAS, specks=False)
    brain = cd.open_image(folder / "brain.ome.zarr")[0].compute()
    masks = [ellipses((64, 64), 5, seed) for seed in range(3)]
    images = {"brain": brain, "mask": brain > 400, "atlas": np.full((2, 2), 7, np.uint8), "plate": masks[0] * 200}
    images |= {f"planes/{z}": brain[z] for z in range(3)} | {"slides/a": brain[:32], "slides/b": brain[32:]}
    for name, voxels in images.items():
        (folder / name).parent.mkdir(exist_ok=True)
        tifffile.imwrite(folder / f"{name}.tif", voxels)
    stained = {"axes": "CZYX", "Channel": {"Name": ["DAPI", "GFP"]}}
    tifffile.imwrite(folder / "stained.ome.tif", np.stack([brain[:5]] * 2), metadata=stained)
    pd.DataFrame(centres, columns=list("zyx")).to_csv(folder / "cells.csv")
    write_frames(folder, masks)
    shutil.copytree(folder / "frames", folder / "movie")
    shutil.copy(folder / "boxes.csv", folder / "movie-boxes.csv")
    (folder / "slides.csv").write_text("image\nslides/a.tif\nslides/b.tif\n")
    (folder / "recipe.toml").write_text(RECIPE)
    for name in ("somas.ilp", "level-0.safetensors"):
        (folder / name).touch()
    cascade = cd.load_cascade(folder / "recipe.toml")
    for name, chosen in (("found", cascade), ("dense", cascade.dense())):
        cd.run(chosen, folder / "brain.ome.zarr", folder / name, client=client, progress=False)
    return folder


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ignore = shutil.ignore_patterns(*WRITTEN_BY_PAGE.get(page.name, ()))
    shutil.copytree(files, tmp_path, ignore=ignore, dirs_exist_ok=True)
    for language, code in code_of(page):
        if language == "toml":
            name = code.split("\n")[0].removeprefix("# ") if code.startswith("# ") else "part.toml"
            Path(name).write_text(code if "[[stage]]" in code else f"[[stage]]\n{code}")
            assert cd.load_cascade(name).stages
        elif language == "python":
            names = {"__name__": "__main__"}
            exec(code, names)
            assert "result" not in names or len(names["result"].objects) == SOMAS
        else:
            for program, *args in map(shlex.split, code.splitlines()):
                if program == "cascade-dask":
                    done = cli(*args, *SHORT_TRAINING.get(args[1], ()))
                    assert done.returncode == 0, done.stderr


@functools.cache
def flags():
    return set(re.findall(r"--[a-z-]+", "".join(cli(command.__name__, "--help").stdout for command in COMMANDS)))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_flags(page):
    text = re.sub(r"^npx .*", "", page.read_text(), flags=re.MULTILINE)
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", text)) <= flags()


@pytest.mark.parametrize("page", [*PAGES, *EXTENDING], ids=lambda page: page.name)
def test_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], link


def test_the_readme_lists_every_page():
    assert all(f"({page.relative_to(ROOT)})" in PAGES[0].read_text() for page in [*PAGES[1:], *EXTENDING])
