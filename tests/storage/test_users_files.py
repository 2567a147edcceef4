"""A user's files in an output folder survive, or else the command is refused."""

import json
from pathlib import Path

import numpy as np
import pytest
from user_project import LABELS, STAGES, VOXELS, call, contents

import cascade_dask as cd
from cascade_dask.errors import InputError
from cascade_dask.storage.folder import Folder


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
