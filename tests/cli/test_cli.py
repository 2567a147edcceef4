"""Recipes and the command line, as a user meets them."""

import json
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from helpers import blobs, cli, pyramid, reference, wait_for, write_ome

import cascade_dask as cd
from cascade_dask.cli import main
from cascade_dask.errors import InputError
from cascade_dask.recipe import save_cascade

IMAGE = blobs((16, 64, 64), share=0.02)
RECIPE = """
[[stage]]
level = "2 µm"
threshold = 1000
detector = { kind = "intensity" }

[[stage]]
min_size = "5 um3"
block = [8, 16, 16]
detector = { kind = "function", target = "my_models:score", args = { over = 1000 } }
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/my_models.py").write_text("def score(block, over):\n    print('hello')\n    return block > over\n")
    (tmp_path / "lab/recipe.toml").write_text(RECIPE)
    write_ome(tmp_path / "a.zarr", pyramid(IMAGE, [2]))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def call(monkeypatch, capsys):
    """The command line in this process. Gives its status, output and errors."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr("warnings.showwarning", None)

    def call(*args):
        monkeypatch.setattr(sys, "argv", ["cascade-dask", *map(str, args)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capsys.readouterr()

    return call


def test_run_prints_json_alone_on_standard_output(project):
    done = cli("run", "lab/recipe.toml", "a.zarr", "-o", "out", "--json")
    assert done.returncode == 0
    assert json.loads(done.stdout) == cd.open_result("out").summary
    assert "stage 1 (level 0)" in done.stderr
    np.testing.assert_array_equal(cd.open_result("out").labels, reference(IMAGE, 1000, 5))


def test_a_detector_in_this_process_does_not_print_into_the_json(project, call):
    _, output, errors = call("run", "lab/recipe.toml", "a.zarr", "-o", "out", "--workers", 0, "--json")
    assert json.loads(output)["objects"] > 0 and "hello" in errors


def test_evaluate_gives_the_hint_that_fits_the_truth(project, call):
    image = np.zeros((12, 12), np.uint8)
    image[::2, ::2] = 1
    cd.run(cd.Cascade([cd.Stage(cd.detectors.Intensity())]), image, "out", workers=0, progress=False)
    np.save("mask.npy", np.ones_like(image))
    np.save("bands.npy", np.repeat([0, 1000, 2000], 48).reshape(12, 12))
    (project / "points.csv").write_text("y,x\n1,1\n")
    for truth, hints in {"mask.npy": [], "bands.npy": ["--label"], "points.csv": ["--tolerance"]}.items():
        status, output, _ = call("evaluate", "out", "--truth", truth)
        assert (status, [hint for hint in ("--label", "--tolerance") if hint in output]) == (0, hints)


def test_a_cohort_with_a_failed_image_is_exported_only_on_request(project, call):
    images = {"whole": "a.zarr", "lost": "lost.tif"}
    cascade = cd.Cascade([cd.Stage(cd.detectors.Intensity(), 0, 1000)])
    cohort = cd.run_cohort(cascade, images, "out", workers=0, progress=False)
    for to, path in (("csv", "all.csv"), ("coco", "boxes")):
        status, _, errors = call("export", "out", "--to", to, "-o", path)
        assert status == 2 and "1 of the 2 images" in errors and not (project / path).exists()
    with pytest.warns(cd.CascadeWarning, match="not in the table of objects: lost"):
        assert len(cohort.objects) == cohort.count
    _, output, _ = call("export", "out", "--to", "csv", "-o", "all.csv", "--skip-failed", "--json")
    assert json.loads(output) == {"path": str(project / "all.csv"), "objects": cohort.count, "failed": ["lost"]}


def test_info_plan_until_dense_and_region(project, call, client):
    assert json.loads(call("info", "a.zarr", "--json")[1])["levels"][1]["voxel_size"] == [2, 2, 2]
    assert "16×64×64" in call("info", "a.zarr")[1]
    stages = json.loads(call("plan", "lab/recipe.toml", "a.zarr", "--json")[1])["stages"]
    assert [(stage["level"], stage["blocks_total"]) for stage in stages] == [(1, 1), (0, 32)]
    assert "costs a read of the whole" in call("plan", "lab/recipe.toml", "a.zarr", "--voxel-size", "0.5")[1]
    run = ["run", "lab/recipe.toml", "a.zarr", "-o", "out", "--scheduler", client.scheduler.address]
    assert "Stopped before stage 1" in call(*run, "--until", 0)[1]
    assert call(*run, "--dense")[0] == 2
    assert "objects in" in call(*run, "--dense", "--region", "z=0:4, Y=:9", "--overwrite")[1]
    assert cd.open_result("out").summary["region"] == "z=0:4,y=0:9,x=0:64"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("threshold", "treshold", "stage 0: the key 'treshold' is unknown in a stage. Did you mean 'threshold'?"),
        ("[[stage]]", "[[stages]]", "Did you mean 'stage'?"),
        ('"intensity"', '"intensty"', "Did you mean 'intensity'?"),
        ('"intensity"', '"blob"', "needs the key 'diameter'"),
        ('"intensity"', '"intensity", halo = 3', "halo belongs to the stage"),
        ('"intensity"', '"mask", path = "no.tif"', "no.tif does not exist"),
        ("threshold = 1000", "connectivity = 1", "move it above the first [[stage]]"),
        ("threshold = 1000", 'threshold = "high"', "threshold is 'high', but must be a number"),
        ("threshold = 1000", "threshold = 0,5", "line 4"),
        ("threshold = 1000", "channel = 3", "channel 3 does not exist"),
        ('"2 µm"', "-1", "level is -1, but must be at least 0"),
        ('"2 µm"', "40", "level 40 does not exist"),
        ('"2 µm"', '"2 furlongs"', "a size with a unit"),
        ("5 um3", "5 um2", "use um3"),
        ("my_models:score", "my_models:scor", "Did you mean 'score'?"),
        ("my_models:score", "nowhere:score", "No module named 'nowhere'"),
    ],
)
def test_a_bad_recipe_exits_2_with_one_message(project, call, client, old, new, message):
    (project / "lab/recipe.toml").write_text(RECIPE.replace(old, new))
    status, _, errors = call("run", "lab/recipe.toml", "a.zarr", "-o", "out", "--scheduler", client.scheduler.address)
    assert (status, errors.count("\n")) == (2, 1)
    assert message in errors
    assert not (project / "out").exists()


