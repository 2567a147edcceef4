"""Files and index pages on a web server."""

import base64
import html
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit, urlunsplit

from cascade_dask.errors import redact
from cascade_dask.storage.kvstore import KvStore
from cascade_dask.storage.remote import transport
from cascade_dask.storage.remote.service import Service, shared
from cascade_dask.storage.remote.transport import Reply

# What RFC 3986 allows in a path or a query, and the % of what is escaped already.
_URL_CHARACTERS = "/?%:@!$&'()*+,;="
_LINK = re.compile(r"""href\s*=\s*(?P<quote>["'])(?P<target>.*?)(?P=quote)""", re.IGNORECASE)
# Of an error's body only the code or the message is shown: S3 echoes the request's credentials in the rest.
_ERROR_DETAIL = re.compile(rb'<Code>(\w+)</Code>|"(?:message|detail)":\s*"([^"]{1,200})"')


class Web(Service):
    """A file or folder on a web server. A password or a signed query in its URL goes with every request."""

    reads_by_request = True

    def address(self) -> str:
        """The URL to ask for, escaped, and without a password."""
        parts = urlsplit(self.url)
        host = parts.netloc.rpartition("@")[2]
        path = quote(parts.path, safe=_URL_CHARACTERS)
        return urlunsplit((parts.scheme, host, path, quote(parts.query, safe=_URL_CHARACTERS), ""))

    def headers(self) -> dict[str, str]:
        headers = {**self.options.get("client_kwargs", {}).get("headers", {}), **self.options.get("headers", {})}
        if login := urlsplit(self.url).netloc.rpartition("@")[0]:
            headers["Authorization"] = f"Basic {base64.b64encode(unquote(login).encode()).decode()}"
        return headers

    def kvstore(self) -> KvStore:
        parts = urlsplit(self.address())
        spec = {
            "driver": "http",
            "base_url": urlunsplit(parts._replace(path="")),
            "path": f"{unquote(parts.path)}/",
            "headers": [f"{name}: {value}" for name, value in self.headers().items()],
        }
        return KvStore(spec)

    def read(self) -> bytes:
        return get(self.address(), self.headers()).whole()

    def _read_range(self, start: int, size: int) -> tuple[bytes, int]:
        return get(self.address(), self.headers() | {"Range": transport.range_header(start, size)}).part(start)

    def names(self) -> list[str]:
        """The links of the folder's index page that lead into it. fsspec's listing would lose a signed query."""
        parts = urlsplit(self.address())
        folder = urlunsplit(parts._replace(path=f"{parts.path}/"))
        page = get(folder, self.headers()).whole().decode(errors="replace")
        names = []
        for link in _LINK.finditer(page):
            target = urlsplit(urljoin(folder, html.unescape(link["target"])))
            parent, _, name = unquote(target.path).rstrip("/").rpartition("/")
            if parent == unquote(parts.path):
                names.append(name)
        return names


def get(url: str, headers: Mapping[str, str], silence_factor: float = 1) -> Reply:
    """Download from an escaped `url`. A server that computes its reply may be silent `silence_factor` times as long.

    This uses fsspec's session and not its `cat_file`, which hides the reply's headers, and would pass off a whole
    file as the range that was asked for.
    """
    import aiohttp
    import yarl
    from fsspec.asyn import sync

    filesystem = shared("web", _new_filesystem)
    parts = urlsplit(url)
    server = f"{parts.scheme}://{parts.netloc}"
    silence_s = transport.SILENCE_S * silence_factor
    options = {
        "headers": {"Accept-Encoding": "identity" if "Range" in headers else "gzip", **headers},
        "proxy": shared(("proxy", server), lambda: proxy_for(server)),
        "timeout": aiohttp.ClientTimeout(connect=silence_s, sock_read=silence_s),
    }

    async def request() -> Reply:
        session = await filesystem.set_session()
        try:
            async with session.get(yarl.URL(url, encoded=True), **options) as response:
                return await _reply(url, response, wants_range="Range" in headers)
        except (aiohttp.ClientSSLError, aiohttp.TooManyRedirects, aiohttp.InvalidURL) as error:
            raise OSError(redact(f"{url} cannot be read: {type(error).__name__}: {error}")) from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise transport.no_answer(server, error) from None

    reply: Reply = sync(filesystem.loop, transport.with_retries, request)
    return reply


async def _reply(url: str, response: Any, wants_range: bool) -> Reply:
    if wants_range and response.status == 200:
        raise transport.no_ranges(url)
    headers = response.headers
    reply = Reply(url, await response.read(), headers.get("Content-Encoding", ""), headers.get("Content-Range", ""))
    if response.status not in (200, 206):
        raise transport.status_error(url, response.status, _error_detail(reply), headers.get("Retry-After", ""))
    return reply


def _error_detail(reply: Reply) -> str:
    try:
        found = _ERROR_DETAIL.search(reply.whole())
    except OSError:
        return ""
    return b"".join(found.groups(b"")).decode(errors="replace") if found else ""


def _new_filesystem() -> Any:
    from fsspec.implementations.http import HTTPFileSystem

    # aiohttp lacks the decoders for br and zstd, and escaping a redirect anew would break its signature.
    session_options = {"auto_decompress": False, "requote_redirect_url": False}
    return HTTPFileSystem(client_kwargs=session_options, skip_instance_cache=True)


def proxy_for(url: str) -> str | None:
    """The proxy that the environment names. aiohttp's `trust_env` would look it up again for every request."""
    import urllib.request

    parts = urlsplit(url)
    proxy = urllib.request.getproxies().get(parts.scheme)
    if not proxy or urllib.request.proxy_bypass(parts.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
