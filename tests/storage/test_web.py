"""Web servers, and what all remote storage shares: retries, dead servers, and the bytes fetched."""

import base64
import itertools
import socket
import time

import imagecodecs
import numpy as np
import pytest
import servers
from helpers import free_port
from remote_images import NAMES, SCENE, WHOLE, all_text, read

import cascade_dask as cd
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box
from cascade_dask.image.formats import tensorstored
from cascade_dask.storage.location import Location
from cascade_dask.storage.remote import transport

pytestmark = pytest.mark.usefixtures("isolated")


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


@pytest.mark.parametrize("url", [*(f"http://{{}}/bucket/{name}" for name in NAMES), "s3://bucket/a.tif"])
@pytest.mark.parametrize("fault", ["throttled", "broken"])
def test_throttling_and_broken_transfers_are_tried_again(root, url, fault):
    seen = set()
    tiff_requests = itertools.count()

    def fail_once(request):
        """Fails the first request for each range of each file; of a TIFF's many, only every tenth."""
        span = request.headers.get("Range")
        if (request.path, span) in seen:
            return None
        seen.add((request.path, span))
        if request.path.endswith(".tif") and next(tiff_requests) % 10:
            return None
        if fault == "throttled":
            return 503, b"<Error><Code>SlowDown</Code></Error>", {}
        return 206 if span else 200, b"cut", {"Content-Length": 99}

    with servers.running(servers.files(root)) as server:
        server.before = fail_once
        options = {"endpoint_url": server.url, "client_kwargs": {"region_name": "us-east-1"}}
        np.testing.assert_array_equal(read(url.format(server.host), **options), SCENE)


@pytest.mark.parametrize("url", ["http://{}/a.zarr", "http://{}/a.tif", "s3://bucket/a.zarr", "gs://bucket/a"])
def test_a_dead_endpoint_is_told(url):
    host = f"127.0.0.1:{free_port()}"
    with pytest.raises(InputError, match=f"{host} does not answer"):
        read(url.format(host), endpoint_url=f"http://{host}", client_kwargs={"region_name": "us-east-1"})


def test_a_silent_endpoint_is_given_up(monkeypatch):
    monkeypatch.setattr(transport, "SILENCE_S", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(InputError, match=r"does not answer.*Timeout"):
        read(f"http://127.0.0.1:{silent.getsockname()[1]}/a.zarr")


@pytest.mark.parametrize("name", NAMES)
def test_a_server_that_falls_silent_fails_the_read(root, name, monkeypatch):
    with servers.running(servers.files(root)) as server:
        image = cd.open_image(f"{server.url}/bucket/{name}")
        monkeypatch.setattr(transport, "SILENCE_S", 0.2)
        monkeypatch.setattr(tensorstored, "CHECK_SERVER_S", 0.1)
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


def test_a_stalled_transfer_is_given_up_and_the_next_read_starts_afresh(root, monkeypatch):
    with servers.running(servers.files(root)) as server, monkeypatch.context() as patch:
        image = cd.open_image(f"{server.url}/bucket/a.zarr")
        image.read(0, Box.of((1, 1, 1)))
        patch.setattr(tensorstored, "CHECK_SERVER_S", 0.05)
        patch.setattr(tensorstored, "STALLED_S", 0.1)
        server.before = lambda request: time.sleep(30) if "/c/" in request.path else None
        with pytest.raises(TimeoutError, match="has not ended"):
            image.read(0, WHOLE)
        patch.undo()
        server.before = lambda request: None
        np.testing.assert_array_equal(image.read(0, WHOLE)[0], SCENE)


@pytest.mark.parametrize(("encoding", "encode"), [("br", imagecodecs.brotli_encode), ("zstd", imagecodecs.zstd_encode)])
def test_a_file_is_decoded_by_its_content_encoding(encoding, encode):
    body = encode(SCENE.tobytes())
    with servers.running(lambda request: (200, body, {"Content-Encoding": encoding})) as server:
        assert Location(f"{server.url}/chunk", {}).content() == SCENE.tobytes()
        body = body[: len(body) // 2]
        with pytest.raises(OSError, match=f"not valid {encoding}"):
            Location(f"{server.url}/chunk", {}).content()


def test_a_proxy_from_the_environment_is_used(monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with servers.running(lambda request: (200, b"by proxy", {})) as proxy:
        monkeypatch.setenv("http_proxy", f"me:secret@{proxy.host}")
        # A port of its own, since the proxy of a server is looked up once.
        assert Location(f"http://127.0.0.2:{free_port()}/file", {}).content() == b"by proxy"
    assert proxy.asked[0].headers["Proxy-Authorization"] == f"Basic {base64.b64encode(b'me:secret').decode()}"


def test_spans_that_adjoin_are_one_request(root):
    content = (root / "bucket/a.tif").read_bytes()
    spans = [(5000, 10), (0, 100), (104, 50), (20, 10), (0, 100)]
    with servers.running(servers.files(root)) as server:
        parts = Location(f"{server.url}/bucket/a.tif", {}).parts(spans)
    assert parts == [content[start : start + size] for start, size in spans]
    assert sorted(request.headers["Range"] for request in server.asked) == ["bytes=0-153", "bytes=5000-5009"]
