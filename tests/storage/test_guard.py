"""No command writes over an input, or over a file that it did not write. The reference is the files' own bytes."""

import json
from pathlib import Path

import pytest
from user_project import COMMANDS, IMAGE, KEPT, READ_NO_IMAGE, RECIPE, REFUSAL, STAGES, VOXELS, call, contents

import cascade_dask as cd
from cascade_dask.detectors import Intensity, Mask
from cascade_dask.errors import InputError
from cascade_dask.storage.atomic import atomic_output
from cascade_dask.storage.guard import keep_apart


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
