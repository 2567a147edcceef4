"""No command writes over an input, or over a file that it did not write. The reference is the files' own bytes."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import typer
from helpers import blobs, pyramid, reference, write_ome

import cascade_dask as cd
from cascade_dask.cli import app
from cascade_dask.detectors import Intensity, Mask
from cascade_dask.errors import InputError
from cascade_dask.storage.atomic import atomic_output
from cascade_dask.storage.folder import Folder
from cascade_dask.storage.guard import keep_apart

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


@pytest.fixture(scope="module")
def stored(tmp_path_factory, client):
    folder = tmp_path_factory.mktemp("project")
    write_ome(folder / IMAGE, pyramid(VOXELS, [2]))
    tifffile.imwrite(folder / "mask.tif", np.ones((64, 64), np.uint8))
    (folder / "mine").mkdir()
    texts = {"recipe.toml": RECIPE, "models.py": "def score(block, over):\n    return block > over\n"}
    texts |= {"list.csv": f"image\n{IMAGE}\n", "cluster.toml": "kind = 'slurm'\n"}
    texts |= {"mine/a.csv": "index,axis-0,axis-1\n0,1,2\n", "mine/a.html": "<!doctype html>", "mine/a.toml": "a = 1"}
    texts |= {"mine/a.json": '{"type":"FeatureCollection","features":[]}', "mine/a.png": "\x89PNG"}
    for name, text in texts.items():
        (folder / name).write_text(text)
    options = {"client": client, "progress": False}
    cd.run(folder / "recipe.toml", folder / IMAGE, folder / "result", **options)
    cd.run(cd.Cascade(STAGES, audit=1), folder / IMAGE, folder / "other", **options)
    cd.run_cohort(cd.Cascade(STAGES), folder / "list.csv", folder / "cohort", **options)
    (folder / "loop").symlink_to("loop")
    (folder / "links").mkdir()
    for number, name in enumerate(KEPT):
        (folder / f"links/soft-{number}{Path(name).suffix}").symlink_to(folder / name)
        if (folder / name).is_file() and not name.endswith("report.html"):
            (folder / f"links/hard-{number}{Path(name).suffix}").hardlink_to(folder / name)
    (folder / "image-link").symlink_to(IMAGE)
    return folder


@pytest.fixture
def project(stored, monkeypatch):
    """The stored project as the current folder. A test must leave it as it was."""
    monkeypatch.chdir(stored)
    before = contents(stored)
    yield stored
    assert contents(stored) == before


@pytest.fixture
def copied(stored, tmp_path):
    """Gives a copy of one of the project's output folders."""
    return lambda name: Path(shutil.copytree(stored / name, tmp_path / name))


@pytest.mark.parametrize("command", COMMANDS)
def test_no_command_loses_a_file(project, monkeypatch, command):
    import matplotlib.figure  # noqa: F401  (or it would keep its fonts in the new home)

    monkeypatch.setenv("HOME", str(project))
    outputs = [*KEPT, *(f"~/{name}" for name in KEPT), *(f"mine/../{name}" for name in KEPT), *Path("links").iterdir()]
    if command not in READ_NO_IMAGE:
        outputs += [f"{folder}/new{suffix}" for folder in (IMAGE, "image-link") for suffix in ("", ".csv", ".json")]
    outputs += ["~typo/x", "x" * 300, f"new/{'x' * 300}", "loop", "loop/x", "mask.tif/x"]
    for out in outputs:
        with pytest.raises(InputError, match=REFUSAL):
            call(command, out)
            pytest.fail(f"{command} took {out}")


def test_an_input_is_spared_though_it_looks_like_the_output(project, run, tmp_path):
    outlines = cd.export_objects("result", "qupath", tmp_path / "cells.geojson")
    page = cd.write_report("result", tmp_path / "page.html", image=False)
    result = run([cd.Stage(cd.detectors.Function(lambda block, **_: block > 1000, {"a": outlines, "b": page}))], IMAGE)
    with pytest.raises(InputError, match="inside the input"):
        cd.export_objects(result.path, "qupath", outlines, overwrite=True)
    with pytest.raises(InputError, match="inside the input"):
        cd.write_report(result.path, page, overwrite=True)


def test_a_run_spares_the_files_behind_an_array(run, copied):
    result = cd.open_result(copied("other"))
    before = contents(result.path)
    for array in (result.labels, result.labels[:32] > 0, result.masks[1]):
        with pytest.raises(InputError, match="would be replaced"):
            run([cd.Stage(Intensity())], array, result.path, overwrite=True)
    with pytest.raises(InputError, match="would be replaced"):
        run([cd.Stage(Mask(result.labels)), STAGES[-1]], VOXELS, result.path, overwrite=True)
    assert contents(result.path) == before


