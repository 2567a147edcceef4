"""Web servers, S3 and Google Cloud Storage: how each is addressed, signed for and listed.

Options have the names that s3fs and gcsfs use, so that one set serves an input and an output.
"""

from __future__ import annotations

import base64
import functools
import html
import json
import os
import re
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlencode, urljoin, urlsplit, urlunsplit
from xml.etree import ElementTree

from cascade_dask.errors import InputError
from cascade_dask.storage import web

_refreshing = threading.Lock()


@dataclass(frozen=True)
class Web:
    """One file or folder on a server."""

    url: str = field(repr=False)
    options: Mapping[str, Any] = field(repr=False)

    def address(self) -> str:
        parts = urlsplit(self.url)
        path = quote(parts.path, safe="/%:@!$&'()*+,;=")
        return urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2], path, parts.query, ""))

    def headers(self, address: str) -> dict[str, str]:
        given = {**self.options.get("client_kwargs", {}).get("headers", {}), **self.options.get("headers", {})}
        if login := urlsplit(self.url).netloc.rpartition("@")[0]:
            given["Authorization"] = f"Basic {base64.b64encode(unquote(login).encode()).decode()}"
        return given

    def ask(self, address: str, **extra: str) -> web.Reply:
        return web.request(address, self.headers(address) | extra)

    def names(self) -> list[str]:
        """The links of the folder's index page that lead into it."""
        parts = urlsplit(self.address())
        folder = urlunsplit(parts._replace(path=f"{parts.path}/"))
        page = web.checked(folder, self.ask(folder)).body.decode(errors="replace")
        links = re.findall(r"""href\s*=\s*(["'])(.*?)\1""", page, re.IGNORECASE)
        paths = (unquote(urlsplit(urljoin(folder, html.unescape(link))).path).rstrip("/") for _, link in links)
        return [name for parent, _, name in (path.rpartition("/") for path in paths) if parent == unquote(parts.path)]

    def kvstore(self) -> dict[str, Any]:
        """This folder, for tensorstore. It changes when credentials are renewed."""
        parts = urlsplit(address := self.address())
        return {
            "driver": "http",
            "base_url": urlunsplit(parts._replace(path="")),
            "path": f"{unquote(parts.path)}/",
            "headers": [f"{name}: {value}" for name, value in self.headers(address).items()],
        }

    def logins(self) -> list[dict[str, Any]]:
        """The options to try in turn, until the server does not refuse."""
        return [dict(self.options)]


class Bucket(Web):
    @property
    def bucket(self) -> str:
        return self.url.split("/")[2]

    @property
    def key(self) -> str:
        return "/".join(self.url.split("/")[3:])

    def root(self) -> str:
        raise NotImplementedError

    def address(self) -> str:
        return f"{self.root()}/{quote(self.key)}".rstrip("/")

    def names(self) -> list[str]:
        prefix, names = f"{self.key}/".lstrip("/"), list[str]()
        query = {"list-type": "2", "delimiter": "/", "prefix": prefix}
        while True:
            address = f"{self.root()}/?{urlencode(query, quote_via=quote)}"
            page = ElementTree.fromstring(web.checked(address, self.ask(address)).body)
            found = [*page.iterfind("{*}Contents/{*}Key"), *page.iterfind("{*}CommonPrefixes/{*}Prefix")]
            names += [(item.text or "").removeprefix(prefix).rstrip("/") for item in found]
            if not (token := page.findtext("{*}NextContinuationToken")):
                return names
            query["continuation-token"] = token


