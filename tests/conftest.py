import functools
import os
import shutil
from pathlib import Path

import pytest
from helpers import minio
from hypothesis import HealthCheck, settings

# Set before any storage library loads, and inherited by every worker.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Several processes run tests at once, and torch's threads would spin while they wait for each other's cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def client():
    """Two workers in this process, so that tests can count and script what a detector does."""
    import dask
    from distributed import Client

    # Dask's profiler calls sys._current_frames, which on early Python 3.11 can deadlock with a thread that starts.
    dask.config.set({"distributed.worker.profile.enabled": False})
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    with Client(
        n_workers=2, threads_per_worker=1, processes=False, memory_limit=0, set_as_default=False, **options
    ) as c:
        yield c


@pytest.fixture
def run(client, tmp_path):
    """`cd.run` on the shared cluster, into a new folder unless one is given. With `workers=0` it is serial."""
    import cascade_dask as cd

    folders = (tmp_path / f"out-{number}" for number in range(10**6))

    def run(cascade, image, out=None, **options):
        cascade = cascade if isinstance(cascade, cd.Cascade) else cd.Cascade(cascade)
        where = {} if "workers" in options else {"client": client}
        return cd.run(cascade, image, out or next(folders), **{**where, "progress": False, **options})

    return run


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and format samples, which cannot be part of the project."""
    if not os.environ.get("CASCADE_DASK_DATA"):
        pytest.skip("CASCADE_DASK_DATA is not set")
    return Path(os.environ["CASCADE_DASK_DATA"])


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """A real S3 server on loopback with a bucket named "test". Gives its fsspec options."""
    if shutil.which("minio") is None:
        pytest.skip("minio is not on PATH")
    with minio(tmp_path_factory.mktemp("minio")) as options:
        yield options


@pytest.fixture
def deep_tree(monkeypatch):
    """Groups, leaves and parts of the table so small that objects span several of each."""
    from cascade_dask.engine import groups
    from cascade_dask.engine.merge import files, tree

    monkeypatch.setattr(groups, "_GROUP_BLOCKS", 2)
    monkeypatch.setattr(tree, "LEAF_GROUPS", 3)
    monkeypatch.setattr(tree, "FAN_IN", 3)
    monkeypatch.setattr(tree, "PART_ROWS", 16)
    monkeypatch.setattr(tree, "BORDER_ROWS", 2**10)
    monkeypatch.setattr(files, "SAMPLE_EVERY", 4)


@pytest.fixture(scope="session")
def of_kind(client, tmp_path_factory):
    """Gives the case and the result for one of `kinds.KINDS`. Each runs once, so tests must not change it."""
    from kinds import finished

    return functools.cache(lambda kind: finished(kind, tmp_path_factory.mktemp(kind), client))


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium, with WebGL in software. Playwright holds the thread's event loop, so it ends with a module."""
    from playwright.sync_api import sync_playwright

    if (path := shutil.which("chromium")) is None:
        pytest.skip("chromium is not on PATH")
    flags = ["--disable-quic", "--enable-unsafe-swiftshader", "--use-angle=swiftshader"]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)
