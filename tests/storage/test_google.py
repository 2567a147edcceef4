"""Google Cloud Storage, on a local server: credentials, for inputs and outputs."""

import json

import numpy as np
import pytest
import servers
from helpers import reference
from remote_images import NAMES, SCENE, read

import cascade_dask as cd
from cascade_dask.errors import InputError

pytestmark = pytest.mark.usefixtures("isolated")


def private(request):
    """Hands out the access token "granted", and refuses any other request that lacks it."""
    if request.path == "/token":
        return 200, json.dumps({"access_token": "granted", "expires_in": 3600}).encode(), {}
    return None if request.headers.get("Authorization") == "Bearer granted" else (401, b"", {})


@pytest.mark.parametrize("name", NAMES)
def test_google_buckets_public_and_private(root, name, tmp_path, monkeypatch):
    with servers.running(servers.google(root)) as server:
        url, options = f"gs://bucket/{name}", {"endpoint_url": server.url}
        np.testing.assert_array_equal(read(url, **options), SCENE)

        server.before = private
        with pytest.raises(InputError, match="no Google credentials were found"):
            read(url, **options)
        np.testing.assert_array_equal(read(url, token="granted", **options), SCENE)
        (tmp_path / "account.json").write_text(json.dumps(_service_account(f"{server.url}/token")))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
        np.testing.assert_array_equal(read(url, **options), SCENE)
        assert sum(request.path == "/token" for request in server.asked) == 1


def _service_account(token_uri):
    from cryptography.hazmat.primitives import serialization as s
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65537, 2048).private_bytes(s.Encoding.PEM, s.PrivateFormat.PKCS8, s.NoEncryption())
    return {
        "type": "service_account",
        "client_email": "a@b.invalid",
        "private_key": key.decode(),
        "token_uri": token_uri,
    }


def test_the_credentials_of_an_external_account_are_exchanged_for_a_token(root, tmp_path):
    (tmp_path / "identity").write_text("from the cluster")
    with servers.running(servers.google(root)) as server:
        server.before = private
        account = {
            "type": "external_account",
            "audience": "tests",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"{server.url}/token",
            "credential_source": {"file": str(tmp_path / "identity")},
        }
        (tmp_path / "account.json").write_text(json.dumps(account))
        voxels = read("gs://bucket/a.tif", endpoint_url=server.url, token=str(tmp_path / "account.json"))
    np.testing.assert_array_equal(voxels, SCENE)
    assert b"subject_token=from+the+cluster" in server.asked[0].body


def test_a_run_writes_to_a_private_bucket_and_reads_it_back(run, tmp_path, monkeypatch):
    (tmp_path / "buckets/out").mkdir(parents=True)
    with servers.running(servers.google(tmp_path / "buckets")) as server:
        server.before = private
        (tmp_path / "account.json").write_text(json.dumps(_service_account(f"{server.url}/token")))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
        stages = [cd.Stage(cd.detectors.Intensity(), level=0, threshold=1000)]
        result = run(stages, SCENE, "gs://out/run", storage_options={"endpoint_url": server.url})
        np.testing.assert_array_equal(result.labels, reference(SCENE, 1000))
        assert len(result.objects) == reference(SCENE, 1000).max()
    assert not list(tmp_path.glob("buckets/out/run/journal/**/*.*"))