def test_a_cohort_spares_its_list_and_its_masks(copied, client):
    out = copied("cohort")
    (out / "images.csv").write_text(f"image\n{cd.open_result(out / 'images/a').layout.location}\n")
    before = contents(out)
    masked = cd.Cascade([cd.Stage(Mask(out / "images/a/labels.ome.zarr")), STAGES[-1]])
    for cascade, images in [(cd.Cascade(STAGES), out / "images.csv"), (masked, [VOXELS])]:
        with pytest.raises(InputError, match="would be replaced"):
            cd.run_cohort(cascade, images, out, overwrite=True, client=client, progress=False)
    assert contents(out) == before


def test_urls_are_kept_apart_too():
    with pytest.raises(InputError, match="inside the input"):
        keep_apart("s3a://bucket/b/../a + b.zarr/0", ["s3://bucket/a + b.zarr/"])
    keep_apart("s3://bucket/a", ["s3://bucket/a.zarr", "gs://bucket/a"])


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *[("csv", "a.csv"), ("napari", "a.csv"), ("qupath", "a.json"), ("coco", "a.json"), ("neuroglancer", "a")],
        *[("cohort csv", "a.csv"), ("cohort coco", "a"), ("report", "a.html"), ("save_cascade", "x" * 250)],
        *[("theory", f"a.{suffix}") for suffix in ("png", "svg", "pdf")],
    ],
    ids=lambda value: value[:20],
)
def test_a_command_replaces_its_own_output(project, tmp_path, monkeypatch, command, name):
    # The layout takes most of a plot's time.
    monkeypatch.setattr("matplotlib.figure.Figure.draw", lambda *_: None)
    call(command, tmp_path / name)
    first = {path: path.stat().st_ino for path in tmp_path.rglob("*") if path.is_file()}
    call(command, tmp_path / name)
    assert first and all(path.stat().st_ino != inode for path, inode in first.items())
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_recipe_written_by_hand_needs_overwrite(project, tmp_path):
    (tmp_path / "a.toml").write_text(RECIPE)
    with pytest.raises(InputError, match="overwrite"):
        cd.save_cascade(cd.Cascade(STAGES), tmp_path / "a.toml")
    cd.save_cascade(cd.Cascade(STAGES), tmp_path / "a.toml", overwrite=True)
    assert cd.load_cascade(tmp_path / "a.toml").settings() == cd.Cascade(STAGES).settings()


