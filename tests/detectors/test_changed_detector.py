"""Guarantee 8, for detectors: a changed one never gets the old result, and the same one resumes."""

import importlib
import itertools
import json
import linecache
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from helpers import blobs, reference

import cascade_dask as cd
from cascade_dask.detectors import Function, Ilastik, Mask, Torch, as_detector
from cascade_dask.errors import InputError

IMAGE = blobs((48, 48))
CELLS = itertools.count()
IMPORTS = "import functools, os, pathlib, numpy as np\nfrom cascade_dask.detectors import Boxes, Function, Torch\n"
TORCH = "import torch\nfrom torch import nn\ntorch.manual_seed(0)\n"

# Notebook cells that leave a detector in `f`. Each $ is replaced by a number.
PROGRAMS = {
    "closure": "def make(t):\n  return lambda x: x > t\nf = make($)",
    "default": "def f(x, t=$): return x > t",
    "keyword-only default": "def f(x, *, t=$): return x > t",
    "partial keyword": "f = functools.partial(lambda x, t: x > t, t=$)",
    "partial argument": "f = functools.partial(np.less, $)",
    "global": "T = $\ndef f(x): return [v > T for v in x]",
    "global table": "C = {'a': [1, {'t': $}], ('b', 1): {'x', 'y', 'z'}}\ndef f(x): return x > C['a'][1]['t']",
    "global array": "K = np.ones((9, 9))[::2].T\nK[3, 3] = $\ndef f(x): return x * K",
    "masked array": "K = np.ma.masked_equal([300, 400], $)\ndef f(x): return x * K.sum()",
    "table": "import pandas\nD = pandas.DataFrame({'t': [$], 'n': ['a']})\ndef f(x): return x > D.t[0]",
    "helper": "def g(x): return x > $\ndef f(x): return g(x)",
    "recursion": "def g(x): return f(x) if x else $\ndef f(x): return g(x)",
    "class": "class A:\n  t = $\nclass B(A): pass\ndef f(x): return x > B().t",
    "property": "class A:\n  @property\n  def t(self): return $\n  def __call__(self, x): return x > self.t\nf = A()",
    "decorated": "def d(g):\n  @functools.wraps(g)\n  def w(x): return g(x)\n  return w\n@d\ndef f(x): return x > $",
    "cached helper": "@functools.cache\ndef t(): return $\ndef f(x): return x > t()",
    "dispatched": "f = functools.singledispatch(lambda x: x > $)",
    "vectorized": "f = np.vectorize(lambda x: x > $)",
    "function attribute": "def f(x): return x > f.t\nf.t = $",
    "bound method": "class A:\n  def score(self, x): return x > self.t\na = A()\na.t = $\nf = a.score",
    "slots": "class A:\n  __slots__ = 't'\n  def __call__(self, x): return x > self.t\nf = A()\nf.t = $",
    "dataclass": "import dataclasses\n@dataclasses.dataclass\nclass A:\n  t: int\nf = Function(max, {'a': A($)})",
    "enum": "import enum\nE = enum.Enum('E', {'A': 1, 'B': $})\nS = set(E)\ndef f(x): return x > E.B.value in S",
    "set of texts": "S = {'a', 'b', 'c', '$'}\ndef f(x): return x in S or x in {'p', 'q', 'r'}",
    "counted, and read": "class A:\n  def up(self): self.t += 1\na = A()\na.t = $\nf = lambda x: x > a.t",
    "set by hand or lazily": "M = $\ndef f(x):\n  global M\n  if M is None: M = 1\n  return x > M",
    "array in args": "f = Boxes(lambda x, k: x * k, {'k': np.full(2000, $)})",
    "a word like a secret": "f = Function(lambda x, **k: x, {'secretion': '$', 'tokenizer': 'a'})",
    "address": "f = Function(lambda x, url: x, {'url': 'https://example.org/w?version=$'})",
    "numba": "import numba\nT = $\n@numba.njit\ndef g(x): return x > T\ndef f(x): return g(x)",
    "numba ufunc": "import numba\n@numba.vectorize\ndef f(x): return x > $",
    "forest": "from sklearn.ensemble import RandomForestClassifier as R\n"
    "M = R(2, bootstrap=False, random_state=0).fit([[0], [$]], [0, 1])\ndef f(x): return M.predict(x)",
    "global network": TORCH + "N = nn.Conv2d(1, 1, 1)\nN.bias.data += $\n@torch.no_grad()\ndef f(x): return N(x)",
    "padding": TORCH + "f = nn.Sequential(nn.Conv2d(1, 1, 3, padding=$))",
    "slope": TORCH + "f = nn.Sequential(nn.Sequential(nn.LeakyReLU(1 / $))).to(torch.bfloat16)",
    "eps": TORCH + "f = nn.BatchNorm2d(1, eps=1 / $).bfloat16()",
    "network attribute": TORCH + "class N(nn.Module):\n  def forward(self, x): return x > self.t\nf = N()\nf.t = $",
    "layer code": TORCH + "class N(nn.Module):\n  def forward(self, x): return x > $\nf = nn.Sequential(N())",
    "hook": TORCH + "f = nn.ReLU()\nf.register_forward_hook(lambda m, x, y: y - $)",
    "traced": TORCH + "f = torch.fx.symbolic_trace(nn.Sequential(nn.Threshold($, 0)))",
    "TorchScript": TORCH + "f = torch.jit.trace(nn.Sequential(nn.LeakyReLU($.0)), torch.ones(2))",
    "network class": TORCH + "class N(nn.Module):\n  def __init__(self, t=$): pass\nf = Torch(N)",
}


