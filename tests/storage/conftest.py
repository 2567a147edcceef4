import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import writers as w
from helpers import pyramid, write_ome
from remote_images import SCENE
from user_project import IMAGE, KEPT, RECIPE, STAGES, VOXELS, contents

import cascade_dask as cd
from cascade_dask.image.formats import tensorstored
from cascade_dask.storage.remote import transport


@pytest.fixture
def isolated(monkeypatch, tmp_path):
    """Short waits, and no credentials but those that a test gives."""
    monkeypatch.setattr(transport, "RETRY_S", 0.6)
    monkeypatch.setattr(tensorstored, "RETRIES", {"max_retries": 3, "initial_delay": "0.01s", "max_delay": "0.02s"})
    monkeypatch.setenv("HOME", str(tmp_path))
    # On a machine of Google's, gcsfs would otherwise ask its metadata server what kind of machine that is.
    monkeypatch.setenv("GCSFS_NO_TELEMETRY", "1")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    for name in ("GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    """A folder that holds `bucket`, with the scene under each of `remote_images.NAMES`."""
    bucket = tmp_path_factory.mktemp("storage") / "bucket"
    write_ome(bucket / "a.zarr", [SCENE], 32, shards=(32, 64, 64))
    tifffile.imwrite(bucket / "a.tif", SCENE, tile=(32, 32), compression="zlib")
    w.planes(bucket / "planes", [SCENE])
    return bucket.parent


@pytest.fixture(scope="session")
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
