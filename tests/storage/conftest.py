import pytest
import tifffile
import writers as w
from helpers import write_ome
from remote_images import SCENE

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
