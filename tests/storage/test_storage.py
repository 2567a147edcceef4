"""Buckets and web servers: credentials, throttling, dead endpoints, and the bytes fetched."""

import base64
import itertools
import json
import socket
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import servers
import tifffile
import writers as w
from helpers import blobs, free_port, reference, write_ome

import cascade_dask as cd
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box
from cascade_dask.image.formats import tensorstored
from cascade_dask.image.scratch.levels import decoded_once
from cascade_dask.storage import services, web
from cascade_dask.storage.location import Location

SCENE = blobs((20, 70, 90), share=0.01)
WHOLE = Box.of(SCENE.shape)
NAMES = ["a.zarr", "a.tif", "planes"]


@pytest.fixture(autouse=True)
def impatient(monkeypatch, tmp_path):
    """Short waits, and no credentials but those that a test gives."""
    monkeypatch.setattr(web, "PATIENCE_S", 0.6)
    monkeypatch.setattr(tensorstored, "RETRIES", {"max_retries": 3, "initial_delay": "0.01s", "max_delay": "0.02s"})
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG"):
        monkeypatch.delenv(name, raising=False)
    services._google_credentials.cache_clear()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Holds `bucket`, with an image for each way of fetching."""
    bucket = tmp_path_factory.mktemp("storage") / "bucket"
    write_ome(bucket / "a.zarr", [SCENE], 32, shards=(32, 64, 64))
    tifffile.imwrite(bucket / "a.tif", SCENE, tile=(32, 32), compression="zlib")
    w.planes(bucket / "planes", [SCENE])
    return bucket.parent


@pytest.fixture(scope="module")
def buckets(s3, root):
    """Adds the buckets `private`, `public`, and `unlisted`, which is public but cannot be listed."""
    import s3fs

    fs = s3fs.S3FileSystem(**s3)
    for name, actions in (("private", []), ("public", ["GetObject", "ListBucket"]), ("unlisted", ["GetObject"])):
        fs.mkdir(name)
        fs.put(f"{root}/bucket/", f"{name}/", recursive=True)
        rule = {"Effect": "Allow", "Principal": {"AWS": ["*"]}, "Action": [f"s3:{action}" for action in actions]}
        rule["Resource"] = [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]
        if actions:
            fs.call_s3(
                "put_bucket_policy", Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]})
            )
    return {"endpoint_url": s3["endpoint_url"], "client_kwargs": s3["client_kwargs"]}


def read(url, **options):
    return cd.open_image(url, storage_options=options).read(0, WHOLE)[0]


def all_text(caught):
    return "".join(traceback.format_exception(caught.value, limit=0))


@pytest.mark.parametrize("path", [*(f"public/{name}" for name in NAMES), "unlisted/a.zarr", "unlisted/a.tif"])
def test_a_public_bucket_needs_no_set_up_and_ignores_stale_keys(buckets, path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", buckets["endpoint_url"])
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "stale")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "stale")
    np.testing.assert_array_equal(read(f"s3://{path}"), SCENE)


@pytest.mark.parametrize("name", NAMES)
def test_a_private_bucket_takes_keys_from_variables_or_a_profile(buckets, s3, name, monkeypatch, tmp_path):
    with pytest.raises(InputError, match="not public, and no AWS credentials were found"):
        read(f"s3://private/{name}", **buckets)
    (tmp_path / "keys").write_text(f"[lab]\naws_access_key_id={s3['key']}\naws_secret_access_key={s3['secret']}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    np.testing.assert_array_equal(read(f"s3://private/{name}", profile="lab", **buckets), SCENE)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3["key"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3["secret"])
    np.testing.assert_array_equal(read(f"s3://private/{name}", **buckets), SCENE)


def test_temporary_keys_are_renewed_during_a_read(buckets, s3):
    import botocore.session

    keys = {"aws_access_key_id": s3["key"], "aws_secret_access_key": s3["secret"]}
    sts = botocore.session.Session().create_client("sts", "us-east-1", endpoint_url=s3["endpoint_url"], **keys)
    role = sts.assume_role(RoleArn="arn:aws:iam::000000000000:role/any", RoleSessionName="test")["Credentials"]
    image = cd.open_image("s3://private/a.zarr", storage_options=s3)
    image.read(0, Box.of((1, 1, 1)))
    options = image.sources[0].array.location.options
    options.update(key=role["AccessKeyId"], secret="wrong-secret", token=role["SessionToken"])
    with pytest.raises(PermissionError) as caught:
        image.read(0, WHOLE)
    assert role["SessionToken"] not in all_text(caught) and "wrong-secret" not in all_text(caught)
    options["secret"] = role["SecretAccessKey"]
    np.testing.assert_array_equal(image.read(0, WHOLE)[0], SCENE)


@pytest.mark.parametrize(
    ("path", "message"),
    [("private/a.zarr", "SignatureDoesNotMatch"), ("private/a.tif", "SignatureDoesNotMatch")],
)
def test_wrong_keys_are_told_but_not_shown(buckets, s3, path, message):
    with pytest.raises(InputError, match=message) as caught:
        read(f"s3://{path}", **s3 | {"secret": "wrong-secret"})
    assert "wrong-secret" not in all_text(caught)


@pytest.mark.parametrize(("path", "message"), [("private/b", "does not exist"), ("nowhere/a.zarr", "NoSuchBucket")])
def test_a_wrong_address_is_told(buckets, s3, path, message):
    with pytest.raises(InputError, match=message):
        read(f"s3://{path}", **s3)


def test_a_listing_is_never_stale(buckets, s3):
    import s3fs

    fs = s3fs.S3FileSystem(**s3)
    for count in (1, 2):
        fs.copy(f"private/planes/brain 7_z{count}.tif", f"private/growing/{count}.tif")
        assert cd.open_image("s3://private/growing", storage_options=s3).levels[0].shape[0] == count


@pytest.mark.parametrize("compress", ["gzip", "br"])
def test_cloudvolume_s_compressed_chunks_on_s3(s3, run, compress, tmp_path):
    from cloudfiles import paths

    secrets = {"AWS_ACCESS_KEY_ID": s3["key"], "AWS_SECRET_ACCESS_KEY": s3["secret"], "AWS_DEFAULT_REGION": "us-east-1"}
    paths.add_alias(f"minio{compress}", f"s3://{s3['endpoint_url']}")
    w.cloud_volume(f"minio{compress}://test/{compress}", [SCENE], compress=compress, secrets=secrets)
    image = cd.open_image(f"precomputed://s3://test/{compress}", storage_options=s3)
    result = run([cd.Stage(cd.detectors.Intensity(), level=0, threshold=1000)], image, tmp_path / "out")
    np.testing.assert_array_equal(result.labels, reference(SCENE, 1000))
    assert not any(s3["secret"].encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


@pytest.mark.parametrize("name", NAMES)
def test_google_buckets_public_and_private(root, name, tmp_path, monkeypatch):
    with servers.running(servers.files(root)) as server:
        url, options = f"gs://bucket/{name}", {"endpoint_url": server.url}
        np.testing.assert_array_equal(read(url, **options), SCENE)

        def guard(request):
            if request.path == "/token":
                return 200, json.dumps({"access_token": "granted", "expires_in": 3600}).encode(), {}
            return None if request.headers.get("Authorization") == "Bearer granted" else (401, b"", {})

        server.before = guard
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


@pytest.mark.parametrize("name", NAMES)
def test_passwords_queries_and_headers_are_sent_but_never_shown(root, name):
    basic = f"Basic {base64.b64encode(b'me:hunter@2').decode()}"

    def guard(request):
        sent = request.headers.get("Authorization"), request.query.get("sig"), request.headers.get("X-Key")
        return None if sent == (basic, "signed", "header-secret") else (403, b"", {})

    with servers.running(servers.files(root)) as server:
        server.before = guard
        url = f"http://me:hunter%402@{server.host}/bucket/{name}?sig=signed"
        image = cd.open_image(url, storage_options={"headers": {"X-Key": "header-secret"}})
        assert image.location == f"{server.url}/bucket/{name}"
        np.testing.assert_array_equal(image.read(0, Box.of((1, 9, 9)))[0], SCENE[:1, :9, :9])
        server.before = lambda request: (400, f"<Error>{request.headers} {request.query}</Error>".encode(), {})
        with pytest.raises(OSError) as caught:
            image.read(0, WHOLE)
    for secret in ("hunter", "signed", "header-secret", basic):
        assert secret not in all_text(caught) + repr(image) + repr(image.sources)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("fault", [(503, b"<Code>SlowDown</Code>", {}), (200, b"cut", {"Content-Length": 99})])
def test_throttling_and_broken_transfers_are_tried_again(root, name, fault):
    seen = set()

    def first_time(request):
        key = request.path, request.headers.get("Range")
        status = 206 if key[1] and fault[0] == 200 else fault[0]
        return (
            None if key in seen or seen.add(key) or request.path.endswith(".tif") * next(calm) else (status, *fault[1:])
        )

    calm = itertools.cycle([0] + [1] * 9)
    with servers.running(servers.files(root)) as server:
        server.before = first_time
        np.testing.assert_array_equal(read(f"{server.url}/bucket/{name}"), SCENE)


@pytest.mark.parametrize("url", ["http://{}/a.zarr", "http://{}/a.tif", "s3://bucket/a.zarr", "gs://bucket/a"])
def test_a_dead_endpoint_is_told(url):
    host = f"127.0.0.1:{free_port()}"
    with pytest.raises(InputError, match=f"{host} does not answer"):
        read(url.format(host), endpoint_url=f"http://{host}")


def test_a_silent_endpoint_is_given_up(monkeypatch):
    monkeypatch.setattr(web, "SILENCE_S", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(InputError, match="ReadTimeout"):
        read(f"http://127.0.0.1:{silent.getsockname()[1]}/a.zarr")


@pytest.mark.parametrize("name", NAMES)
def test_a_server_that_falls_silent_fails_the_read(root, name, monkeypatch):
    with servers.running(servers.files(root)) as server:
        image = cd.open_image(f"{server.url}/bucket/{name}")
        monkeypatch.setattr(web, "SILENCE_S", 0.2)
        monkeypatch.setattr(tensorstored, "LOOK_S", 0.1)
        server.before = lambda request: time.sleep(3)
        with pytest.raises(OSError, match="does not answer"):
            image.read(0, WHOLE)


@pytest.mark.parametrize("name", ["a.zarr", "a.tif"])
def test_a_server_without_byte_ranges_is_not_misread(root, name):
    with (
        servers.running(servers.files(root, ranges=False)) as server,
        pytest.raises((InputError, OSError), match=r"(?i)range"),
    ):
        cd.open_image(f"{server.url}/bucket/{name}").read(0, Box((0, 32, 32), (9, 40, 40)))


@pytest.mark.parametrize("write", [write_ome, w.cloud_volume, w.n5])
def test_halos_fetch_no_chunk_twice_and_none_that_is_not_needed(tmp_path, write):
    write(tmp_path / "v", [SCENE])
    with servers.running(servers.files(tmp_path)) as server:
        image = cd.open_image(f"{server.url}/v")
        image.read(0, Box((19, 69, 89), SCENE.shape))
        server.asked.clear()
        area = Box((0, 0, 0), (8, 48, 48))
        for block in area.tiles((4, 16, 16)):
            image.read(0, block.grow((2, 2, 2)).intersect(WHOLE))
    assert len(server.asked) == area.grow((2, 2, 2)).intersect(WHOLE).cells(image.levels[0].chunks).size


@pytest.mark.parametrize("room", [2**29, 2**17])
def test_workers_of_one_machine_fetch_a_chunk_once_between_them(tmp_path, monkeypatch, room):
    """With little room, chunks are dropped and fetched again, but are never mixed up."""
    monkeypatch.setattr("cascade_dask.image.scratch.chunks._PAGE_BYTES", 2**14)
    write_ome(tmp_path / "a", [SCENE], 16)
    (scratch := tmp_path / "scratch").mkdir()
    with servers.running(servers.files(tmp_path)) as server, ThreadPoolExecutor(4) as workers, ExitStack() as stack:
        images = [decoded_once(cd.open_image(f"{server.url}/a"), str(scratch), "a", room) for _ in range(4)]
        for voxels in workers.map(lambda image: image.read(0, WHOLE), list(map(stack.enter_context, images))):
            np.testing.assert_array_equal(voxels[0], SCENE)
        assert 0 < sum(file.stat().st_size for file in scratch.glob("*/0-*")) <= room
    fetched = [request.path for request in server.asked if "/c/" in request.path]
    assert len(set(fetched)) == 60 and (len(fetched) == 60 or room == 2**17)
    assert not list(scratch.iterdir())


def test_a_tiff_whose_headers_fail_on_a_worker_is_not_read_short(root):
    with servers.running(servers.files(root)) as server:
        image = cd.open_image(f"{server.url}/bucket/a.tif")
        server.before = lambda request: None if request.headers["Range"].startswith("bytes=0-") else (403, b"", {})
        with pytest.raises(OSError):
            image.read(0, WHOLE)
        server.before = lambda request: None
        np.testing.assert_array_equal(image.read(0, WHOLE)[0], SCENE)


def test_other_protocols_go_through_fsspec(root):
    import fsspec

    fsspec.filesystem("memory").put(f"{root}/bucket/", "/images/", recursive=True)
    for name in NAMES:
        np.testing.assert_array_equal(read(f"memory://images/{name}"), SCENE)


@pytest.mark.parametrize(
    ("pasted", "meant"),
    [
        ("precomputed://gs://bucket/em/", "gs://bucket/em"),
        ("n5://s3://bucket/a.n5/em", "s3://bucket/a.n5/em"),
        ("https://host.invalid/a.zarr/|zarr3:", "https://host.invalid/a.zarr"),
        ("/bil/data/2b/da/id/CH1/", "https://download.brainimagelibrary.org/2b/da/id/CH1"),
    ],
)
def test_addresses_as_viewers_and_archives_show_them(pasted, meant):
    assert str(Location.of(pasted, {})) == meant


def test_amazon_is_addressed_in_the_bucket_s_region(monkeypatch):
    monkeypatch.setattr(web, "request", lambda *_: web.Reply(301, {"x-amz-bucket-region": "us-west-2"}, b""))
    addresses = [services.S3(f"s3://{bucket}/a b", {"anon": True}).address() for bucket in ("slides", "my.slides")]
    assert addresses == [
        "https://slides.s3.us-west-2.amazonaws.com/a%20b",
        "https://s3.us-west-2.amazonaws.com/my.slides/a%20b",
    ]
