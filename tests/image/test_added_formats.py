"""Formats that a script registers or a package installs, with the example from the manual."""

import dataclasses
import os
import re
import struct
import subprocess
import sys
import tomllib
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import servers
import tifffile
from helpers import cli

import cascade_dask as cd
from cascade_dask.errors import InputError
from cascade_dask.formats import Format, StoredImage, StoredLevel, library_array, register_format
from cascade_dask.geometry import Box
from cascade_dask.image.formats import registry

PAGE = (Path(__file__).parents[2] / "docs/extending/format.md").read_text()
MODULE, SCRIPT, PYPROJECT = re.findall(r"^```(?:python|toml)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
VOXELS = np.arange(4 * 6 * 8, dtype="<u2").reshape(4, 6, 8)


@pytest.fixture(autouse=True)
def no_added_formats(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    registry.installed_formats.cache_clear()
    yield
    registry.installed_formats.cache_clear()
    sys.modules.pop("toy_format", None)


@pytest.fixture
def toy(tmp_path):
    """The manual's format, whose file a.toy holds `VOXELS`."""
    names = {"__name__": "__main__"}
    exec(MODULE, names)
    (tmp_path / "a.toy").write_bytes(struct.pack(names["HEADER"], b"TOY1", *VOXELS.shape, 2, 1, 1) + VOXELS.tobytes())
    return names["TOY"]


def install(folder, module=MODULE):
    """Lay out a package with the manual's entry point in `folder`, as pip would."""
    ((group, entries),) = tomllib.loads(PYPROJECT)["project"]["entry-points"].items()
    (info := folder / "toy_format-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy-format\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{group}]\ntoy = {entries['toy']}\n")
    (folder / "toy_format.py").write_text(module)
    return folder


def voxels(source, **options):
    """Level 0, as a worker reads it."""
    image = cloudpickle.loads(cloudpickle.dumps(cd.open_image(source, **options)))
    return image.read(0, Box.of(image.levels[0].shape))[0]


def test_a_script_s_own_format_reaches_workers_and_cohorts(tmp_path):
    script = MODULE + SCRIPT.replace("from toy_format import HEADER, TOY\n", "")
    script = script.replace('"cubes")', '"cubes", workers=1)')
    script += """
voxels[:, 32:] = 0
open("one.toy", "wb").write(struct.pack(HEADER, b"TOY1", *voxels.shape, 2.0, 0.5, 0.5) + voxels.tobytes())
cd.run_cohort(cascade, "*.toy", "cohort", workers=1)
masked = cd.Cascade([cd.Stage(cd.detectors.Mask("one.toy")), *cascade.stages])
print("under the mask:", cd.run(masked, image, "masked", workers=1).count)
"""
    (tmp_path / "script.py").write_text(script)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "2 (2.0, 0.5, 0.5)" in done.stdout
    assert "under the mask: 1" in done.stdout
    assert [len(cd.open_result(tmp_path / "cohort/images" / name).objects) for name in ("cubes", "one")] == [2, 1]


def test_an_installed_format_is_read_on_the_command_line(toy, tmp_path):
    path = os.pathsep.join([str(install(tmp_path / "site")), str(Path(cd.__file__).parents[1])])
    (tmp_path / "recipe.toml").write_text('[[stage]]\nthreshold = 99.5\ndetector = "intensity"\n')
    command = ("run", "recipe.toml", "a.toy", "-o", "out", "--workers", 1)
    done = cli(*command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path})
    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(cd.open_result(tmp_path / "out").labels, VOXELS >= 100)


def test_a_format_is_known_by_its_suffix_or_its_signature_on_any_storage(toy, tmp_path):
    with pytest.raises(InputError, match="is not an image that can be read"):
        cd.open_image(tmp_path / "a.toy")
    register_format(toy)
    (tmp_path / "bare").write_bytes((tmp_path / "a.toy").read_bytes())
    with servers.running(servers.files(tmp_path)) as server:
        for source in (tmp_path / "a.toy", tmp_path / "bare", f"{server.url}/a.toy", f"{server.url}/bare"):
            np.testing.assert_array_equal(voxels(source), VOXELS)
    with pytest.raises(InputError, match="holds one image"):
        cd.open_image(tmp_path / "a.toy", series=1)


def test_a_preview_beside_an_added_format_s_file_is_not_the_image(toy, tmp_path):
    register_format(toy)
    tifffile.imwrite(tmp_path / "preview.tif", VOXELS[0])
    with pytest.raises(InputError, match=r"holds a\.toy, preview\.tif. Give the path of one of: Toy"):
        cd.open_image(tmp_path)


def test_an_installed_format_replaces_a_refusal_but_no_built_in_reader(toy, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install(tmp_path / "site", MODULE.replace('[".toy"]', '[".czi", ".tif"]')))
    tifffile.imwrite(tmp_path / "a.tif", VOXELS[0])
    np.testing.assert_array_equal(voxels(tmp_path / "a.tif"), VOXELS[0])
    assert "toy_format" not in sys.modules
    np.testing.assert_array_equal(voxels((tmp_path / "a.toy").rename(tmp_path / "a.czi")), VOXELS)


def test_a_registered_format_comes_first_and_may_decline(toy, tmp_path):
    def open_if_toy(request):
        return toy.open(request) if request.path.endswith("toy.tif") else None

    register_format(dataclasses.replace(toy, open=open_if_toy, suffixes=[".tif"]))
    tifffile.imwrite(tmp_path / "a.tif", VOXELS[0])
    np.testing.assert_array_equal(voxels((tmp_path / "a.toy").rename(tmp_path / "toy.tif")), VOXELS)
    np.testing.assert_array_equal(voxels(tmp_path / "a.tif"), VOXELS[0])
    with servers.running(servers.files(tmp_path)) as server, pytest.raises(InputError, match="only from a disk"):
        cd.open_image(f"{server.url}/toy.tif")


def test_a_format_of_folders_with_series_and_one_of_addresses(toy, tmp_path):
    def open_member(request):
        name = request.names[request.pick_series(request.names)]
        return toy.open(dataclasses.replace(request, location=request.location / name))

    def open_address(request):
        return toy.open(dataclasses.replace(request, location=type(request.location)(str(tmp_path / "a.toy"), {})))

    register_format(Format("Toys", open_member, is_own_folder=lambda folder: "a.toy" in folder.names, has_series=True))
    register_format(Format("Toy service", open_address, schemes=["toy"]))
    (tmp_path / "b.toy").touch()
    with pytest.raises(InputError, match=r"0 \(a.toy\), 1 \(b.toy\)"):
        cd.open_image(tmp_path)
    np.testing.assert_array_equal(voxels(tmp_path, series="a.toy"), VOXELS)
    np.testing.assert_array_equal(voxels("toy://a"), VOXELS)


@pytest.mark.parametrize(("module", "message"), [("import no_such_library", "no_such_library"), ("TOY = 3", "a int")])
def test_a_broken_entry_point_is_named(toy, tmp_path, monkeypatch, module, message):
    monkeypatch.syspath_prepend(install(tmp_path / "site", module))
    with pytest.raises(InputError, match=rf"toy \(toy_format:TOY\) cannot be loaded.*{message}"):
        cd.open_image(tmp_path / "a.toy")


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "no file can be recognised"), ({"suffixes": ".a"}, "a list"), ({"signatures": [(1024, b"a")]}, "first 1024")],
)
def test_a_format_that_could_never_match_rightly_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        Format("A", print, **options)


@pytest.mark.parametrize("chunk", [VOXELS[0], VOXELS[:1].astype(float)], ids=["shape", "type"])
def test_a_chunk_of_the_wrong_kind_is_an_error(toy, tmp_path, chunk):
    def open_wrongly(request):
        location = request.location
        array = library_array(location, VOXELS.shape, "u2", (1, 6, 8), open=location.open, read=lambda *_: chunk)
        return StoredImage(str(location), [StoredLevel(array)])

    register_format(dataclasses.replace(toy, open=open_wrongly))
    with pytest.raises(OSError, match=r"must give uint16 of shape \(1, 6, 8\)"):
        voxels(tmp_path / "a.toy")