def cell(text, number=300):
    """The detector of a program, run as a notebook runs it: in `__main__`, under a new file name each time."""
    text = IMPORTS + text.replace("$", str(number))
    name, space = f"<cell {next(CELLS)}>", {"__name__": "__main__"}
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    exec(compile(text, name, "exec"), space)
    return as_detector(space["f"])


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes files into the current folder. Modules that the test imports from there are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        importlib.invalidate_caches()

    yield write
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__file__")):
            del sys.modules[name]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_changed_value_shows_and_a_cell_that_is_run_again_does_not(name):
    first = cell(PROGRAMS[name]).fingerprint()
    assert cell("'A remark.'\n\n\n" + PROGRAMS[name]).fingerprint() == first
    assert cell(PROGRAMS[name], 400).fingerprint() != first


def test_another_process_with_another_hash_seed_agrees():
    names = [name for name, text in PROGRAMS.items() if "torch" not in text or name == "hook"]
    script = (
        f"from test_changed_detector import *\nprint(json.dumps([cell(PROGRAMS[n]).fingerprint() for n in {names}]))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment)
    assert json.loads(printed) == [cell(PROGRAMS[name]).fingerprint() for name in names]


def test_an_exported_program_is_known_by_its_graph():
    text = TORCH + "f = torch.export.export(nn.Sequential(nn.Threshold($, 0)).eval(), (torch.ones(1, 1, 4, 4),))"
    assert cell(text).fingerprint() == cell("\n" + text).fingerprint() != cell(text, 400).fingerprint()


def test_the_mode_of_a_network_counts_only_where_the_run_leaves_it():
    text = TORCH + "N = nn.Dropout().train($ == 300)\n"
    assert cell(text + "f = N").fingerprint() == cell(text + "f = N", 400).fingerprint()
    assert cell(text + "f = lambda x: N(x)").fingerprint() != cell(text + "f = lambda x: N(x)", 400).fingerprint()


@pytest.mark.parametrize(
    "text",
    [
        "calls = 0\ndef f(x):\n  global calls\n  calls += 1\n  return x",
        "seen, n = [], {'calls': 0}\ndef f(x):\n  seen.append(x)\n  n['calls'] += 1\n  return x",
        "class A:\n  def __init__(self): self.calls = 0\n  def __call__(self, x): self.calls += 1\nf = A()",
        "@functools.lru_cache\ndef model(): return np.ones(3)\ndef f(x): return model()",
        "class A:\n  @functools.cached_property\n  def m(self): return 3\n  def __call__(self, x): self.m\nf = A()",
        "import numba\n@numba.njit\ndef f(x): return x",
        "f = functools.singledispatch(lambda x: x)",
        "def f(x, log=pathlib.Path('calls.txt')):\n  with open(log, 'a') as file: file.write('.')",
        "here = pathlib.Path.cwd()\ndef f(x):\n  if not (here / 'flag').exists(): (here / 'flag').write_text('1')",
        "os.mkdir('debug')\ndef f(x): np.save(os.path.join('debug', f'{x}.npy'), x)",
    ],
)
def test_calling_a_function_does_not_change_it(project, text):
    detector = cell(text)
    before = detector.fingerprint()
    detector.target(1)
    assert detector.fingerprint() == before


def test_the_state_of_an_imported_module_is_not_the_workers(project):
    project({"lazy.py": "M = None\ndef load():\n global M\n M = M or 3\ndef f(x):\n load()\n return x > M"})
    sys.path.append(os.getcwd())
    detector = Function(importlib.import_module("lazy").f)
    before = detector.fingerprint()
    detector.target(1)
    assert detector.fingerprint() == before


@pytest.mark.parametrize(
    "text",
    [
        "f = Function(lambda x, w: np.load(w), {'w': 'models/a/w.npy'})",
        "f = Function(lambda x, **k: x, {'all': [{'w': pathlib.Path('models/a/w.npy').resolve()}]})",
        "f = Function(lambda x, folder: print(folder), {'folder': 'models'})",
        "def f(x): return np.load('models/a/w.npy')",
        "def f(x, w='models/a/w.npy'): return open(w, 'rb')",
        "D = pathlib.Path('models')\ndef f(x): return np.load(D / 'a' / 'w.npy')",
        "D = 'models/a'\ndef f(x): return np.load(f'{D}/w.npy')",
        "def f(x, name='w'): return np.load(f'models/a/{name}.npy')",
        "def f(x, name='models/a/w'): return np.load(name + '.npy')",
        "W = 'models/a/w.npy'\ndef f(x):\n  if not os.path.exists(W): np.save(W, 1)\n  return np.load(W)",
    ],
)
def test_a_file_is_known_by_its_content(project, text):
    project({"models/a/w.npy": "300"})
    detector = cell(text)
    before = detector.fingerprint()
    assert os.path.abspath("models/a/w.npy") in detector.files()
    project({"models/a/w.npy": "300", "notes.txt": "mine", "models/out/run.json": "{}"})
    assert detector.fingerprint() == before
    project({"models/a/w.npy": "400"})
    assert detector.fingerprint() != before


def test_words_that_happen_to_name_folders_are_no_files(project):
    project({"data/image.tif": "1", "out/run.json": "{}"})
    assert cell("def f(x): return print(x['data'], x == 'data', '.', '..', '/', '', 'out', data=1)").files() == []


def test_files_are_listed_for_every_kind(project):
    project({"w.pt": "1", "m.py": "import h", "h.py": "", "net/w.bin": "1"})
    detector = Torch("m:N", {"folder": "net", "url": "https://me:hunter2@example.org/w"}, "w.pt")
    local = {os.path.abspath(name) for name in ("w.pt", "m.py", "h.py", "net", "net/w.bin")}
    assert set(detector.files()) == {*local, "https://example.org/w"}
    assert Mask("w.pt").files() == Ilastik("w.pt").files() == [os.path.abspath("w.pt")]


PACKAGE = {
    "model.py": """
        raise SystemExit("imported")
        def score(block):
            from lab.filters import cut
            return cut(block)
        if __name__ == "__main__":
            print(1)
    """,
    "lab/__init__.py": "",
    "lab/filters.py": "from . import settings\ndef cut(x): return x > settings.T + len(open('w.txt').read())",
    "lab/settings.py": "T = 300",
    "w.txt": "1",
}


@pytest.mark.parametrize("target", ["model:score", "lab.filters:cut"])
@pytest.mark.parametrize("is_installed", [False, True])
def test_a_recipes_code_is_followed_without_importing_it(project, target, is_installed):
    recipe = f'[[stage]]\ndetector = {{ kind = "function", target = "{target}" }}'
    code = "src" if is_installed else "recipe"
    project({f"{code}/{name}": text for name, text in PACKAGE.items()} | {"recipe/r.toml": recipe, "recipe/w.txt": "1"})
    if is_installed:
        sys.path.append(os.path.abspath("src"))
    detector = cd.load_cascade("recipe/r.toml").stages[0].detector
    seen = [detector.fingerprint()]
    project({f"{code}/model.py": PACKAGE["model.py"].replace("print(1)", "print(2)")})
    project({f"{code}/lab/settings.py": '"""Settings."""\n\n# A remark.\nT = 300'})
    assert detector.fingerprint() == seen[0]
    for change in ({f"{code}/lab/settings.py": "T = 400"}, {"recipe/w.txt": "2"}, {f"{code}/lab/__init__.py": "a = 1"}):
        project(change)
        assert detector.fingerprint() not in seen
        seen.append(detector.fingerprint())
    assert "lab" not in sys.modules


def test_a_library_is_known_by_its_version(project):
    sys.path.append(os.path.abspath("site-packages"))
    seen = []
    for version in ("1.0+cpu", "1.0+cu128", "1.1"):
        about = f"Name: labkit\nVersion: {version}\n"
        project({"site-packages/labkit.py": "", "site-packages/labkit-1.dist-info/METADATA": about})
        seen.append(Function("labkit:score").fingerprint())
    assert seen[0] == seen[1] != seen[2]


def test_odd_objects_neither_fail_nor_run():
    text = """
import threading, sys
ran = []
def trap(*_): ran.append(1) or 1 / 0
class Odd(dict):
  __repr__ = __reduce_ex__ = __getattribute__ = __iter__ = items = __eq__ = __hash__ = trap
  __class__ = property(trap)
class Plain:
  __getattr__ = __getstate__ = trap
deep = []
for _ in range(5000): deep = [deep]
ring = {'a': deep}
ring['ring'] = ring
odd = [Odd(), Plain(), ring, threading.Lock(), sys.stdout, (n for n in ()), 10**5000]
odd += ['\\0', '\\ud800', 'a' * 300, '~no/x']
odd += [np.zeros(0), np.array([None]), np.zeros(2, 'M8[s]'), np.float32($), float('nan'), os.environ, b'']
f = Function(lambda x, **_: f, {'odd': odd})
"""
    detector = cell(text)
    assert detector.fingerprint() == cell(text).fingerprint() != cell(text, 400).fingerprint()
    assert not detector.target.__globals__["ran"]


def test_a_renewed_credential_is_the_same_detector():
    text = "f = Function(lambda x, **_: x, {'api_token': '$', 'url': 'https://example.org/w?X-Amz-Signature=$'})"
    assert cell(text).fingerprint() == cell(text, 400).fingerprint()


def test_a_change_that_shows_in_one_block_is_refused(run, tmp_path):
    image = np.zeros((96, 96), np.uint16)
    image[:20:2, :20:2], image[70, 70] = 900, 350

    def stages(threshold):
        return [cd.Stage(cell(PROGRAMS["closure"], threshold), block=8, halo=0)]

    first = run(stages(300), image)
    assert run(stages(300), image, first.path).summary == first.summary
    with pytest.raises(InputError, match="detector content differs"):
        run(stages(400), image, first.path)


WORKED = {
    "model.py": "from helper import T, W\ndef score(block): return block > T + W",
    "helper.py": "from lab.settings import T\nW = int(open('w.txt').read())",
    "pack/__init__.py": "from model import score",
    "lab/__init__.py": "",
    "lab/settings.py": "T = 1000",
    "w.txt": "10",
}


@pytest.mark.parametrize("target", ["model:score", "pack:score"])
def test_a_worker_that_outlives_a_run_takes_up_edits(run, project, target):
    project(WORKED)
    for change, threshold in [({}, 1010), ({"w.txt": "90"}, 1090), ({"lab/settings.py": "T = 1100"}, 1190)]:
        project(change)
        cascade = cd.Cascade([cd.Stage(Function(target), halo=0)])
        if not change:
            cd.plan(cascade, IMAGE)  # It imports the modules in the process that these workers share.
        result = run(cascade, IMAGE)
        np.testing.assert_array_equal(result.labels, reference(IMAGE, threshold))


def test_two_recipes_may_have_helpers_of_one_name(run, project):
    for folder, threshold in [("a", 1000), ("b", 1100), ("a", 1000)]:
        if not Path(folder).exists():
            model = "import helper\ndef score(block): return block > helper.T"
            project({f"{folder}/model.py": model, f"{folder}/helper.py": f"T = {threshold}"})
        result = run([cd.Stage(Function(f"{folder}/model.py:score"), halo=0)], IMAGE)
        np.testing.assert_array_equal(result.labels, reference(IMAGE, threshold))


def test_a_numba_function_is_compiled_again_with_its_new_globals():
    detector = cell(PROGRAMS["numba"])
    first = cloudpickle.loads(cloudpickle.dumps(detector))
    assert first.target(350)
    detector.target.__globals__["T"] = 400
    assert not cloudpickle.loads(cloudpickle.dumps(detector)).target(350)


WORKER = """
import pickle, sys
while sys.stdin.readline():
    try:
        print(pickle.load(open("sent", "rb")).target(0), flush=True)
    except ValueError as error:
        print(error, flush=True)
"""


def test_a_worker_process_imports_what_the_driver_saw_or_refuses(project):
    project({"mine.py": "T = 300\ndef f(x): return T"})
    sys.path.append(os.getcwd())
    mine = importlib.import_module("mine")
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WORKER], **options) as worker:

        def answer(then=None):
            Path("sent").write_bytes(cloudpickle.dumps(Function(mine.f)))
            project(then or {})
            print(file=worker.stdin, flush=True)
            return worker.stdout.readline().strip()

        assert answer() == "300"
        mine.T = 400
        assert "mine.T has another value in this program than in its file" in answer()
        project({"mine.py": "T = 400\ndef f(x): return T"})
        assert answer() == "400"
        assert "differs from the module mine" in answer(then={"mine.py": "T = 500\ndef f(x): return T"})


@pytest.mark.parametrize("name", ["~no-such-user/x", "x" * 300, "loop", "a\0b"])
def test_an_impossible_path_is_an_input_error(project, name):
    os.symlink("loop", "loop")
    os.symlink("loop.py", "loop.py")
    for make in (lambda: Ilastik(name), lambda: Torch(path=name), lambda: Function(f"{name}.py:score")):
        with pytest.raises(InputError, match=r"path|target"):
            make()


def test_a_client_or_a_buffer_that_a_function_reaches_is_left_as_it_was(client):
    buffer = bytearray(b"abc")
    detector = cd.detectors.Function(lambda block: block if client and buffer else None)
    before = detector.fingerprint()
    assert client.submit(sum, [1, 2]).result() == 3
    assert cd.detectors.Function(detector.target).fingerprint() == before
    buffer += b"d"
    assert cd.detectors.Function(detector.target).fingerprint() != before
