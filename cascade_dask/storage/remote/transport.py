"""What requests to every server have in common: when one is tried again, and what its reply means."""

import gzip
import re
import zlib
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from cascade_dask.errors import InputError, cause, redact

if TYPE_CHECKING:
    from tenacity import RetryCallState

T = TypeVar("T")

RETRY_S = 15.0
"""How long a failing request is tried again. A block whose read fails all the same is then tried again as a whole."""

SILENCE_S = 12.0
"""How long a server may send nothing."""

_TEMPORARY_STATUSES = {408, 425, 429, 500, 502, 503, 504}
_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 4.0


class TemporaryError(ConnectionError):
    """A failure that may pass, such as throttling or a lost connection. The server may have asked for a pause."""

    def __init__(self, message: str, pause_s: float = 0) -> None:
        super().__init__(message)
        self.pause_s = pause_s


class PastTheEndError(OSError):
    """A range of bytes starts after the end of its file."""


async def with_retries(request: Callable[[], Awaitable[T]]) -> T:
    """The result of `request`, which is repeated after each TemporaryError.

    The storage libraries' own retries are turned off. They count tries and not time, so that a silent server would
    hold up a run for minutes.
    """
    import tenacity

    back_off = tenacity.wait_random_exponential(_FIRST_PAUSE_S, _LONGEST_PAUSE_S)

    def pause_s(state: "RetryCallState") -> float:
        assert state.outcome is not None
        error = state.outcome.exception()
        assert isinstance(error, TemporaryError)
        return min(max(back_off(state), error.pause_s), RETRY_S)

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(TemporaryError),
        # A long transfer that breaks near its end gets a second try too.
        stop=tenacity.stop_after_delay(RETRY_S) & tenacity.stop_after_attempt(2),
        wait=pause_s,
        reraise=True,
    )
    result: T = await retrying(request)
    return result


def no_answer(server: str, error: BaseException) -> TemporaryError:
    """The error for a connection that failed. It leaves out the text of `error`, which can hold a signed URL."""
    reason = getattr(error, "strerror", None) or type(error).__name__
    return TemporaryError(f"{redact(server)} does not answer ({reason})")


def status_error(url: str, status: int, detail: str = "", retry_after: str = "") -> OSError:
    """The error for a reply that is no success. Only 404 means that there is no such file."""
    message = f"{redact(url)} answered HTTP {status}"
    if detail:
        message += f" ({detail})"
    if status in _TEMPORARY_STATUSES:
        return TemporaryError(message, int(retry_after) if retry_after.isdecimal() else 0)
    if status == 404 and detail != "NoSuchBucket":
        return FileNotFoundError(message)
    if status in (401, 403):
        return PermissionError(message)
    if status == 416:
        return PastTheEndError(message)
    return OSError(message)


def range_header(start: int, size: int) -> str:
    return f"bytes={start}-{start + size - 1}"


def no_ranges(url: str) -> InputError:
    """The error for a server that began to send a whole file when it was asked for a range."""
    return InputError(f"the server of {url} does not serve byte ranges, which it needs. Download the file first.")


class Reply(NamedTuple):
    """A successful download, with its Content-Encoding and Content-Range headers, which may be empty."""

    url: str
    body: bytes
    content_encoding: str
    content_range: str

    def whole(self) -> bytes:
        """The file, with its Content-Encoding undone."""
        content = self.body
        try:
            for decode in reversed(self._decoders()):
                content = decode(content)
        except Exception as error:
            raise OSError(f"{redact(self.url)} is not valid {self.content_encoding}: {cause(error)}") from None
        return content

    def part(self, start: int) -> tuple[bytes, int]:
        """The range that was asked for from `start`, and the file's length."""
        if self._decoders():
            raise OSError(
                f"{redact(self.url)} is stored with the Content-Encoding {self.content_encoding}, so a part of it "
                "cannot be read. Download the file first."
            )
        sent = re.fullmatch(r"bytes (?P<start>\d+)-\d+/(?P<length>\d+)", self.content_range)
        if not sent or int(sent["start"]) != start:
            raise OSError(
                f"{redact(self.url)} was asked for the bytes from {start}, and did not say that it sent those"
            )
        return self.body, int(sent["length"])

    def _decoders(self) -> list[Callable[[bytes], bytes]]:
        """A decoder for each compression that was applied. Other labels, such as "aws-chunked", need none."""
        names = (name.strip() for name in self.content_encoding.lower().split(","))
        return [_DECODERS[name] for name in names if name in _DECODERS]


def _brotli(data: bytes) -> bytes:
    import imagecodecs

    return bytes(imagecodecs.brotli_decode(data))


def _zstd(data: bytes) -> bytes:
    import imagecodecs

    return bytes(imagecodecs.zstd_decode(data))


_DECODERS: dict[str, Callable[[bytes], bytes]] = {
    "gzip": gzip.decompress,
    "x-gzip": gzip.decompress,
    "deflate": zlib.decompress,
    "br": _brotli,
    "zstd": _zstd,
}
