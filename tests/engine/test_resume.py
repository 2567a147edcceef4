"""Guarantee 7: nothing is lost."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import zarr
from helpers import blobs, cli, pyramid, reference, state, wait_for, write_ome

import cascade_dask as cd
from cascade_dask import retry
from cascade_dask.detectors import Function, Intensity
from cascade_dask.errors import InputError, RunError

IMAGE = blobs((96, 96), share=0.05)
MODEL = """
import pathlib, time

def score(block):
    if block.shape == (8, 8):
        with open(pathlib.Path(__file__).with_name("calls"), "a") as calls:
            calls.write(".")
        time.sleep(0.03)
    return block
"""
RECIPE = """
[[stage]]
level = 1
threshold = 700
detector = { kind = "intensity" }

[[stage]]
threshold = 1000
block = 8
halo = 0
detector = { kind = "function", target = "model:score" }
"""


def scripted(block):
    if block.shape == (8, 8):
        state.calls += 1
        if state.calls > state.allowed:
            raise OSError("out of time")
    return block + state.bias


STAGES = [cd.Stage(Intensity(), 1, 900), cd.Stage(scripted, 0, 1000, block=8, halo=0)]


@pytest.fixture(autouse=True)
def fresh_script(monkeypatch):
    monkeypatch.setattr(retry, "_PAUSES_S", (0, 0, 0))
    state.calls, state.allowed, state.bias = 0, 10**9, 0


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def interrupt(run, image, out, **options):
    state.calls, state.allowed = 0, 40
    with pytest.raises(RunError):
        run(STAGES, image, out, **options)
    state.calls, state.allowed = 0, 10**9


def test_sigkill_resumes_to_the_same_result_and_repeats_little(run, tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "recipe.toml").write_text(RECIPE)
    write_ome(tmp_path / "a.zarr", pyramid(IMAGE, [2]))
    args, calls = ["run", "recipe.toml", "a.zarr", "-o", "out", "--workers", "2"], tmp_path / "calls"
    (tmp_path / "scratch").mkdir()
    environment = os.environ | {"TMPDIR": str(tmp_path / "scratch")}
    process = subprocess.Popen([sys.executable, "-m", "cascade_dask", *args], cwd=tmp_path, env=environment)
    try:
        wait_for(lambda: calls.stat().st_size > 20)
        with pytest.raises(InputError, match="in use"):
            run(STAGES, IMAGE, tmp_path / "out", overwrite=True)
        wait_for(lambda: calls.stat().st_size > 80)
        workers = psutil.Process(process.pid).children()
    finally:
        process.kill()
        process.wait()
    wait_for(lambda: all(not w.is_running() or w.status() == psutil.STATUS_ZOMBIE for w in workers))
    assert not list(tmp_path.glob("scratch/cascade-dask-*"))
    with pytest.raises(InputError, match="unfinished"):
        cd.open_result(tmp_path / "out")
    assert cli(*args, cwd=tmp_path).returncode == 0
    result = cd.open_result(tmp_path / "out")
    np.testing.assert_array_equal(result.labels, reference(IMAGE, 1000))
    assert calls.stat().st_size <= result.summary["stages"][1]["blocks_run"] + 25
    assert not (tmp_path / "out/journal").exists()


@pytest.mark.parametrize("region", [None, "y=20:90,x=10:80"])
def test_resuming_ignores_damaged_and_repeated_records(run, tmp_path, region):
    interrupt(run, IMAGE, tmp_path / "out", region=region)
    first, second, *_ = sorted(tmp_path.glob("out/journal/*/last/scan/*.npz"))
    first.write_bytes(first.read_bytes()[:200])
    second.with_name("9" + second.name).write_bytes(second.read_bytes())
    resumed, undisturbed = run(STAGES, IMAGE, tmp_path / "out", region=region), run(STAGES, IMAGE, region=region)
    pd.testing.assert_frame_equal(resumed.objects, undisturbed.objects, check_exact=True)
    np.testing.assert_array_equal(resumed.reasons[1], undisturbed.reasons[1])


def test_a_finished_run_is_checked_and_not_run_again(run, tmp_path):
    run(STAGES, IMAGE, tmp_path / "out")
    before, state.calls = files(tmp_path / "out"), 0
    run(STAGES, IMAGE, tmp_path / "out")
    assert 1 <= state.calls <= 3
    assert files(tmp_path / "out") == before


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("change", ["voxels", "output"])
def test_a_change_that_metadata_cannot_show_is_refused(run, tmp_path, finished, change):
    path = write_ome(tmp_path / "a.zarr", pyramid(IMAGE, [2]))
    (run if finished else lambda _, *args: interrupt(run, *args))(STAGES, path, tmp_path / "out")
    if change == "voxels":
        zarr.open_array(path / "0")[...] = IMAGE + 1
    else:
        state.bias = 20
    with pytest.raises(InputError, match=f"holds another run: .*{change}"):
        run(STAGES, path, tmp_path / "out")


def test_another_run_is_refused_and_overwrite_spares_other_files(run, tmp_path):
    out = tmp_path / "out [1]"
    run([cd.Stage(lambda block: block > 1000)], IMAGE, out)
    (out / "notes.txt").write_text("mine")
    before = files(out)
    for stage, image, why in [
        (cd.Stage(lambda block: block > 1000, min_size=3), IMAGE, "its stage 0 min_size is 0, not 3"),
        (cd.Stage(lambda block: block > 1001), IMAGE, "its stage 0 detector content differs"),
        (cd.Stage(lambda block: block > 1000), IMAGE[::-1], "its image content differs"),
    ]:
        with pytest.raises(InputError, match=why):
            run([stage], image, out)
    with pytest.raises(InputError, match="returned shape"):
        run([cd.Stage(lambda block: block[0])], IMAGE, out, overwrite=True)
    assert files(out) == before
    assert run([cd.Stage(Intensity(), 0, 9999)], IMAGE, out, overwrite=True).labels.max().compute() == 0
    assert (out / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["thesis.tex", "summary.json", "run.json"])
def test_a_folder_of_other_things_is_refused_even_with_overwrite(run, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=f"holds {name}, and no run"):
        run(STAGES, IMAGE, tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_inputs_are_never_written_to(run, tmp_path):
    path = write_ome(tmp_path / "a.zarr", pyramid(IMAGE, [2]))
    with pytest.raises(InputError, match="lies inside the input"):
        run(STAGES, path, path / "labels")
    labels = f"{run(STAGES, path, tmp_path / 'out').path}/labels.ome.zarr"
    for stage, image in [(cd.Stage(Intensity()), labels), (cd.Stage(cd.detectors.Mask(labels)), path)]:
        with pytest.raises(InputError, match="would be replaced"):
            run([stage], image, tmp_path / "out", overwrite=True)
    before = IMAGE.copy()
    result = run([cd.Stage(lambda block: np.floor_divide(block, 1001, out=block), block=8, halo=2)], IMAGE)
    np.testing.assert_array_equal(IMAGE, before)
    np.testing.assert_array_equal(result.labels, reference(IMAGE, 1000))


def test_until_shows_the_mask_and_then_resumes(run, tmp_path):
    stopped = run(STAGES, IMAGE, tmp_path / "out", until=0)
    assert state.calls == 0
    assert not stopped.finished
    flagged = stopped.masks[1].compute()
    assert 0 < flagged.sum() == stopped.stop["blocks_flagged"] < flagged.size
    with pytest.raises(InputError, match="unfinished"):
        _ = stopped.objects
    np.testing.assert_array_equal(run(STAGES, IMAGE, tmp_path / "out").reasons[1] == 1, flagged)
    with pytest.raises(InputError, match="index of a gate"):
        run(STAGES, IMAGE, until=1)


def test_a_run_on_s3_resumes_and_keeps_its_credentials(run, s3):
    import s3fs

    out = "s3://test/resume/out"
    interrupt(run, IMAGE, out, storage_options=s3)
    run(STAGES, IMAGE, out, storage_options=s3)
    result, local = cd.open_result(out, storage_options=s3), run(STAGES, IMAGE)
    pd.testing.assert_frame_equal(result.objects, local.objects)
    np.testing.assert_array_equal(result.labels, local.labels)
    stored = s3fs.S3FileSystem(**s3, use_listings_cache=False).cat(out, recursive=True, on_error="omit")
    assert not any(s3["secret"].encode() in content or "journal" in name for name, content in stored.items())


def test_credentials_in_arguments_stay_out_of_the_output(run):
    args = {"api_token": "hunter2", "url": "https://me:hunter2@example.org/a?sig=hunter2", "gain": 2}
    result = run([cd.Stage(Function(lambda block, **_: block, args), 0, 1000)], IMAGE)
    assert not any(b"hunter2" in content for content in files(result.path).values())
    assert result.summary["recipe"]["stage"][0]["detector"]["args"]["gain"] == 2
    assert result.summary == json.loads(Path(result.path, "summary.json").read_text())


def test_a_file_that_lands_while_the_journal_is_removed_costs_nothing(run, monkeypatch):
    rmdir, landed = os.rmdir, []

    def land_first(path, **options):
        if str(path).endswith("journal") and not landed:
            landed.append(Path(path, "status.json"))
            landed[0].touch()
        rmdir(path, **options)

    monkeypatch.setattr(os, "rmdir", land_first)
    assert run(STAGES, IMAGE).finished
    assert not landed[0].parent.exists()


def test_the_status_after_until_says_how_to_go_on(run):
    stopped = run([cd.Stage(Intensity(), 1, 900), cd.Stage(Intensity(), 0, 1000)], IMAGE, until=0)
    assert "without --until" in cli("status", stopped.path).stdout


def test_a_large_array_among_the_arguments_is_described_and_still_tells_runs_apart(run):
    def stages(offset):
        table = np.arange(2**16) + offset
        return [cd.Stage(Function(lambda block, table, _: table[block], {"table": table, "_": {(1, 2): 3}}), 0, 1000)]

    result = run(stages(0), IMAGE)
    assert result.summary["recipe"]["stage"][0]["detector"]["args"]["table"] == "<int64 array of shape (65536,)>"
    with pytest.raises(InputError, match="content differs"):
        run(stages(1), IMAGE, result.path)
