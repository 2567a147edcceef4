"""Detectors and training leave the user's process as they found it."""

import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from cells import ellipses
from helpers import blobs, reference
from networks import UNet, seeded
from torch.backends import cudnn

import cascade_dask as cd
from cascade_dask.detectors import Function, InputError, Patch, Torch, View
from cascade_dask.detectors.torch.process_state import DETERMINISTIC, FULL_FLOAT32
from cascade_dask.geometry import Box

IMAGE = blobs((48, 48))
SCALED = {"normalize": {"mean": 800, "std": 300}, "activation": "sigmoid"}
needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]

# Each way in which a recipe's code may reach a module beside it, which holds the threshold.
MODELS = {
    "at the top": "import helper\ndef score(x): return x > helper.T",
    "within a call": "def score(x):\n  from lab.settings import T\n  return x > T",
    "by a computed name": "import importlib\ndef score(x): return x > importlib.import_module('hel' + 'per').T",
    "by a pickle": "import pickle\ndef score(x): return x > pickle.loads(b'chelper\\nT\\n.')",
    "from a namespace package": "import plain.settings\ndef score(x): return x > plain.settings.T",
    "from a folder that it adds": "import os, sys\nsys.path.insert(0, os.path.dirname(__file__) + '/plain')\n"
    "def score(x):\n  import settings\n  return x > settings.T",
}


def write_recipe_folder(folder, threshold, model=MODELS["at the top"]):
    files = {"model.py": model, "lab/__init__.py": "from .settings import T\ndef score(x): return x > T"}
    files |= dict.fromkeys(["helper.py", "lab/settings.py", "plain/settings.py"], f"T = {threshold}")
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def import_state(folder):
    """The path, and the modules that come from under `folder`."""
    modules = {
        name: module for name, module in sys.modules.copy().items() if str(folder) in repr(vars(module).get("__file__"))
    }
    return list(sys.path), modules, {"helper", "lab", "plain"} & sys.modules.keys()


def loaded(detector):
    """A function that gives the detector's scores of `IMAGE`."""
    image = cd.open_image(IMAGE)
    scorer = detector.load(View(image, image.levels[0], (0,), cd.open_image), "cpu")
    return lambda: next(scorer.scores([Patch(IMAGE[None], Box.of(IMAGE.shape), IMAGE.shape)], 0.5))


@pytest.mark.parametrize("way", [*MODELS, "a package"])
def test_two_recipes_with_modules_of_one_name_run_side_by_side(tmp_path, way):
    before = import_state(tmp_path)
    target = "lab/__init__.py:score" if way == "a package" else "model.py:score"
    scorers = {}
    for threshold in (900, 1100):
        folder = write_recipe_folder(tmp_path / str(threshold), threshold, MODELS.get(way, ""))
        scorers[threshold] = loaded(Function(f"{folder}/{target}"))
    with ThreadPoolExecutor(4) as threads:
        calls = [(threshold, threads.submit(scorers[threshold])) for threshold in (900, 1100) * 20]
    for threshold, call in calls:
        np.testing.assert_array_equal(call.result(), threshold < IMAGE)
    assert import_state(tmp_path) == before


def test_the_stages_of_one_cascade_may_come_from_two_folders(run, tmp_path):
    before = import_state(tmp_path)
    gate, last = (Function(f"{write_recipe_folder(tmp_path / str(n), n)}/model.py:score") for n in (900, 1100))
    cascade = cd.Cascade([cd.Stage(gate, halo=0), cd.Stage(last, halo=0)], audit=0)
    cd.plan(cascade, IMAGE)
    assert import_state(tmp_path) == before
    np.testing.assert_array_equal(run(cascade, IMAGE).labels, reference(IMAGE, 1100))
    assert import_state(tmp_path) == before


