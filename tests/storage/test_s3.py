"""S3 buckets, on a real server: credentials, endpoints and regions, for inputs and outputs."""

import gzip
import io
import json
import tempfile
from urllib.parse import urlsplit

import imagecodecs
import numpy as np
import pytest
import writers as w
from helpers import reference, write_ome
from remote_images import NAMES, SCENE, WHOLE, all_text, read

import cascade_dask as cd
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box
from cascade_dask.storage.folder import Folder
from cascade_dask.storage.location import Location
from cascade_dask.storage.remote import aws_profile

pytestmark = pytest.mark.usefixtures("isolated")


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


@pytest.mark.parametrize("path", [*(f"public/{name}" for name in NAMES), "unlisted/a.zarr", "unlisted/a.tif"])
def test_a_public_bucket_needs_no_set_up_and_ignores_stale_keys(buckets, path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", buckets["endpoint_url"])
    monkeypatch.setenv("AWS_REGION", "us-east-1")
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


@pytest.mark.parametrize(
    ("encoding", "encode"),
    [("gzip", gzip.compress), ("br", imagecodecs.brotli_encode), ("zstd", imagecodecs.zstd_encode)],
)
def test_an_object_is_decoded_by_its_content_encoding(s3, encoding, encode):
    import s3fs

    s3fs.S3FileSystem(**s3).pipe_file(f"test/encoded/{encoding}", encode(SCENE.tobytes()), ContentEncoding=encoding)
    file = Location(f"s3://test/encoded/{encoding}", s3)
    assert file.content() == SCENE.tobytes()
    with pytest.raises(OSError, match="a part of it cannot be read"):
        file.read_range(0, 10)


def test_public_zarr_chunks_are_decoded_by_their_content_encoding(buckets, s3, tmp_path):
    import s3fs

    fs = s3fs.S3FileSystem(**s3)
    write_ome(tmp_path / "a", [SCENE], 64)
    for file in (file for file in (tmp_path / "a").rglob("*") if file.is_file()):
        key = f"public/encoded/{file.relative_to(tmp_path)}"
        fs.pipe_file(key, gzip.compress(file.read_bytes(), 1), ContentEncoding="gzip")
    np.testing.assert_array_equal(read("s3://public/encoded/a", **buckets), SCENE)


def test_inputs_and_outputs_take_the_endpoint_and_keys_of_a_profile(buckets, s3, tmp_path):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text(
        f"[profile lab]\nendpoint_url={s3['endpoint_url']}\nregion=us-east-1\n"
        f"aws_access_key_id={s3['key']}\naws_secret_access_key={s3['secret']}\n"
    )
    # Before any request, which would otherwise go to Amazon.
    assert Location("s3://private/a", {"profile": "lab"}).service._endpoint() == s3["endpoint_url"]
    for name in ("a.zarr", "a.tif"):
        np.testing.assert_array_equal(read(f"s3://private/{name}", profile="lab"), SCENE)
    Folder.of("s3://test/by-profile", {"profile": "lab"}).write("file", b"content")
    assert Folder.of("s3://test/by-profile", s3).read("file") == b"content"


def test_a_folder_is_read_anonymously_first_and_written_with_credentials(buckets, s3, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3["key"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3["secret"])
    for bucket in ("private", "public"):
        folder = Folder.of(f"s3://{bucket}/result", buckets)
        folder.write("summary.json", b"{}")
        assert (folder.names(), folder.read("summary.json")) == (["summary.json"], b"{}")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "stale")
    assert folder.own_files() == ["summary.json"]
    assert folder.is_file("summary.json") and not folder.is_file("run.json")
    with folder.open("summary.json") as file:
        assert file.read() == b"{}"
    with pytest.raises(PermissionError, match="SignatureDoesNotMatch"):
        folder.write("summary.json", b"[]")


def test_credentials_that_appear_after_a_failed_search_are_found(buckets, s3, monkeypatch, tmp_path):
    monkeypatch.setattr(aws_profile, "SEARCH_AGAIN_S", 0)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    file = Location("s3://private/a.tif", buckets)
    with pytest.raises(PermissionError, match="no AWS credentials were found"):
        file.read_range(0, 2)
    (tmp_path / "keys").write_text(f"[default]\naws_access_key_id={s3['key']}\naws_secret_access_key={s3['secret']}\n")
    assert file.read_range(0, 2)[0] == b"II"


def test_no_file_holds_the_keys_once_an_array_is_open(buckets, s3, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    image = cd.open_image("s3://private/a.zarr", storage_options=s3)
    image.read(0, Box.of((1, 1, 1)))
    assert not list(tmp_path.iterdir())
    np.testing.assert_array_equal(image.read(0, WHOLE)[0], SCENE)


def test_a_private_sharded_volume_tells_which_chunks_exist(s3, tmp_path):
    import s3fs

    w.cloud_volume(tmp_path / "v", [SCENE], sharded=True)
    s3fs.S3FileSystem(**s3).put(f"{tmp_path}/v/", "test/sharded/", recursive=True)
    array = cd.open_image("s3://test/sharded", storage_options=s3).sources[0].array
    assert array.exists([Box.of((1, 1, 1, 1))]) == [True]


def test_the_given_region_is_asked_where_a_bucket_lies(monkeypatch):
    """Amazon's reply is made up here, so that no request leaves the process."""
    from botocore.awsrequest import AWSResponse
    from urllib3 import HTTPResponse

    hosts = []

    def send(_, request):
        hosts.append(urlsplit(request.url).hostname)
        body = HTTPResponse(io.BytesIO(), preload_content=False)
        return AWSResponse(request.url, 403, {"x-amz-bucket-region": "us-gov-east-1"}, body)

    monkeypatch.setattr("botocore.httpsession.URLLib3Session.send", send)
    options = {"anon": True, "client_kwargs": {"region_name": "us-gov-west-1"}}
    assert Location("s3://slides/a", options).kvstore().spec["aws_region"] == "us-gov-east-1"
    assert hosts == ["slides.s3.us-gov-west-1.amazonaws.com"]
