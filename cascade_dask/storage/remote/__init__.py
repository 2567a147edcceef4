"""Storage at a URL, on fsspec. Inputs and outputs both come through here, so they share credentials and retries.

Options have the names that s3fs and gcsfs use. A protocol's libraries load only when it is met.
"""

from collections.abc import Mapping
from typing import Any

from cascade_dask.storage.remote.google import Google
from cascade_dask.storage.remote.s3 import S3
from cascade_dask.storage.remote.service import Service
from cascade_dask.storage.remote.web import Web

_SERVICES: dict[str, type[Service]] = {"http": Web, "https": Web, "s3": S3, "s3a": S3, "gs": Google, "gcs": Google}


def service_at(url: str, options: Mapping[str, Any]) -> Service:
    """The way to reach the file or folder at `url`."""
    protocol = url.partition("://")[0]
    return _SERVICES.get(protocol, Service)(url, options)
