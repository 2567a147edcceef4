"""Access tokens for Google Cloud Storage, from google-auth."""

import os
import threading
from pathlib import Path
from typing import Any

from cascade_dask.storage.remote.service import shared

_SCOPES = ["https://www.googleapis.com/auth/devstorage.read_write"]
_refreshing = threading.Lock()


def access_token(token: Any) -> str:
    """A current access token for the storage option `token`.

    That is "google_default", "cloud", a file of credentials or its content, google-auth's credentials, or an access
    token itself. The machine's own account is used only for "cloud": away from Google, asking for it is slow to fail.
    """
    if isinstance(token, str) and token not in ("google_default", "cloud") and not _is_file(token):
        return token
    from google.auth.transport.requests import Request

    credentials = _credentials(token)
    with _refreshing:
        if not credentials.valid:
            credentials.refresh(Request())
        return str(credentials.token)


def _is_file(path: str) -> bool:
    return os.path.isfile(os.path.expanduser(path))


def _credentials(token: Any) -> Any:
    import google.auth
    from google.auth import compute_engine

    if token == "cloud":
        return shared("google machine", compute_engine.Credentials)
    if isinstance(token, dict):
        return shared(("google", repr(token)), lambda: _scoped(google.auth.load_credentials_from_dict(token)[0]))
    if not isinstance(token, str | os.PathLike):
        return token
    file = Path(_default_file() if token == "google_default" else token).expanduser()
    if not file.is_file():
        raise PermissionError("the bucket is not public, and no Google credentials were found")
    version = file.stat().st_mtime_ns  # Logging in again replaces the file.
    return shared(("google", file, version), lambda: _scoped(google.auth.load_credentials_from_file(str(file))[0]))


def _default_file() -> str:
    gcloud = os.environ.get("CLOUDSDK_CONFIG", "~/.config/gcloud")
    return os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or f"{gcloud}/application_default_credentials.json"


def _scoped(credentials: Any) -> Any:
    """The credentials with the scope of storage. A user's own are left as they are, as Google refuses other scopes."""
    from google.auth.credentials import with_scopes_if_required

    return with_scopes_if_required(credentials, _SCOPES)