@pytest.mark.parametrize("name", ["file", "folder/file"])
def test_a_failed_write_leaves_the_old_output_whole(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("old")
    before = contents(tmp_path)
    with pytest.raises(OSError, match="full"), atomic_output(tmp_path / Path(name).parts[0]) as new:
        path = Path(new, *Path(name).parts[1:])
        path.parent.mkdir(exist_ok=True)
        path.write_text("half")
        raise OSError("the disk is full")
    assert contents(tmp_path) == before


def plant(folder):
    """Put a user's files into `folder` and every folder under it. Gives them with their bytes."""
    for parent in [folder, *(path for path in folder.rglob("*") if path.is_dir() and path.name != "my folder")]:
        for name in (".DS_Store", "roi.tif", "part-000000 (copy).parquet", "my folder/0"):
            (parent / name).parent.mkdir(exist_ok=True)
            (parent / name).write_text("mine")
    return {path: content for path, content in contents(folder).items() if content == b"mine"}


def test_a_users_files_in_a_run_survive_and_disturb_nothing(run, tmp_path):
    out = tmp_path / "out"
    run(STAGES, VOXELS, out, until=0)
    mine = plant(out)
    assert len(cd.open_result(out, unfinished=True).masks) == 2
    for options in ({}, {}, {"audit": 100}, {"overwrite": True}):
        result = run(STAGES, VOXELS, out, **options)
        assert mine.items() <= contents(out).items()
        mine = plant(out)
        np.testing.assert_array_equal(result.labels, LABELS)
        assert (len(result.objects), len(result.masks)) == (LABELS.max(), 2)
    assert f"{LABELS.max()} objects" in Path(cd.write_report(result)).read_text("utf-8")
    assert not list(out.glob("journal/**/*.npz"))


def test_a_users_files_in_a_cohort_survive_and_disturb_nothing(project, copied, client):
    out = copied("cohort")
    mine = plant(out)
    for overwrite in (False, True):
        cohort = cd.run_cohort(cd.Cascade(STAGES), "list.csv", out, overwrite=overwrite, client=client, progress=False)
        assert (cohort.failed, len(cohort.objects)) == ({}, LABELS.max())
        assert mine.items() <= contents(out).items()


def test_a_users_files_in_a_pyramid_survive(client, tmp_path):
    cd.write_pyramid(VOXELS, tmp_path, levels=3, client=client, progress=False)
    mine = plant(tmp_path)
    written = cd.write_pyramid(VOXELS[::-1], tmp_path, levels=2, overwrite=True, client=client, progress=False)
    np.testing.assert_array_equal(written[0], VOXELS[::-1])
    assert mine.items() <= contents(tmp_path).items()


def test_a_users_file_on_s3_survives(s3):
    folder = Folder.of("s3://test/outputs [1]", s3)
    for name in ("masks/roi.tif", "masks/stage-0.ome.zarr/0/c/0/0", "masks/stage-0.ome.zarr/notes.txt"):
        folder.write(name, b"a")
    assert folder.own_files("masks") == ["masks/stage-0.ome.zarr/0/c/0/0"]
    folder.remove("masks")
    assert (folder.names("masks"), folder.names("masks/stage-0.ome.zarr")) == (
        ["roi.tif", "stage-0.ome.zarr"],
        ["notes.txt"],
    )


@pytest.mark.parametrize(
    "name",
    [
        *("report.html", "summary.json", "calibration.json", ".lock", "audit.parquet", "coverage.npz/mine"),
        *("labels.ome.zarr->", "labels.ome.zarr/0->", "masks->"),
    ],
)
def test_a_users_file_under_one_of_the_runs_names_is_refused(run, copied, tmp_path, name):
    out = copied("other")
    path = out / name.removesuffix("->")
    own = path.parent if name.endswith("/mine") else path
    if own.exists():
        own.rename(tmp_path / "moved")
    if name.endswith("->"):
        path.symlink_to(tmp_path / "moved")
    else:
        path.parent.mkdir(exist_ok=True)
        path.write_text('{"pixel size": 0.5}')
    before = contents(tmp_path)
    with pytest.raises(InputError, match="Move it away"):
        run(STAGES, VOXELS, out, overwrite=True)
    assert contents(tmp_path) == before


def test_a_viewer_and_a_training_refuse_a_users_file(project, tmp_path):
    call("neuroglancer", tmp_path / "view")
    (tmp_path / "view/points/by_id/notes.txt").write_text("mine")
    (tmp_path / "model").mkdir()
    (tmp_path / "model/training.json").write_text(json.dumps({"format_version": 1, "levels": [{"level": 0}]}))
    for name in ("level-1.safetensors", "checkpoint.safetensors", "recipe.toml"):
        (tmp_path / "model" / name).write_text("mine")
        before = contents(tmp_path)
        for command, out in (("neuroglancer", "view"), ("train", "model"), ("ssd", "model")):
            with pytest.raises(InputError, match=rf"holds (.*notes\.txt|{name})"):
                call(command, tmp_path / out)
        assert contents(tmp_path) == before
        (tmp_path / "model" / name).unlink()


@pytest.mark.parametrize(
    ("lost", "read"),
    [
        ("labels.ome.zarr", "labels"),
        ("labels.ome.zarr/0/c/0/0", "labels"),
        ("masks/stage-1.ome.zarr/0/c", "masks"),
        ("masks/stage-1.ome.zarr", "masks"),
        ("objects.parquet/part-000000.parquet", "lazy_objects"),
        ("audit.parquet", "missed"),
    ],
)
def test_a_result_that_lost_a_file_is_refused(project, run, copied, tmp_path, lost, read):
    out = copied("other")
    cd.open_result(out).require_whole()
    (out / lost).rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"has lost.*--overwrite"):
        getattr(cd.open_result(out), read)
    with pytest.raises(InputError, match=r"has lost.*--overwrite"):
        run(cd.Cascade(STAGES, audit=1), IMAGE, out)


@pytest.mark.parametrize("name", ["summary.json", "run.json"])
@pytest.mark.parametrize("content", ["{}", "[]", "", "null", '{"format_version": 1, "obj', '{"format_version": 1}'])
def test_a_damaged_record_is_told(project, run, copied, name, content):
    out, cohort = copied("other"), copied("cohort")
    for folder in (out, cohort):
        (folder / name).write_text(content)
        for read in (cd.status, cd.write_report, cd.open_result if folder == out else cd.open_cohort):
            with pytest.raises(InputError, match=r"damaged|holds no run"):
                read(folder)
    with pytest.raises(InputError, match=r"damaged|no run"):
        run(cd.Cascade(STAGES, audit=1), IMAGE, out)


def test_overwrite_repairs_a_damaged_summary(run, copied):
    out = copied("other")
    (out / "summary.json").write_text("{}")
    assert run(STAGES, VOXELS, out, overwrite=True).count == LABELS.max()


@pytest.mark.parametrize("path", ["~typo/x", "x" * 300, "loop", "a\0b"], ids=["tilde", "long", "loop", "null"])
def test_a_path_that_cannot_be_looked_up_is_told(project, tmp_path, path):
    for key in ("path", "target"):
        text = json.dumps(path if key == "path" else f"{project / path}.py:f")
        (tmp_path / f"{key}.toml").write_text(f"[[stage]]\ndetector = {{ kind = 'torch', {key} = {text} }}")
    for read in (cd.open_result, cd.open_cohort, cd.status, cd.load_cascade, Mask, cd.detectors.Forest, cd.open_image):
        with pytest.raises(InputError):
            read(path)
    for recipe in tmp_path.iterdir():
        with pytest.raises(InputError):
            cd.load_cascade(recipe)
    with pytest.raises(InputError):
        cd.run("recipe.toml", IMAGE, tmp_path / "out", cluster=path, progress=False)