class S3(Bucket):
    def _option(self, name: str, client_name: str, *variables: str) -> Any:
        given = self.options.get(name) or self.options.get("client_kwargs", {}).get(client_name)
        return given or next(filter(None, map(os.environ.get, variables)), None)

    @property
    def endpoint(self) -> str:
        return str(self._option("endpoint_url", "endpoint_url", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL") or "")

    @property
    def region(self) -> str:
        if not self.endpoint:
            return _amazon_region(self.bucket)
        return str(self._option("region_name", "region_name", "AWS_REGION", "AWS_DEFAULT_REGION") or "us-east-1")

    def root(self) -> str:
        if self.endpoint and not self.endpoint.startswith(("http://", "https://")):
            raise InputError(f"endpoint_url is {self.endpoint!r}, but must start with https:// or http://")
        if self.endpoint or "." in self.bucket:  # Amazon's certificate does not cover a name with dots.
            return f"{self.endpoint.rstrip('/') or f'https://s3.{self.region}.amazonaws.com'}/{self.bucket}"
        return f"https://{self.bucket}.s3.{self.region}.amazonaws.com"

    def credentials(self) -> Any:
        if self.options.get("anon"):
            return None
        from botocore.credentials import ReadOnlyCredentials

        if key := self._option("key", "aws_access_key_id"):
            secret, token = self._option("secret", "aws_secret_access_key"), self._option("token", "aws_session_token")
            if not secret:
                raise InputError("the storage options give a key, but no secret")
            return ReadOnlyCredentials(key, secret, token)
        with _refreshing:
            settings = tuple(item for item in os.environ.items() if item[0].startswith("AWS_"))
            found = _aws_credentials(self.options.get("profile"), settings)
        if found is None:
            raise PermissionError(f"the bucket {self.bucket} is not public, and no AWS credentials were found")
        return found.get_frozen_credentials()

    def headers(self, address: str) -> dict[str, str]:
        if (credentials := self.credentials()) is None:
            return {}
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest

        payer = {"x-amz-request-payer": "requester"} if self.options.get("requester_pays") else {}
        request = AWSRequest("GET", address, payer)
        S3SigV4Auth(credentials, "s3", self.region).add_auth(request)
        return dict(request.headers)

    def kvstore(self) -> dict[str, Any]:
        if (credentials := self.credentials()) is None:
            return super().kvstore()
        with _refreshing:  # Of two files made at once, the cache would close one.
            path = f"/dev/fd/{_profile_file(*credentials[:3])}"
        return {
            "driver": "s3",
            "bucket": self.bucket,
            "path": f"{self.key}/".lstrip("/"),
            "aws_region": self.region,
            "requester_pays": bool(self.options.get("requester_pays")),
            "aws_credentials": {
                "type": "profile",
                "profile": "default",
                "credentials_file": path,
                "config_file": os.devnull,
            },
        } | ({"endpoint": self.endpoint.rstrip("/")} if self.endpoint else {})

    def logins(self) -> list[dict[str, Any]]:
        chosen = "anon" in self.options or self._option("key", "aws_access_key_id") or self.options.get("profile")
        # Without credentials first: a public bucket refuses stale ones, and looking for some takes seconds.
        return super().logins() if chosen else [{**self.options, "anon": anon} for anon in (True, False)]


class Google(Bucket):
    def root(self) -> str:
        endpoint = self.options.get("endpoint_url") or os.environ.get("STORAGE_EMULATOR_HOST")
        return f"{(endpoint or 'https://storage.googleapis.com').rstrip('/')}/{self.bucket}"

    def headers(self, address: str) -> dict[str, str]:
        token = self.options.get("token", "anon")
        if token == "anon":
            return {}
        if token in ("google_default", "cloud") or os.path.isfile(os.path.expanduser(token)):
            from google.auth.transport.urllib3 import Request

            with _refreshing:
                credentials = _google_credentials(token)
                if not credentials.valid:
                    credentials.refresh(Request(web.pool("https://oauth2.googleapis.com", os.getpid())))
                token = credentials.token
        return {"Authorization": f"Bearer {token}"}

    def logins(self) -> list[dict[str, Any]]:
        if "token" in self.options or self.options.get("anon"):
            return super().logins()
        return [{**self.options, "token": token} for token in ("anon", "google_default")]


SERVICES = {"http": Web, "https": Web, "s3": S3, "s3a": S3, "gs": Google, "gcs": Google}


@functools.cache
def _amazon_region(bucket: str) -> str:
    # Amazon names the region even when it refuses the request.
    reply = web.request(f"https://s3.amazonaws.com/{bucket}", {}, "HEAD")
    return reply.headers.get("x-amz-bucket-region", "us-east-1")


@functools.cache
def _aws_credentials(profile: str | None, _settings: object) -> Any:
    import botocore.session

    return botocore.session.Session(profile=profile).get_credentials()


@functools.cache
def _profile_file(key: str, secret: str, token: str | None) -> int:
    """tensorstore takes keys from a file only. This one has no name, so not even a killed worker leaves it behind."""
    with tempfile.TemporaryFile("w+") as file:
        file.write(f"[default]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\n")
        file.write(f"aws_session_token = {token}\n" if token else "")
        file.seek(0)
        return os.dup(file.fileno())


@functools.cache
def _google_credentials(token: str) -> Any:
    """The machine's own account is asked for only by name: elsewhere its server takes long not to answer."""
    from google.auth import compute_engine
    from google.oauth2 import credentials, service_account

    if token == "cloud":
        return compute_engine.Credentials()
    if token == "google_default":
        gcloud = os.environ.get("CLOUDSDK_CONFIG", "~/.config/gcloud")
        token = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or f"{gcloud}/application_default_credentials.json"
    if not (file := Path(token).expanduser()).is_file():
        raise PermissionError("the bucket is not public, and no Google credentials were found")
    account = json.loads(file.read_text())
    if account.get("type") == "authorized_user":
        return credentials.Credentials.from_authorized_user_info(account)
    scopes = ["https://www.googleapis.com/auth/devstorage.read_only"]
    return service_account.Credentials.from_service_account_info(account, scopes=scopes)
