"""HTTP requests that back off when throttled, and give up on a dead server within a minute."""

import functools
import os
import random
import re
import time
import urllib.request
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import urllib3

from cascade_dask.errors import InputError, redact
from cascade_dask.storage.threads import REQUESTS

PATIENCE_S = 20.0
"""How long a failing request is tried again."""
SILENCE_S = 12.0
"""How long a server may send nothing."""

_PASSING = {408, 425, 429, 500, 502, 503, 504}
_given_up: dict[str, tuple[float, str]] = {}


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


@functools.cache
def pool(origin: str, _process: int) -> urllib3.PoolManager:
    parts = urlsplit(origin)
    proxy = urllib.request.getproxies().get(parts.scheme)
    if not proxy or urllib.request.proxy_bypass(parts.netloc):
        return urllib3.PoolManager(maxsize=REQUESTS)
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    login = urllib3.make_headers(proxy_basic_auth=unquote(urllib3.util.parse_url(proxy).auth or "") or None)
    return urllib3.ProxyManager(proxy, proxy_headers=login, maxsize=REQUESTS)


def request(url: str, headers: Mapping[str, str], method: str = "GET", slow: bool = False) -> Reply:
    """The first reply that is neither throttling nor a server's error. A `slow` server may think for longer."""
    origin = "://".join(urlsplit(url)[:2])
    # Callers try again in their turn, which must not multiply the wait.
    for until, problem in filter(None, map(_given_up.get, (origin, url))):
        if time.monotonic() < until:
            raise ConnectionError(problem)
    deadline, pause = time.monotonic() + PATIENCE_S, 0.05
    while True:
        try:
            reply = _attempt(origin, method, url, headers, SILENCE_S * (4 if slow else 1))
        except urllib3.exceptions.HTTPError as error:
            reason = getattr(error, "reason", None) or error
            # Not the error's own text, which holds the path with its query.
            detail = getattr(reason.__cause__, "strerror", None) or type(reason).__name__
            culprit, problem, asked = origin, f"{origin} does not answer ({detail})", 0
            if isinstance(reason, urllib3.exceptions.DecodeError | urllib3.exceptions.SSLError):
                raise OSError(f"{redact(url)} cannot be read: {reason}") from None
        else:
            if reply.status not in _PASSING:
                return reply
            after = reply.headers.get("Retry-After", "")
            culprit, problem, asked = url, _told(url, reply), int(after) if after.isdecimal() else 0
        if (left := deadline - time.monotonic()) <= 0:
            _given_up[culprit] = time.monotonic() + 2 * PATIENCE_S, problem
            raise ConnectionError(problem)
        time.sleep(min(max(pause * random.uniform(1, 2), asked), left))
        pause = min(2 * pause, 2.0)


def _attempt(origin: str, method: str, url: str, headers: Mapping[str, str], silence_s: float) -> Reply:
    redirects = urllib3.Retry(None, connect=0, read=0, other=0, redirect=5, respect_retry_after_header=False)
    response = pool(origin, os.getpid()).request(
        method, url, headers=headers, retries=redirects, timeout=silence_s, preload_content=False
    )
    if "Range" in headers and response.status == 200:
        response.close()  # Its body is the whole file.
        raise InputError(f"{origin} does not serve byte ranges, which {url} needs. Download the file first.")
    return Reply(response.status, response.headers, response.read())


def _told(url: str, reply: Reply) -> str:
    """Of the body, only the error's code or message: S3 echoes the request's credentials in the rest."""
    said = re.search(rb'<Code>(\w+)</Code>|"(?:message|detail)":\s*"([^"]{1,200})"', reply.body[:4096])
    detail = f" ({(said[1] or said[2]).decode(errors='replace')})" if said else ""
    return f"{redact(url)} answered HTTP {reply.status}{detail}"


def checked(url: str, reply: Reply) -> Reply:
    """`reply` if it is a success. Only 404 means that there is no such file."""
    if reply.status in (200, 206):
        return reply
    if reply.status == 404 and b"<Code>NoSuchBucket<" not in reply.body:
        raise FileNotFoundError(_told(url, reply))
    raise (PermissionError if reply.status in (401, 403) else OSError)(_told(url, reply))
