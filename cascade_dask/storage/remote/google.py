"""Buckets at Google Cloud Storage."""

import os
from typing import Any
from urllib.parse import quote

from cascade_dask.storage.remote.google_credentials import access_token
from cascade_dask.storage.remote.service import Service, shared, split_bucket
from cascade_dask.storage.remote.web import Web


class Google(Web):
    """An object or folder in a bucket.

    gcsfs lists and writes. Objects are read at their web addresses, as tensorstore reads them, which spares a worker
    that only reads the time that gcsfs takes to load.
    """

    def logins(self) -> list[dict[str, Any]]:
        if "token" in self.options or self.options.get("anon"):
            return super().logins()
        return [{**self.options, "token": token} for token in ("anon", "google_default")]

    def address(self) -> str:
        bucket, key = split_bucket(self.url)
        return f"{self._endpoint()}/{bucket}/{quote(key)}".rstrip("/")

    def headers(self) -> dict[str, str]:
        token = self.options.get("token", "anon")
        if token == "anon":
            return {}
        return {"Authorization": f"Bearer {access_token(token)}"}

    def filesystem(self) -> tuple[Any, str]:
        from cascade_dask.storage.remote.google_filesystem import GoogleFileSystem

        endpoint = self._endpoint()
        headers = self.headers()
        filesystem = shared((Google, endpoint, *headers.items()), lambda: GoogleFileSystem.create(endpoint, headers))
        return filesystem, self.url.partition("://")[2]

    def names(self) -> list[str]:
        """The names from gcsfs, since a bucket has no index pages."""
        return Service.names(self)

    def _endpoint(self) -> str:
        endpoint = self.options.get("endpoint_url") or os.environ.get("STORAGE_EMULATOR_HOST")
        return str(endpoint or "https://storage.googleapis.com").rstrip("/")
