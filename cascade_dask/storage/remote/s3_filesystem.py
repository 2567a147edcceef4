"""s3fs, with this package's retries and messages."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import aiohttp
import s3fs
from botocore import exceptions
from botocore.parsers import ResponseParserError
from fsspec.asyn import sync

from cascade_dask.errors import cause
from cascade_dask.storage.kvstore import AwsKeys
from cascade_dask.storage.remote import transport
from cascade_dask.storage.remote.service import split_bucket
from cascade_dask.storage.remote.transport import Reply
from cascade_dask.storage.threads import REQUESTS

_BROKEN_CONNECTION = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    ResponseParserError,
    aiohttp.ClientError,
    TimeoutError,
)
# S3 gives these the status 400, though another try may succeed.
_TEMPORARY_CODES = ("RequestTimeout", "IncompleteBody")


class S3FileSystem(s3fs.S3FileSystem):  # type: ignore[misc]
    """An s3fs file system whose every request goes through `transport.with_retries`."""

    cachable = False
    retries = 1

    @classmethod
    def create(cls, keys: AwsKeys | None, settings: Mapping[str, Any]) -> Self:
        """A file system that signs with `keys`, or is anonymous. `settings` are further options of s3fs's."""
        config = {
            "retries": {"total_max_attempts": 1},
            "connect_timeout": transport.SILENCE_S,
            "read_timeout": transport.SILENCE_S,
            "max_pool_connections": REQUESTS,
        }
        options = {**settings, "config_kwargs": config | settings.get("config_kwargs", {}), "anon": keys is None}
        if keys:
            options |= {"key": keys.key, "secret": keys.secret, "token": keys.token}
        filesystem = cls(use_listings_cache=False, **options)
        filesystem.connect()
        return filesystem

    def get_object(self, url: str, byte_range: str | None = None) -> Reply:
        """Download an object in one request. `cat_file` would first ask for its size, and hides the reply's headers."""
        bucket, key = split_bucket(url)
        if not key:
            raise IsADirectoryError(f"{url} is a bucket")
        arguments = {"Bucket": bucket, "Key": key, **self.req_kw}
        if byte_range:
            arguments["Range"] = byte_range
        call = super()._call_s3

        async def request() -> Reply:
            with self._translated_errors(url):
                response = await call("get_object", **arguments)
                try:
                    if byte_range and response["ResponseMetadata"]["HTTPStatusCode"] == 200:
                        raise transport.no_ranges(url)
                    body = await response["Body"].read()
                finally:
                    response["Body"].close()
            return Reply(url, body, response.get("ContentEncoding", ""), response.get("ContentRange", ""))

        reply: Reply = sync(self.loop, transport.with_retries, request)
        return reply

    async def _call_s3(self, method: str, *defaults: Any, **arguments: Any) -> Any:
        call = super()._call_s3
        url = f"s3://{arguments.get('Bucket', '')}/{arguments.get('Key', '')}"

        async def request() -> Any:
            with self._translated_errors(url):
                return await call(method, *defaults, **arguments)

        return await transport.with_retries(request)

    @contextmanager
    def _translated_errors(self, url: str) -> Iterator[None]:
        """Raise `transport`'s errors in place of botocore's, whose text can echo credentials."""
        try:
            yield
        except exceptions.SSLError as error:
            raise OSError(f"{url} cannot be reached: {cause(error)}") from None
        except Exception as error:
            # s3fs raises an OSError from each of the server's errors.
            if isinstance(error.__cause__, exceptions.ClientError):
                raise _server_error(url, error.__cause__.response) from None
            if isinstance(error, _BROKEN_CONNECTION):
                raise transport.no_answer(self.s3.meta.endpoint_url, error) from None
            raise


def _server_error(url: str, response: Mapping[str, Any]) -> OSError:
    code = response["Error"].get("Code", "")
    metadata = response["ResponseMetadata"]
    error = transport.status_error(
        url, metadata["HTTPStatusCode"], code, metadata["HTTPHeaders"].get("retry-after", "")
    )
    return transport.TemporaryError(str(error)) if code in _TEMPORARY_CODES else error
