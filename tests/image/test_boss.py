"""BossDB, against a local server that follows its documented API."""

import contextlib
import itertools

import numpy as np
import pytest
import servers
import writers as w
from helpers import blobs, pyramid, reference

import cascade_dask as cd
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box
from cascade_dask.storage.remote import transport

URI = "bossdb://col/exp/chan"
SCENE = blobs((20, 31, 530), share=0.01)
LEVELS = pyramid(SCENE, [(1, 2, 2), (1, 4, 4)])
CASCADE = [cd.Stage(cd.detectors.Intensity(), level=level, threshold=1000) for level in (2, 0)]


@pytest.fixture
def boss(monkeypatch, tmp_path):
    """Starts a server, and points intern's variables at it."""
    monkeypatch.setattr(transport, "RETRY_S", 0.6)
    monkeypatch.setenv("HOME", str(tmp_path))
    with contextlib.ExitStack() as stack:

        def start(levels=LEVELS, **options):
            server = stack.enter_context(servers.running(servers.boss(levels, **options)))
            for name, value in {"PROTOCOL": "http", "HOST": server.host, "TOKEN": "public"}.items():
                monkeypatch.setenv(f"INTERN_{name}", value)
            return server

        yield start


@pytest.mark.parametrize("start", [(0, 0, 0), (7, 0, 0)])
def test_cutouts_give_the_voxels_that_intern_reads(boss, start):
    from intern.remote.boss import BossRemote

    boss(start=start)
    image, remote = cd.open_image(URI), BossRemote()
    channel = remote.get_channel("chan", "col", "exp")
    assert (image.location, image.axes, image.origin) == (URI, ("z", "y", "x"), start)
    for index, level in enumerate(image.levels):
        assert (level.shape, level.factors) == (LEVELS[index].shape, (1, 2**index, 2**index))
        assert level.voxel_size == (0.04, 0.008 * 2**index, 0.004 * 2**index)
        spans = [[a, a + n] for a, n in zip(start, level.shape, strict=True)]
        theirs = remote.get_cutout(channel, index, *spans[::-1], parallel=False)
        np.testing.assert_array_equal(image[index], theirs)
        np.testing.assert_array_equal(theirs, LEVELS[index])


def test_a_throttled_run_finishes_and_asks_for_whole_cuboids_once(boss, run):
    server, turns = boss(), itertools.cycle([429, None, 502, None])
    image = cd.open_image(URI)
    server.before = lambda request: (status := next(turns)) and (status, b"", {"Retry-After": "0"})
    np.testing.assert_array_equal(run(CASCADE, image).labels, reference(SCENE, 1000))
    asked = {request.path.split("chan/")[1] for request in server.asked if "/cutout/col/exp/chan/0" in request.path}
    assert asked == {f"0/{x}/0:31/{z}/" for x in ("0:512", "512:530") for z in ("0:16", "16:20")}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ((500, b'{"message": "Out of memory"}', {}), r"HTTP 500 \(Out of memory\)"),
        ((404, b"", {}), "HTTP 404"),
        ((413, b"", {}), "HTTP 413"),
        ((200, b"<html>Down for maintenance</html>", {}), "not a blosc buffer"),
    ],
)
def test_a_failed_cutout_is_an_error(boss, fault, message):
    server = boss()
    image = cd.open_image(URI)
    server.before = lambda request: fault
    with pytest.raises(OSError, match=message):
        image.read(0, Box.of((1, 1, 1)))


def test_a_failed_cutout_fails_the_run(boss, run):
    boss().before = lambda request: (403, b"", {}) if "/cutout/" in request.path else None
    with pytest.raises(cd.CascadeError, match="HTTP 403"):
        run(CASCADE, URI)


