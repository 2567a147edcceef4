"""Buckets at Amazon S3, or at any server that speaks its protocol."""

from typing import TYPE_CHECKING, Any

from cascade_dask.errors import InputError
from cascade_dask.storage.kvstore import AwsKeys, KvStore
from cascade_dask.storage.remote import transport
from cascade_dask.storage.remote.aws_profile import AwsProfile
from cascade_dask.storage.remote.service import Service, shared, split_bucket

if TYPE_CHECKING:
    from cascade_dask.storage.remote.s3_filesystem import S3FileSystem

_DEFAULT_REGION = "us-east-1"
# The options that are settled here, each with the name that it has among s3fs's `client_kwargs`.
_CLIENT_NAMES = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "endpoint_url": "endpoint_url",
    "region_name": "region_name",
}
# The options that go to s3fs as they are. Any others are meant for another service, as one set may serve several.
_S3FS_OPTIONS = ("requester_pays", "use_ssl", "config_kwargs", "s3_additional_kwargs", "fixed_upload_size")


class S3(Service):
    """An object or folder in a bucket. s3fs and tensorstore get the same endpoint and keys from here."""

    reads_by_request = True

    def logins(self) -> list[dict[str, Any]]:
        if self._option("anon") is not None or self._option("key") or self._option("profile"):
            return super().logins()
        # Without credentials first: a public bucket refuses stale ones, and looking for some takes seconds.
        return [{**self.options, "anon": anon} for anon in (True, False)]

    def filesystem(self) -> tuple["S3FileSystem", str]:
        from cascade_dask.storage.remote.s3_filesystem import S3FileSystem

        options = self._all_options()
        settings = {name: options[name] for name in _S3FS_OPTIONS if name in options}
        given = options.get("client_kwargs", {})
        client = {name: given[name] for name in given.keys() - {"headers", *_CLIENT_NAMES.values()}}
        settings["client_kwargs"] = client | {"region_name": self._region()}
        settings["endpoint_url"] = self._endpoint()
        settings["profile"] = self._option("profile")
        keys = self._keys()
        filesystem = shared((S3, keys, repr(settings)), lambda: S3FileSystem.create(keys, settings))
        return filesystem, self.url.partition("://")[2]

    def kvstore(self) -> KvStore:
        bucket, key = split_bucket(self.url)
        spec = {
            "driver": "s3",
            "bucket": bucket,
            "path": f"{key}/".lstrip("/"),
            "requester_pays": bool(self._option("requester_pays")),
        }
        if endpoint := self._endpoint():
            spec |= {"endpoint": endpoint, "aws_region": self._region()}
        else:
            spec["aws_region"] = shared(("region", bucket), lambda: self._region_at_amazon(bucket))
        return KvStore(spec, self._keys())

    def read(self) -> bytes:
        return self.filesystem()[0].get_object(self.url).whole()

    def _read_range(self, start: int, size: int) -> tuple[bytes, int]:
        return self.filesystem()[0].get_object(self.url, transport.range_header(start, size)).part(start)

    def _all_options(self) -> dict[str, Any]:
        """The given options, over those in fsspec's own configuration."""
        from fsspec.config import conf

        return {**conf.get("s3", {}), **self.options}

    def _option(self, name: str) -> Any:
        options = self._all_options()
        if options.get(name) is not None:
            return options[name]
        return options.get("client_kwargs", {}).get(_CLIENT_NAMES.get(name))

    def _profile(self) -> AwsProfile:
        return AwsProfile.named(self._option("profile"))

    def _endpoint(self) -> str | None:
        """The server's URL, or None for Amazon."""
        endpoint = self._option("endpoint_url") or self._profile().endpoint
        if not endpoint:
            return None
        if not str(endpoint).startswith(("http://", "https://")):
            raise InputError(f"endpoint_url is {endpoint!r}, but must start with https:// or http://")
        return str(endpoint).rstrip("/")

    def _region(self) -> str:
        """The region to ask first. If a bucket lies in another, Amazon says so and s3fs follows."""
        return str(self._option("region_name") or self._profile().region or _DEFAULT_REGION)

    def _keys(self) -> AwsKeys | None:
        """The keys to sign with, or None for anonymous access."""
        if self._option("anon"):
            return None
        if key := self._option("key"):
            if not self._option("secret"):
                raise InputError("the storage options give a key, but no secret")
            return AwsKeys(key, self._option("secret"), self._option("token"))
        if keys := self._profile().keys():
            return keys
        raise PermissionError(
            f"the bucket {split_bucket(self.url)[0]} is not public, and no AWS credentials were found"
        )

    def _region_at_amazon(self, bucket: str) -> str:
        """The region that a bucket lies in. tensorstore would ask Amazon's global address, which not all can reach."""
        import botocore
        from botocore.config import Config
        from botocore.exceptions import ClientError

        config = Config(
            signature_version=botocore.UNSIGNED,
            connect_timeout=transport.SILENCE_S,
            read_timeout=transport.SILENCE_S,
            retries={"total_max_attempts": 2},
        )
        client = self._profile().session().create_client("s3", self._region(), config=config)
        try:
            reply = client.head_bucket(Bucket=bucket)
        except ClientError as error:
            reply = error.response  # Amazon names the region even when it refuses the request.
        metadata = reply["ResponseMetadata"]
        if region := metadata["HTTPHeaders"].get("x-amz-bucket-region"):
            return str(region)
        if metadata["HTTPStatusCode"] >= 500:
            raise transport.status_error(f"s3://{bucket}", metadata["HTTPStatusCode"])
        return self._region()
