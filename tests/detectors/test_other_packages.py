"""A detector of another package, as the manual writes it: in Python, in a recipe, and after it has changed."""

import importlib
import re
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from cells import boxes_of, corners, ellipses, same_rows
from helpers import blobs, reference
from scipy import ndimage

import cascade_dask as cd
from cascade_dask.detectors import KINDS, Blob, BoxScorer, Detector, Filter, InputSpec
from cascade_dask.detectors.recipe_table import detector_from_table, detector_to_table
from cascade_dask.errors import InputError

PAGE = (Path(__file__).parents[2] / "docs/extending/detector.md").read_text()
(CODE,) = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
PROJECT, RECIPE = re.findall(r"^```toml\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
HALVED = CODE.replace("return values -", "return values / 2 -")
IMAGE = blobs((48, 48))
SPOTS = reference(IMAGE.astype("float32") - ndimage.median_filter(IMAGE, 9), 200)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs `lab_spots.py` with the manual's entry point, into site-packages or an editable folder."""
    monkeypatch.chdir(tmp_path)

    def install(code=CODE, folder="site-packages"):
        about = tmp_path / folder / "lab_spots-1.0.dist-info"
        about.mkdir(parents=True, exist_ok=True)
        (about / "METADATA").write_text("Name: lab-spots\nVersion: 1.0\n")
        ((group, entries),) = tomllib.loads(PROJECT)["project"]["entry-points"].items()
        (about / "entry_points.txt").write_text(f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in entries.items()))
        (about.parent / "lab_spots.py").write_text(code)
        Path("recipe.toml").write_text(RECIPE)
        monkeypatch.syspath_prepend(about.parent)
        sys.modules.pop("lab_spots", None)

    yield install
    sys.modules.pop("lab_spots", None)


def test_the_manuals_detector_runs_from_a_recipe_on_real_workers(install, run):
    install()
    cd.save_cascade(cd.load_cascade("recipe.toml"), "saved.toml")
    result = run(cd.load_cascade("saved.toml"), IMAGE, workers=1)
    assert SPOTS.any()
    np.testing.assert_array_equal(result.labels, SPOTS)
    assert result.summary["recipe"]["stage"][0]["detector"] == {"kind": "spots", "radius": 4}
    assert cd.evaluate(result, SPOTS).objects.f1 == 1


def test_it_runs_from_a_notebook_without_seams(run):
    notebook = {"__name__": "__main__"}
    exec(CODE, notebook)
    result = run([cd.Stage(notebook["Spots"](4), threshold=200, block=16)], IMAGE)
    np.testing.assert_array_equal(result.labels, SPOTS)


@pytest.mark.parametrize("folder", ["site-packages", "editable"])
def test_changed_code_never_gets_the_old_result(install, run, folder):
    install(CODE, folder)
    first = run(cd.load_cascade("recipe.toml"), IMAGE, workers=0)
    install(CODE, folder)
    assert run(cd.load_cascade("recipe.toml"), IMAGE, first.path, workers=0).summary == first.summary
    install(HALVED, folder)
    with pytest.raises(InputError, match="detector content differs"):
        run(cd.load_cascade("recipe.toml"), IMAGE, first.path, workers=0)


WORKER = """
import pickle, sys
sys.path.append(sys.argv[1])
while sys.stdin.readline():
    detector = pickle.load(open("sent", "rb"))
    print(detector.version, detector.fingerprint(), flush=True)
"""


def test_a_worker_that_outlives_a_run_takes_up_a_new_version(install):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    install()
    with subprocess.Popen([sys.executable, "-B", "-c", WORKER, Path("site-packages").resolve()], **options) as worker:
        for version in ("1", "22"):
            install(f"{CODE}\n    version = {version}\n")
            detector = importlib.import_module("lab_spots").Spots()
            Path("sent").write_bytes(cloudpickle.dumps(detector))
            print(file=worker.stdin, flush=True)
            assert worker.stdout.readline().split() == [version, detector.fingerprint()]


@dataclass(frozen=True)
class Modelled(Detector):
    kind = "modelled"
    path: str | Path
    table: str | None = None
    inner: Detector | None = None

    def data_files(self):
        return [*super().data_files(), str(Path(self.path).with_suffix(".extra"))]

    def load(self, view, device):
        return Filter(InputSpec.known([0, 0]), lambda voxels: voxels[0] > int(Path(self.path).read_text()))


@pytest.mark.parametrize("name", ["model.txt", "model.extra", "table.csv"])
def test_a_changed_file_shows(tmp_path, name):
    for file in ("model.txt", "model.extra", "table.csv"):
        (tmp_path / file).write_text("1")
    inner = Modelled(tmp_path / "model.txt")
    detector = Modelled(tmp_path / "model.txt", str(tmp_path / "table.csv"), inner)
    before = detector.fingerprint()
    assert str(tmp_path / name) in detector.files()
    assert cloudpickle.loads(cloudpickle.dumps(detector)).fingerprint() == before
    (tmp_path / name).write_text("2")
    assert detector.fingerprint() != before


def test_a_subclass_of_a_built_in_detector_is_known_by_its_code_and_not_saved_as_its_parent(tmp_path):
    def subclass(factor):
        class Mine(Blob):
            def load(self, view, device):
                return Blob(factor * self.diameter).load(view, device)

        return Mine(5)

    assert subclass(2).fingerprint() == subclass(2).fingerprint() != subclass(3).fingerprint()
    with pytest.raises(InputError, match="a recipe cannot name the detector Mine"):
        detector_to_table(subclass(2), tmp_path)


def test_a_recipe_names_the_models_file_from_its_own_folder(install, tmp_path):
    install(CODE.replace("radius: int = 3", "radius: int = 3\n    path: str | None = None"))
    Path("model.txt").write_text("1")
    table = detector_to_table(KINDS["spots"](path=Path("model.txt")), tmp_path / "recipes")
    assert table == {"kind": "spots", "radius": 3, "path": "../model.txt"}
    (tmp_path / "recipes").mkdir()
    assert Path(detector_from_table(table, tmp_path / "recipes", ()).model_file).samefile("model.txt")


class ValueBoxes(BoxScorer):
    input_spec = InputSpec.known([20, 20])

    def boxes(self, patches, threshold):
        for patch in patches:
            found = boxes_of(patch.voxels[0])
            yield np.c_[found, np.ones(len(found))]


class Cells(Detector):
    kind = "cells"
    finds_boxes = True

    def load(self, view, device):
        return ValueBoxes()


def test_a_detector_of_boxes(run):
    mask = ellipses((64, 64), 8)
    same_rows(corners(run([cd.Stage(Cells(), block=32)], mask, workers=0)), boxes_of(mask))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (CODE.replace('"spots"', '"dots"'), "has kind = 'dots', but its entry point is 'spots'"),
        (CODE.replace('    kind = "spots"\n', ""), "has no kind"),
        (CODE.replace("@dataclass(frozen=True)\n", "") + "\n    def __init__(self): pass", "is no dataclass"),
        ("Spots = abs", "no subclass of Detector"),
        ("import not_installed", "lab_spots:Spots, cannot be imported: ModuleNotFoundError"),
    ],
    ids=["other kind", "no kind", "no dataclass", "no detector", "broken import"],
)
def test_a_faulty_package_is_named_and_harms_no_other_kind(install, code, message):
    install(code)
    with pytest.raises(InputError, match=message):
        cd.load_cascade("recipe.toml")
    assert KINDS["blob"] is Blob
    assert "spots" in list(KINDS)