def test_tokens_are_found_as_intern_finds_them(boss, monkeypatch, tmp_path):
    from intern.remote.boss import BossRemote

    server = boss(token="private-token")
    with pytest.raises(InputError, match=r"private, or the token is wrong.*Missing permissions.*INTERN_TOKEN"):
        cd.open_image(URI)
    assert len(cd.open_image(URI, storage_options={"token": "private-token"})) == 3
    monkeypatch.setenv("INTERN_TOKEN", "private-token")
    assert "private-token" not in repr(cd.open_image(URI).sources)
    # The file comes before the variables, and a service's section before the default one.
    monkeypatch.setenv("INTERN_TOKEN", "stale")
    (tmp_path / ".intern").mkdir()
    tokens = {"Default": "stale", "Project Service": "private-token", "Volume Service": "private-token"}
    sections = (f"[{name}]\nprotocol = http\nhost = {server.host}\ntoken = {token}\n" for name, token in tokens.items())
    (tmp_path / ".intern/intern.cfg").write_text("".join(sections))
    assert BossRemote().get_channel("chan", "col", "exp").datatype == "uint16"
    np.testing.assert_array_equal(cd.open_image(URI)[2], LEVELS[2])
    other = boss()
    assert len(cd.open_image(f"bossdb://{other.url}/col/exp/chan")) == 3
    assert {request.headers["Authorization"] for request in other.asked} == {"Token public"}


def test_levels_that_were_not_built_are_computed(boss):
    boss(status="NOT_DOWNSAMPLED")
    image = cd.open_image(URI)
    assert len(image) == 1 and np.asarray(image[1]).mean() == pytest.approx(SCENE.mean(), rel=0.01)
    with pytest.raises(InputError, match="no resolution 1; those built are 0"):
        cd.open_image(f"{URI}/1")


def test_a_frame_that_does_not_start_at_zero(boss, run):
    boss(start=(3, 600, 500))
    with pytest.warns(cd.CascadeWarning, match="resolution 1 and coarser"):
        image = cd.open_image(URI)
    np.testing.assert_array_equal(image[0], SCENE)
    assert (len(image), image.origin) == (1, (3, 600, 500))


@pytest.mark.parametrize(("uri", "options"), [(f"{URI}/1", {}), (URI, {"base_resolution": 1})])
def test_a_resolution_becomes_level_0(boss, uri, options):
    boss(times=2, **options)
    image = cd.open_image(uri, time=1)
    assert (len(image), image.levels[0].voxel_size) == (2, (0.04, 0.016, 0.008))
    np.testing.assert_array_equal(image[0], LEVELS[1] + 1)


def test_a_cloudvolume_channel_is_read_from_the_path_that_it_names(boss, tmp_path):
    w.cloud_volume(tmp_path / "open-data/elsewhere/em", LEVELS, sharded=True, offset=(5, 64, 128), chunk=(16, 32, 128))
    api = boss(storage_type="cloudvol", bucket="open-data", cv_path="elsewhere/em")
    with servers.running(servers.files(tmp_path)) as bucket:
        image = cd.open_image(URI, storage_options={"endpoint_url": bucket.url})
        assert (image.location, image.origin, len(image)) == (URI, (5, 64, 128), 3)
        np.testing.assert_array_equal(image[0], SCENE)
        assert cd.open_image(f"{URI}/2", storage_options={"endpoint_url": bucket.url}).origin == (5, 16, 32)
    assert len(api.asked) == 2 and not any("Authorization" in request.headers for request in bucket.asked)


def test_a_cloudvolume_channel_that_names_no_bucket_is_read_in_cutouts(boss):
    boss(storage_type="cloudvol", bucket=None, cv_path="elsewhere/em")
    np.testing.assert_array_equal(cd.open_image(URI)[2], LEVELS[2])


@pytest.mark.parametrize(
    ("uri", "message"), [("bossdb://col/exp", "must be bossdb://"), (f"{URI}nel", "does not exist")]
)
def test_a_wrong_address_is_told(boss, uri, message):
    boss()
    with pytest.raises(InputError, match=message):
        cd.open_image(uri)