@pytest.mark.parametrize("args", [("no.toml", "a.zarr"), ("lab/recipe.toml", "no.zarr"), ("a.zarr", "lab/recipe.toml")])
def test_a_bad_path_exits_2(project, call, args):
    status, output, errors = call("run", *args, "-o", "out")
    assert (status, output, errors.count("\n")) == (2, "", 1)


def test_a_failed_run_exits_1_without_a_traceback(project):
    (project / "a.zarr/1/c/0/1/1").write_bytes(b"torn")
    done = cli("run", "lab/recipe.toml", "a.zarr", "-o", "out", "--workers", 1)
    assert done.returncode == 1
    assert done.stderr.startswith("error: stage 0")
    assert "Traceback" not in done.stderr


def test_a_recipe_as_windows_saves_it_and_a_saved_one_read_the_same(project):
    clean = cd.load_cascade("lab/recipe.toml")
    (project / "lab/other.toml").write_bytes(RECIPE.replace("kind", "Kind").replace("\n", "\r\n").encode("utf-8-sig"))
    assert cd.load_cascade("lab/other.toml").settings() == clean.settings()
    save_cascade(clean, "moved.toml")
    assert cd.load_cascade("moved.toml").stages[1].detector.target.load()(np.array([1001]), 1000)
    with pytest.raises(InputError, match="in memory"):
        save_cascade(cd.Cascade([cd.Stage(abs)]), "no.toml")


def test_two_recipes_may_each_have_their_own_module_of_one_name(project, run):
    first = cd.load_cascade("lab/recipe.toml")
    (project / "lab/my_models.py").write_text("def score(block, over):\n    return block < 0\n")
    assert run(cd.load_cascade("lab/recipe.toml"), "a.zarr").summary["objects"] == 0
    assert run(first, "a.zarr").summary["objects"] > 0


def test_a_script_needs_no_main_guard_and_loads_no_torch(project):
    (project / "script.py").write_text(
        "import sys, numpy as np, cascade_dask as cd, cascade_dask.cli\n"
        "over = 1000\n"
        "result = cd.run(cd.Cascade([cd.Stage(lambda b: b > over)]), 'a.zarr', 'out')\n"
        "print(len(result.objects), 'torch' in sys.modules)\n"
    )
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, check=True)
    assert done.stdout == f"{reference(IMAGE, 1000).max()} False\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_run_and_its_workers(project, number):
    (project / "lab/my_models.py").write_text(
        "import time\ndef score(block, over):\n    open('busy', 'w')\n    time.sleep(600)\n"
    )
    command = [sys.executable, "-m", "cascade_dask", "run", "lab/recipe.toml", "a.zarr", "-o", "out", "--workers", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_for((project / "busy").exists)
        workers = psutil.Process(process.pid).children()
        process.send_signal(number)
        errors = process.communicate()[1]
    assert process.returncode == 130
    assert "Traceback" not in errors
    assert not any(worker.is_running() for worker in workers)


def test_the_demo_finds_its_somas_with_fewer_calls(tmp_path):
    from cascade_dask.demo.comparison import _is_demo, compare

    runs = compare(tmp_path, 1, print, (64, 128, 256), 2)
    assert [(figures["recall"], figures["precision"]) for figures in runs.values()] == [(1, 1), (1, 1)]
    assert runs["cascade"]["fine_calls"] < runs["dense"]["fine_calls"] == 8
    assert _is_demo(tmp_path)
    (tmp_path / "volume.ome.zarr/0/notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"notes\.txt, which the demo did not write"):
        compare(tmp_path, 1, print)
