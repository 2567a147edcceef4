"""A folder as tensorstore opens it: a key-value store, with the credentials that it needs."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, repr=False)
class AwsKeys:
    """An access key with its secret, and the session token of a temporary one."""

    key: str
    secret: str
    token: str | None


@dataclass(frozen=True)
class KvStore:
    """tensorstore's specification of a key-value store, and the keys to sign with if that is a private S3 bucket."""

    spec: dict[str, Any] = field(repr=False)
    aws_keys: AwsKeys | None = None

    @contextmanager
    def credentials(self) -> Iterator[dict[str, Any]]:
        """The resources of a tensorstore context that hold the credentials. Make its first request within this.

        tensorstore takes keys from a file only. It reads that for its first request and keeps them, so the file,
        which only this user can read, lasts no longer.
        """
        keys = self.aws_keys
        if keys is None:
            yield {"aws_credentials": {"type": "anonymous"}}
            return
        lines = ["[default]", f"aws_access_key_id = {keys.key}", f"aws_secret_access_key = {keys.secret}"]
        if keys.token:
            lines.append(f"aws_session_token = {keys.token}")
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "credentials")
            file.write_text("\n".join(lines) + "\n")
            profile = {
                "type": "profile",
                "profile": "default",
                "credentials_file": str(file),
                "config_file": os.devnull,
            }
            yield {"aws_credentials": profile}
