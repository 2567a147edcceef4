"""What AWS's variables, files and roles say, as botocore reads them."""

import logging
import os
import threading
import time
from functools import cached_property
from typing import Any

from cascade_dask.storage.kvstore import AwsKeys
from cascade_dask.storage.remote.service import shared

_log = logging.getLogger(__name__)

SEARCH_AGAIN_S = 30.0
"""How long a failed search for credentials stands. Away from AWS, each search waits seconds for a machine's role."""


class AwsProfile:
    """The settings of one profile, or of the default one if `name` is None."""

    def __init__(self, name: str | None) -> None:
        self.name = name
        self._lock = threading.Lock()
        self._credentials: Any = None
        self._next_search = 0.0

    @classmethod
    def named(cls, name: str | None) -> "AwsProfile":
        """The profile under the environment as it is now."""
        variables = tuple((key, os.environ[key]) for key in os.environ if key.startswith("AWS_") or key == "HOME")
        return shared(("aws", name, variables), lambda: cls(name))

    def session(self) -> Any:
        """A new botocore session, which reads the files afresh."""
        import botocore.session

        return botocore.session.Session(profile=self.name)

    @cached_property
    def endpoint(self) -> str | None:
        from botocore.configprovider import ConfiguredEndpointProvider

        session = self.session()
        if session.get_config_variable("ignore_configured_endpoint_urls"):
            return None
        endpoint: str | None = ConfiguredEndpointProvider(
            session.full_config, session.get_scoped_config(), "s3"
        ).provide()
        return endpoint

    @cached_property
    def region(self) -> str | None:
        # Of AWS's libraries, botocore alone does not read AWS_REGION.
        region: str | None = os.environ.get("AWS_REGION") or self.session().get_config_variable("region")
        return region

    def keys(self) -> AwsKeys | None:
        """The current keys, if there are any. botocore renews temporary ones before they expire."""
        with self._lock:
            if self._credentials is None and time.monotonic() >= self._next_search:
                self._credentials = self.session().get_credentials()
                self._next_search = time.monotonic() + SEARCH_AGAIN_S
                _log.debug("AWS credentials: %s", getattr(self._credentials, "method", "none found"))
        if self._credentials is None:
            return None
        current = self._credentials.get_frozen_credentials()
        return AwsKeys(current.access_key, current.secret_key, current.token)