def test_the_users_own_module_of_that_name_is_neither_used_nor_replaced(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write_recipe_folder(tmp_path / "notebook", 900))
    import helper

    try:
        before = import_state(tmp_path)
        scores = loaded(Function(f"{write_recipe_folder(tmp_path / 'recipe', 1100)}/model.py:score"))()
        np.testing.assert_array_equal(scores, IMAGE > 1100)
        assert import_state(tmp_path) == before
        assert sys.modules["helper"] is helper
    finally:
        del sys.modules["helper"]


def test_a_module_that_fails_leaves_nothing_behind(tmp_path):
    before = import_state(tmp_path)
    write_recipe_folder(tmp_path, 900, "import helper\n1 / 0")
    with pytest.raises(InputError, match="cannot be imported: ZeroDivisionError"):
        loaded(Function(f"{tmp_path}/model.py:score"))
    assert import_state(tmp_path) == before


def test_threads_run_one_recipes_code_at_once_and_it_is_imported_once(tmp_path):
    model = "import threading\nboth = threading.Barrier(2)\ndef score(x): return x * 0 + both.wait(60)"
    write_recipe_folder(tmp_path, 900, model)
    scorers = [loaded(Function(f"{tmp_path}/model.py:score")) for _ in range(2)]
    with ThreadPoolExecutor(2) as threads:
        assert {scores.max() for scores in threads.map(lambda call: call(), scorers)} == {0, 1}


def torch_state():
    flags = cudnn.enabled, cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
    return flags, modes, torch.get_num_threads(), torch.get_rng_state().numpy().tobytes()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("form", ["module", "function", "part"])
def test_the_users_network_and_torchs_settings_stay(run, form, device):
    network = seeded(UNet, depth=1).double()
    weights = copy.deepcopy(network.state_dict())
    targets = {"module": network, "function": lambda: network, "part": lambda: torch.nn.Sequential(network)}
    cascade = cd.Cascade([cd.Stage(Torch(targets[form], **SCALED), halo=8, align=2, block=48)])
    before = torch_state()
    run(cascade, IMAGE, workers=0, device=device)
    assert torch_state() == before
    assert all(layer.training for layer in network.modules())
    assert all(weight.is_contiguous() for weight in network.parameters())
    torch.testing.assert_close(network.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "options"), [("unet", {"depth": 2, "levels": 0}), ("ssd", {})])
def test_training_and_its_model_leave_torch_as_it_was(tmp_path, monkeypatch, kind, options):
    monkeypatch.setattr(cudnn, "benchmark", True)
    mask = ellipses((32, 32), 4)
    with torch.inference_mode():
        before = torch_state()
        trained = cd.train(
            kind,
            mask,
            mask,
            tmp_path,
            steps=1,
            pretrained=False,
            progress=False,
            background=0 if kind == "unet" else None,
            **options,
        )
        assert torch_state() == before
    before = torch_state()
    loaded(trained.cascade.stages[0].detector)
    assert torch_state() == before


@pytest.mark.parametrize(("override", "flag"), [(FULL_FLOAT32, "allow_tf32"), (DETERMINISTIC, "benchmark")])
def test_a_flag_is_restored_when_the_last_of_two_threads_leaves(monkeypatch, override, flag):
    monkeypatch.setattr(cudnn, flag, True)
    entered, may_leave = threading.Event(), threading.Event()

    def hold():
        with override:
            entered.set()
            may_leave.wait(60)

    other = threading.Thread(target=hold)
    with override:
        other.start()
        entered.wait(60)
    while_held = getattr(cudnn, flag)
    may_leave.set()
    other.join()
    assert (while_held, getattr(cudnn, flag)) == (False, True)


@pytest.mark.skipif(not hasattr(cudnn, "conv"), reason="this torch has one precision for all of cuDNN")
def test_a_precision_for_each_kind_of_operation_is_restored(monkeypatch):
    monkeypatch.setattr(cudnn.rnn, "fp32_precision", "ieee")
    with FULL_FLOAT32:
        assert cudnn.conv.fp32_precision == "ieee"
    assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("tf32", "ieee")
