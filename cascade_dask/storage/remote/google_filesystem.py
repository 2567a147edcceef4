"""gcsfs, with this package's credentials, retries and messages."""

import inspect
from collections.abc import Mapping
from typing import Any, Self

import aiohttp
import requests
from gcsfs.core import GCSFileSystem
from gcsfs.retry import HttpError

from cascade_dask.storage.remote import transport
from cascade_dask.storage.remote.web import proxy_for


class GoogleFileSystem(GCSFileSystem):  # type: ignore[misc]
    """A gcsfs file system whose every request goes through `transport.with_retries`."""

    cachable = False

    @classmethod
    def create(cls, endpoint: str, headers: Mapping[str, str]) -> Self:
        """A file system that sends `headers`, which hold the access token, and looks for no credentials itself."""
        return cls(
            token="anon",
            endpoint_url=endpoint,
            session_kwargs={"headers": headers, "proxy": proxy_for(endpoint)},
            requests_timeout=aiohttp.ClientTimeout(connect=transport.SILENCE_S, sock_read=transport.SILENCE_S),
            use_listings_cache=False,
        )

    async def _request(self, *arguments: Any, **options: Any) -> Any:
        without_retries = inspect.unwrap(GCSFileSystem._request)

        async def request() -> Any:
            try:
                return await without_retries(self, *arguments, **options)
            except HttpError as error:
                raise transport.status_error(self.base, error.code, error.message[:200]) from None
            except requests.exceptions.ProxyError:  # gcsfs's error for the status 502.
                raise transport.status_error(self.base, 502) from None
            except (aiohttp.ClientError, TimeoutError) as error:
                raise transport.no_answer(self.base, error) from None
            except OSError as error:
                if str(error).startswith("Forbidden"):  # gcsfs's error for the status 403.
                    raise PermissionError(str(error)) from None
                raise

        return await transport.with_retries(request)
